// A get dials the owner and names the object. The owner then gives it, as a sender would.

#include <map>
#include <mutex>

#include <convene/object_store.hpp>

#include "comm/membership.hpp"
#include "core/random.hpp"
#include "transfer/protocol.hpp"

namespace convene::transfer {
namespace {

constexpr mesh::topic store_topic{mesh::topic_kind::object, 0};

struct stored {
  bundle value;
  clearance ready;
};

}  // namespace

/// One rank's objects.
class shelf {
 public:
  std::uint64_t put(stored object) {
    const std::lock_guard lock(mutex_);
    objects_.emplace(++last_, std::move(object));
    return last_;
  }

  bool erase(std::uint64_t number) {
    std::unique_lock lock(mutex_);
    const auto erased = objects_.extract(number);
    lock.unlock();  // The tensors' owners may do anything as they go.
    return !erased.empty();
  }

  /// A copy that lasts as long as the errand, or else the errand fails.
  const stored& find(errand& e, std::uint64_t number) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(number);
    if (found != objects_.end()) return e.keep<stored>(found->second);
    refuse(e, errc::invalid_argument, "there is no object {:x}: it is unknown, or has been erased",
           number);
  }

  struct usage {
    std::size_t readers = 0;
    core::list<waiter, waiter> waiters;
  };

  std::map<std::uint64_t, usage> in_use;  ///< Guarded by the engine's lock.

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, stored> objects_;
  // Random, so that a reference into a store that has gone names nothing in the next.
  std::uint64_t last_ = core::random_value() / 2;
};

}  // namespace convene::transfer

namespace convene::detail {

class store_handle {
 public:
  explicit store_handle(std::shared_ptr<membership> of)
      : group(std::move(of)), objects(group->session->share_store<transfer::shelf>()) {}

  const std::shared_ptr<membership> group;
  const std::shared_ptr<transfer::shelf> objects;
};

}  // namespace convene::detail

namespace convene::transfer {
namespace {

using detail::transfer_call;

/// Counts as a reader of an object. It is a variable of a script that forks the reading, so that it
/// outlasts every step of that.
class reading {
 public:
  reading(shelf& objects, std::uint64_t number)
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
  shelf& objects_;
  std::map<std::uint64_t, shelf::usage>::iterator usage_;
};

error check_ref(const comm::session& group, std::uint64_t store, std::int64_t owner, bool own) {
  if (store != group.id || owner < 0 || owner >= group.ranks->size()) {
    return error(errc::invalid_argument,
                 "the reference is unknown: it is empty, or of another communicator's store");
  }
  if (!own || owner == group.ranks->rank()) return {};
  return core::failure(errc::invalid_argument, "the object is rank {}'s", owner);
}

task give_object(errand& e, mesh::line& w, gift g) {
  e.take_line(w);
  co_await give(e, g);
}

task answer_get(errand& e, shelf& objects, mesh::line& w) {
  e.take_line(w);
  if (e.group.closing) {
    throw exception(error(errc::closed, fmt::format("rank {} is leaving", e.rank), {e.rank}));
  }
  co_await await_note(e);
  const auto number = core::decoder(w.first_note()).get<std::uint64_t>();
  e.node.drop_note(w);
  const stored& object = objects.find(e, number);
  const reading counted(objects, number);
  comm::step& giving = e.fork([&](errand& giver) {
    return give_object(giver, e.release_line(), {object.value, object.ready});
  });
  co_await finish(e, giving);
}

task serve_script(errand& e, const std::shared_ptr<shelf>& objects) {
  for (;;) {
    e.listen(mesh::any_peer, store_topic, true);
    while (!e.has_line()) co_await e.event();
    e.detach(op_kind::get, [&](errand& answerer) {
      return answer_get(answerer, *answerer.keep<std::shared_ptr<shelf>>(objects),
                        e.release_line());
    });
    co_await e.pace(16 * effort_per_tensor);
  }
}

task get_script(errand& e, shelf& objects, transfer_call& call, clearance targets) {
  const detail::transfer_request& given = call.given;
  if (const error fault = check_ref(e.group, given.store, given.peer, false)) refuse(e, fault);
  targets.require(e);
  if (given.peer == e.rank) {
    const stored& object = objects.find(e, given.object);
    const reading counted(objects, given.object);
    auto& taken = e.keep<bundle>();
    comm::step& taking = e.fork([&](errand& taker) {
      taker.opts.progress = e.opts.progress;
      return take_own(taker, {object.value, object.ready}, given.terms, targets, e.rank, taken);
    });
    co_await finish(e, taking);
    result_of<bundle>(call) = std::move(taken);
    co_return;
  }
  e.take_line(e.node.dial(*e.group.lane, given.peer, store_topic));
  e.node.tell(e.line(), core::encoder().put(given.object).bytes());
  auto& offered = e.keep<manifest>();
  co_await hear_offer(e, given.terms, offered);
  co_await take(e, offered, given.terms, targets, result_of<bundle>(call));
}

task wait_script(errand& e, shelf& objects, const detail::transfer_request& given) {
  if (const error fault = check_ref(e.group, given.store, given.peer, true)) refuse(e, fault);
  const auto usage = objects.in_use.find(given.object);
  if (usage == objects.in_use.end()) co_return;
  waiter self(e);
  usage->second.waiters.push_back(self);
  while (core::is_linked<waiter>(self)) co_await e.event();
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
  store_ = std::make_shared<detail::store_handle>(detail::group_of(comm));
}

object_ref object_store::put(bundle value, const options& opts) const {
  const detail::store_handle& store = transfer::require_store(store_, "put");
  transfer::clearance ready = transfer::clear(*store.group->engine, value.tensors(), opts);
  if (ready.refusal) throw exception(core::within("put", ready.refusal));
  const comm::session& group = *store.group->session;
  return {group.id, store.objects->put({std::move(value), std::move(ready)}), group.ranks->rank()};
}

bool object_store::erase(const object_ref& ref) const {
  const detail::store_handle& store = transfer::require_store(store_, "erase");
  if (const error fault = transfer::check_ref(*store.group->session, ref.store, ref.owner, true))
    throw exception(core::within("erase", fault));
  return store.objects->erase(ref.object);
}

detail::transfer_request object_store::about(const object_ref& ref, detail::op_kind kind,
                                             const options& opts, intake terms) noexcept {
  const int owner = std::in_range<int>(ref.owner) ? static_cast<int>(ref.owner) : -1;
  detail::transfer_request args(kind, owner, opts, {}, std::move(terms));
  args.store = ref.store;
  args.object = ref.object;
  return args;
}

const asio::any_io_executor& detail::executor_of(const store_handle& target) noexcept {
  return executor_of(*target.group);
}

void detail::run_out_of_memory(store_handle& target) noexcept { run_out_of_memory(*target.group); }

void detail::start(store_handle& target, transfer_call& call, const asio::cancellation_slot& slot) {
  comm::engine& host = *target.group->engine;
  const auto targets = transfer::clear(host, call.given.terms, call.given.opts);
  host.start_errand(*target.group->session, call, slot,
                    [&call, objects = target.objects, targets](comm::errand& e) {
                      const auto& kept = e.keep<std::shared_ptr<transfer::shelf>>(objects);
                      if (call.given.kind == op_kind::serve) return transfer::serve_script(e, kept);
                      if (call.given.kind == op_kind::get)
                        return transfer::get_script(e, *kept, call, targets);
                      return transfer::wait_script(e, *kept, call.given);
                    });
}

}  // namespace convene
