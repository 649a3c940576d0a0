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

/// convene's clients follow `validation` with this `check` for `probe_key`. PyTorch's store answers
/// that the key is absent, which reads as `foreign`. convene's answers with another `store_kind`.
std::string probe();
inline constexpr std::string_view probe_key = "convene: who is there?";

/// convene's store answers a `get` of this key with the connection's local address. A client behind
/// a proxy or a Kubernetes Service thus learns the real address of the store's host.
inline constexpr std::string_view address_key = "/convene: where are you?";

enum class store_kind : std::uint8_t {
  foreign = 1,  ///< PyTorch's store.
  open,         ///< No handshake is needed.
  guarded,      ///< A `net::handshake` follows, for `store_audience`.
  refused,      ///< The store has no secret, and the client is of another user or host.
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

/// Splits a client's bytes, fed in pieces of any size, into requests. It allocates for bytes only
/// as they arrive, so a client cannot exhaust memory by merely claiming a length.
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
  std::string expected_;  // The `grammar` letters of the fields still to come, last first.
  std::size_t request_bytes_ = 0;
  store_request request_;
};

}  // namespace convene::bootstrap
