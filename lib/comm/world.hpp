#pragma once

// Makes one rank of a world from its settings and its links: for `connect`, and for a join.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <asio/awaitable.hpp>
#include <asio/ip/address.hpp>

#include <convene/config.hpp>

#include "comm/engine.hpp"
#include "link/wireup.hpp"

namespace convene::comm {

/// What a rank of a world passes on to the worlds that it enters by `admit` or `join`.
struct world_origin {
  config settings;  ///< Without its backend, which a closed world must let go of.
  std::weak_ptr<backend> users_backend;
  std::string secret;  ///< The one that its links have proved, whether given or made up.
  /// This rank's end of a link to another host. Empty if the world is on one host.
  std::optional<asio::ip::address> address;
  std::shared_ptr<observe::trace> tracing;
};

/// What the ranks have settled about a world before they make their engines.
struct world_facts {
  std::uint64_t id = 0;
  std::uint64_t epoch = 0;
  std::string secret = {};
  std::vector<int> without_gpu = {};
  /// If null, the trace that the settings name is opened, if any.
  std::shared_ptr<observe::trace> tracing = nullptr;
};

/// Describes the settings that all ranks must share, so that ranks can compare their texts.
std::string terms_of(const config& settings);

link::wireup_settings wireup_settings_of(const config& settings) noexcept;

/// The lowest rank that shares memory with `rank`, for `comm_tree::set_hosts`.
int host_of(int rank, const link::connections& links) noexcept;

/// Loads CUDA and NCCL if this rank has a GPU and another has none. Such a world has no NCCL
/// communicator, whose setup would load them. Throws `exception`.
asio::awaitable<void> load_gpu_libraries(const config& settings, const world_facts& facts);

/// Returns the engine of the rank that `settings` describes, with `links` to all the other ranks.
/// Throws `exception`.
std::shared_ptr<engine> make_engine(const asio::any_io_executor& executor, const config& settings,
                                    const world_facts& facts, link::connections links);

/// The same for a rank of a `local_world`, whose other ranks share `hub`.
std::shared_ptr<engine> make_engine(const asio::any_io_executor& executor, const config& settings,
                                    const world_facts& facts, std::shared_ptr<link::local_hub> hub);

/// Whether every rank has a GPU, so that a barrier on the world waits for NCCL to initialise.
inline bool sets_up_gpus(const engine& world) noexcept {
  return world.settings.cuda_device && world.settings.peers_without_gpu.empty();
}

}  // namespace convene::comm
