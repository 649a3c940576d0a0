#include <numeric>

#include <asio/as_tuple.hpp>
#include <asio/co_spawn.hpp>
#include <asio/strand.hpp>

#include <convene/connect.hpp>

#include "bootstrap/addresses.hpp"
#include "bootstrap/environment.hpp"
#include "bootstrap/participant.hpp"
#include "bootstrap/tcp_store.hpp"
#include "comm/comm_handle.hpp"
#include "comm/identity.hpp"
#include "comm/observing.hpp"
#include "comm/settings.hpp"
#include "core/random.hpp"
#include "link/wireup.hpp"
#include "nccl/backend.hpp"

namespace convene {
namespace {

comm::engine_settings engine_settings_of(const config& settings, std::uint64_t id,
                                         std::shared_ptr<observe::trace> tracing) {
  return {.rank = settings.rank,
          .size = settings.size,
          .algorithm = settings.algorithm,
          .quorum = settings.quorum,
          .timeout = settings.timeout,
          .liveness = settings.liveness,
          .spin = settings.spin,
          .setup_timeout = std::max(settings.timeout, settings.connect_timeout),
          .id = id,
          .cuda_device = settings.cuda_device,
          .peers_without_gpu = {},
          .reporter = comm::make_reporter(settings, id, std::move(tracing)),
          .log = comm::logger_of(settings)};
}

nccl::settings nccl_settings_of(const config& settings) {
  return {settings.cuda_device.value_or(0), settings.cudart_library, settings.nccl_library,
          settings.cuda_polling};
}

std::shared_ptr<backend> backend_of(const config& settings) {
  return settings.cuda_device ? nccl::make_backend(nccl_settings_of(settings)) : settings.backend;
}

/// Describes the settings that all ranks must share. The bootstrap compares the ranks' texts.
std::string terms_of(const config& settings) {
  std::string terms = fmt::format("CONVENE_ALGORITHM={}", comm::keyword_of(settings.algorithm));
  if (!settings.quorum) terms += " and CONVENE_QUORUM=off";
  if (!settings.backend) return terms;
  return fmt::format("{} and the backend \"{}\", matching by {}", terms, settings.backend->name(),
                     settings.backend->matches_by_id() ? "id" : "order");
}

/// Whether the ranks, given no host and port, find each other by a socket named after their job.
bool uses_job_socket(const config& settings, const bootstrap::placement& launched) {
  if (settings.size == 1) return false;
  if (!settings.host.empty()) bootstrap::check_host(settings.host, "host (MASTER_ADDR)");
  if (settings.port != 0 && !settings.host.empty()) return false;
  if (launched.on_one_host && !launched.job.empty() && settings.host == config().host &&
      !settings.external_store) {
    return true;
  }
  core::raise(
      errc::invalid_argument,
      "{} ranks{} need a place to meet: set MASTER_ADDR to rank 0's host and MASTER_PORT to "
      "a free port there (or config::host and config::port){}{}",
      settings.size, launched.spread ? " on several hosts" : "",
      launched.example.empty() ? "" : ", as in: ", launched.example);
}

bootstrap::settings bootstrap_settings_of(const config& settings) {
  const bootstrap::placement launched = bootstrap::placement_of_job(settings.size);
  return {.host = settings.host,
          .port = settings.port,
          .job = settings.job.empty() ? launched.job : settings.job,
          .job_socket = uses_job_socket(settings, launched) ? launched.job : "",
          .on_one_host = launched.on_one_host,
          .name = settings.name,
          .attempt = settings.attempt,
          .secret = settings.security == security_kind::none ? "" : settings.secret,
          .security = settings.security,
          .network_interface = settings.network_interface,
          .external_store = settings.external_store,
          .liveness = settings.liveness};
}

template <class Connection>
std::vector<int> peers_of(const std::vector<Connection>& connections) {
  std::vector<int> peers;
  peers.reserve(connections.size());
  for (const Connection& c : connections) peers.push_back(c.peer);
  return peers;
}

/// Runs `connect` for one rank: the bootstrap, the wire-up, and the creation of the engine.
class connector {
 public:
  connector(asio::any_io_executor executor, const asio::any_io_executor& strand,
            const config& settings, const bootstrap::settings& bootstrap_settings)
      : executor_(std::move(executor)),
        settings_(settings),
        log_(comm::logger_of(settings)),
        tasks_(strand),
        wireup_(
            tasks_,
            {settings.rank, settings.size, settings.link,
             settings.security == security_kind::encrypt, settings.liveness, settings.single_copy},
            log_),
        store_(tasks_, bootstrap_settings, settings.rank == 0, log_),
        bootstrap_(
            tasks_, store_, bootstrap_settings,
            {.version = mesh::protocol_version,
             .rank = settings.rank,
             .security = settings.security,
             .size = settings.size,
             .terms = terms_of(settings),
             .address = {},
             .has_gpu = settings.cuda_device.has_value()},
            [this](const asio::ip::address& address) { return wireup_.listen(address); }, log_) {}

