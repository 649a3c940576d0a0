#include "observe/trace.hpp"

#include <iterator>

#include <fmt/format.h>

#include "core/clock.hpp"
#include "core/text.hpp"
#include "core/threads.hpp"

namespace convene::observe {
namespace {

using namespace std::chrono_literals;

constexpr auto write_interval = 100ms;  // A killed process loses this much of its trace.
constexpr auto lock_timeout = 2s;
constexpr std::size_t batch_events = 4096;

// Viewers take a row for a process id, so it has 31 bits: the rank, and part of the world's id.
constexpr int rank_bits = 10;
constexpr std::uint64_t distinct_worlds = (1U << 21U) - 1;

}  // namespace

trace::trace(trace_file file, core::logger log, std::size_t backlog)
    : log_(std::move(log)),
      backlog_(backlog),
      file_(std::move(file)),
      to_wall_(std::chrono::system_clock::now().time_since_epoch() -
               core::clock::now().time_since_epoch()),
      writer_(core::start_thread("convene-trace", [this] { write_until_closed(); })) {
  if (file_.has_locks()) return;
  log_(
      log_level::warning,
      "the trace \"{}\" cannot be locked, so ranks that share it may overwrite each other's events",
      file_.path());
}

trace::~trace() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wanted_.notify_one();
  writer_.join();
}

int trace::add_rank(std::uint64_t world, std::string_view group, int rank) {
  const int row = (static_cast<int>(world % distinct_worlds + 1) << rank_bits) + rank;
  const std::string name =
      group == "default" ? fmt::format("rank {}", rank) : fmt::format("{}: rank {}", group, rank);
  const std::lock_guard lock(mutex_);
  fmt::format_to(
      std::back_inserter(rows_),
      R"(,{{"ph":"M","name":"process_name","pid":{0},"args":{{"name":{1}}}}}{2})"
      R"(,{{"ph":"M","name":"process_sort_index","pid":{0},"args":{{"sort_index":{0}}}}}{2})",
      row, core::json_string(name), '\n');
  return row;
}

bool trace::add_start(int row, const operation_record& operation) {
  std::unique_lock lock(mutex_);
  if (events_.size() >= backlog_) {
    ++left_out_;
    return false;
  }
  push(lock, row, operation);
  return true;
}

void trace::add_end(int row, const operation_record& operation) {
  std::unique_lock lock(mutex_);
  push(lock, row, operation);
}

void trace::push(std::unique_lock<std::mutex>& lock, int row, const operation_record& operation) {
  if (broken_) return;
  events_.push_back({row, operation});
  if (events_.size() != batch_events) return;
  lock.unlock();
  wanted_.notify_one();
}

void trace::flush() {
  std::unique_lock lock(mutex_);
  const std::uint64_t ours = ++flushes_asked_;
  wanted_.notify_one();
  written_.wait_for(lock, 2 * lock_timeout, [&] { return broken_ || flushes_done_ >= ours; });
}

void trace::write_until_closed() try {
  std::vector<event> batch;
  std::string lines;  // Kept for the next round if another process has the file locked.
  std::uint64_t reported = 0;
  for (bool last = false; !last;) {
    std::unique_lock lock(mutex_);
    wanted_.wait_for(lock, write_interval, [this] {
      return closing_ || flushes_done_ < flushes_asked_ || events_.size() >= batch_events;
    });
    // While old lines are stuck, events stay in `events_`, where `backlog_` bounds them.
    const bool takes_more = lines.empty() || closing_;
    const std::uint64_t flushes = takes_more ? flushes_asked_ : flushes_done_;
    if (takes_more) {
      lines += std::exchange(rows_, {});
      batch.swap(events_);
    }
    last = closing_;
    const std::uint64_t left_out = left_out_;
    const bool is_awaited = last || flushes_done_ < flushes_asked_;
    lock.unlock();

    // The first gap is logged at once, since a process that is killed never logs its total.
    if (left_out > reported && (reported == 0 || is_awaited)) {
      log_(log_level::warning,
           "the trace \"{}\" lacks {} operations so far, which came too fast to write",
           file_.path(), left_out);
      reported = left_out;
    }
    for (const event& e : batch) format(lines, e);
    batch.clear();
    if (!lines.empty() && file_.append(lines, lock_timeout)) lines.clear();
    lock.lock();
    flushes_done_ = flushes;
    written_.notify_all();
  }
  if (!lines.empty()) {
    log_(log_level::error, "the trace \"{}\" is incomplete: another process keeps it locked",
         file_.path());
  }
} catch (const std::exception& e) {
  log_(log_level::error, "{}; tracing stops here", e.what());
  const std::lock_guard lock(mutex_);
  broken_ = true;
  events_ = std::vector<event>();
  written_.notify_all();
}

/// An operation is a pair of asynchronous events, begin and end, since a rank's operations may
/// overlap in any way, and one that never ends should show too.
void trace::format(std::string& lines, const event& e) const {
  const operation_record& op = e.operation;
  const std::int64_t ns = (op.started.time_since_epoch() + op.elapsed + to_wall_).count();
  fmt::format_to(std::back_inserter(lines),
                 R"(,{{"ph":"{0}","cat":"convene","name":"{1}","id2":{{"local":"{2:#x}"}},)"
                 R"("pid":{3},"tid":{3},"ts":{4}.{5:03},"args":{6}}}{7})",
                 op.ended ? 'e' : 'b', op.name, op.serial, e.row, ns / 1000, ns % 1000, to_json(op),
                 '\n');
}

}  // namespace convene::observe
