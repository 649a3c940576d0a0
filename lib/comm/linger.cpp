#include "comm/linger.hpp"

#include <algorithm>

namespace convene::comm {
namespace {

constexpr int closes_per_slice = 256;

}  // namespace

void linger::begin_leaving() {
  if (!is_open()) return;
  stage_ = stage::leaving;
  until_ = core::after(core::clock::now(), limit_);
}

void linger::update_when_idle() {
  if (stage_ == stage::closed) return;
  if (stage_ == stage::leaving) {
    if (!protocol_.peers.has_output() && links_.drained()) close_links();
  } else if (!protocol_.peers.has_output()) {
    until_.reset();
  } else if (!until_) {
    until_ = core::after(core::clock::now(), limit_);
  }
}

void linger::expire(core::time_point now) {
  if (now < deadline()) return;
  until_.reset();
  if (stage_ == stage::leaving) close_links();
}

void linger::await_delivery(waiter& w, const mesh::group& ranks, bool is_group) {
  if (stage_ == stage::closed) return w.on_delivered();
  w.last_frames = protocol_.peers.mark_controls(ranks);
  if (is_open() && !is_group && w.last_frames.empty()) return w.on_delivered();
  w.until = core::after(core::clock::now(), limit_);
  w.is_group = is_group;
  waiters_[&ranks].push_back(w);
  links_.check_soon();
}

/// The engine's last `close` ends when the links close. Any other ends once its last frames are
/// written. On an idle engine a group's `close` also waits until the peers' kernels have
/// everything, in case the process exits next. After the time limit, it waits only for data that a
/// successful operation of this rank relies on.
void linger::end_delivered(core::time_point now, bool idle) {
  const auto is_overdue = [now](const auto& entry) {
    return !entry.second.empty() && now >= entry.second.front().until;
  };
  if (stage_ == stage::leaving && std::ranges::any_of(waiters_, is_overdue) &&
      links_.has_delivered_data()) {
    close_links();
  }
  if (!is_open()) return;
  int ended = 0;
  for (auto& entry : waiters_) {
    for (; !entry.second.empty(); ++ended) {
      if (ended == closes_per_slice) return links_.check_soon();
      waiter& w = entry.second.front();
      const bool overdue = is_overdue(entry);
      if (!overdue && !protocol_.peers.has_sent(w.last_frames)) break;
      w.last_frames.clear();
      if (w.is_group && idle && !(overdue ? links_.has_delivered_data() : links_.drained())) break;
      w.on_delivered();
    }
  }
  std::erase_if(waiters_, [](const auto& entry) { return entry.second.empty(); });
}

bool linger::has_sent_last_frames() const noexcept {
  return is_open() && std::ranges::any_of(waiters_, [this](const auto& entry) {
           if (entry.second.empty()) return false;
           const mesh::control_mark& last_frames = entry.second.front().last_frames;
           return !last_frames.empty() && protocol_.peers.has_sent(last_frames);
         });
}

void linger::close_links() {
  stage_ = stage::closed;
  close_();
  for (auto& entry : waiters_) {
    while (!entry.second.empty()) entry.second.front().on_delivered();
  }
  discard();
}

void linger::discard() noexcept {
  stage_ = stage::closed;
  until_.reset();
  waiters_.clear();
}

}  // namespace convene::comm
