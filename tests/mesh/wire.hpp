#pragma once

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#include "link/frame_reader.hpp"
#include "link/frame_writer.hpp"
#include "link/ring.hpp"

namespace convene::test {

inline std::uint64_t seeds_to_run() {
  const char* setting = std::getenv("SIMULATION_SEEDS");
  return setting != nullptr ? std::stoull(setting) : 1000;
}

class dice {
 public:
  explicit dice(std::uint64_t seed) : engine_(seed) {}

  std::size_t below(std::size_t bound) {
    if (bound == 0) throw std::logic_error("there is nothing to choose from");
    return engine_() % bound;
  }
  int rank(int size) { return static_cast<int>(below(static_cast<std::size_t>(size))); }
  bool one_in(std::size_t times) noexcept { return engine_() % times == 0; }

  /// Up to `most`, as often small as large.
  std::size_t amount(std::size_t most) {
    return below(std::max<std::size_t>(most >> below(10), 1) + 1);
  }

 private:
  std::mt19937_64 engine_;
};

/// Single copy within this process. At random, a region is in the arena, in other memory or not
/// exposed, and some reads fail.
class flaky_memory final : public link::remote_memory {
 public:
  flaky_memory(link::region_table& own_table, link::region_table& peer_table, dice& d) noexcept
      : remote_memory(own_table, peer_table), dice_(d) {}

  bool read(std::uint64_t address, std::span<std::byte> to) noexcept override {
    if (dice_.one_in(8)) return false;
    std::memcpy(to.data(), std::bit_cast<const void*>(address), to.size());
    return true;
  }

 private:
  std::optional<location> locate(std::span<const std::byte> data) noexcept override {
    if (data.empty() || dice_.one_in(2)) return std::nullopt;
    return location{std::bit_cast<std::uint64_t>(data.data()), dice_.one_in(2)};
  }

  const std::byte* view_of(std::uint64_t offset, std::size_t /*size*/) override {
    return dice_.one_in(8) ? nullptr : std::bit_cast<const std::byte*>(offset);
  }

  dice& dice_;
};

/// One direction of a simulated link. Each call moves a random amount, and returns whether any.
class wire {
 public:
  static constexpr std::size_t max_payload = 2048;

  /// A byte stream, as over TCP; or else a real ring.
  wire(link::endpoint& sender, int from, link::endpoint& receiver, int to, bool is_ring)
      : sender_(sender),
        receiver_(receiver),
        from_(from),
        to_(to),
        reader_(receiver, from, max_payload) {
    if (is_ring) memory_ = std::make_unique<ring_memory>();
  }

  /// Call on one direction with the other. Returns the sender's rings, if they are rings.
  link::ring_pair* pair_with(wire& back, dice& d) {
    if (!memory_) return nullptr;
    rings_ = std::make_unique<link::ring_pair>(
        link::ring_pair{{back.memory_->bytes.data(), capacity}, {memory_->bytes.data(), capacity}});
    back.in_ = &rings_->in;
    rings_->remote = &remote_.emplace(rings_->out.shared().remote, rings_->in.shared().remote, d);
    return rings_.get();
  }

  bool write(dice& d) {
    std::array<link::frame, 4> frames;
    if (!rings_ && (!buffered_.empty() || (buffers_ahead && d.one_in(4))))
      return write_buffered(d, frames);
    const std::size_t count = sender_.outgoing(to_, frames, 1 + d.amount(4000));
    std::size_t room = std::min(1 + d.amount(4000), capacity - stream_.size());
    std::size_t bytes = 0;
    for (const link::frame& f : std::span(frames).first(count)) {
      if (rings_) {
        if (!rings_->out.has_room(f.payload.size())) break;
        rings_->out.push(f);
        bytes += f.size();
        continue;
      }
      for (const iovec& part : writer_.prepare({&f, 1})) {
        const auto* const first = static_cast<const std::byte*>(part.iov_base);
        const std::size_t size = std::min(room, part.iov_len);
        stream_.insert(stream_.end(), first, first + size);
        room -= size;
        bytes += size;
      }
    }
    if (bytes > 0) sender_.written(to_, bytes);
    return bytes > 0;
  }

  bool read(dice& d, long& direct_reads) {
    if (in_ != nullptr) {
      if (!in_->has_frame()) return false;
      const link::frame_head head = in_->head();
      accept(receiver_.received(from_, head, in_->payload(head.length)));
      in_->pop(head.length);
      return true;
    }
    if (stream_.empty()) return false;
    const std::span<iovec> targets = reader_.prepare();
    direct_reads += std::ssize(targets) - 1;
    const std::size_t wanted = std::min(stream_.size(), 1 + d.amount(4000));
    std::size_t bytes = 0;
    for (const iovec& target : targets) {
      const auto size = static_cast<std::ptrdiff_t>(std::min(target.iov_len, wanted - bytes));
      std::copy_n(stream_.begin(), size, static_cast<std::byte*>(target.iov_base));
      stream_.erase(stream_.begin(), stream_.begin() + size);
      bytes += static_cast<std::size_t>(size);
    }
    accept(reader_.commit(bytes));
    return true;
  }

  /// Whether it sometimes takes a copy of several frames, and writes that, as TLS does.
  bool buffers_ahead = false;

 private:
  bool write_buffered(dice& d, std::span<link::frame> frames) {
    const bool is_new = buffered_.empty();
    const std::size_t count =
        sender_.outgoing(to_, frames, is_new ? 1 + d.amount(4000) : buffered_.size());
    if (count == 0) {
      buffered_.clear();  // The sender has lost its peer.
      return false;
    }
    if (is_new) {
      for (const link::frame& f : frames.first(count)) {
        buffered_.insert(buffered_.end(), f.head.begin(), f.head.end());
        f.payload.for_each_run(f.payload.size(), [this](std::span<const std::byte> run) {
          buffered_.insert(buffered_.end(), run.begin(), run.end());
        });
      }
      if (d.one_in(2)) buffered_.resize(1 + d.below(buffered_.size()));
      sender_.buffered(to_, buffered_.size());
    }
    const std::size_t bytes =
        std::min({buffered_.size(), 1 + d.amount(4000), capacity - stream_.size()});
    const auto end = buffered_.begin() + static_cast<std::ptrdiff_t>(bytes);
    stream_.insert(stream_.end(), buffered_.begin(), end);
    buffered_.erase(buffered_.begin(), end);
    if (bytes > 0) sender_.written(to_, bytes);
    return bytes > 0;
  }

  static constexpr std::size_t capacity = 2 * max_payload;

  struct alignas(link::ring) ring_memory {
    std::array<std::byte, sizeof(link::ring) + capacity> bytes{};
  };

  static void accept(bool well_formed) {
    if (!well_formed) throw std::logic_error("a rank rejected another's frame");
  }

  link::endpoint& sender_;
  link::endpoint& receiver_;
  int from_;
  int to_;
  link::frame_reader reader_;
  link::frame_writer writer_;
  std::vector<std::byte> stream_;
  std::vector<std::byte> buffered_;
  std::unique_ptr<ring_memory> memory_;
  std::unique_ptr<link::ring_pair> rings_;
  std::optional<flaky_memory> remote_;
  link::ring_reader* in_ = nullptr;
};

}  // namespace convene::test
