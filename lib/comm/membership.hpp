#pragma once

#include <memory>

#include <convene/communicator.hpp>

#include "comm/engine.hpp"

namespace convene::detail {

class membership {
 public:
  explicit membership(std::shared_ptr<comm::engine> rank) noexcept : engine(std::move(rank)) {}
  membership(const membership&) = delete;
  membership& operator=(const membership&) = delete;
  ~membership() { engine->release(); }

  static communicator make_handle(std::shared_ptr<comm::engine> rank) {
    communicator handle;
    handle.group_ = std::make_shared<membership>(std::move(rank));
    return handle;
  }

  const std::shared_ptr<comm::engine> engine;
};

}  // namespace convene::detail
