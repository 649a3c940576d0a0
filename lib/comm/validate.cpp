#include "comm/validate.hpp"

#include <algorithm>
#include <array>
#include <cstdint>

#include "comm/identity.hpp"
#include "core/failure.hpp"
#include "tensor/checks.hpp"
#include "tensor/overlap.hpp"

namespace convene::comm {
namespace {

using detail::op_args;
using detail::op_kind;

constexpr bool is_validated(const detail::op_trait::row& r) noexcept {
  return is_collective(r.kind) || suits_backend(r.kind);
}
static_assert(std::ranges::count_if(detail::op_trait::table, is_validated) == 14,
              "give the new kind its rules in moves_data, check_sizes, in_place_offset and "
              "signature_of, and in op_args::reads_input and uses_output; then count it here");

template <class... Args>
error invalid(fmt::format_string<Args...> format, Args&&... args) {
  return core::failure(errc::invalid_argument, format, std::forward<Args>(args)...);
}

bool moves_data(op_kind kind) noexcept {
  return kind != op_kind::barrier && kind != op_kind::split;
}

template <class Byte>
error check_buffer(const detail::buffer<Byte>& buffer, const char* name, bool host_only) {
  if (error e = kernels::check_memory(buffer.data, buffer.count, buffer.type, name)) return e;
  if (host_only && !buffer.where.is_host()) {
    return core::failure(errc::unsupported, "the {} is on {}, but config::cuda_device is not set",
                         name, to_string(buffer.where));
  }
  return {};
}

error check_counts(const std::vector<std::size_t>& counts, std::string_view name, std::size_t size,
                   std::size_t elements, std::string_view buffer) {
  if (counts.size() != size) {
    return invalid("{} has {} entries, but there are {} ranks", name, counts.size(), size);
  }
  std::size_t total = 0;
  for (const std::size_t count : counts) {
    if (__builtin_add_overflow(total, count, &total))
      return invalid("{} add up to over 2^64", name);
  }
  if (total == elements) return {};
  return invalid("{} add up to {}, but the {} has {} elements", name, total, buffer, elements);
}

error check_pieces(std::size_t whole, const char* whole_name, std::size_t piece,
                   const char* piece_name, std::size_t size) {
  if (std::size_t all = 0; !__builtin_mul_overflow(piece, size, &all) && all == whole) return {};
  return invalid("the {} has {} elements, but needs {} ranks times the {}'s {}", whole_name, whole,
                 size, piece_name, piece);
}

/// Checks that the buffers' sizes fit each other, on a rank that uses both.
error check_sizes(const op_args& args, std::size_t rank, std::size_t size) {
  const std::size_t in = args.in.count;
  const std::size_t out = args.out.count;
  switch (args.kind) {
    case op_kind::all_gather:
    case op_kind::gather:
      return check_pieces(out, "output", in, "input", size);
    case op_kind::reduce_scatter:
    case op_kind::scatter:
      return check_pieces(in, "input", out, "output", size);
    case op_kind::all_gather_v:
      if (error e = check_counts(args.extras->recv_counts, "counts", size, out, "output")) return e;
      if (args.extras->recv_counts[rank] == in) return {};
      return invalid("counts[{}] is {}, but the input has {} elements", rank,
                     args.extras->recv_counts[rank], in);
    case op_kind::all_to_all_v:
      if (error e = check_counts(args.extras->send_counts, "send_counts", size, in, "input"))
        return e;
      if (error e = check_counts(args.extras->recv_counts, "recv_counts", size, out, "output"))
        return e;
      if (args.extras->send_counts[rank] == args.extras->recv_counts[rank]) return {};
      return invalid("rank {} sends itself {} elements, but expects {}", rank,
                     args.extras->send_counts[rank], args.extras->recv_counts[rank]);
    case op_kind::all_reduce:
    case op_kind::reduce:
    case op_kind::all_to_all:
      if (in != out) return invalid("the input has {} elements, but the output has {}", in, out);
      if (args.kind != op_kind::all_to_all || in % size == 0) return {};
      return invalid("{} elements cannot be divided among {} ranks", in, size);
    default:
      return core::failure(errc::unsupported, "its sizes have no rule in check_sizes");
  }
}

/// Returns where the input starts, in bytes from the output, when the operation is done in place,
/// or nothing if it cannot be.
std::optional<std::int64_t> in_place_offset(const op_args& args, std::size_t rank) noexcept {
  switch (args.kind) {
    case op_kind::all_reduce:
    case op_kind::reduce:
      return 0;
    case op_kind::all_gather:
    case op_kind::gather:
      return static_cast<std::int64_t>(rank * args.in.bytes());
    case op_kind::reduce_scatter:
    case op_kind::scatter:
      return -static_cast<std::int64_t>(rank * args.out.bytes());
    case op_kind::all_gather_v: {
      std::size_t before = 0;
      for (std::size_t r = 0; r < rank; ++r) before += args.extras->recv_counts[r];
      return static_cast<std::int64_t>(before * size_of(args.out.type));
    }
    default:
      return std::nullopt;
  }
}

error check_overlap(const op_args& args, std::size_t rank) {
  const auto in = reinterpret_cast<std::uintptr_t>(args.in.data);
  const auto out = reinterpret_cast<std::uintptr_t>(args.out.data);
  if (args.in.count == 0 || args.out.count == 0 || in + args.in.bytes() <= out ||
      out + args.out.bytes() <= in) {
    return {};
  }
  const auto offset = static_cast<std::int64_t>(in - out);
  const auto allowed = in_place_offset(args, rank);
  if (offset == allowed) return {};
  return invalid(
      "the input ({} bytes) overlaps the output ({} bytes), at an offset of {} bytes; {}",
      args.in.bytes(), args.out.bytes(), offset,
      allowed ? fmt::format("in place, the offset is {}", *allowed) : "it cannot be done in place");
}

error overlapping_entries(std::size_t one, std::size_t other) {
  return invalid("entries {} and {} of the batch overlap, and one of them is a receive",
                 std::min(one, other), std::max(one, other));
}

error check_strided_entries(std::span<const batch::entry> entries) {
  std::vector<kernels::region> regions;
  regions.reserve(entries.size());
  for (const batch::entry& each : entries) {
    regions.push_back({each.data, each.layout, each.view().size_bytes(), !each.is_send});
    if (!each.is_send && kernels::overlaps_itself(each.layout))
      return invalid("entry {} of the batch has elements that share memory", regions.size());
  }
  const auto clash = kernels::find_overlap(regions);
  return clash ? overlapping_entries(clash->first + 1, clash->second + 1) : error();
}

std::uint32_t digest(const std::vector<std::size_t>& counts) noexcept {
  std::uint64_t hash = 1;
  for (const std::size_t count : counts) hash = scramble(hash + count);
  return static_cast<std::uint32_t>(hash);
}

}  // namespace

error validate(const op_args& args, int rank, int size, bool host_only) {
  if (!moves_data(args.kind)) return {};
  if (args.lacks_extras) return core::out_of_memory();
  if ((args.peer < 0 || args.peer >= size) &&
      (args.peer != any_rank || args.kind != op_kind::recv)) {
    return invalid("the {} is {}, but the ranks are 0 to {}",
                   is_rooted(args.kind) ? "root" : "peer", args.peer, size - 1);
  }
  const bool in = args.reads_input(rank);
  const bool out = args.uses_output(rank);
  if (error e = in ? check_buffer(args.in, "input", host_only) : error()) return e;
  if (error e = out ? check_buffer(args.out, "output", host_only) : error()) return e;
  if (in && out) {
    if (args.in.type != args.out.type && !args.in.omitted() && !args.out.omitted()) {
      return invalid("the input is {}, but the output is {}", to_string(args.in.type),
                     to_string(args.out.type));
    }
    if (args.in.where != args.out.where && !args.in.omitted() && !args.out.omitted()) {
      return invalid("the input is on {}, but the output is on {}", to_string(args.in.where),
                     to_string(args.out.where));
    }
    const auto own = static_cast<std::size_t>(rank);
    if (error e = check_sizes(args, own, static_cast<std::size_t>(size))) return e;
    if (error e = args.extras->layouts.any() ? error() : check_overlap(args, own)) return e;
  }
  return is_reduction(args.kind) ? kernels::check_reduction(args.in.type, args.opts.op) : error();
}

error validate_layouts(const op_args& args, int rank, int size) {
  if (error e = validate(args, rank, size, false)) return e;
  if (!args.uses_output(rank) || (args.kind == op_kind::broadcast && rank == args.peer)) return {};
  if (kernels::overlaps_itself(args.extras->layouts.out))
    return invalid("the output has elements that share memory, as when a block is listed twice");
  if (!args.reads_input(rank) || args.in.count == 0 || args.out.count == 0) return {};

  const kernels::region in{args.in.data, args.extras->layouts.in, args.in.bytes(), false};
  const kernels::region out{args.out.data, args.extras->layouts.out, args.out.bytes(), true};
  if (const auto offset = in_place_offset(args, static_cast<std::size_t>(rank))) {
    const auto distance = static_cast<std::size_t>(std::abs(*offset));
    if (in.bytes <= out.bytes ? is_part_of(in, out, distance) : is_part_of(out, in, distance))
      return {};
  }
  if (!kernels::find_overlap(std::array{in, out})) return {};
  return invalid("the input overlaps the output, and they are not in place");
}

error validate(const batch& transfers, int size) {
  struct extent {
    std::uintptr_t begin;
    std::uintptr_t end;
    std::size_t number;
  };
  // Not initialised, since a small batch would spend most of its time on that.
  std::array<extent, batch::max_size> extents;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::size_t used = 0;
  const std::span entries = transfers.entries();
  for (std::size_t number = 1; const batch::entry& each : entries) {
    error e = kernels::check_memory(each.data, each.count, each.type, "buffer");
    if (each.peer < 0 || each.peer >= size)
      e = invalid("the peer is {}, but the ranks are 0 to {}", each.peer, size - 1);
    if (e) return core::within(fmt::format("entry {} of the batch", number), e);
    const auto begin = reinterpret_cast<std::uintptr_t>(each.data);
    if (each.count > 0) extents[used++] = {begin, begin + each.view().size_bytes(), number};
    ++number;
  }

  if (std::ranges::any_of(entries, &batch::entry::layout)) return check_strided_entries(entries);
  const std::span sorted(extents.data(), used);
  std::ranges::sort(sorted, {}, &extent::begin);
  for (auto one = sorted.begin(); one != sorted.end(); ++one) {
    for (auto other = one + 1; other != sorted.end() && other->begin < one->end; ++other) {
      if (entries[one->number - 1].is_send && entries[other->number - 1].is_send) continue;
      return overlapping_entries(one->number, other->number);
    }
  }
  return {};
}

mesh::signature signature_of(const op_args& args, int rank) noexcept {
  const op_kind kind = args.kind;
  mesh::signature sig{.kind = kind == op_kind::recv ? op_kind::send : kind};
  if (args.reads_input(rank) && !args.in.omitted()) {
    sig.type = static_cast<std::uint8_t>(args.in.type);
    sig.flags = args.in.where.is_cuda() ? mesh::signature::on_gpu : 0;
  } else if (args.uses_output(rank) && !args.out.omitted()) {
    sig.type = static_cast<std::uint8_t>(args.out.type);
    sig.flags = args.out.where.is_cuda() ? mesh::signature::on_gpu : 0;
  }
  if (kind == op_kind::broadcast || kind == op_kind::scatter || kind == op_kind::recv ||
      kind == op_kind::reduce_scatter || kind == op_kind::all_gather_v) {
    sig.count = args.out.count;
  } else if (kind != op_kind::all_to_all_v) {
    sig.count = args.in.count;
  }
  if (is_rooted(kind)) sig.extra = static_cast<std::uint32_t>(args.peer);
  if (kind == op_kind::all_gather_v) sig.extra = digest(args.extras->recv_counts);
  if (is_reduction(kind)) {
    sig.op = static_cast<std::uint8_t>(args.opts.op);
    if (args.opts.reproducible) sig.flags |= mesh::signature::reproducible;
  }
  return sig;
}

}  // namespace convene::comm
