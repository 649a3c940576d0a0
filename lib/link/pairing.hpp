#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/log.hpp"
#include "core/net.hpp"
#include "core/scope.hpp"
#include "link/shm_handshake.hpp"
#include "link/tcp.hpp"

namespace convene::link {

struct connections {
  std::vector<tcp_connection> tcp;
  std::vector<shm_connection> shm;
  core::descriptor doorbell;
};

/// Links one rank to all the others. Of each pair the higher rank calls the lower: for shared
/// memory if both allow it, and over TCP if that fails.
class pairing {
 public:
  /// Its tasks run in `tasks`, which they end if a peer cannot be reached.
  pairing(core::scope& tasks, int rank, int size, link_kind preference, const core::logger& log);

  /// Starts listening, on `address` only. Returns what other ranks need in order to call.
  std::string listen(const asio::ip::address& address);

  /// `addresses` are what each rank's `listen` returned. Callers must know `meeting`.
  asio::awaitable<connections> link_all(std::vector<std::string> addresses, std::uint64_t meeting);

  /// The peers that it has no link to yet.
  std::vector<int> unlinked() const;

 private:
  shm_party party() const noexcept;
  asio::awaitable<void> call(int peer, std::string address);
  asio::awaitable<void> accept_tcp();
  asio::awaitable<void> accept_unix();
  asio::awaitable<void> answer_tcp(core::tcp::socket socket);
  asio::awaitable<void> answer_unix(unix_socket socket);
  bool claim(std::int64_t peer, bool shared);

  core::scope& tasks_;
  const int rank_;
  const link_kind preference_;
  const core::logger log_;
  core::notifier all_linked_;

  std::optional<core::tcp::acceptor> tcp_listener_;
  std::optional<unix_acceptor> unix_listener_;
  std::uint64_t meeting_ = 0;
  std::vector<bool> linked_;
  int remaining_;
  connections made_;
};

}  // namespace convene::link
