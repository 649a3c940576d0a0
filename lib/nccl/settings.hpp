#pragma once

#include <string>

#include <convene/settings.hpp>

namespace convene::nccl {

struct settings {
  int device = 0;
  std::string cudart_library;
  std::string nccl_library;
  polling_kind polling = polling_kind::loop;
};

}  // namespace convene::nccl
