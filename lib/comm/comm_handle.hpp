#pragma once

#include <memory>

#include <convene/communicator.hpp>

#include "comm/engine.hpp"

namespace convene::detail {

class comm_handle {
 public:
  comm_handle(std::shared_ptr<comm::engine> rank, std::shared_ptr<comm::comm_state> comm) noexcept
      : engine(std::move(rank)), state(std::move(comm)) {}
  comm_handle(const comm_handle&) = delete;
  comm_handle& operator=(const comm_handle&) = delete;
  ~comm_handle() { engine->release(state); }

  static communicator make_handle(const std::shared_ptr<comm::engine>& rank,
                                  const std::shared_ptr<comm::comm_state>& comm) {
    communicator handle;
    try {
      handle.group_ = std::make_shared<comm_handle>(rank, comm);
    } catch (const std::bad_alloc&) {
      rank->release(comm);  // Otherwise it stays open, and its peers wait for it for ever.
      throw;
    }
    return handle;
  }

  /// Opens the world. Call it once the engine has all its links.
  static communicator make_handle(const std::shared_ptr<comm::engine>& rank) {
    return make_handle(rank, rank->open_world());
  }

  /// Null for an empty handle.
  static const std::shared_ptr<comm_handle>& of(const communicator& handle) noexcept {
    return handle.group_;
  }

  const std::shared_ptr<comm::engine> engine;
  const std::shared_ptr<comm::comm_state> state;
};

}  // namespace convene::detail
