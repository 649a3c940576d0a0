#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <convene/detail/plan_calls.hpp>

namespace convene {

/// One rank's part of a compiled graph. The driver executes it while the others serve. Copies are
/// the same plan, and any thread may use them. A plan keeps its communicator.
///
/// It ends on all ranks together: when one closes or aborts it, aborts the communicator or is lost;
/// or when the driver or a rank with a task closes the communicator, or has dropped its last copy
/// and has no operation left.
class plan {
 public:
  /// An empty handle. Starting an operation on it throws `exception` (`invalid_argument`).
  plan() noexcept = default;

  explicit operator bool() const noexcept { return handle_ != nullptr; }

  /// On the driver: waits its turn, and runs the graph once. Executions begin in the order of these
  /// calls, and overlap up to `graph::set_in_flight`.
  ///
  /// - **Completion** is `void(error, std::vector<tensor>)`, with the graph's outputs. The timeout
  ///   is `config::timeout` unless set, and includes the wait.
  /// - **Buffers**: leave `input` alone until then. An output that was made on this rank is the
  ///   tensor itself. What this rank's tasks have queued on the plan's stream may not have run yet:
  ///   order your use of their results, and any change to `input`, after that stream.
  /// - **Errors** of a task or a collective fail only this execution, and the one that was bound
  ///   first is reported. A task's has its text, name and rank; the code is that of an `exception`,
  ///   `limit_exceeded` for `bad_alloc`, or else `invalid_argument`. Once the plan has ended, every
  ///   execution fails with the cause.
  /// - **Cancellation** or a timeout ends only this one, at once. Its coroutines are cancelled, and
  ///   its tasks that have yet to begin are skipped. It keeps its place in the limit until those
  ///   that are running have returned, and one on this rank may still be reading `input`, so give
  ///   that an owner. Until every rank has passed it, or the plan ends, `run()` does not return.
  ///   Dropping its `pending` can break the communicator on a GPU, as for any operation.
  template <detail::completion_token<std::vector<tensor>> Token = asio::deferred_t>
  auto execute(tensor input, const options& opts = {}, Token&& token = {}) const {
    return initiate<std::vector<tensor>>(verb::execute, opts, std::move(input),
                                         std::forward<Token>(token));
  }
  template <detail::completion_token<std::vector<tensor>> Token>
  auto execute(tensor input, Token&& token) const {
    return execute(std::move(input), options(), std::forward<Token>(token));
  }

  /// Does this rank's part of every execution, until the plan ends. The driver need not call it.
  ///
  /// - **Completion** is `void(error)`, once no task is running here. It succeeds if the plan was
  ///   closed, and has no default timeout.
  /// - **Cancellation** or a timeout ends it at once, and executions then wait for the next
  ///   `serve`. A task that is running goes on. A tensor that is half received fails its execution.
  template <detail::completion_token Token = asio::deferred_t>
  auto serve(const options& opts = {}, Token&& token = {}) const {
    return initiate(verb::serve, opts, {}, std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto serve(Token&& token) const {
    return serve(options(), std::forward<Token>(token));
  }

  /// Ends the plan, and so `serve` on every rank. The driver first waits for the executions that it
  /// has started, and fails later ones with `closed`. Another rank's close fails them all.
  ///
  /// - **Completion** is `void(error)`, once no task is running here. Closing again succeeds, as
  ///   does closing a plan that has failed.
  /// - **Cancellation** or a timeout ends only the wait.
  template <detail::completion_token Token = asio::deferred_t>
  auto close(const options& opts = {}, Token&& token = {}) const {
    return initiate(verb::close, opts, {}, std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto close(Token&& token) const {
    return close(options(), std::forward<Token>(token));
  }

  /// Ends the plan now: executions and `serve` fail with `aborted`, on every rank. It spares the
  /// communicator, and waits for nothing. On an empty handle it does nothing.
  void abort() const;

 private:
  friend class detail::plan_handle;
  using verb = detail::plan_verb;

  template <class... Result, class Token>
  auto initiate(verb what, const options& opts, tensor&& input, Token&& token) const {
    if (!handle_) detail::throw_empty_plan(what);
    return asio::async_initiate<Token, void(error, Result...)>(
        detail::initiation<detail::plan_handle, detail::plan_call, Result...>(handle_), token, what,
        opts, std::move(input));
  }

  std::shared_ptr<detail::plan_handle> handle_;
};

/// What each rank receives, runs and sends in one execution.
std::string to_string(const plan& p);

/// In the DOT language, with a box for each rank and the transfers in bold.
std::string to_graphviz(const plan& p);

/// A collective that makes a plan of `g`, for `driver` to execute. Every rank of `comm` calls it,
/// also one that has no task. The plan's traffic is apart from all other on `comm`.
///
/// `options::stream` becomes the plan's, and must outlive it: a task finds device inputs ready for
/// that stream, and its result is taken after the work that it has queued there.
///
/// - **Completion** is `void(error, plan)`.
/// - **Errors** fail it on every rank, and spare the communicator. `mismatch` shows the first line
///   in which two ranks' graphs differ, or a collective whose ranks have not given one
///   communicator. `invalid_argument` is for a graph with no output, a node that nothing uses, or
///   a rank that does not exist; `limit_exceeded` for a lane that is more than 28 deep.
template <detail::completion_token<plan> Token = asio::deferred_t>
auto compile(const communicator& comm, graph g, int driver, const options& opts = {},
             Token&& token = {}) {
  if (!comm) detail::throw_empty_handle(detail::op_kind::compile);
  return asio::async_initiate<Token, void(error, plan)>(
      detail::initiation<detail::comm_handle, detail::compile_call, plan>(detail::handle_of(comm)),
      token, std::move(g), driver, opts);
}
template <detail::completion_token<plan> Token>
auto compile(const communicator& comm, graph g, int driver, Token&& token) {
  return compile(comm, std::move(g), driver, options(), std::forward<Token>(token));
}

}  // namespace convene
