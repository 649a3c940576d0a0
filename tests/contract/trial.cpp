#include "contract/trial.hpp"

#include <cstring>
#include <numeric>

namespace convene::test {
namespace {

constexpr std::size_t guard = 64;

bool is_any(op_kind kind, std::initializer_list<op_kind> kinds) {
  return std::find(kinds.begin(), kinds.end(), kind) != kinds.end();
}

bool splits_input(op_kind kind) {
  return is_any(kind, {op_kind::reduce_scatter, op_kind::scatter, op_kind::all_to_all,
                       op_kind::all_to_all_v});
}

void put(std::span<std::byte> memory, std::size_t offset, const bytes& data) {
  if (!data.empty()) std::memcpy(&memory[offset], data.data(), data.size());
}

}  // namespace

std::size_t trial::piece(int from, int to) const {
  if (!is_any(settings_.kind, {op_kind::all_gather_v, op_kind::all_to_all_v}))
    return settings_.count;
  const int variety = settings_.kind == op_kind::all_gather_v ? from + 2 : from + 2 * to + 2;
  return settings_.count * static_cast<std::size_t>(variety % 4) / 2;
}

/// What `from` gives for `to`: the same for all, unless the operation splits its input.
bytes trial::piece_data(int from, int to) const {
  const int which = from * 1024 + (splits_input(settings_.kind) ? to : 0);
  return settings_.generate(settings_.type, piece(from, to),
                            mix(settings_.seed) + static_cast<std::uint64_t>(which));
}

bytes trial::input() const {
  bytes data;
  for (int to = 0; to < (splits_input(settings_.kind) ? world_.size() : 1); ++to) {
    const bytes part = piece_data(world_.rank(), to);
    data.insert(data.end(), part.begin(), part.end());
  }
  return data;
}

bytes trial::expected_output() const {
  if (is_any(settings_.kind, {op_kind::broadcast, op_kind::scatter}))
    return piece_data(settings_.root, world_.rank());
  std::vector<bytes> parts;
  parts.reserve(static_cast<std::size_t>(world_.size()));
  for (int from = 0; from < world_.size(); ++from) parts.push_back(piece_data(from, world_.rank()));
  if (is_reduction(settings_.kind) && parts.size() > 1)
    return fold(settings_.type, settings_.opts.op, parts);
  bytes joined;
  for (const bytes& part : parts) joined.insert(joined.end(), part.begin(), part.end());
  return joined;
}

trial::trial(communicator world, const trial_settings& settings)
    : world_(std::move(world)), settings_(settings) {
  const op_kind kind = settings.kind;
  const int rank = world_.rank();
  for (int peer = 0; peer < world_.size(); ++peer) {
    send_counts_.push_back(piece(rank, peer));
    recv_counts_.push_back(piece(peer, rank));
  }
  const bytes in = input();
  const bytes out = expected_output();
  const std::size_t element = size_of(settings.type);

  std::size_t in_at = guard + settings.misalignment;
  std::size_t out_at = in_at + (in.size() + 2 * guard) / guard * guard;
  const shape extent(out_at + out.size() + guard);
  const bool allocated = settings.seed % 3 == 0 || (settings.seed % 3 == 1 && rank % 2 == 0);
  storage_ = allocated ? world_.allocate(dtype::uint8, extent) : tensor(dtype::uint8, extent);
  memory_ = {static_cast<std::byte*>(storage_.data()), storage_.size()};
  std::memset(memory_.data(), 0xA5, memory_.size());
  if (kind == op_kind::broadcast ||
      (settings.in_place && !is_any(kind, {op_kind::all_to_all, op_kind::all_to_all_v}))) {
    const std::size_t own =
        std::accumulate(recv_counts_.begin(), recv_counts_.begin() + rank, std::size_t{0}) *
        element;
    const bool whole = is_any(kind, {op_kind::all_reduce, op_kind::reduce, op_kind::broadcast});
    if (whole || splits_input(kind)) {
      out_at = in_at + (whole ? 0 : own);
    } else {
      in_at = out_at + own;
    }
  }
  put(memory_, in_at, in);
  in_ = tensor_view(&memory_[in_at], settings.type, shape(in.size() / element));
  out_ = tensor_view(&memory_[out_at], settings.type, shape(out.size() / element));

  expected_memory_.assign(memory_.begin(), memory_.end());
  const bool is_root = rank == settings.root;
  if (is_root || !is_any(kind, {op_kind::reduce, op_kind::gather})) {
    put(expected_memory_, out_at, out);
  } else if (settings.omit_unused) {
    out_ = {};
  }
  if (settings.omit_unused && ((kind == op_kind::scatter && !is_root) || in_.empty())) in_ = {};
}

trial::call trial::operation(const const_strided_view& in, const strided_view& out) const {
  const options& opts = settings_.opts;
  switch (settings_.kind) {
    case op_kind::all_reduce:
      return world_.all_reduce(in, out, opts);
    case op_kind::reduce:
      return world_.reduce(in, out, settings_.root, opts);
    case op_kind::reduce_scatter:
      return world_.reduce_scatter(in, out, opts);
    case op_kind::broadcast:
      return world_.broadcast(out, settings_.root, opts);
    case op_kind::all_gather:
      return world_.all_gather(in, out, opts);
    case op_kind::all_gather_v:
      return world_.all_gather_v(in, out, recv_counts_, opts);
    case op_kind::gather:
      return world_.gather(in, out, settings_.root, opts);
    case op_kind::scatter:
      return world_.scatter(in, out, settings_.root, opts);
    case op_kind::all_to_all:
      return world_.all_to_all(in, out, opts);
    default:
      return world_.all_to_all_v(in, out, send_counts_, recv_counts_, opts);
  }
}

void trial::verify() const {
  if (std::memcmp(memory_.data(), expected_memory_.data(), memory_.size()) == 0) return;
  const auto wrong = std::mismatch(memory_.begin(), memory_.end(), expected_memory_.begin()).first;
  throw std::logic_error(fmt::format("{}: byte {} from the start of the output is wrong",
                                     description(),
                                     &*wrong - static_cast<const std::byte*>(out_.data())));
}

void trial::reuse() {
  std::memset(memory_.data(), 0x5A, memory_.size());
  expected_memory_.assign(memory_.begin(), memory_.end());
}

std::string trial::description() const {
  const trial_settings& s = settings_;
  return fmt::format("{}({}) of {} {}, root {}, in place {}, misaligned by {}, seed {}",
                     to_string(s.kind), to_string(s.opts.op), s.count, to_string(s.type), s.root,
                     s.in_place, s.misalignment, s.seed);
}

}  // namespace convene::test
