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

  static communicator make_handle(std::shared_ptr<comm::engine> rank,
                                  std::shared_ptr<comm::session> group) {
    communicator handle;
    handle.group_ = std::make_shared<membership>(std::move(rank), std::move(group));
    return handle;
  }

  /// The world, once the engine has all its links.
  static communicator make_handle(std::shared_ptr<comm::engine> rank) {
    auto world = rank->open_world();
    return make_handle(std::move(rank), std::move(world));
  }

  /// Null for an empty handle.
  static const std::shared_ptr<membership>& of(const communicator& handle) noexcept {
    return handle.group_;
  }

  const std::shared_ptr<comm::engine> engine;
  const std::shared_ptr<comm::session> session;
};

}  // namespace convene::detail
