#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <thread>

#include <catch2/catch_test_macros.hpp>

#include "link/process_memory.hpp"
#include "link/segment.hpp"
#include "link/window_reaper.hpp"
#include "support/oracle.hpp"

namespace convene::test {
namespace {

constexpr std::size_t block = std::size_t{1} << 20;

std::span<std::byte> bytes_of(const std::shared_ptr<void>& memory, std::size_t size = block) {
  return {static_cast<std::byte*>(memory.get()), size};
}

link::arena_window window_on(const link::arena& memory) {
  return link::arena_window(core::descriptor(dup(memory.descriptor())));
}

TEST_CASE("an arena joins what is freed, in any order, and gives it out again as zeros") {
  const auto memory = std::make_shared<link::arena>();
  std::array<std::size_t, 3> order{0, 1, 2};
  do {
    std::array blocks{memory->allocate(block), memory->allocate(block), memory->allocate(block)};
    const auto last = memory->allocate(block);
    for (const std::size_t i : order) {
      std::memset(blocks.at(i).get(), 1, block);
      blocks.at(i).reset();
    }
    const auto whole = memory->allocate(3 * block);
    CHECK(memory->offset_of(bytes_of(whole, 3 * block)) == 0U);
    CHECK(std::ranges::count(bytes_of(whole, 3 * block), std::byte{0}) == 3 * block);
  } while (std::ranges::next_permutation(order).found);
}

TEST_CASE("an arena knows only its own blocks, and leaves the tiny and the huge to others") {
  const auto memory = std::make_shared<link::arena>();
  const auto first = memory->allocate(block);
  const auto second = memory->allocate(block);
  CHECK(memory->offset_of(bytes_of(second).subspan(5)) == block + 5);
  CHECK_FALSE(memory->offset_of(bytes_of(second, block + 1)));
  CHECK_FALSE(memory->offset_of(random_bytes(block, 1)));
  CHECK(memory->allocate(link::arena::smallest_block - 1) == nullptr);
  CHECK(memory->allocate(std::size_t{1} << 62) == nullptr);
}

TEST_CASE("a window's views outlast its growing, and end with the file") {
  const auto memory = std::make_shared<link::arena>();
  link::arena_window window = window_on(*memory);
  const auto data = memory->allocate(40 * block);
  bytes_of(data, 40 * block).front() = std::byte{1};
  bytes_of(data, 40 * block).back() = std::byte{2};
  const std::byte* first = window.view(0, 1);
  CHECK(*window.view(40 * block - 1, 1) == std::byte{2});
  CHECK(*first == std::byte{1});
  const std::size_t size = link::sealed_size(core::descriptor(dup(memory->descriptor())));
  CHECK(window.view(size, 1) == nullptr);
  CHECK(window.view(1, SIZE_MAX) == nullptr);
}

TEST_CASE("a window that is mapped late shows only the file that it was made for") {
  const auto memory = std::make_shared<link::arena>();
  const auto other = std::make_shared<link::arena>();
  const core::descriptor file(dup(memory->descriptor()));
  link::arena_window window(file, "/proc/self/fd/" + std::to_string(file.get()));
  CHECK_FALSE(window.is_mapped());
  REQUIRE(dup2(other->descriptor(), file.get()) >= 0);
  CHECK(window.view(0, 1) == nullptr);
  REQUIRE(dup2(memory->descriptor(), file.get()) >= 0);
  CHECK(window.view(0, 1) != nullptr);
}

TEST_CASE("a forked child neither frees nor takes its parent's blocks") {
  const auto memory = std::make_shared<link::arena>();
  auto data = memory->allocate(block);
  bytes_of(data).front() = std::byte{7};
  const pid_t child = fork();
  if (child == 0) {
    data.reset();
    _exit(memory->allocate(block) == nullptr ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
  CHECK(bytes_of(data).front() == std::byte{7});
}

TEST_CASE("a block that a forked child holds is freed only when the child has gone") {
  const auto memory = std::make_shared<link::arena>();
  auto data = memory->allocate(block);
  std::memset(data.get(), 7, block);
  std::array<int, 2> go{};
  REQUIRE(pipe(go.data()) == 0);
  const pid_t child = fork();
  if (child == 0) {
    char byte = 0;
    const bool told = read(go[0], &byte, 1) == 1;
    _exit(told && std::cmp_equal(std::ranges::count(bytes_of(data), std::byte{7}), block) ? 0 : 1);
  }
  data.reset();
  const auto next = memory->allocate(block);
  std::memset(next.get(), 8, block);
  CHECK(write(go[1], "x", 1) == 1);
  int status = -1;
  waitpid(child, &status, 0);
  for (const int end : go) close(end);
  CHECK(status == 0);

  const auto again = memory->allocate(block);
  CHECK(memory->offset_of(bytes_of(again)) == 0U);
  CHECK(std::cmp_equal(std::ranges::count(bytes_of(again), std::byte{0}), block));
}

TEST_CASE("the window on a peer that has gone is closed with no help from the loop") {
  const auto memory = std::make_shared<link::arena>();
  const auto data = memory->allocate(block);
  bytes_of(data).front() = std::byte{7};
  const auto window =
      std::make_shared<link::arena_window>(core::descriptor(dup(memory->descriptor())));
  const std::byte* view = window->view(0, block);
  std::array<int, 2> ends{};
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  const core::descriptor ours(ends[0]);
  const link::window_reaper reaper({{window, ours.get(), -1}});
  CHECK((window->is_open() && *view == std::byte{7}));
  close(ends[1]);
  for (int tries = 0; window->is_open(); ++tries) {
    REQUIRE(tries < 60000);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  CHECK(window->view(0, block) == nullptr);
}

struct two_ends {
  link::region_table there{};
  link::region_table back{};
  std::shared_ptr<link::arena> memory = std::make_shared<link::arena>();
  link::arena_window window = window_on(*memory);
  link::process_memory sender{there, back, *memory, window, 0};
  link::process_memory receiver{back, there, *memory, window, getpid()};
};

TEST_CASE("an exposed region is either cancelled or released") {
  two_ends ends;
  const auto data = ends.memory->allocate(block);
  REQUIRE(ends.sender.expose(1, bytes_of(data), true));
  CHECK_FALSE(ends.sender.expose(1 + ends.there.entries.size(), bytes_of(data), true));
  CHECK(ends.receiver.find(1, block).value_or(link::remote_memory::region()).view != nullptr);
  CHECK(ends.sender.cancel(1));
  CHECK_FALSE(ends.receiver.find(1, block));
  CHECK_FALSE(ends.receiver.release(1));
  REQUIRE(ends.sender.expose(2, bytes_of(data), true));
  CHECK(ends.receiver.release(2));
  CHECK_FALSE(ends.sender.cancel(2));
}

TEST_CASE("a region that was being read when its window closed is not believed") {
  two_ends ends;
  const auto data = ends.memory->allocate(block);
  bytes_of(data).front() = std::byte{7};
  REQUIRE(ends.sender.expose(1, bytes_of(data), true));
  const std::byte* view = ends.receiver.find(1, block).value_or(link::remote_memory::region()).view;
  ends.window.close();
  CHECK((view != nullptr && *view == std::byte{0}));
  CHECK_FALSE(ends.receiver.release(1));
}

/// ThreadSanitizer must not take this for a race, since the reader discards what it has read.
TEST_CASE("a view may be read while another thread closes its window") {
  link::arena memory;
  link::arena_window window = window_on(memory);
  const std::byte* view = window.view(0, block);
  REQUIRE(view != nullptr);
  bytes got(block, std::byte{1});
  const std::jthread closer([&] { window.close(); });
  std::memcpy(got.data(), view, block);
  CHECK((got == bytes(block)));
}

TEST_CASE("a process that is not the sender any more is not believed, or asked again") {
  two_ends ends;
  const bytes data = random_bytes(block, 1);
  bytes got(block);
  CHECK_FALSE(ends.sender.expose(1, data, true));
  REQUIRE(ends.sender.expose(1, data, false));
  const std::uint64_t address =
      ends.receiver.find(1, block).value_or(link::remote_memory::region()).address;
  if (!ends.receiver.read(address, got)) SKIP("process_vm_readv is refused here");
  CHECK((got == data));
  ++ends.there.canary;
  CHECK_FALSE(ends.receiver.read(address, got));
  CHECK_FALSE(ends.sender.expose(2, data, false));
}

}  // namespace
}  // namespace convene::test
