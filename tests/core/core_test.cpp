#include <algorithm>
#include <limits>
#include <thread>

#include <catch2/catch_test_macros.hpp>

#include <convene/duration.hpp>
#include <convene/error.hpp>

#include "core/clock.hpp"
#include "core/codec.hpp"
#include "core/combining_lock.hpp"
#include "core/environment.hpp"
#include "core/failure.hpp"
#include "core/list.hpp"
#include "core/pool.hpp"

namespace convene::test {
namespace {

using namespace std::chrono_literals;

static_assert(sizeof(error) == sizeof(void*));
static_assert(asio::is_disposition_v<error>);

TEST_CASE("an empty error says nothing") {
  for (const error& e : {error(), error(std::error_code(), "ignored")}) {
    CHECK_FALSE(e);
    CHECK_FALSE(e.code());
    CHECK(e.message().empty());
    CHECK(e.ranks().empty());
    CHECK_FALSE(asio::to_exception_ptr(e));
  }
}

TEST_CASE("an error keeps its code, message and ranks through copies and exceptions") {
  error original(errc::peer_lost, "rank 3 {was} lost", {3});
  const exception thrown(original);
  original = error();
  CHECK(thrown.code() == errc::peer_lost);
  CHECK(std::string(thrown.what()) == "rank 3 {was} lost");
  CHECK(thrown.error().ranks().front() == 3);
  CHECK(core::to_error(std::make_exception_ptr(thrown)).message() == "rank 3 {was} lost");
  CHECK(error(errc::timed_out).message() == "timed out");
  CHECK(error(errc::timed_out).code() == std::errc::timed_out);
}

TEST_CASE("ranks and durations are named briefly") {
  CHECK(core::name_ranks(std::array{3}) == "rank 3");
  CHECK(core::name_ranks(std::array{1, 2, 4, 5, 6, 7, 9}) == "ranks 1, 2, 4-7, 9");
  CHECK(core::name_duration(1500ms) == "1.5 s");
  CHECK(core::name_duration(250us) == "0.25 ms");
}

TEST_CASE("a deadline saturates") {
  CHECK(core::after(core::clock::now(), std::chrono::nanoseconds::max()) == core::never);
  CHECK(core::after(core::time_point(1s), 2s) == core::time_point(3s));
}

TEST_CASE("any duration converts without overflow") {
  using namespace std::chrono;
  constexpr double infinity = std::numeric_limits<double>::infinity();
  for (const saturating_duration length : std::initializer_list<saturating_duration>{
           seconds::max(), milliseconds::max(), hours::max(), years(300), duration<double>::max(),
           duration<double>(infinity), duration<std::uint64_t, std::nano>::max()}) {
    CHECK(length == forever);
  }
  CHECK(saturating_duration(seconds::min()) < 0s);
  CHECK(saturating_duration(years(290)) == years(290));
  CHECK(saturating_duration(duration<double>(1.5)) == 1500ms);
  CHECK(saturating_duration(duration<int, std::pico>(2500)) == 2ns);
  CHECK(saturating_duration(duration<double>(std::numeric_limits<double>::quiet_NaN())) == 0s);
}

TEST_CASE("durations are read as people write them") {
  for (const auto& [text, length] :
       std::initializer_list<std::pair<const char*, std::chrono::nanoseconds>>{
           {"30", 30s},
           {"30s", 30s},
           {"0.5", 500ms},
           {"1.5 min", 90s},
           {"250MS", 250ms},
           {"50us", 50us},
           {"50µs", 50us},
           {"1h30m", 90min},
           {"2 hours", 2h},
           {"10 secs", 10s},
           {"Forever", forever},
           {"1e30d", forever}}) {
    CAPTURE(text);
    CHECK(core::parse_duration(text) == length);
  }
  for (const char* text : {"", "s", "-1s", "soon", "nan", "5 parsecs", "1h30", "1,5s"}) {
    CAPTURE(text);
    CHECK_FALSE(core::parse_duration(text));
  }
}

TEST_CASE("a sweep visits what was there when it began, and is still there") {
  struct member : core::hook<void> {};
  std::array<member, 4> members;
  core::sweep_list<member, void> list;
  for (member& each : std::span(members).first(3)) list.push_back(each);
  list.begin_sweep();
  CHECK(list.next() == members.data());
  core::unlink<void>(members[1]);
  list.push_back(members[3]);
  CHECK(list.next() == &members[2]);
  CHECK(list.next() == nullptr);
  int left = 0;
  list.for_each([&](const member&) { ++left; });
  CHECK(left == 3);
}

TEST_CASE("an encoded error is bounded, and decodes only when whole") {
  const std::vector<int> ranks(1024, 1023);
  const std::string bytes =
      core::encoder().put(error(errc::mismatch, std::string(9000, 'x'), ranks)).bytes();
  CHECK(bytes.size() <= core::encoder::max_error_bytes);
  const error decoded = core::decoder(bytes).get_error();
  CHECK(decoded == errc::mismatch);
  CHECK(std::ranges::equal(decoded.ranks(), ranks));
  for (std::size_t size = 0; size < bytes.size(); size += 7) {
    REQUIRE_FALSE(core::decoder(std::string_view(bytes).substr(0, size)).get_error());
  }
}

TEST_CASE("a pool's blocks are aligned and distinct") {
  core::pool pool;
  for (const std::size_t size : {1U, 64U, 65U, 4096U, 5U << 20U}) {
    const core::pooled_array<char> a(pool, size);
    const core::pooled_array<char> b(pool, size);
    std::ranges::fill(a, 'a');
    std::ranges::fill(b, 'b');
    CHECK(reinterpret_cast<std::uintptr_t>(a.data()) % 64 == 0);
    CHECK(std::ranges::count(a, 'a') == std::ssize(a));
  }
}

TEST_CASE("a combining lock runs all work, each thread's in order") {
  constexpr int rounds = 20000;
  core::combining_lock lock;
  std::array<int, 4> done{};
  int out_of_order = 0;
  const auto submit_all = [&](int& count) {
    for (int i = 0; i < rounds; ++i) {
      const auto work = [&, i] { out_of_order += count++ == i ? 0 : 1; };
      if (lock.try_lock()) {
        work();
        if (i % 100 == 0) std::this_thread::yield();  // Others find it taken.
      } else if (!lock.defer(work)) {
        continue;
      }
      while (!lock.try_unlock()) lock.run_deferred();
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(done.size());
    for (int& count : done) threads.emplace_back(submit_all, std::ref(count));
  }
  CHECK(out_of_order == 0);
  CHECK(done == std::array{rounds, rounds, rounds, rounds});
}

}  // namespace
}  // namespace convene::test
