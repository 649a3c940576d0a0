#include <asio/as_tuple.hpp>
#include <asio/co_spawn.hpp>

#include <convene/connect.hpp>

#include "bootstrap/addresses.hpp"
#include "bootstrap/environment.hpp"
#include "bootstrap/participant.hpp"
#include "bootstrap/tcp_store.hpp"
#include "comm/comm_handle.hpp"
#include "comm/identity.hpp"
#include "comm/observing.hpp"
#include "comm/settings.hpp"
#include "comm/world.hpp"
#include "core/random.hpp"
#include "core/strand.hpp"

namespace convene {
namespace {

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

/// Runs `connect` for one rank: the bootstrap, the wire-up, and the creation of the engine.
class connector {
 public:
  connector(asio::any_io_executor executor, const asio::any_io_executor& strand,
            const config& settings, const bootstrap::settings& bootstrap_settings)
      : executor_(std::move(executor)),
        settings_(settings),
        log_(comm::logger_of(settings)),
        tasks_(strand),
        wireup_(tasks_, comm::wireup_settings_of(settings), log_),
        store_(tasks_, bootstrap_settings, settings.rank == 0, log_),
        bootstrap_(
            tasks_, store_, bootstrap_settings,
            {.version = mesh::protocol_version,
             .rank = settings.rank,
             .security = settings.security,
             .size = settings.size,
             .terms = comm::terms_of(settings),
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
    comm::world_facts facts{.id = core::random_value()};
    if (settings_.size > 1) {
      std::vector<std::string> addresses = co_await bootstrap_.gather();
      links = co_await wireup_.link_all(std::move(addresses), bootstrap_.credentials(),
                                        bootstrap_.store_host());
      facts = {.id = comm::scramble(bootstrap_.credentials().bootstrap_id),
               .secret = bootstrap_.credentials().secret,
               .without_gpu = bootstrap_.without_gpu()};
    }
    co_await comm::load_gpu_libraries(settings_, facts);
    // The engine is made before `conclude`, so that failing to make it fails every rank's connect.
    const int host = comm::host_of(settings_.rank, links);
    engine_ = comm::make_engine(executor_, settings_, facts, std::move(links));
    if (settings_.size > 1) {
      std::vector<int> hosts = co_await bootstrap_.conclude(host);
      engine_->comms.set_hosts(std::move(hosts));
    }
    tasks_.end();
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
  if (comm::sets_up_gpus(*detail::handle_of(world)->engine))
    co_await await_gpus(world, settings, began);
  co_return world;
}

}  // namespace

void detail::initiate_connect::operator()(asio::any_completion_handler<connect_signature> handler,
                                          config settings, options opts) const {
  if (opts.deadline) {
    convert_deadline(opts, core::clock::now());
    // `connect_timeout` must be positive, but a deadline that has passed is no bad argument.
    if (opts.timeout->count() == 0) opts.timeout = std::chrono::nanoseconds(1);
  }
  if (opts.timeout) settings.connect_timeout = *opts.timeout;
  const auto to_result = [](const std::exception_ptr& thrown, communicator world) {
    return asio::deferred_t::values(
        thrown ? core::within("connect", core::to_error(thrown)) : error(), std::move(world));
  };
  asio::co_spawn(core::make_erased_strand(executor_),
                 connect_on_strand(executor_, std::move(settings)),
                 asio::deferred(to_result))(std::move(handler));
}

std::vector<communicator> local_world(const asio::any_io_executor& executor, int size,
                                      const config& settings) try {
  config own = comm::on_its_own(settings);
  own.size = size;
  comm::check_settings(own);
  const auto hub = link::make_local_hub(0, size);
  const comm::world_facts facts{.id = core::random_value(), .tracing = comm::open_trace(own)};
  std::vector<communicator> world;
  world.reserve(static_cast<std::size_t>(size));
  for (; own.rank < size; ++own.rank) {
    if (settings.cuda_device) own.cuda_device = *settings.cuda_device + own.rank;
    world.push_back(detail::comm_handle::open_world(comm::make_engine(executor, own, facts, hub)));
  }
  return world;
} catch (const exception& e) {
  throw exception(core::within("local_world", e.error()));
}

}  // namespace convene
