#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <thread>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "link/frame_reader.hpp"
#include "link/ring.hpp"
#include "link/segment.hpp"
#include "link/tcp.hpp"
#include "link/tls_stream.hpp"
#include "support/oracle.hpp"
#include "support/tls_pair.hpp"

namespace convene::test {
namespace {

link::frame_head head_of(std::size_t length) { return {static_cast<std::uint32_t>(length), {}}; }

TEST_CASE("a ring carries frames of every length between threads, round and round") {
  constexpr std::size_t capacity = 4096;
  constexpr std::uint64_t frames = 20000;
  const auto length_of = [](std::uint64_t i) {
    return mix(i) % (i / 1000 % 2 == 0 ? 12 : capacity / 2 + 1);
  };
  const link::segment memory(link::segment::create(capacity), capacity);

  const std::jthread writer([&] {
    link::ring_writer out(memory.ring_memory(true), capacity);
    for (std::uint64_t i = 0; i < frames; ++i) {
      while (!out.has_room(length_of(i))) std::this_thread::yield();
      const link::frame_head head = head_of(length_of(i));
      out.push(&head, random_bytes(head.length, i));
    }
  });
  link::ring_reader in(memory.ring_memory(true), capacity);
  int wrong = 0;
  for (std::uint64_t i = 0; i < frames; ++i) {
    while (!in.has_frame()) std::this_thread::yield();
    const std::size_t length = in.head().length;
    wrong += bytes(in.payload(length), in.payload(length) + length) == random_bytes(length_of(i), i)
                 ? 0
                 : 1;
    in.pop(length);
  }
  CHECK(wrong == 0);
  CHECK_FALSE(in.has_frame());
}

TEST_CASE("only sealed memory of the right size is mapped") {
  const core::descriptor sealed = link::segment::create(4096);
  CHECK_THROWS_AS(link::segment(sealed, 8192), exception);
  const core::descriptor loose(memfd_create("test", 0));
  REQUIRE(ftruncate(loose.get(), lseek(sealed.get(), 0, SEEK_END)) == 0);
  CHECK_THROWS_AS(link::segment(loose, 4096), exception);
}

struct recorder : link::endpoint {
  std::size_t outgoing(int /*peer*/, std::span<link::frame> /*frames*/,
                       std::size_t /*bytes*/) override {
    return 0;
  }
  void buffered(int /*peer*/, std::size_t /*bytes*/) noexcept override {}
  void written(int /*peer*/, std::size_t /*bytes*/) override {}
  void disconnected(int /*peer*/, const core::disconnection& /*end*/) override {}
  std::byte* receive_buffer(int /*peer*/, const link::frame_head& /*head*/) override {
    return destination;
  }
  bool received(int /*peer*/, const link::frame_head& head, const std::byte* payload) override {
    payloads.emplace_back(payload, payload + head.length);
    return true;
  }

  /// Feeds `data` to the reader, in pieces of at most `most` bytes.
  bool feed(std::span<const std::byte> data, std::size_t most) {
    while (!data.empty()) {
      const iovec target = reader.prepare().front();
      const std::size_t size = std::min({data.size(), most, target.iov_len});
      std::memcpy(target.iov_base, data.data(), size);
      data = data.subspan(size);
      if (!reader.commit(size)) return false;
    }
    return true;
  }

  bool feed_head(std::size_t length, std::size_t most) {
    const link::frame_head head = head_of(length);
    return feed(std::as_bytes(std::span(&head, 1)), most);
  }

  link::frame_reader reader{*this, 0, 100000};
  std::byte* destination = nullptr;
  std::vector<bytes> payloads;
};

TEST_CASE("a frame reader finds the frames however the stream is split") {
  const std::vector sent{bytes(), random_bytes(1, 1), random_bytes(100000, 2), random_bytes(47, 3)};
  for (const std::size_t most : {1U, 47U, 5000U, 200000U}) {
    recorder r;
    for (const bytes& payload : sent)
      REQUIRE((r.feed_head(payload.size(), most) && r.feed(payload, most)));
    CHECK(r.payloads == sent);
  }
}

TEST_CASE("a frame reader rejects an overlong frame before reading it") {
  recorder r;
  CHECK_FALSE(r.feed_head(100001, 100));
}

TEST_CASE("a frame reader stops writing to a buffer that is no longer wanted") {
  const bytes payload(1000, std::byte{1});
  bytes target(payload.size());
  recorder r;
  r.destination = target.data();
  REQUIRE((r.feed_head(payload.size(), 100) && r.feed(std::span(payload).first(400), 100)));
  r.destination = nullptr;
  REQUIRE(r.feed(std::span(payload).subspan(400), 100));
  CHECK(std::ranges::count(target, std::byte{1}) == 400);
  REQUIRE((r.feed_head(payload.size(), 100) && r.feed(payload, 100)));
  CHECK(r.payloads.back() == payload);
}

/// Always has a large frame for every peer.
struct firehose final : recorder {
  std::size_t outgoing(int /*peer*/, std::span<link::frame> frames,
                       std::size_t /*bytes*/) override {
    frames[0] = {{}, {payload.data(), payload.size()}};
    return 1;
  }

  bytes payload = bytes(256 << 10);
};

TEST_CASE("TLS writes no last frame within another") {
  tls_pair ends;
  firehose source;
  link::tls_stream stream(source, 0, std::move(ends.client));
  const bool ends_with_batch = GENERATE(false, true);
  if (ends_with_batch) source.payload.resize(1000);
  const std::size_t batch = stream.prepare_write().front().iov_len;
  CHECK(stream.prepare_last({}).empty());
  stream.commit_write(batch);
  CHECK(stream.prepare_last({}).empty() != ends_with_batch);
}

TEST_CASE("TCP does not sleep while a peer has yet to get its turn to be written to") {
  std::vector<link::tcp_connection> connections;
  std::vector<core::descriptor> far_ends;
  firehose source;
  for (int peer = 0; peer < 3; ++peer) {
    std::array<int, 2> ends{};
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
    connections.push_back({peer, core::descriptor(ends[0])});
    far_ends.emplace_back(ends[1]);
    while (peer < 2 &&
           send(ends[0], source.payload.data(), source.payload.size(), MSG_DONTWAIT) > 0)
      continue;
  }
  const auto transport =
      link::make_tcp_transport(source, std::move(connections),
                               net::keepalives(std::chrono::seconds(10)), io_kind::epoll, {});
  for (int peer = 0; peer < 3; ++peer) transport->want_write(peer);
  REQUIRE_FALSE(transport->write());
  CHECK_FALSE(transport->prepare_to_sleep());
  CHECK(transport->write());
}

}  // namespace
}  // namespace convene::test
