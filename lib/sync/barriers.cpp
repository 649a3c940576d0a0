// The three barriers. Each is a subclass of `rounds`, which does all the waiting and notifying.

#include <algorithm>

#include <convene/barrier.hpp>
#include <convene/keyed_barrier.hpp>
#include <convene/reduce_barrier.hpp>

#include "sync/rounds.hpp"
#include "tensor/checks.hpp"
#include "tensor/memory.hpp"

namespace convene {
namespace {

using detail::result_of;
using sync::party;

error between(const party& a, const party& b, std::string message) {
  return error(errc::mismatch, std::move(message), {a.brought().party, b.brought().party});
}

/// `barrier`: each party gets its position in the order of arrival.
class plain_rounds final : public detail::rounds {
 public:
  plain_rounds(const asio::any_io_executor& executor, int count)
      : rounds(executor, "barrier", count, party_kind::anonymous, asio::cancellation_type::all) {}

 private:
  /// Numbers the parties only now, so that those that were cancelled leave no gaps.
  bool act(sync::round& r) override {
    std::size_t next = 0;
    for (party& p : r.present) p.index = next++;
    return false;
  }

  void read(const sync::round& /*r*/, party& reader) const override {
    result_of<std::size_t>(reader.call) = reader.index;
  }
};

/// `keyed_barrier`: exactly one party brings a payload, and every party gets it.
class keyed_rounds final : public detail::rounds {
 public:
  keyed_rounds(const asio::any_io_executor& executor, int count)
      : rounds(executor, "keyed_barrier", count, party_kind::numbered,
               asio::cancellation_type::all) {}

 private:
  static bool brings(const party& p) noexcept { return p.brought().payload != nullptr; }

  error check(const sync::round& r, const party& newcomer) const override {
    if (!brings(newcomer) && r.count < parties) return {};
    const auto first = std::find_if(r.present.begin(), r.present.end(), brings);
    if (first == r.present.end()) return error(errc::mismatch, "no party brought a payload");
    const auto second = std::find_if(std::next(first), r.present.end(), brings);
    if (second == r.present.end()) return {};
    return between(*first, *second,
                   fmt::format("parties {} and {} both brought a payload", first->brought().party,
                               second->brought().party));
  }

  bool act(sync::round& r) override {
    r.payload = std::find_if(r.present.begin(), r.present.end(), brings)->brought().payload;
    return false;
  }

  void read(const sync::round& r, party& reader) const override {
    result_of<std::shared_ptr<const void>>(reader.call) = r.payload;
  }
};

/// `reduce_barrier`: every party brings a tensor, and all share the reduction of those.
class reducing_rounds final : public detail::rounds {
 public:
  reducing_rounds(const asio::any_io_executor& executor, int count)
      : rounds(executor, "reduce_barrier", count, party_kind::numbered,
               detail::terminal_or_partial),
        sources_(static_cast<std::size_t>(count)) {}

 private:
  static std::string describe(const party& p) {
    const detail::contribution& c = p.brought();
    return fmt::format("party {} brought {} {} for {}", c.party, to_string(c.input.dtype()),
                       to_string(c.input.shape()), to_string(c.op));
  }

  error check(const sync::round& r, const party& newcomer) const override {
    const detail::contribution& ours = newcomer.brought();
    error cause =
        kernels::check_memory(ours.input.data(), ours.input.size(), ours.input.dtype(), "input");
    if (!cause && !ours.input.device().is_host()) {
      cause = core::failure(errc::unsupported, "the input is on {}, not on the host",
                            to_string(ours.input.device()));
    }
    if (!cause) cause = kernels::check_reduction(ours.input.dtype(), ours.op);
    if (cause) {
      return error(cause.code(), fmt::format("for party {}, {}", ours.party, cause.message()),
                   {ours.party});
    }
    // The earlier parties have passed this check, so it is enough to compare with one of them.
    const bool is_first = &*r.present.begin() == &newcomer;
    const party& other = is_first ? *r.present.rbegin() : *r.present.begin();
    const detail::contribution& theirs = other.brought();
    if (ours.input.dtype() == theirs.input.dtype() && ours.input.shape() == theirs.input.shape() &&
        ours.op == theirs.op) {
      return {};
    }
    const party& low = is_first ? newcomer : other;
    const party& high = is_first ? other : newcomer;
    return between(low, high, fmt::format("{}, but {}", describe(low), describe(high)));
  }

  bool act(sync::round& r) override {
    const const_tensor_view& input = r.present.begin()->brought().input;
    r.output = kernels::uninitialised(input.dtype(), input.shape());
    return !input.empty();
  }

  bool work(sync::round& r) noexcept override {
    const detail::contribution& first = r.present.begin()->brought();
    const std::size_t element = size_of(first.input.dtype());
    const std::size_t count = std::min(kernels::slice_bytes / element / sources_.size() + 1,
                                       first.input.size() - r.progress);
    const std::size_t offset = r.progress * element;
    std::ranges::transform(r.present, sources_.begin(), [offset](const party& p) {
      return static_cast<const std::byte*>(p.brought().input.data()) + offset;
    });
    kernels::reduce(first.input.dtype(), first.op, parties,
                    static_cast<std::byte*>(r.output.data()) + offset, sources_, count);
    r.progress += count;
    return r.progress < first.input.size();
  }

  void read(const sync::round& r, party& reader) const override {
    result_of<tensor>(reader.call) = r.output;
  }

  std::vector<const std::byte*> sources_;  ///< Scratch space for `work`, which must not allocate.
};

}  // namespace

barrier::barrier(const executor_type& executor, int parties)
    : barrier_base(detail::rounds::make<plain_rounds>(executor, parties)) {}

reduce_barrier::reduce_barrier(const executor_type& executor, int parties)
    : barrier_base(detail::rounds::make<reducing_rounds>(executor, parties)) {}

namespace detail {

std::shared_ptr<rounds> make_keyed_rounds(const asio::any_io_executor& executor, int parties) {
  return rounds::make<keyed_rounds>(executor, parties);
}

int barrier_base::parties() const noexcept { return state_->parties; }
int barrier_base::waiting() const noexcept { return state_->waiting(); }
bool barrier_base::broken() const noexcept { return state_->broken(); }
void barrier_base::abort() const { state_->abort(true); }
void barrier_base::reset() const { state_->abort(false); }

}  // namespace detail
}  // namespace convene
