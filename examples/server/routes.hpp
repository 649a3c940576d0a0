// The endpoints: JSON in, JSON out.

#pragma once

#include <string_view>

#include "engine.hpp"
#include "http.hpp"

namespace server {

/// Every failure is a response too.
asio::awaitable<http::response> respond(engine& group, const http::request& request);

http::response error_response(int status, std::string_view why);

}  // namespace server
