#include "bootstrap/store.hpp"

#include <map>

#include <asio/co_spawn.hpp>
#include <asio/io_context.hpp>
#include <asio/use_future.hpp>
#include <catch2/catch_test_macros.hpp>

#include "bootstrap/participant.hpp"

namespace convene::test {
namespace {

using namespace std::chrono_literals;
using values = std::map<std::string, std::string, std::less<>>;

/// A store with no socket, as a framework's own would be. Its first `connect` fails.
class memory_store final : public bootstrap::store {
 public:
  explicit memory_store(values& shared) : values_(shared) {}

  asio::awaitable<std::unique_ptr<connection>> connect() override {
    if (!std::exchange(has_failed_, true)) throw std::system_error(asio::error::connection_refused);
    co_return std::make_unique<view>(values_);
  }

  std::string where() const override { return "the test's memory"; }

 private:
  struct view final : connection {
    explicit view(values& shared) : all(shared) {}

    asio::awaitable<void> set(std::string_view key, std::string_view value) override {
      all[std::string(key)] = value;
      co_return;
    }
    asio::awaitable<std::string> get(std::string_view key) override {
      while (!all.contains(key)) co_await core::sleep_for(1ms);
      co_return all.find(key)->second;
    }
    asio::awaitable<std::string> peek(std::string_view key) override {
      co_return all.contains(key) ? all.find(key)->second : std::string();
    }
    asio::awaitable<bool> compare_set(std::string_view key, std::string_view expected,
                                      std::string_view desired) override {
      std::string& value = all[std::string(key)];
      if (value == expected) value = desired;
      co_return value == desired;
    }
    void close() override {}

    values& all;
  };

  values& values_;
  bool has_failed_ = false;
};

class rank_in_bootstrap {
 public:
  rank_in_bootstrap(asio::io_context& io, values& shared, int rank, int size)
      : tasks_(io.get_executor()),
        store_(shared),
        self_(tasks_, store_, settings(), {.rank = rank, .size = size, .terms = {}, .address = {}},
              [rank](const asio::ip::address&) { return fmt::format("address {}", rank); }, {}) {
    tasks_.spawn(form(rank));
    outcome = asio::co_spawn(io, tasks_.join(), asio::use_future);
  }

  std::future<error> outcome;
  std::vector<std::string> addresses;
  std::vector<int> hosts;

 private:
  static bootstrap::settings settings() {
    bootstrap::settings made;
    made.secret = "a secret of the test's";
    made.liveness = 10s;
    return made;
  }

  asio::awaitable<void> form(int rank) {
    addresses = co_await self_.gather();
    hosts = co_await self_.conclude(rank);
    tasks_.end();
  }

  core::scope tasks_;
  memory_store store_;
  bootstrap::participant self_;
};

TEST_CASE("ranks meet through any store, also where an earlier group has left its key") {
  values shared;
  for (int group = 0; group < 2; ++group) {
    asio::io_context io;
    std::list<rank_in_bootstrap> ranks;
    for (const int rank : {2, 0, 1}) ranks.emplace_back(io, shared, rank, 3);
    io.run();
    for (rank_in_bootstrap& rank : ranks) {
      CHECK_FALSE(rank.outcome.get());
      CHECK(rank.addresses == std::vector<std::string>{"address 0", "address 1", "address 2"});
      CHECK(rank.hosts == std::vector{0, 1, 2});
    }
    CHECK(shared.size() == 1);
  }
}

}  // namespace
}  // namespace convene::test
