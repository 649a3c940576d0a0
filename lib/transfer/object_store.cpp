// A get opens a stream to the owner and names the object. The owner then offers it, as a send does.

#include <map>
#include <mutex>

#include <convene/object_store.hpp>

#include "comm/comm_handle.hpp"
#include "core/random.hpp"
#include "transfer/offer_protocol.hpp"

namespace convene::transfer {
namespace {

comm::stream_topic store_topic() noexcept {
  return {comm::stream_mode::revocable, 0, object_service};
}

}  // namespace

/// One rank's objects on one communicator. It has a mutex of its own, since `put` and `erase` run
/// on the user's thread and not as entries.
class object_table {
 public:
  std::uint64_t put(ready_bundle object) {
    const std::lock_guard lock(mutex_);
    objects_.emplace(++last_, std::move(object));
    return last_;
  }

  bool erase(std::uint64_t number) {
    std::unique_lock lock(mutex_);
    const auto erased = objects_.extract(number);
    lock.unlock();  // Destroying the tensors runs users' code, which may use this store.
    return !erased.empty();
  }

  /// Returns a copy of the object that lasts as long as `op`. Fails `op` if there is none.
  const ready_bundle& find(composed_op& op, std::uint64_t number) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(number);
    if (found != objects_.end()) return op.keep<ready_bundle>(found->second);
    fail(op, errc::invalid_argument, "there is no object {:x}: it is unknown, or has been erased",
         number);
  }

  /// The gets that are reading one object, and the `wait_unused` calls that wait for them.
  struct usage {
    std::size_t readers = 0;
    core::list<waiter, waiter> waiters;
  };

  std::map<std::uint64_t, usage> in_use;  ///< By object. Guarded by the engine's lock.

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, ready_bundle> objects_;
  // Numbers start at random, so that a reference into a destroyed store matches nothing in another.
  std::uint64_t last_ = core::random_value() / 2;
};

}  // namespace convene::transfer

namespace convene::detail {

class store_handle {
 public:
  explicit store_handle(std::shared_ptr<comm_handle> of)
      : comm(std::move(of)), objects(comm->state->share_store<transfer::object_table>()) {}

  const std::shared_ptr<comm_handle> comm;
  const std::shared_ptr<transfer::object_table> objects;
};

}  // namespace convene::detail

namespace convene::transfer {
namespace {

using detail::transfer_call;

/// Counts one reader of an object. It must outlast the transfer's sub-operations, but a body that
/// throws destroys its locals at once. So the transfer is forked, and this is the parent's local.
class reading {
 public:
  reading(object_table& objects, std::uint64_t number)
      : objects_(objects), usage_(objects.in_use.try_emplace(number).first) {
    ++usage_->second.readers;
  }
  reading(const reading&) = delete;
  reading& operator=(const reading&) = delete;
  ~reading() {
    if (--usage_->second.readers > 0) return;
    for (waiter& w : usage_->second.waiters) w.who.wake();
    objects_.in_use.erase(usage_);
  }

