#pragma once

#include <memory>

#include <convene/communicator.hpp>

#include "comm/engine.hpp"

namespace convene::detail {

class membership {
 public:
  membership(std::shared_ptr<comm::engine> rank, std::shared_ptr<comm::session> group) noexcept
      : engine(std::move(rank)), session(std::move(group)) {}
  membership(const membership&) = delete;
  membership& operator=(const membership&) = delete;
  ~membership() { engine->release(session); }

  static communicator make_handle(const std::shared_ptr<comm::engine>& rank,
                                  const std::shared_ptr<comm::session>& group) {
    communicator handle;
    try {
      handle.group_ = std::make_shared<membership>(rank, group);
    } catch (const std::bad_alloc&) {
      rank->release(group);  // Or it would stay open for good, and its peers would wait for it.
      throw;
    }
    return handle;
  }

  /// The world, once the engine has all its links.
  static communicator make_handle(const std::shared_ptr<comm::engine>& rank) {
    return make_handle(rank, rank->open_world());
  }

  /// Null for an empty handle.
  static const std::shared_ptr<membership>& of(const communicator& handle) noexcept {
    return handle.group_;
  }

  const std::shared_ptr<comm::engine> engine;
  const std::shared_ptr<comm::session> session;
};

}  // namespace convene::detail
