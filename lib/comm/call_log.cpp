#include "comm/call_log.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <map>

#include "comm/identity.hpp"
#include "comm/validate.hpp"
#include "core/failure.hpp"
#include "core/sorted_set.hpp"

namespace convene::comm {
namespace {

using role = logged_call::role;

std::uint64_t fold(std::uint64_t hash, std::uint64_t word) noexcept {
  return scramble(hash + 1) ^ word;
}

std::uint64_t fold(std::uint64_t hash, const mesh::signature& sig) noexcept {
  const auto words = std::bit_cast<std::array<std::uint64_t, 2>>(sig);
  return scramble(fold(fold(hash, words[0]), words[1]));
}

/// What both ends of a transfer must agree on.
mesh::signature without_peer(mesh::signature sig) noexcept {
  sig.extra = 0;
  return sig;
}

std::string describe_call(const logged_call& call) {
  const mesh::signature& sig = call.sig;
  if (call.what == role::collective) return "is " + to_string(sig);
  if (call.what == role::launch) return fmt::format("launches recording {}", sig.count);
  if (!call.is_transfer()) {
    return fmt::format("{} recording {}", call.what == role::end_recording ? "ends" : "begins",
                       sig.count);
  }
  const std::string amount = name_amount(sig, sig.count * size_of(sig.element()));
  return call.what == role::send ? fmt::format("sends {} to rank {}", amount, sig.extra)
                                 : fmt::format("receives {} from rank {}", amount, sig.extra);
}

/// Reads all the ranks' logs side by side, from one collective call to the next.
class log_reader {
 public:
  log_reader(std::span<const std::span<const logged_call>> logs, std::string_view noun)
      : logs_(logs), noun_(noun), next_(logs.size()) {}

  bool has_ended() const noexcept { return next_[0] == logs_[0].size(); }

  /// Reads each rank's transfers up to its next collective call. Of those that do not match, it
  /// reports the one that is earliest in its log.
  error compare_transfers() {
    std::map<std::pair<std::size_t, std::size_t>, std::array<std::vector<place>, 2>> by_ends;
    for (std::size_t rank = 0; rank < logs_.size(); ++rank) {
      for (; has_next(rank) && at({rank, next_[rank]}).is_transfer(); ++next_[rank]) {
        const logged_call& call = at({rank, next_[rank]});
        const std::size_t peer = call.sig.extra;
        const bool sends = call.what == role::send;
        by_ends[sends ? std::pair(rank, peer) : std::pair(peer, rank)][sends ? 0 : 1].push_back(
            {rank, next_[rank]});
      }
    }
    error first;
    std::size_t earliest = SIZE_MAX;
    for (const auto& [ends, places] : by_ends) {
      const auto [send, recv] =
          std::ranges::mismatch(places[0], places[1], [this](const place& a, const place& b) {
            return without_peer(at(a).sig) == without_peer(at(b).sig);
          });
      const bool has_send = send != places[0].end();
      const bool has_recv = recv != places[1].end();
      if (!has_send && !has_recv) continue;
      const place one = has_send ? *send : *recv;
      if (one.index >= earliest) continue;
      earliest = one.index;
      const std::size_t other = has_send ? ends.second : ends.first;
      first = difference(one.rank, describe(one), other,
                         has_send && has_recv ? describe(*recv)
                                              : fmt::format("rank {} has no {} for it", other,
                                                            has_send ? "receive" : "send"));
    }
    return first;
  }

  /// Compares each rank's next call, which is no transfer, with rank 0's.
  error compare_collectives() const {
    for (std::size_t rank = 1; rank < logs_.size(); ++rank) {
      if (has_next(0) == has_next(rank) &&
          (!has_next(0) || is_same({0, next_[0]}, {rank, next_[rank]})))
        continue;
      return difference(0, describe_next(0), rank, describe_next(rank));
    }
    return {};
  }

  void skip_collectives() noexcept {
    for (std::size_t& index : next_) ++index;
  }

 private:
  struct place {
    std::size_t rank;
    std::size_t index;
  };

