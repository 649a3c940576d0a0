#pragma once

#include <asio/any_io_executor.hpp>

namespace convene::core {

/// Like `asio::make_strand`, for a strand whose type is erased, as a coroutine's is. Asio counts
/// the copies of its own with a fence, which ThreadSanitizer reports as a race in users' tests.
asio::any_io_executor make_erased_strand(const asio::any_io_executor& executor);

}  // namespace convene::core
