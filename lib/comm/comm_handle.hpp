#pragma once

#include <memory>

#include <convene/communicator.hpp>

#include "comm/engine.hpp"

namespace convene::detail {

/// The state that all copies of one `communicator` share. Destroying it makes this rank leave the
/// communicator, once its operations have ended. Any thread may use it.
class comm_handle {
 public:
  comm_handle(std::shared_ptr<comm::engine> owner, std::shared_ptr<comm::comm_state> comm) noexcept
      : engine(std::move(owner)), state(std::move(comm)) {}
  comm_handle(const comm_handle&) = delete;
  comm_handle& operator=(const comm_handle&) = delete;
  ~comm_handle() { release(*engine, state); }

  static communicator make_handle(const std::shared_ptr<comm::engine>& owner,
                                  const std::shared_ptr<comm::comm_state>& comm);

  /// Returns the world's communicator. Call it once, when the engine has all its links.
  static communicator open_world(const std::shared_ptr<comm::engine>& owner);

  /// Throws `exception` if this rank still holds lane `id` of `parent`, or lanes nest too deep.
  static communicator open_lane(const std::shared_ptr<comm::engine>& owner,
                                const std::shared_ptr<comm::comm_state>& parent, std::uint64_t id);

  /// Null for an empty handle.
  static const std::shared_ptr<comm_handle>& of(const communicator& handle) noexcept {
    return handle.group_;
  }

  void abort(error cause) const;
  void evict(int rank) const;

  const std::shared_ptr<comm::engine> engine;
  const std::shared_ptr<comm::comm_state> state;

 private:
  static void release(comm::engine& owner, const std::shared_ptr<comm::comm_state>& comm);
};

}  // namespace convene::detail
