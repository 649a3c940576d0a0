#include "backend/dispatcher.hpp"

#include "backend/handover.hpp"
#include "core/failure.hpp"

namespace convene {

static_assert(static_cast<int>(operation_kind::recv) == static_cast<int>(detail::op_kind::recv));

std::string_view to_string(operation_kind kind) noexcept {
  const bool known = kind >= operation_kind::all_reduce && kind <= operation_kind::recv;
  return known ? to_string(static_cast<detail::op_kind>(kind)) : "unknown";
}

void backend::operation::finish(const error& outcome) const {
  if (handover_) handover_->finish(&outcome);
}

namespace backends {
namespace {

backend::arguments arguments_of(const detail::request& args, const mesh::signature& sig, int rank) {
  const bool is_source = args.kind == detail::op_kind::broadcast && rank == args.peer;
  const bool gives = args.reads_input(rank) && !args.in.omitted();
  const bool takes = args.uses_output(rank) && !args.out.omitted();
  const dtype type = sig.element();
  const device where = gives ? args.in.where : (takes ? args.out.where : device::host());

  backend::arguments view{.kind = static_cast<operation_kind>(args.kind),
                          .in = {nullptr, type, shape(0), where},
                          .out = {nullptr, type, shape(0), where},
                          .peer = args.peer,
                          .opts = args.opts,
                          .send_counts = args.send_counts,
                          .recv_counts = args.recv_counts};
  if (gives) view.in = {args.in.data, type, shape(args.in.count), where};
  if (is_source) {
    view.in = {args.out.data, type, shape(args.out.count), where};
  } else if (takes) {
    view.out = {args.out.data, type, shape(args.out.count), where};
  }
  return view;
}

backend::operation operation_of(const assignment& a) {
  backend::operation op;
  static_cast<backend::arguments&>(op) = arguments_of(a.args, a.exchange.sig, a.group.rank);
  op.id = a.place();
  op.group = a.group.id;
  op.communicator = a.communicator;
  op.rank = a.group.rank;
  op.size = static_cast<int>(a.group.members.size());
  return op;
}

/// Only convene's own codes can travel to other ranks.
error in_backend(std::string_view name, const error& cause) {
  const int value = cause.code().value();
  const bool ours = cause.code().category() == error_category() && value >= 1 &&
                    value <= static_cast<int>(errc::no_quorum);
  return error(ours ? cause.code() : make_error_code(errc::backend_failure),
               fmt::format("the backend \"{}\" failed: {}", name, cause.message()),
               {cause.ranks().begin(), cause.ranks().end()});
}

}  // namespace

const preparation& preparation_of(const backend::operation& op) noexcept {
  return *detail::handover::of(op).prepared;
}

attachment::attachment(std::shared_ptr<backend> to, std::uint64_t id, const mesh::group& ranks)
    : group{id, ranks.rank(), ranks.peers()}, backend_(std::move(to)) {
  try {
    backend_->open(group);
  } catch (...) {
    const error cause = in_backend(backend_->name(), core::to_error(std::current_exception()));
    throw exception(core::on_rank(group.rank, cause));
  }
}

assignment::~assignment() {
  if (handed) handed->owner = nullptr;
}

dispatcher::dispatcher(std::shared_ptr<backend> mover, mesh::node& node, std::uint64_t world,
                       std::function<void()> waker)
    : backend_(std::move(mover)),
      device_(dynamic_cast<device_backend*>(backend_.get())),
      name_(backend_->name()),
      node_(node),
      agreement_(node, !backend_->matches_by_id()),
      tray_(std::make_shared<tray>()) {
  if (device_ != nullptr) agreement_.share(device_->order(), world, waker);
  tray_->waker = std::move(waker);
}

/// Every operation has finished, so nothing more is put in the tray.
dispatcher::~dispatcher() {
  const std::lock_guard lock(tray_->mutex);
  tray_->finished.clear();
  tray_->waker = nullptr;
}

error dispatcher::check(const detail::request& args, const mesh::signature& sig, int rank) const {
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
  // One at a time, since the poller looks at the clock between steps.
  agreement::entry* next = agreement_.take_next();
  if (next != nullptr) start(static_cast<assignment&>(*next));
  return next != nullptr;
}

void dispatcher::start(assignment& a) {
  backend::operation op = operation_of(a);
  a.handed = std::make_shared<detail::handover>(tray_, a, a.prepared);
  a.handed->entrust(op);
  started_.push_back(a);
  try {
    backend_->start(op);
  } catch (...) {
    op.finish(core::to_error(std::current_exception()));
  }
  agreement_.pass(a);
}

bool dispatcher::collect_finished() {
  if (!tray_->has_any.load(std::memory_order_acquire)) return false;
  {
    const std::lock_guard lock(tray_->mutex);
    collected_.swap(tray_->finished);
    tray_->has_any.store(false, std::memory_order_relaxed);
  }
  for (const auto& done : collected_) {
    if (done->owner != nullptr) conclude(*done->owner, done->outcome());
  }
  collected_.clear();
  return true;
}

void dispatcher::conclude(assignment& a, const error& outcome) {
  mesh::exchange& x = a.exchange;
  if (!outcome) {
    device_ != nullptr ? agreement_.vouch(a) : agreement_.succeed(a);
  } else if (x.home != nullptr && a.prepared && a.prepared->is_for != preparation::purpose::data) {
    node_.abort(*x.home, blame(a, outcome));  // Every rank is to hear the cause itself.
  } else {
    node_.fail(x, blame(a, outcome));
  }
  node_.make_ready(x);
}

error dispatcher::blame(const assignment& a, const error& outcome) const {
  error cause = core::on_rank(a.group.rank, in_backend(name_, outcome));
  if (outcome.ranks().empty()) return cause;
  return error(cause.code(), std::string(cause.message()),
               {outcome.ranks().begin(), outcome.ranks().end()});
}

bool dispatcher::recall(assignment& a, bool wait) {
  agreement_.pass(a);
  if (!a.handed || !a.exchange.failure) return true;
  if (core::is_linked<backend>(a) && a.exchange.bond == mesh::exchange::pledge::committed) {
    // Its whole group has failed. Newest first, or a later one could move up into its place.
    for (auto it = started_.end(); it != started_.begin();) {
      if (assignment& previous = *std::prev(it); &previous.group == &a.group) {
        cancel(previous);
      } else {
        --it;
      }
    }
  }
  if (core::is_linked<backend>(a)) cancel(a);
  if (wait && device_ != nullptr) device_->hurry(a.group.id, false);
  if (wait) a.handed->wait();
  return a.handed->finished();
}

hold dispatcher::reclaim(assignment& a) {
  if (!a.handed) return hold::by_kernel;
  return a.handed->finished() ? hold::none : device_->reclaim(operation_of(a), *a.prepared);
}

void dispatcher::cancel(assignment& a) {
  core::unlink<backend>(a);
  backend::operation op = operation_of(a);
  if (!a.handed->finished() && a.handed->entrust(op)) backend_->cancel(op);
}

bool dispatcher::prepare_to_sleep() {
  const std::lock_guard lock(tray_->mutex);
  tray_->asleep = tray_->finished.empty();
  return tray_->asleep;
}

void dispatcher::wake() {
  const std::lock_guard lock(tray_->mutex);
  tray_->asleep = false;
}

}  // namespace backends
}  // namespace convene