  asio::awaitable<communicator> run() {
    tasks_.spawn(time_out());
    tasks_.spawn(report_waiting());
    tasks_.spawn(form());
    error cause = co_await tasks_.join();
    if (!cause) co_return detail::comm_handle::open_world(engine_);
    // An error that names no rank has arisen on this one.
    if (cause.ranks().empty()) {
      if (cause == errc::cancelled) cause = core::cancelled_by(settings_.rank);
      if (cause == errc::limit_exceeded || cause == errc::backend_failure)
        cause = core::on_rank(settings_.rank, cause);
    }
    bootstrap_.abort(cause);
    throw exception(cause);
  }

 private:
  asio::awaitable<void> time_out() {
    co_await core::sleep_for(settings_.connect_timeout);
    throw exception(bootstrap_.timeout_error(settings_.connect_timeout, wireup_.unlinked()));
  }

  asio::awaitable<void> report_waiting() {
    using namespace std::chrono_literals;
    for (auto waited = 0s, pause = 10s; true; pause = std::min(2 * pause, 60s)) {
      co_await core::sleep_for(pause);
      waited += pause;
      log_(log_level::warning, "still connecting after {}: {}", core::name_duration(waited),
           bootstrap_.why_incomplete(wireup_.unlinked(), true).message());
    }
  }

  asio::awaitable<void> form() {
    link::connections links;
    if (settings_.size > 1) {
      std::vector<std::string> addresses = co_await bootstrap_.gather();
      links = co_await wireup_.link_all(std::move(addresses), bootstrap_.credentials(),
                                        bootstrap_.store_host());
    }
    if (settings_.cuda_device && !bootstrap_.without_gpu().empty()) co_await load_gpu_libraries();
    // The engine is made before `conclude`, so that failing to make it fails every rank's connect.
    int host = settings_.rank;
    for (const link::shm_connection& c : links.shm) host = std::min(host, c.peer);
    make_engine(std::move(links));
    if (settings_.size > 1) {
      std::vector<int> hosts = co_await bootstrap_.conclude(host);
      engine_->comms.set_hosts(std::move(hosts));
    }
    tasks_.end();
  }

  /// A world in which some rank has no GPU has no NCCL communicator, whose setup would load them.
  asio::awaitable<void> load_gpu_libraries() const {
    std::future<error> loading = nccl::load_libraries(nccl_settings_of(settings_));
    for (core::backoff pause;
         loading.wait_for(std::chrono::seconds(0)) != std::future_status::ready;)
      co_await pause.wait();
    if (const error e = loading.get()) throw exception(core::on_rank(settings_.rank, e));
  }

  std::shared_ptr<observe::trace> open_trace() const try {
    return comm::open_trace(settings_);
  } catch (const exception& e) {
    throw exception(core::on_rank(settings_.rank, e.error()));
  }

