// Records and counters as text and as JSON.

#include <array>
#include <iterator>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <convene/observer.hpp>

#include "core/failure.hpp"
#include "core/text.hpp"

namespace convene {
namespace {

std::string_view name_of_code(const error& failure) noexcept {
  static constexpr std::array names{"invalid_argument", "mismatch",        "cancelled",
                                    "timed_out",        "peer_lost",       "closed",
                                    "aborted",          "unsupported",     "limit_exceeded",
                                    "unauthorized",     "backend_failure", "no_quorum"};
  const auto index = static_cast<std::size_t>(failure.code().value()) - 1;
  const bool is_ours = failure.code().category() == error_category() && index < names.size();
  return is_ours ? names[index] : "other";
}

}  // namespace

std::string to_string(const operation_record& operation) {
  std::string text(operation.name);
  const auto out = std::back_inserter(text);
  if (operation.sequence) fmt::format_to(out, " #{}", *operation.sequence);
  if (operation.bytes > 0) fmt::format_to(out, " of {} bytes", operation.bytes);
  if (operation.peer)
    fmt::format_to(out, " with {} {}", operation.sequence ? "root" : "rank", *operation.peer);
  if (operation.tag != 0) fmt::format_to(out, " and tag {}", operation.tag);
  if (operation.lane) fmt::format_to(out, " on lane {}", *operation.lane);
  const char* state = !operation.ended    ? "pending for"
                      : operation.failure ? "failed after"
                                          : "done in";
  fmt::format_to(out, ": {} {}", state, core::name_duration(operation.elapsed));
  if (!operation.waiting_for.empty())
    fmt::format_to(out, ", waiting for {}", core::name_ranks(operation.waiting_for));
  if (operation.failure) {
    std::string_view cause = operation.failure.message();
    if (const std::string prefix = fmt::format("{}: ", operation.name); cause.starts_with(prefix))
      cause.remove_prefix(prefix.size());
    fmt::format_to(out, ": {}", cause);
  }
  return core::one_line(text);
}

std::string to_json(const operation_record& operation) {
  std::string text =
      fmt::format(R"({{"name":{},"serial":{},"communicator":"{:016x}")",
                  core::json_string(operation.name), operation.serial, operation.communicator);
  const auto out = std::back_inserter(text);
  if (operation.lane) fmt::format_to(out, R"(,"lane":"{}")", *operation.lane);
  if (operation.sequence) fmt::format_to(out, R"(,"sequence":{})", *operation.sequence);
  fmt::format_to(out, R"(,"world_rank":{},"rank":{},"size":{})", operation.world_rank,
                 operation.rank, operation.size);
  if (operation.peer) fmt::format_to(out, R"(,"peer":{})", *operation.peer);
  if (operation.tag != 0) fmt::format_to(out, R"(,"tag":{})", operation.tag);
  fmt::format_to(out, R"(,"bytes":{},"elapsed_ns":{},"ended":{})", operation.bytes,
                 operation.elapsed.count(), operation.ended);
  if (!operation.waiting_for.empty())
    fmt::format_to(out, R"(,"waiting_for":[{}])", fmt::join(operation.waiting_for, ","));
  if (const error& e = operation.failure) {
    fmt::format_to(out, R"(,"failure":{{"code":"{}","message":{},"ranks":[{}]}})", name_of_code(e),
                   core::json_string(e.message()), fmt::join(e.ranks(), ","));
  }
  return text += '}';
}

std::string to_json(std::span<const operation_record> operations) {
  std::string text(1, '[');
  for (const operation_record& operation : operations) {
    if (text.size() > 1) text += ',';
    text += to_json(operation);
  }
  return text += ']';
}

std::string to_json(const counters& totals) {
  return fmt::format(
      R"({{"started":{},"pending":{},"succeeded":{},"failed":{},"cancelled":{},"timed_out":{},)"
      R"("messages_sent":{},"bytes_sent":{},"bytes_received":{},"control_messages_sent":{},)"
      R"("held_entries":{},"most_held":{},"most_held_for":{},"held_limit":{}}})",
      totals.started, totals.pending(), totals.succeeded, totals.failed, totals.cancelled,
      totals.timed_out, totals.messages_sent, totals.bytes_sent, totals.bytes_received,
      totals.control_messages_sent, totals.held_entries, totals.most_held, totals.most_held_for,
      totals.held_limit);
}

}  // namespace convene
