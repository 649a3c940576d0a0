#include "backend/dispatcher.hpp"

#include <algorithm>

#include "backend/completion_queue.hpp"
#include "core/failure.hpp"

namespace convene {

std::string_view to_string(operation_kind kind) noexcept {
  const detail::op_kind own = backends::op_kind_of(kind);
  return static_cast<operation_kind>(own) == kind && suits_backend(own) ? to_string(own)
                                                                        : "unknown";
}

void backend::operation::finish(const error& outcome) const {
  if (completion_) completion_->finish(&outcome);
}

namespace backends {
namespace {

// Both backends would take an unknown operation for an exchange of pieces.
static_assert(std::ranges::count_if(detail::op_trait::table, detail::suits_backend,
                                    &detail::op_trait::row::kind) == 13,
              "handle the new operation in backend/barrier_op.cpp and nccl/calls.cpp");

backend::operation operation_of(const offloaded_op& work) {
  backend::operation op;
  static_cast<backend::arguments&>(op) = arguments_of(work.args, work.mesh_op.sig, work.group.rank);
  op.id = work.timestamp();
  op.group = work.group.id;
  op.communicator = work.communicator;
  op.rank = work.group.rank;
  op.size = static_cast<int>(work.group.members.size());
  return op;
}

/// Wraps a backend's error. A foreign code becomes `backend_failure`, since only convene's own
/// codes can travel to other ranks.
error in_backend(std::string_view name, const error& cause) {
  const int value = cause.code().value();
  const bool ours = cause.code().category() == error_category() && value >= 1 &&
                    value <= static_cast<int>(errc::no_quorum);
  return error(ours ? cause.code() : make_error_code(errc::backend_failure),
               fmt::format("the backend \"{}\" failed: {}", name, cause.message()),
               {cause.ranks().begin(), cause.ranks().end()});
}

}  // namespace

backend::arguments arguments_of(const detail::op_args& args, const mesh::signature& sig, int rank) {
  const bool is_source = args.kind == detail::op_kind::broadcast && rank == args.peer;
  const bool has_input = args.reads_input(rank) && !args.in.omitted();
  const bool has_output = args.uses_output(rank) && !args.out.omitted();
  const dtype type = sig.element();
  const device where = has_input ? args.in.where : (has_output ? args.out.where : device::host());

  backend::arguments view{.kind = static_cast<operation_kind>(args.kind),
                          .in = {nullptr, type, shape(0), where},
                          .out = {nullptr, type, shape(0), where},
                          .peer = args.peer,
                          .opts = args.opts,
                          .send_counts = args.extras->send_counts,
                          .recv_counts = args.extras->recv_counts};
  if (has_input) view.in = {args.in.data, type, shape(args.in.count), where};
  if (is_source) {
    view.in = {args.out.data, type, shape(args.out.count), where};
  } else if (has_output) {
    view.out = {args.out.data, type, shape(args.out.count), where};
  }
  return view;
}

void report_granted(const backend::operation& op) { detail::backend_completion::of(op).grant(); }

const preparation& preparation_of(const backend::operation& op) noexcept {
  return *detail::backend_completion::of(op).prepared;
}

group_handle::group_handle(std::shared_ptr<backend> to, std::uint64_t id, const mesh::group& ranks)
    : group{id, ranks.rank(), ranks.peers()}, backend_(std::move(to)) {
  try {
    backend_->open(group);
  } catch (...) {
    const error cause = in_backend(backend_->name(), core::to_error(std::current_exception()));
    throw exception(core::on_rank(group.rank, cause));
  }
}

offloaded_op::~offloaded_op() {
  if (completion) completion->owner = nullptr;
}

dispatcher::dispatcher(std::shared_ptr<backend> data_backend, mesh::protocol& protocol,
                       std::uint64_t world, std::function<void()> waker)
    : backend_(std::move(data_backend)),
      device_(dynamic_cast<device_backend*>(backend_.get())),
      name_(backend_->name()),
      protocol_(protocol),
      agreement_(protocol, !backend_->matches_by_id()),
      completions_(std::make_shared<completion_queue>()) {
  if (device_ != nullptr) agreement_.share(device_->order(), world, waker);
  completions_->waker = std::move(waker);
}

/// Every operation has finished by now, so nothing more is put in the completion queue.
dispatcher::~dispatcher() {
  const std::lock_guard lock(completions_->mutex);
  completions_->finished.clear();
  completions_->granted.clear();
  completions_->waker = nullptr;
}

error dispatcher::check(const detail::op_args& args, const mesh::signature& sig, int rank) const {
  try {
    if (backend_->supports(arguments_of(args, sig, rank))) return {};
  } catch (...) {
    return in_backend(name_, core::to_error(std::current_exception()));
  }
  mesh::signature described = sig;
  described.kind = args.kind;
  return core::failure(errc::unsupported, "the backend \"{}\" does not support {}", name_,
                       to_string(described));
}

bool dispatcher::start_agreed() {
  // Starts only one, so that the poller can check the length of its time slice between starts.
  agreement::entry* next = agreement_.take_next();
  if (next != nullptr) start(static_cast<offloaded_op&>(*next));
  return next != nullptr;
}

void dispatcher::start(offloaded_op& work) {
  backend::operation op = operation_of(work);
  work.completion = std::make_shared<detail::backend_completion>(completions_, work, work.prepared);
  work.completion->bind(op);
  started_.push_back(work);
  try {
    backend_->start(op);
  } catch (...) {
    op.finish(core::to_error(std::current_exception()));
  }
  agreement_.unblock(work);
}

bool dispatcher::collect_finished() {
  if (!completions_->has_any.load(std::memory_order_acquire)) return false;
  {
    const std::lock_guard lock(completions_->mutex);
    collected_.swap(completions_->finished);
    granted_.swap(completions_->granted);
    completions_->has_any.store(false, std::memory_order_relaxed);
  }
  for (const auto& turn : granted_) {
    if (turn->owner != nullptr) turn->prepared->on_granted();
  }
  granted_.clear();
  for (const auto& done : collected_) {
    if (done->owner != nullptr) conclude(*done->owner, done->outcome());
  }
  collected_.clear();
  return true;
}

void dispatcher::conclude(offloaded_op& work, const error& outcome) {
  mesh::operation& mesh_op = work.mesh_op;
  if (!outcome) {
    device_ != nullptr ? agreement_.confirm_done(work) : agreement_.succeed(work);
  } else if (mesh_op.ctx != nullptr && work.prepared && work.prepared->is_setup()) {
    // The group's setup has failed. An abort gives every rank the cause itself.
    protocol_.failures.abort(mesh_op.ctx->root(), attribute(work, outcome));
  } else {
    protocol_.operations.fail(mesh_op, attribute(work, outcome));
  }
  protocol_.operations.make_runnable(mesh_op);
}

/// Wraps the backend's `outcome` in an error that names this rank, unless `outcome` names ranks.
error dispatcher::attribute(const offloaded_op& work, const error& outcome) const {
  error cause = core::on_rank(work.group.rank, in_backend(name_, outcome));
  if (outcome.ranks().empty()) return cause;
  return error(cause.code(), std::string(cause.message()),
               {outcome.ranks().begin(), outcome.ranks().end()});
}

void dispatcher::fail_if_done(offloaded_op& work, const error& cause) {
  if (device_ == nullptr || !work.awaits_done()) return;
  protocol_.offloads.fail_alone(
      work.mesh_op, error(cause.code(),
                          fmt::format("{}; its kernel has ended here, so it may succeed elsewhere",
                                      cause.message()),
                          {cause.ranks().begin(), cause.ranks().end()}));
}

bool dispatcher::cancel_and_release(offloaded_op& work, bool wait) {
  agreement_.unblock(work);
  if (!work.completion || !work.mesh_op.failure) return true;
  if (core::is_linked<backend>(work) &&
      work.mesh_op.offload == mesh::operation::offload_state::committed) {
    // A committed operation's failure aborts its group. Cancel the group's newest operation first,
    // or the backend could run a later one in place of a cancelled one.
    for (auto it = started_.end(); it != started_.begin();) {
      if (offloaded_op& previous = *std::prev(it); &previous.group == &work.group) {
        cancel(previous);
      } else {
        --it;
      }
    }
  }
  if (core::is_linked<backend>(work)) cancel(work);
  if (wait && device_ != nullptr) device_->abort_blockers_later(work.group.id, false);
  if (wait) work.completion->wait();
  return work.completion->finished();
}

buffer_use dispatcher::try_release_buffers(offloaded_op& work) {
  if (!work.completion) return buffer_use::by_kernel;
  return work.completion->finished()
             ? buffer_use::none
             : device_->try_release_buffers(operation_of(work), *work.prepared);
}

void dispatcher::cancel(offloaded_op& work) {
  core::unlink<backend>(work);
  backend::operation op = operation_of(work);
  if (!work.completion->finished() && work.completion->bind(op)) backend_->cancel(op);
}

bool dispatcher::prepare_to_sleep() {
  const std::lock_guard lock(completions_->mutex);
  completions_->asleep = !completions_->has_any.load(std::memory_order_relaxed);
  return completions_->asleep;
}

void dispatcher::wake() {
  const std::lock_guard lock(completions_->mutex);
  completions_->asleep = false;
}

}  // namespace backends
}  // namespace convene