 private:
  object_table& objects_;
  std::map<std::uint64_t, object_table::usage>::iterator usage_;
};

/// `own` requires that the object be this rank's.
error check_ref(const comm::comm_state& comm, std::uint64_t store, std::int64_t owner, bool own) {
  if (store != comm.id || owner < 0 || owner >= comm.ranks->size()) {
    return error(errc::invalid_argument,
                 "the reference is unknown: it is empty, or of another communicator's store");
  }
  if (!own || owner == comm.ranks->rank()) return {};
  return core::failure(errc::invalid_argument, "the object is rank {}'s", owner);
}

task send_object(composed_op& op, comm::stream s, send_source src) {
  op.stream.adopt(s);
  co_await offer_and_send(op, src);
}

task answer_get(composed_op& op, object_table& objects, comm::stream s) {
  op.stream.adopt(s);
  if (op.comm.closing) {
    throw exception(error(errc::closed, fmt::format("rank {} is leaving", op.rank), {op.rank}));
  }
  co_await await_inline(op);
  const auto number = core::decoder(s.message()).get<std::uint64_t>();
  s.pop_message();
  const ready_bundle& object = objects.find(op, number);
  const reading counted(objects, number);
  comm::sub_op& sending = op.fork([&](composed_op& sender) {
    return send_object(sender, op.stream.release(), {object.value, object.ready});
  });
  co_await finish(op, sending);
}

task run_serve(composed_op& op, const std::shared_ptr<object_table>& objects) {
  for (;;) {
    op.stream.accept(std::nullopt, store_topic(), true);
    while (!op.stream) co_await op.event();
    op.detach(op_kind::get, [&](composed_op& responder) {
      return answer_get(responder, *responder.keep<std::shared_ptr<object_table>>(objects),
                        op.stream.release());
    });
    co_await op.yield_if_due(16 * cost_per_tensor);
  }
}

task run_get(composed_op& op, object_table& objects, transfer_call& call, readiness targets) {
  const detail::transfer_args& given = call.given;
  if (const error fault = check_ref(op.comm, given.store, given.peer, false)) fail(op, fault);
  targets.require(op);
  if (given.peer == op.rank) {
    const ready_bundle& object = objects.find(op, given.object);
    const reading counted(objects, given.object);
    auto& taken = op.keep<bundle>();
    comm::sub_op& receiving = op.fork([&](composed_op& receiver) {
      receiver.opts.progress = op.opts.progress;
      return receive_local(receiver, {object.value, object.ready}, given.terms, targets, op.rank,
                           taken);
    });
    co_await finish(op, receiving);
    result_of<bundle>(call) = std::move(taken);
    co_return;
  }
  op.stream.open(given.peer, store_topic());
  op.stream->send(core::encoder().put(given.object).bytes());
  auto& offered = op.keep<manifest>();
  co_await receive_offer(op, given.terms, offered);
  co_await accept_and_receive(op, offered, given.terms, targets, result_of<bundle>(call));
}

task run_wait_unused(composed_op& op, object_table& objects, const detail::transfer_args& given) {
  require_kind<op_kind::wait_unused>(given.kind);
  if (const error fault = check_ref(op.comm, given.store, given.peer, true)) fail(op, fault);
  const auto usage = objects.in_use.find(given.object);
  if (usage == objects.in_use.end()) co_return;
  waiter self(op);
  usage->second.waiters.push_back(self);
  while (core::is_linked<waiter>(self)) co_await op.event();
}

detail::store_handle& require_store(const std::shared_ptr<detail::store_handle>& store,
                                    std::string_view operation) {
  if (!store) core::raise(errc::invalid_argument, "{}: the handle is empty", operation);
  return *store;
}

}  // namespace
}  // namespace convene::transfer

namespace convene {

object_store::object_store(const communicator& comm) {
  if (!comm) core::raise(errc::invalid_argument, "object_store: the communicator is empty");
  store_ = std::make_shared<detail::store_handle>(detail::handle_of(comm));
}

object_ref object_store::put(bundle value, const options& opts) const {
  const detail::store_handle& store = transfer::require_store(store_, "put");
  transfer::readiness ready = transfer::prepare_tensors(*store.comm->engine, value, opts);
  if (ready.failure) throw exception(core::within("put", ready.failure));
  const comm::comm_state& comm = *store.comm->state;
  return {comm.id, store.objects->put({std::move(value), std::move(ready)}), comm.ranks->rank()};
}

bool object_store::erase(const object_ref& ref) const {
  const detail::store_handle& store = transfer::require_store(store_, "erase");
  if (const error fault = transfer::check_ref(*store.comm->state, ref.store, ref.owner, true))
    throw exception(core::within("erase", fault));
  return store.objects->erase(ref.object);
}

detail::transfer_args object_store::about(const object_ref& ref, detail::op_kind kind,
                                          const options& opts, intake terms) noexcept {
  const int owner = std::in_range<int>(ref.owner) ? static_cast<int>(ref.owner) : -1;
  detail::transfer_args args(kind, owner, opts, {}, std::move(terms));
  args.store = ref.store;
  args.object = ref.object;
  return args;
}

const asio::any_io_executor& detail::executor_of(const store_handle& target) noexcept {
  return executor_of(*target.comm);
}

void detail::run_out_of_memory(store_handle& target) noexcept { run_out_of_memory(*target.comm); }

void detail::start(store_handle& target, transfer_call& call, const asio::cancellation_slot& slot) {
  comm::engine& engine = *target.comm->engine;
  const auto targets = transfer::prepare_tensors(engine, call.given.terms, call.given.opts);
  comm::start_composed(engine, *target.comm->state, call, slot,
                       [&call, objects = target.objects, targets](comm::composed_op& op) {
                         const auto& kept =
                             op.keep<std::shared_ptr<transfer::object_table>>(objects);
                         if (call.given.kind == op_kind::serve)
                           return transfer::run_serve(op, kept);
                         if (call.given.kind == op_kind::get)
                           return transfer::run_get(op, *kept, call, targets);
                         return transfer::run_wait_unused(op, *kept, call.given);
                       });
}

}  // namespace convene
