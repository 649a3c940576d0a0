// `acceptor` and `join_request`.

#include <fcntl.h>

#include <asio/co_spawn.hpp>

#include <convene/acceptor.hpp>

#include "bootstrap/addresses.hpp"
#include "comm/settings.hpp"
#include "core/strand.hpp"
#include "elastic/listener.hpp"
#include "elastic/open_request.hpp"

namespace convene {

/// What an `acceptor` shares with its pending accepts.
class detail::acceptor_state {
 public:
  acceptor_state(asio::any_io_executor on, const config& given)
      : executor(std::move(on)),
        settings(std::make_shared<const config>(given)),
        listener(*settings) {}

  const core::process_stamp maker;
  const asio::any_io_executor executor;
  const std::shared_ptr<const config> settings;
  elastic::listener listener;
};

namespace {

asio::awaitable<void> until_readable(int fd) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  // Asio closes the descriptor that it watches, so it gets a duplicate.
  core::descriptor copy(fcntl(fd, F_DUPFD_CLOEXEC, 0), "cannot wait for a request");
  asio::posix::stream_descriptor watched(executor, copy.get());
  copy.release();
  co_await watched.async_wait(asio::posix::descriptor_base::wait_read);
}

asio::awaitable<join_request> accept_on_strand(std::shared_ptr<detail::acceptor_state> state,
                                               std::chrono::nanoseconds timeout) {
  co_await asio::this_coro::reset_cancellation_state(asio::enable_partial_cancellation());
  if (state->maker.is_inherited())
    core::raise(errc::invalid_argument,
                "the acceptor belongs to the parent of this forked process");
  const core::time_point began = core::clock::now();
  while (true) {
    if (std::optional<elastic::other_root> caller = state->listener.take(state->executor)) {
      co_return detail::open_request::make_handle(core::make_fork_safe<detail::open_request>(
          std::move(*caller), state->executor, state->settings));
    }
    const std::chrono::nanoseconds waited = core::clock::now() - began;
    if (waited >= timeout)
      core::raise(errc::timed_out, "no request came within {}", core::name_duration(timeout));
    co_await core::first_of(until_readable(state->listener.ready()),
                            core::sleep_for(timeout - waited));
  }
}

}  // namespace

acceptor::acceptor(const executor_type& executor, const config& settings) try {
  comm::check_settings(comm::on_its_own(settings));
  if (!settings.host.empty()) bootstrap::check_host(settings.host, "host (MASTER_ADDR)");
  state_ = core::make_fork_safe<detail::acceptor_state>(executor, settings);
} catch (const std::system_error&) {
  throw exception(core::within("acceptor", core::to_error(std::current_exception())));
}

acceptor& acceptor::operator=(acceptor&& other) noexcept {
  if (this != &other) {
    close();
    state_ = std::move(other.state_);
  }
  return *this;
}

std::uint16_t acceptor::port() const noexcept { return state_ ? state_->listener.port() : 0; }

acceptor::executor_type acceptor::get_executor() const noexcept {
  return state_ ? state_->executor : executor_type();
}

void acceptor::close() const noexcept {
  if (state_ && !state_->maker.is_inherited()) state_->listener.close();
}

detail::initiate_accept::initiate_accept(std::shared_ptr<acceptor_state> state)
    : state_(std::move(state)) {
  if (!state_) core::raise(errc::invalid_argument, "accept: the acceptor is empty");
}

asio::any_io_executor detail::initiate_accept::get_executor() const noexcept {
  return state_->executor;
}

void detail::initiate_accept::operator()(asio::any_completion_handler<accept_signature> handler,
                                         options opts) const {
  if (opts.deadline) convert_deadline(opts, core::clock::now());
  const auto to_result = [](const std::exception_ptr& thrown, join_request request) {
    return asio::deferred_t::values(
        thrown ? core::within("accept", core::to_error(thrown)) : error(), std::move(request));
  };
  asio::co_spawn(core::make_erased_strand(state_->executor),
                 accept_on_strand(state_, opts.timeout.value_or(forever)),
                 asio::deferred(to_result))(std::move(handler));
}

void join_request::decline(std::string_view reason) const {
  if (const auto open = std::move(open_)) open->decline(reason);
}

join_request detail::open_request::make_handle(std::shared_ptr<open_request> open) {
  join_request handle;
  handle.size_ = open->caller_->group.size;
  handle.note_ = std::move(open->caller_->group.note);
  handle.open_ = std::move(open);
  return handle;
}

void detail::open_request::decline(std::string_view reason) noexcept try {
  if (is_answered()) return;
  take().connection.write(elastic::message_type::failed,
                          core::failure(errc::cancelled, "the request was declined{}{}",
                                        reason.empty() ? "" : ": ", reason));
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller then calls again
}

void detail::open_request::refuse(const error& cause) noexcept try {
  if (is_answered()) return;
  const bool may_mend = cause == errc::peer_lost || cause == errc::aborted || cause == errc::closed;
  take().connection.write(may_mend ? elastic::message_type::retry : elastic::message_type::failed,
                          core::within("in the admitting group", cause));
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller then calls again
}

}  // namespace convene
