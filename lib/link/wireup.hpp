#pragma once

#include <optional>
#include <string>
#include <vector>

#include "link/peer_address.hpp"
#include "link/shm_handshake.hpp"
#include "link/tcp.hpp"
#include "net/acceptor.hpp"
#include "net/secure_stream.hpp"

namespace convene::link {

/// The result of the wire-up, from which `connect` makes the rank's transports.
struct connections {
  std::vector<tcp_connection> tcp;
  std::vector<shm_connection> shm;
  core::descriptor doorbell;
  std::shared_ptr<arena> own_memory;
  std::optional<net::keepalives> keepalives;
};

struct wireup_settings {
  int rank = 0;
  int size = 1;
  link_kind preference = link_kind::automatic;
  bool encrypts = true;
  std::chrono::nanoseconds liveness{};
  bool single_copy = true;
  /// Connect to only a few peers at a time. That takes longer, but delays a busy loop less.
  bool is_paced = false;
};

/// Links one rank to all the others during `connect`, on the strand of its `tasks`. Of each pair
/// the higher rank connects to the lower, by shared memory if both allow it. Failing that, it makes
/// two TCP connections: the keepalive connection, and then the one for frames.
class wireup {
 public:
  /// The wire-up spawns its coroutines in `tasks`, and ends that scope if a peer cannot be reached.
  wireup(core::scope& tasks, wireup_settings settings, core::logger log);

  /// Starts listening, on `address` only. Returns the encoded `peer_address` for the other ranks.
  std::string listen(const asio::ip::address& address);

  /// Returns once every peer is linked. `addresses` are what each rank's `listen` returned, in
  /// which an unspecified host stands for `store_host`. Peers must prove the bootstrap's
  /// `credentials`, whose audience is ignored.
  asio::awaitable<connections> link_all(std::vector<std::string> addresses,
                                        net::credentials credentials, asio::ip::address store_host);

  /// The peers that this rank has no link to yet.
  std::vector<int> unlinked() const;

 private:
  shm_party party() const noexcept;
  net::credentials credentials_for(int listener, std::string_view kind) const;
  asio::awaitable<void> connect_to_remaining();
  asio::awaitable<void> connect_to(int peer, peer_address where);
  asio::awaitable<bool> connect_shm(int peer, std::string name);
  asio::awaitable<void> connect_tcp(int peer, net::tcp::endpoint endpoint, net::purpose use);
  asio::awaitable<void> accept_from_tcp(net::acceptor::pending_connection& pending);
  asio::awaitable<void> accept_from_shm(net::acceptor::pending_connection& pending);
  asio::awaitable<void> take_tcp(int peer, net::purpose use, net::secure_stream connection);
  bool awaits(std::uint64_t peer) const noexcept;
  void note_link(int peer, std::string_view means);

  core::scope& tasks_;
  const wireup_settings settings_;
  const core::logger log_;
  core::notifier all_linked_;

  std::optional<net::acceptor> tcp_acceptor_;
  std::optional<net::acceptor> shm_acceptor_;
  net::credentials credentials_;
  std::vector<peer_address> uncalled_;  // By rank: the peers that this rank has yet to connect to.
  std::vector<bool> linked_;
  int remaining_;
  connections made_;
};

}  // namespace convene::link
