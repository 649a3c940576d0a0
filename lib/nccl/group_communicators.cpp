#include "nccl/group_communicators.hpp"

namespace convene::nccl {

group_communicators::~group_communicators() {
  for_each([](const std::shared_ptr<communicator>& comm) { comm->close(); });
}

task_ptr group_communicators::make_task(backend::operation op) {
  const backends::preparation& prepared = backends::preparation_of(op);
  const bool is_transfer = op.kind == operation_kind::send || op.kind == operation_kind::recv;
  if (!is_transfer || (has_whole_ && !prepared.is_setup())) {
    has_whole_ |= prepared.action == backends::device_action::init;
    return std::make_shared<task>(op, prepared, whole(), settings_.polling);
  }
  const int peer = op.peer;
  op.size = peer == rank_ ? 1 : 2;
  op.rank = rank_ > peer ? 1 : 0;
  op.peer = peer > rank_ ? 1 : 0;
  return std::make_shared<task>(op, prepared, shared_with(peer), settings_.polling);
}

const std::shared_ptr<communicator>& group_communicators::whole() {
  if (!whole_) whole_ = thread_.add_communicator(settings_, world_, rank_, size_);
  return whole_;
}

const std::shared_ptr<communicator>& group_communicators::shared_with(int peer) {
  if (const auto found = pairs_.find(peer); found != pairs_.end()) return found->second;
  const bool is_alone = peer == rank_;
  const auto made =
      thread_.add_communicator(settings_, world_, rank_ > peer ? 1 : 0, is_alone ? 1 : 2);
  const auto& kept = pairs_.emplace(peer, made).first->second;
  if (!is_alone) return kept;
  // No other rank takes part, so its setup needs no agreement, and goes just before its first use.
  static const auto& steps = *new std::array{backends::preparation(backends::device_action::load),
                                             backends::preparation(backends::device_action::init)};
  for (const backends::preparation& step : steps)
    thread_.submit(std::make_shared<task>(backend::operation(), step, made, settings_.polling));
  return kept;
}

}  // namespace convene::nccl
