#include "transfer/prologue.hpp"

#include <algorithm>
#include <array>

#include "core/codec.hpp"

namespace convene::transfer {
namespace {

/// The fixed-size form of a rank's `prologue_args`, which the prologue all-gathers.
struct summary {
  std::uint64_t digest;
  std::uint32_t description_bytes;
  std::uint32_t failed;
  manifest_head head;
};

std::string_view line_around(std::string_view text, std::size_t at) noexcept {
  const std::size_t start = at == 0 ? 0 : text.rfind('\n', at - 1) + 1;
  return text.substr(start, text.find('\n', start) - start);
}

/// Rank 0 and `other` broadcast their descriptions. Every rank then fails with the first line in
/// which the two differ.
task report_mismatch(composed_op& op, const prologue_args& own, std::span<const summary> all,
                     int other) {
  std::array<std::string_view, 2> texts;
  for (const int rank : {0, other}) {
    const std::size_t size = all[static_cast<std::size_t>(rank)].description_bytes;
    const char* text =
        rank == op.rank ? own.description.data() : reinterpret_cast<char*>(op.scratch(size).data());
    texts[rank == 0 ? 0 : 1] = {text, size};
    co_await finish(
        op, op.start({op_kind::broadcast, {}, bytes_at(text, size), rank, {}}, {.via_mesh = true}));
  }
  const auto at =
      static_cast<std::size_t>(std::ranges::mismatch(texts[0], texts[1]).in1 - texts[0].begin());
  const error cause(errc::mismatch,
                    fmt::format("rank 0 has {}, but rank {} has {}", line_around(texts[0], at),
                                other, line_around(texts[1], at)),
                    {0, other});
  if (own.mismatch_breaks) op.break_communicator(cause);
  throw exception(cause);
}

}  // namespace

void prologue_args::set_description(std::string lines) noexcept {
  description = std::move(lines);
  digest = core::fnv1a(description);
}

task run_prologue(composed_op& op, prologue_args& own, int root) {
  op.open_private_lane();
  // If `scratch` had no memory it would fail only `op`, which would then be missing from this
  // rank's order of collectives. A failure of `keep` fails the whole engine.
  const std::span all(op.keep<std::vector<summary>>(static_cast<std::size_t>(op.size)));
  summary& mine = all[static_cast<std::size_t>(op.rank)];
  mine = {own.digest, static_cast<std::uint32_t>(own.description.size()), own.failure ? 1U : 0U,
          own.head};
  comm::sub_op& gathering = op.start({op_kind::all_gather,
                                      bytes_at(&mine, sizeof mine),
                                      bytes_at(all.data(), all.size_bytes()),
                                      0,
                                      {}},
                                     {.via_mesh = true, .prologue = true});
  if (own.failure) fail(op, own.failure);  // Only now that `op` has its place in the order.
  co_await finish(op, gathering);

  // A rank that has failed never joins this barrier, which then fails with that rank's error.
  if (std::ranges::any_of(all, &summary::failed)) co_await run_barrier(op);
  const auto other =
      std::ranges::find_if(all, [&](const summary& s) { return s.digest != all[0].digest; });
  if (other != all.end())
    co_await report_mismatch(op, own, all, static_cast<int>(other - all.begin()));
  own.head = all[static_cast<std::size_t>(root)].head;
}

task run_barrier(composed_op& op) {
  co_await finish(op, op.start({op_kind::barrier, {}, {}, 0, {}}, {.via_mesh = true}));
}

}  // namespace convene::transfer