  void make_engine(link::connections links) {
    const int rank = settings_.rank;
    const std::uint64_t id = settings_.size > 1
                                 ? comm::scramble(bootstrap_.credentials().bootstrap_id)
                                 : core::random_value();
    comm::engine_settings for_engine = engine_settings_of(settings_, id, open_trace());
    if (settings_.cuda_device) for_engine.peers_without_gpu = bootstrap_.without_gpu();
    engine_ = comm::engine::create(executor_, for_engine, backend_of(settings_),
                                   link::make_local_hub(rank, 1), {&rank, 1});
    if (const auto peers = peers_of(links.shm); !peers.empty()) {
      engine_->links.arena = links.own_memory;
      engine_->add_links(
          link::make_shm_transport(engine_->protocol, rank, std::move(links.doorbell),
                                   links.own_memory, std::move(links.shm)),
          peers);
    }
    if (const auto peers = peers_of(links.tcp); !peers.empty()) {
      engine_->add_links(link::make_tcp_transport(engine_->protocol, std::move(links.tcp),
                                                  std::move(*links.keepalives), settings_.io, log_),
                         peers);
    }
  }

  asio::any_io_executor executor_;
  const config& settings_;
  core::logger log_;
  core::scope tasks_;
  link::wireup wireup_;
  bootstrap::tcp_store store_;
  bootstrap::participant bootstrap_;
  std::shared_ptr<comm::engine> engine_;
};

/// Waits until the world's GPUs are set up, by running a barrier, which waits for that setup.
asio::awaitable<void> await_gpus(communicator world, const config& settings,
                                 core::time_point began) {
  const options rest{.timeout = settings.connect_timeout - (core::clock::now() - began)};
  const auto [e] = co_await world.barrier(rest, asio::as_tuple);
  // A rank that has finished connecting may have broken the world already. Operations report that.
  const bool broken_since = (e == errc::mismatch || e == errc::aborted) &&
                            detail::comm_handle::of(world)->state->gpus_ready;
  if (!e || broken_since) co_return;
  world.abort();
  throw exception(core::within("setting up the GPUs", core::cause_of(e)));
}

asio::awaitable<communicator> connect_on_strand(asio::any_io_executor executor, config settings) {
  co_await asio::this_coro::reset_cancellation_state(asio::enable_partial_cancellation());
  comm::check_settings(settings);
  const core::time_point began = core::clock::now();
  const bootstrap::settings for_bootstrap = bootstrap_settings_of(settings);
  connector steps(std::move(executor), co_await asio::this_coro::executor, settings, for_bootstrap);
  const communicator world = co_await steps.run();
  if (settings.cuda_device && detail::handle_of(world)->engine->settings.peers_without_gpu.empty())
    co_await await_gpus(world, settings, began);
  co_return world;
}

}  // namespace

void detail::initiate_connect::operator()(asio::any_completion_handler<connect_signature> handler,
                                          config settings) const {
  const auto to_result = [](const std::exception_ptr& thrown, communicator world) {
    return asio::deferred_t::values(
        thrown ? core::within("connect", core::to_error(thrown)) : error(), std::move(world));
  };
  asio::co_spawn(asio::make_strand(executor_), connect_on_strand(executor_, std::move(settings)),
                 asio::deferred(to_result))(std::move(handler));
}

std::vector<communicator> local_world(const asio::any_io_executor& executor, int size,
                                      const config& settings) try {
  config own = settings;
  own.rank = 0;
  own.size = size;
  comm::check_settings(own);
  std::vector<int> ranks(static_cast<std::size_t>(size));
  std::iota(ranks.begin(), ranks.end(), 0);
  const auto hub = link::make_local_hub(0, size);
  const std::uint64_t id = core::random_value();
  const auto tracing = comm::open_trace(own);
  std::vector<communicator> world;
  world.reserve(ranks.size());
  for (const int rank : ranks) {
    own.rank = rank;
    if (settings.cuda_device) own.cuda_device = *settings.cuda_device + rank;
    world.push_back(detail::comm_handle::open_world(comm::engine::create(
        executor, engine_settings_of(own, id, tracing), backend_of(own), hub, ranks)));
  }
  return world;
} catch (const exception& e) {
  throw exception(core::within("local_world", e.error()));
}

}  // namespace convene
