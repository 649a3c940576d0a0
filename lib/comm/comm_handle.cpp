#include "comm/comm_handle.hpp"

namespace convene::detail {

communicator comm_handle::make_handle(const std::shared_ptr<comm::engine>& owner,
                                      const std::shared_ptr<comm::comm_state>& comm) {
  communicator handle;
  try {
    handle.group_ = std::make_shared<comm_handle>(owner, comm);
  } catch (const std::bad_alloc&) {
    release(*owner, comm);  // Otherwise `comm` stays open, and its peers wait for ever.
    throw;
  }
  return handle;
}

communicator comm_handle::open_world(const std::shared_ptr<comm::engine>& owner) {
  const auto world =
      owner->comms.make_group(owner->protocol.world(), owner->settings.id, owner->settings.epoch);
  owner->enter([e = owner.get(), world] { e->comms.add_group(world, e->protocol.world()); });
  return make_handle(owner, world);
}

communicator comm_handle::open_lane(const std::shared_ptr<comm::engine>& owner,
                                    const std::shared_ptr<comm::comm_state>& parent,
                                    std::uint64_t id) {
  const auto lane = std::make_shared<comm::comm_state>(parent, id);
  owner->enter([e = owner.get(), lane] { e->comms.add_lane(lane); });
  return make_handle(owner, lane);
}

void comm_handle::abort(error cause) const {
  engine->enter(
      [e = engine.get(), comm = state, why = std::move(cause)] { e->comms.abort(*comm, why); });
}

void comm_handle::evict(int rank) const {
  engine->enter([e = engine.get(), comm = state, rank] { e->comms.evict(*comm, rank); });
}

void comm_handle::release(comm::engine& owner, const std::shared_ptr<comm::comm_state>& comm) {
  comm->release_id();
  owner.enter([&owner, comm] {
    if (comm->parent) owner.cork_until_batch_ends();
    owner.comms.release(*comm);
  });
}

const std::shared_ptr<comm_handle>& handle_of(const communicator& handle) noexcept {
  return comm_handle::of(handle);
}

}  // namespace convene::detail
