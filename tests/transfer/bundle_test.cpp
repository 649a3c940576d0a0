// Bundles, intakes and empty handles as values.

#include <algorithm>

#include <catch2/catch_test_macros.hpp>

#include <convene/channel.hpp>
#include <convene/object_store.hpp>
#include <convene/transfer.hpp>

#include "support/loop.hpp"

namespace convene::test {
namespace {

#define CHECK_REJECTED(code, ...) \
  CHECK(rejection_of([&] { static_cast<void>(__VA_ARGS__); }) == errc::code)

template <class Call>
error rejection_of(const Call& call) try {
  call();
  return {};
} catch (const exception& e) {
  return e.error();
}

/// It only claims to have the memory.
tensor claimed(void* data, std::size_t size, device where = {}) {
  return {tensor_view(data, dtype::uint8, shape(size), where), nullptr};
}

TEST_CASE("a bundle keeps its order, and a copy shares only what was there") {
  const tensor matrix(dtype::float32, shape(2, 3));
  bundle first;
  CHECK((first.empty() && first.size_bytes() == 0 && first.metadata().empty()));
  CHECK((first.sender() == -1 && first.tensors().empty() && !first.manifest().on_gpu()));
  first.add("z", matrix).add("", tensor(dtype::int64, shape())).set_metadata("one");
  const manifest described = first.manifest();
  bundle second = first;
  second.add("a", tensor()).set_metadata({"t\0o", 3});
  first.add("b", matrix);

  CHECK((first.size() == 3 && first.size_bytes() == 56 && first.metadata() == "one"));
  CHECK((first.name(0) == "z" && first.name(2) == "b" && !first.contains("a")));
  CHECK((second.name(2) == "a" && !second.contains("b") && second.metadata().size() == 3));
  CHECK((second.at("z").data() == matrix.data() && second.at(0).data() == matrix.data()));
  CHECK((described.size() == 2 && described.find("") == 1 && !described.find("b")));
  CHECK(described.at("z") == manifest::entry{"z", dtype::float32, shape(2, 3)});
  CHECK_REJECTED(invalid_argument, first.at(3));
  CHECK_REJECTED(invalid_argument, first.at("a"));
  CHECK_REJECTED(invalid_argument, first.name(3));
  CHECK_REJECTED(invalid_argument, described.at("b"));

  // One that was moved from is empty, and can be used again.
  const bundle taken = std::move(first);
  // NOLINTNEXTLINE(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
  CHECK((first.metadata().empty() && first.add("z", matrix).size() == 1 && taken.size() == 3));
}

TEST_CASE("a bundle that rejects a tensor stays as it was") {
  std::byte memory{};
  bundle value;
  value.add("x", claimed(&memory, 1)).set_metadata("kept");
  CHECK_REJECTED(invalid_argument, value.add("x", tensor()));
  CHECK_REJECTED(invalid_argument, value.add("y", claimed(nullptr, 1)));
  CHECK_REJECTED(invalid_argument, value.add("y", claimed(&memory, 1, device::cuda(0))));
  CHECK_REJECTED(limit_exceeded, value.add(std::string(manifest::max_name_bytes + 1, 'y'), {}));
  CHECK_REJECTED(limit_exceeded,
                 value.set_metadata(std::string(manifest::max_metadata_bytes + 1, 0)));
  CHECK((value.size() == 1 && value.manifest().size() == 1 && value.size_bytes() == 1));
  CHECK((!value.contains("y") && value.metadata() == "kept"));

  for (const char* name : {"a", "b", "c", "d", "f", "g", "h", "i"})
    value.add(name, claimed(&memory, shape::max_elements));
  CHECK_REJECTED(limit_exceeded, value.add("e", claimed(&memory, 8)));
  CHECK(value.add("e", claimed(&memory, 7)).size_bytes() == manifest::max_data_bytes);
}

TEST_CASE("the entries of a bundle are limited as they travel") {
  constexpr std::size_t entry_bytes = 4096;
  const auto name = [](std::size_t i) {
    std::string text = std::to_string(i);
    return text.append(entry_bytes - 4 - 8 - text.size(), '.');
  };
  bundle value;
  while (value.size() < manifest::max_entries_bytes / entry_bytes)
    value.add(name(value.size()), {});
  CHECK_REJECTED(limit_exceeded, value.add("", {}));
  CHECK(value.manifest().find(name(12345)) == 12345);
}

TEST_CASE("targets may touch, but not overlap") {
  std::array<std::byte, 8> memory{};
  bundle targets;
  targets.add("back", claimed(&memory[4], 4)).add("none", claimed(&memory[2], 0));
  CHECK_NOTHROW(intake::into(bundle(targets).add("front", claimed(memory.data(), 4))));
  CHECK_NOTHROW(intake::into(bundle(targets).add("tied", claimed(&memory[4], 4))));
  CHECK_REJECTED(invalid_argument,
                 intake::into(bundle(targets).add("part", claimed(&memory[4], 3))));
  CHECK_REJECTED(invalid_argument, intake::into(targets.add("front", claimed(memory.data(), 5))));
}

TEST_CASE_METHOD(two_ranks, "an intake and a call keep what they were given") {
  bundle value;
  value.add("x", tensor(dtype::int32, shape(2))).add("y", tensor(dtype::int32, shape(1)));
  const intake all = intake::allocated();
  const intake part = all.only("y");
  const intake capped = part.max_bytes(3);
  std::vector<std::size_t> sizes;
  for (const intake& terms : {all, part, capped}) {
    send_bundle(world[0], value, 1, [](const error&) {});
    recv_bundle(world[1], 0, terms,
                [&](const error&, const bundle& got) { sizes.push_back(got.size()); });
  }
  value.add("late", {});
  run();
  std::ranges::sort(sizes);
  CHECK(sizes == std::vector<std::size_t>{0, 1, 2});
}

TEST_CASE_METHOD(two_ranks, "a channel checks its arguments") {
  for (const std::vector<int>& readers : {std::vector<int>(), {1, 1}, {2}, {0, -1}})
    CHECK_REJECTED(invalid_argument, channel(world[0], 0, 0, readers));
  for (const int writer : {-1, 2})
    CHECK_REJECTED(invalid_argument, channel(world[0], 0, writer, {1}));
  for (const std::size_t capacity : {std::size_t{0}, channel_options::max_capacity + 1})
    CHECK_REJECTED(invalid_argument, channel(world[0], 0, 0, {1}, {.capacity = capacity}));
  CHECK_REJECTED(invalid_argument, channel(communicator(), 0, 0, {0}));

  // Those were not counted.
  const channel writer(world[0], 0, 0, {1}, {.capacity = channel_options::max_capacity});
  const channel reader(world[1], 0, 0, {1});
  std::optional<error> outcome;
  writer.write({}, [](const error&) {});
  reader.read({.timeout = 10s}, [&](const error& e, const bundle&) { outcome = e; });
  run();
  CHECK(succeeded(outcome));
}

TEST_CASE("empty handles of the transfer layer throw") {
  CHECK((!offer() && !channel() && !object_store() && !object_ref() && offer().sender() == -1));
  CHECK_REJECTED(invalid_argument, send_bundle(communicator(), {}, 0));
  CHECK_REJECTED(invalid_argument, offer().accept());
  CHECK_REJECTED(invalid_argument, channel().write({}));
  CHECK_REJECTED(invalid_argument, channel().read());
  CHECK_REJECTED(invalid_argument, object_store(communicator()));
  CHECK_REJECTED(invalid_argument, object_store().put({}));
  CHECK_REJECTED(invalid_argument, object_store().erase({}));
  CHECK_REJECTED(invalid_argument, object_store().get({}));
  CHECK_NOTHROW(offer().decline());
  CHECK_NOTHROW(channel().close());
}

}  // namespace
}  // namespace convene::test