  const logged_call& at(const place& p) const noexcept { return logs_[p.rank][p.index]; }
  bool has_next(std::size_t rank) const noexcept { return next_[rank] < logs_[rank].size(); }
  bool is_same(const place& a, const place& b) const noexcept {
    return at(a).what == at(b).what && at(a).sig == at(b).sig;
  }

  std::string describe(const place& p) const {
    return fmt::format("{} {} of rank {} {}", noun_, p.index + 1, p.rank, describe_call(at(p)));
  }

  std::string describe_next(std::size_t rank) const {
    if (has_next(rank)) return describe({rank, next_[rank]});
    return fmt::format("rank {} has no {} {}", rank, noun_, next_[rank] + 1);
  }

  static error difference(std::size_t a, const std::string& a_did, std::size_t b,
                          const std::string& b_did) {
    return error(errc::mismatch, fmt::format("{}, but {}", a_did, b_did),
                 core::sorted_set(std::vector{static_cast<int>(a), static_cast<int>(b)}));
  }

  std::span<const std::span<const logged_call>> logs_;
  std::string_view noun_;
  std::vector<std::size_t> next_;  // For each rank, the index of its first unread call.
};

}  // namespace

void call_log::add(const detail::op_args& args, int rank) {
  mesh::signature sig = signature_of(args, rank);
  if (is_collective(args.kind)) return add(role::collective, sig);
  sig.extra = static_cast<std::uint32_t>(args.peer);
  add(args.kind == detail::op_kind::send ? role::send : role::recv, sig);
}

void call_log::add(const batch::entry& transfer) {
  add(transfer.is_send ? role::send : role::recv,
      {.count = transfer.count,
       .extra = static_cast<std::uint32_t>(transfer.peer),
       .kind = detail::op_kind::send,
       .type = static_cast<std::uint8_t>(transfer.type),
       .flags = transfer.where.is_cuda() ? mesh::signature::on_gpu : std::uint8_t{0}});
}

void call_log::add(role what, std::uint64_t recording) {
  calls_.push_back({what, {.count = recording}});
}

void call_log::add(role what, mesh::signature sig) {
  // An empty buffer may be given as `{}`, which has neither a dtype nor a device.
  if (sig.count == 0) {
    sig.type = mesh::signature::any_dtype;
    sig.flags = 0;
  }
  calls_.push_back({what, sig});
}

call_log::digest call_log::summarise(int rank, int size) const {
  digest result{.calls = static_cast<std::uint32_t>(calls_.size())};
  std::vector<std::uint64_t> transfers;  // For each peer, how many sends and how many receives.
  for (const logged_call& call : calls_) {
    if ((call.sig.flags & mesh::signature::on_gpu) != 0) result.uses_gpu = 1;
    if (!call.is_transfer()) {
      result.collectives =
          fold(fold(result.collectives, static_cast<std::uint64_t>(call.what)), call.sig);
      continue;
    }
    transfers.resize(2 * static_cast<std::size_t>(size));
    const bool sends = call.what == role::send;
    const auto own = static_cast<std::uint64_t>(rank);
    const std::uint64_t peer = call.sig.extra;
    const std::uint64_t ends = sends ? own << 32U | peer : peer << 32U | own;
    const std::uint64_t number = transfers[2 * peer + (sends ? 0 : 1)]++;
    const std::uint64_t hash =
        fold(fold(fold(result.collectives, ends), number), without_peer(call.sig));
    result.balance += sends ? hash : 0 - hash;
  }
  return result;
}

bool call_log::match(std::span<const digest> all) noexcept {
  std::uint64_t balance = 0;
  for (const digest& each : all) {
    if (each.collectives != all[0].collectives) return false;
    balance += each.balance;
  }
  return balance == 0;
}

error first_difference(std::span<const std::span<const logged_call>> logs, std::string_view noun) {
  for (log_reader reader(logs, noun); true; reader.skip_collectives()) {
    if (error e = reader.compare_transfers()) return e;
    if (error e = reader.compare_collectives(); e || reader.has_ended()) return e;
  }
}

}  // namespace convene::comm
