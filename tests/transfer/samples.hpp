#pragma once

// Bundles for the scenarios. `nccl/staging.cpp` does not reach the operations that move them, so
// they are made on the host and then `placed`.

#include <algorithm>
#include <cstring>

#include <asio/cancel_after.hpp>

#include <convene/transfer.hpp>

#include "nccl/device.hpp"

namespace convene::test {

enum class sort {
  nothing,
  hollow,  ///< Only tensors with no elements.
  tiny,
  mixed,   ///< Every dtype, odd names and odd shapes.
  wordy,   ///< Mostly names and metadata.
  packed,  ///< On both sides of the sizes of a small tensor and of a pack.
  medium,  ///< Too much for a channel to copy.
  huge,    ///< On both sides of the size at which a tensor is split.
};

inline constexpr std::array cheap_sorts{sort::nothing, sort::hollow, sort::tiny,  sort::mixed,
                                        sort::wordy,   sort::packed, sort::medium};

inline tensor tensor_of(bytes data, dtype type, const shape& extents) {
  const auto owner = std::make_shared<bytes>(std::move(data));
  return {tensor_view(owner->data(), type, extents), owner};
}

/// The same for the same seed, which is also its metadata. Most tensors are called "t0", "t1"...
inline bundle sample(sort kind, int seed) {
  bundle made;
  const auto add = [&](dtype type, const shape& extents, std::optional<std::string> name = {}) {
    const std::uint64_t own = mix(static_cast<std::uint64_t>(seed)) + made.size();
    made.add(name.value_or(fmt::format("t{}", made.size())),
             tensor_of(random_bytes(extents.elements() * size_of(type), own), type, extents));
  };
  const auto add_sizes = [&](std::initializer_list<int> sizes) {
    for (const int size : sizes) add(dtype::uint8, shape(size));
  };
  if (kind == sort::nothing) return made;
  made.set_metadata(std::to_string(seed));
  if (kind == sort::hollow) add_sizes({0, 0});
  if (kind == sort::tiny || kind == sort::medium) add(dtype::int32, shape(2, 3));
  if (kind == sort::medium) add_sizes({70001, 0, 3, 40000});
  if (kind == sort::huge) add_sizes({(8 << 20) + 1, 5, 8 << 20});
  if (kind == sort::packed)
    add_sizes({32767, 32767, 32767, 32768, 32767, 32767, 32767, 32767, 32767, 8, 1, 32769, 7});
  if (kind == sort::mixed) {
    for (int i = 0; size_of(static_cast<dtype>(i)) > 0; ++i)
      add(static_cast<dtype>(i), shape(2 * i + 1));
    add(dtype::float64, shape(), "");
    add(dtype::int64, shape(3, 0, 2), std::string("a\0\xff", 3));
    add(dtype::float16, shape(1, 2, 1, 2, 1, 2, 1, 3), "a");
  }
  if (kind == sort::wordy) {
    for (char c = 'a'; c < 'd'; ++c) add(dtype::int16, shape(1), std::string(4096, c));
    made.set_metadata(fmt::format("{0}{1}{0}", seed, std::string(100000, '\0')));
  }
  return made;
}

inline device home_of(const communicator& world) {
  return staging_on_gpu ? gpu_of(world) : device::host();
}

inline tensor placed(device where, const tensor& value) {
  if (where == device::host()) return value;
  return value.empty() ? tensor(value.dtype(), value.shape(), where) : upload(value, where);
}

inline bundle placed(device where, const bundle& value) {
  bundle made;
  made.set_metadata(std::string(value.metadata()));
  for (std::size_t i = 0; i < value.size(); ++i)
    made.add(value.name(i), placed(where, value.at(i)));
  return made;
}

inline bundle sample(const communicator& world, sort kind, int seed) {
  return placed(home_of(world), sample(kind, seed));
}

/// Targets for `value`, in the reverse order.
inline bundle zeros_like(device where, const bundle& value) {
  bundle made;
  for (std::size_t i = value.size(); i-- > 0;)
    made.add(value.name(i), tensor(value.at(i).dtype(), value.at(i).shape(), where));
  return made;
}

/// Whether `got` is there, and otherwise the same as `expected`, which is on the host.
inline bool holds(device where, const tensor& got, const tensor& expected) {
  if (got.dtype() != expected.dtype() || got.shape() != expected.shape() || got.device() != where)
    return false;
  if (got.empty()) return true;
  const tensor seen = where == device::host() ? got : tensor(got.dtype(), got.shape());
  if (where != device::host()) download(seen, got);
  return std::memcmp(seen.data(), expected.data(), seen.size_bytes()) == 0;
}

inline bool holds(device where, const bundle& got, const bundle& expected) {
  const auto same = [&](const tensor& a, const tensor& b) { return holds(where, a, b); };
  return got.metadata() == expected.metadata() && got.size_bytes() == expected.size_bytes() &&
         std::ranges::equal(got.manifest(), expected.manifest()) &&
         std::ranges::equal(got.tensors(), expected.tensors(), same);
}

inline bool is_sample(const communicator& world, const bundle& got, sort kind, int seed) {
  return holds(home_of(world), got, sample(kind, seed));
}

/// Whether each tensor of `got` is the very one with its name in `owner`.
inline bool shares(const bundle& got, const bundle& owner) {
  return std::ranges::all_of(got.manifest(), [&](const manifest::entry& e) {
    return e.size_bytes() == 0 || got.at(e.name).data() == owner.at(e.name).data();
  });
}

/// The library's memory, `room` as targets, or `room` from an allocator, in turn.
inline intake intake_for(int turn, const bundle& room) {
  if (turn % 3 == 0) return intake::allocated();
  if (turn % 3 == 1) return intake::into(room);
  return intake::allocated_by([room](const manifest::entry& e) { return room.at(e.name); });
}

/// `outcome_of` for an operation with a result, which an error must leave empty.
template <class Operation>
asio::awaitable<error> error_of(Operation operation) {
  const auto [e, result] = co_await std::move(operation)(asio::as_tuple);
  EXPECT_IN(e.message(), !e || result.empty());
  co_return e;
}

template <class Call>
error thrown_by(const Call& call) try {
  call();
  return {};
} catch (const exception& e) {
  return e.error();
}

inline int last_rank(const communicator& world) { return world.size() - 1; }

/// If `ends_early`, a timeout or a cancellation for an operation, at a moment that `seed` picks.
struct early_end {
  early_end(int seed, bool ends_early, bool by_timeout) {
    const std::uint64_t dice = mix(static_cast<std::uint64_t>(seed));
    const std::chrono::microseconds moment(dice % 1024 >> (dice >> 10U) % 6);
    if (ends_early && by_timeout) opts.timeout = moment;
    if (ends_early && !by_timeout) delay = moment;
  }

  auto token() const { return asio::cancel_after(delay, asio::as_tuple); }

  options opts;
  std::chrono::microseconds delay = 1h;
};

/// Whether a timeout in mid-transfer spares the group: see `backend::matches_by_id`.
inline bool may_time_out(const communicator& world) {
  return !staging_on_gpu && world.transport(next_rank(world)) != "ordered";
}

}  // namespace convene::test
