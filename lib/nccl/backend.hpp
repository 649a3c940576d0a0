#pragma once

#include <future>
#include <memory>

#include "backend/device_backend.hpp"
#include "nccl/communicator.hpp"
#include "nccl/settings.hpp"

namespace convene::nccl {

/// Makes the backend of one rank of one world. It loads no library until its first group is set up.
std::shared_ptr<backends::device_backend> make_backend(const settings& chosen);

/// Makes the whole communicator of `group`, whose setup has yet to start, a queue's. `backend`
/// comes from `make_backend`.
std::shared_ptr<communicator> make_queue(backends::device_backend& backend, std::uint64_t group,
                                         const warm_up_plan& plan);

/// Loads CUDA and NCCL on a thread of its own, and gives the error that a setup would meet there.
std::future<error> load_libraries(const settings& chosen);

}  // namespace convene::nccl
