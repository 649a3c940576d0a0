#pragma once

// The protocol of PyTorch's TCPStore, as of PyTorch 2.3 and later. A request is a one-byte query
// and its arguments, encoded as by `core::encoder`. There is no error reply: a bad request is
// answered by closing the connection.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace convene::bootstrap {

enum class query : std::uint8_t {
  validate,
  set,
  compare_set,
  get,
  add,
  check,
  wait,
  count_keys,
  delete_key,
  append,
  multi_get,
  multi_set,
  cancel_wait,
  ping,
  queue_push,
  queue_pop,
  queue_length,
  list_keys,
  barrier,
};

/// What every client sends first.
std::string validation();

/// Our clients follow `validation` with a `check` for `probe_key`. PyTorch's store answers that it
/// is absent, and ours with a `store_kind`.
std::string probe();
inline constexpr std::string_view probe_key = "convene: who is there?";

/// Our store answers a `get` of this with its own end's address of that connection. A client that
/// has come through a proxy, or a Kubernetes Service, learns from it where the store's host really
/// is.
inline constexpr std::string_view address_key = "/convene: where are you?";

enum class store_kind : std::uint8_t {
  foreign = 1,
  open,
  guarded,  ///< A `net::handshake` follows, for `store_audience`.
  refused,  ///< It has no secret, and the client is another user's or host's.
};
inline constexpr std::string_view store_audience = "store";

// The first three are PyTorch's own limits.
inline constexpr std::size_t max_key_bytes = 8192;
inline constexpr std::size_t max_value_bytes = std::size_t{8} << 20;
inline constexpr std::size_t max_keys_in_request = 131072;
inline constexpr std::size_t max_request_bytes = std::size_t{64} << 20;

struct store_request {
  query what{};
  std::vector<std::string> strings;  ///< Keys and values, in the order sent.
  std::int64_t number = 0;
};

/// Splits a client's bytes into requests, from pieces of any size. It keeps only what has arrived.
class request_parser {
 public:
  enum class status { incomplete, complete, malformed };

  void feed(std::string_view bytes);

  /// After `complete`, `request()` holds the next request.
  status next();
  store_request& request() noexcept { return request_; }

 private:
  status parse_field(char field);

  std::string buffer_;
  std::size_t parsed_ = 0;
  std::string expected_;  // The fields still to come, last first.
  std::size_t request_bytes_ = 0;
  store_request request_;
};

}  // namespace convene::bootstrap
