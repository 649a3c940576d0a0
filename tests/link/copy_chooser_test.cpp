#include "link/copy_chooser.hpp"

#include <catch2/catch_test_macros.hpp>

namespace convene::test {
namespace {

using namespace std::chrono_literals;

/// Times each message as the link would, on a machine whose costs the test sets.
struct timed_link {
  /// Returns how many of `count` messages were read in the sender's memory.
  int send(int count, std::chrono::nanoseconds read_time, std::chrono::nanoseconds write_time) {
    int reads = 0;
    for (int i = 0; i < count; ++i) {
      const bool is_read = chooser.prefers_read(reading.get(), writing.get());
      is_read ? reading.add(65536, read_time) : writing.add(65536, write_time);
      reads += is_read ? 1 : 0;
    }
    return reads;
  }

  link::copy_chooser chooser;
  link::copy_cost reading;
  link::copy_cost writing;
};

TEST_CASE("large messages take the faster copy, and follow a change in which that is") {
  timed_link link;
  CHECK(link.send(1, 6us, 1us) == 1);
  CHECK(link.send(1000, 6us, 1us) < 12);
  link.send(256, 1us, 1us);
  CHECK(link.send(1000, 1us, 1us) > 990);
  link.send(256, 1us, 100ns);
  CHECK(link.send(1000, 1us, 100ns) < 10);
}

TEST_CASE("one preempted copy does not change the choice") {
  timed_link link;
  link.send(100, 6us, 1us);
  link.writing.add(65536, 4ms);
  CHECK(link.send(10, 6us, 1us) == 0);
}

}  // namespace
}  // namespace convene::test
