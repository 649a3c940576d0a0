#pragma once

// Two ranks in this process, on any kind of link.

#include <thread>

#include <catch2/generators/catch_generators.hpp>

#include <convene/convene.hpp>

namespace convene::test {

enum class linked { in_process, by_shm, by_epoll, by_uring };

/// A loopback port that is ours to listen on while the socket lives.
inline asio::ip::tcp::socket reserve_port(asio::io_context& io) {
  asio::ip::tcp::socket socket(io, asio::ip::tcp::v4());
  socket.set_option(asio::socket_base::reuse_address(true));
  socket.bind({asio::ip::address_v4::loopback(), 0});
  return socket;
}

inline config settings_for(int rank, int size, const asio::ip::tcp::socket& reservation,
                           config settings = {}) {
  settings.rank = rank;
  settings.size = size;
  settings.port = reservation.local_endpoint().port();
  return settings;
}

/// Two ranks on one loop.
inline std::vector<communicator> make_pair_of_ranks(asio::io_context& io, linked how,
                                                    config settings = {}) {
  if (how == linked::in_process) return local_world(io.get_executor(), 2, settings);
  if (how != linked::by_shm) settings.link = link_kind::tcp;
  settings.io = how == linked::by_uring ? io_kind::uring : io_kind::epoll;
  const auto reservation = reserve_port(io);
  auto first =
      connect(io.get_executor(), settings_for(0, 2, reservation, settings), asio::use_future);
  auto second =
      connect(io.get_executor(), settings_for(1, 2, reservation, settings), asio::use_future);
  io.run();  // This returns, since an idle communicator leaves the executor no work.
  io.restart();
  return {first.get(), second.get()};
}

/// Two ranks, each on a loop of its own, so that a test can hold one back.
struct ranks_apart {
  explicit ranks_apart(const config& settings) {
    const auto reservation = reserve_port(loops[0]);
    const auto join = [&](std::size_t rank) {
      connect(loops[rank].get_executor(),
              settings_for(static_cast<int>(rank), 2, reservation, settings),
              [this, rank](const error&, const communicator& made) { world[rank] = made; });
      loops[rank].run();
      loops[rank].restart();
    };
    std::thread second(join, 1U);
    join(0);
    second.join();
  }

  std::array<asio::io_context, 2> loops;
  std::array<communicator, 2> world;
};

inline config with_either_link() {
  config settings;
  settings.link = GENERATE(link_kind::shm, link_kind::tcp);
  return settings;
}

inline linked every_link() {
  return GENERATE(linked::in_process, linked::by_shm, linked::by_epoll, linked::by_uring);
}

inline config with_every_algorithm() {
  config settings;
  settings.algorithm = GENERATE(algorithm_kind::direct, algorithm_kind::gloo);
  return settings;
}

}  // namespace convene::test
