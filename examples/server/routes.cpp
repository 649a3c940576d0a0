#include "routes.hpp"

#include <nlohmann/json.hpp>

namespace server {
namespace {

using json = nlohmann::json;

http::response json_response(int status, const json& body) {
  // A message may quote bytes of the request that are not UTF-8.
  return {.status = status,
          .json = body.dump(-1, ' ', false, json::error_handler_t::replace) + '\n'};
}

http::response wrong_method(const http::request& request, std::string_view allow) {
  http::response answer = error_response(405, request.path + " takes " + std::string(allow));
  answer.allow = allow;
  return answer;
}

/// Throws `http::bad_request`.
std::string text_in(const std::string& body) {
  json parsed;
  try {
    parsed = json::parse(body);
  } catch (const json::exception& e) {
    throw http::bad_request(400, std::string("the body is not JSON: ") + e.what());
  }
  const auto text = parsed.find("text");
  if (text == parsed.end() || !text->is_string() || text->get_ref<std::string&>().empty()) {
    throw http::bad_request(400, R"(the body must be like {"text": "at least one character"})");
  }
  return text->get<std::string>();
}

http::response health(const engine& group) {
  json body{{"status", "ok"}, {"ranks", group.ranks()}, {"running", group.running()}};
  if (group.stopping()) body["status"] = "draining";
  if (const convene::error& cause = group.failure()) {
    body["status"] = "failed";
    body["error"] = cause.message();
  }
  return json_response(body["status"] == "ok" ? 200 : 503, body);
}

http::response statistics(const std::vector<counters>& all) {
  json ranks = json::array();
  for (const counters& c : all) {
    ranks.push_back({{"pid", c.pid},
                     {"running", c.running},
                     {"completed", c.completed},
                     {"cancelled", c.cancelled},
                     {"failed", c.failed},
                     {"tokens", c.tokens}});
  }
  return json_response(200, {{"ranks", ranks}});
}

}  // namespace

http::response error_response(int status, std::string_view why) {
  return json_response(status, {{"error", why}});
}

asio::awaitable<http::response> respond(engine& group, const http::request& request) try {
  if (request.path == "/embed") {
    if (request.method != "POST") co_return wrong_method(request, "POST");
    const std::vector<std::int32_t> embedding = co_await group.embed(text_in(request.body));
    co_return json_response(200, {{"embedding", embedding}});
  }
  if (request.path != "/health" && request.path != "/stats") {
    co_return error_response(404,
                             "there is no " + request.path + "; try /embed, /health or /stats");
  }
  if (request.method != "GET" && request.method != "HEAD") {
    co_return wrong_method(request, "GET, HEAD");
  }
  if (request.path == "/health") co_return health(group);
  co_return statistics(co_await group.census());
} catch (const http::bad_request& e) {
  co_return error_response(e.status(), e.what());
} catch (const convene::exception& e) {
  co_return error_response(e.error() == convene::errc::timed_out ? 504 : 503, e.what());
} catch (const std::exception& e) {
  co_return error_response(500, e.what());
}

}  // namespace server
