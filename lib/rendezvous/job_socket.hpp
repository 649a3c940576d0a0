#pragma once

// Where the ranks of a job on one host meet when they have no port: a Unix socket in the abstract
// namespace. It leaves nothing behind, but has no permissions, so each end checks the other's user.

#include <string_view>

#include "core/net.hpp"

namespace convene::rendezvous {

/// `job` is from `placement`.
core::stream_endpoint job_socket(std::string_view job);

/// Whether it is a Unix socket whose far end is not this user's.
bool leads_to_another_user(core::stream& socket);

}  // namespace convene::rendezvous
