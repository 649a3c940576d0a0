#include "comm/world.hpp"

#include <numeric>

#include "comm/observing.hpp"
#include "comm/settings.hpp"
#include "nccl/backend.hpp"

namespace convene::comm {
namespace {

nccl::settings nccl_settings_of(const config& settings) {
  return {settings.cuda_device.value_or(0), settings.cudart_library, settings.nccl_library,
          settings.cuda_polling};
}

template <class Connection>
std::vector<int> peers_of(const std::vector<Connection>& connections) {
  std::vector<int> peers;
  peers.reserve(connections.size());
  for (const Connection& c : connections) peers.push_back(c.peer);
  return peers;
}

std::optional<asio::ip::address> outward_address(const link::connections& links) {
  for (const link::tcp_connection& c : links.tcp) {
    try {
      if (!net::stays_on_host(c.socket.get())) return net::local_endpoint(c.socket.get()).address();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the link reports its end
    }
  }
  return std::nullopt;
}

std::shared_ptr<observe::trace> trace_of(const config& settings, const world_facts& facts) try {
  return facts.tracing ? facts.tracing : open_trace(settings);
} catch (const exception& e) {
  throw exception(core::on_rank(settings.rank, e.error()));
}

std::shared_ptr<engine> create_engine(const asio::any_io_executor& executor, const config& settings,
                                      const world_facts& facts,
                                      const std::optional<asio::ip::address>& address,
                                      std::shared_ptr<link::local_hub> hub,
                                      std::span<const int> local_peers) {
  const auto origin = std::make_shared<world_origin>(
      world_origin{settings, settings.backend, facts.secret, address, trace_of(settings, facts)});
  origin->settings.backend = nullptr;
  const engine_settings for_engine{
      .rank = settings.rank,
      .size = settings.size,
      .algorithm = settings.algorithm,
      .quorum = settings.quorum,
      .timeout = settings.timeout,
      .liveness = settings.liveness,
      .spin = settings.spin,
      .setup_timeout = std::max(settings.timeout, settings.connect_timeout),
      .id = facts.id,
      .epoch = facts.epoch,
      .cuda_device = settings.cuda_device,
      .peers_without_gpu = settings.cuda_device ? facts.without_gpu : std::vector<int>(),
      .reporter = make_reporter(settings, facts.id, origin->tracing),
      .log = logger_of(settings),
      .origin = origin};
  return engine::create(
      executor, for_engine,
      settings.cuda_device ? nccl::make_backend(nccl_settings_of(settings)) : settings.backend,
      std::move(hub), local_peers);
}

}  // namespace

std::string terms_of(const config& settings) {
  std::string terms = fmt::format("CONVENE_ALGORITHM={}", keyword_of(settings.algorithm));
  if (!settings.quorum) terms += " and CONVENE_QUORUM=off";
  if (!settings.backend) return terms;
  return fmt::format("{} and the backend \"{}\", matching by {}", terms, settings.backend->name(),
                     settings.backend->matches_by_id() ? "id" : "order");
}

link::wireup_settings wireup_settings_of(const config& settings) noexcept {
  return {.rank = settings.rank,
          .size = settings.size,
          .preference = settings.link,
          .encrypts = settings.security == security_kind::encrypt,
          .liveness = settings.liveness,
          .single_copy = settings.single_copy};
}

int host_of(int rank, const link::connections& links) noexcept {
  for (const link::shm_connection& c : links.shm) rank = std::min(rank, c.peer);
  return rank;
}

asio::awaitable<void> load_gpu_libraries(const config& settings, const world_facts& facts) {
  if (!settings.cuda_device || facts.without_gpu.empty()) co_return;
  std::future<error> loading = nccl::load_libraries(nccl_settings_of(settings));
  for (core::backoff pause; loading.wait_for(std::chrono::seconds(0)) != std::future_status::ready;)
    co_await pause.wait();
  if (const error e = loading.get()) throw exception(core::on_rank(settings.rank, e));
}

std::shared_ptr<engine> make_engine(const asio::any_io_executor& executor, const config& settings,
                                    const world_facts& facts, link::connections links) {
  const int rank = settings.rank;
  std::shared_ptr<engine> made = create_engine(executor, settings, facts, outward_address(links),
                                               link::make_local_hub(rank, 1), {&rank, 1});
  if (const auto peers = peers_of(links.shm); !peers.empty()) {
    made->links.arena = links.own_memory;
    made->add_links(link::make_shm_transport(made->protocol, rank, std::move(links.doorbell),
                                             links.own_memory, std::move(links.shm)),
                    peers);
  }
  if (const auto peers = peers_of(links.tcp); !peers.empty()) {
    made->add_links(
        link::make_tcp_transport(made->protocol, std::move(links.tcp), std::move(*links.keepalives),
                                 settings.io, made->settings.log),
        peers);
  }
  return made;
}

std::shared_ptr<engine> make_engine(const asio::any_io_executor& executor, const config& settings,
                                    const world_facts& facts,
                                    std::shared_ptr<link::local_hub> hub) {
  std::vector<int> ranks(static_cast<std::size_t>(settings.size));
  std::iota(ranks.begin(), ranks.end(), 0);
  return create_engine(executor, settings, facts, std::nullopt, std::move(hub), ranks);
}

}  // namespace convene::comm
