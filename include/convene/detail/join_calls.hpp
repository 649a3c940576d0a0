#pragma once

// The call that `admit` and `join` pass to the compiled library.

#include <convene/detail/asio_guard.hpp>
// The rest come after it, since an old Asio lacks some of its headers.
#include <memory>
#include <string>
#include <utility>

#include <asio/async_result.hpp>

#include <convene/config.hpp>
#include <convene/detail/comm_call.hpp>

namespace convene::detail {

class open_request;  // The connection of a `join_request` that has not been answered.

struct join_args {
  op_kind kind;
  int root = 0;
  options opts;
  std::shared_ptr<open_request> request;  ///< For `admit`, on its root.
  config where;                           ///< For `join`, as is `note`.
  std::string note;
};

class join_call : public comm_call {
 public:
  join_args given;

 protected:
  explicit join_call(join_args&& arguments) noexcept
      : comm_call(op_args(arguments.kind, {}, {}, arguments.root, arguments.opts)),
        given(std::move(arguments)) {}
  ~join_call() = default;
};

join_args admit_args(std::shared_ptr<open_request> request, int root, const options& opts);
join_args join_args_of(config where, std::string_view note, const options& opts);

/// These return a group of one, for a process that has no communicator. It exists only to run the
/// call, and passes on `settings`, or those of the request's acceptor, to the new world.
std::shared_ptr<comm_handle> lone_process(const asio::any_io_executor& executor,
                                          const config& settings);
std::shared_ptr<comm_handle> lone_process(const open_request* request);

void start(comm_handle& target, join_call& call, const asio::cancellation_slot& slot);

template <class Token>
auto initiate_join(std::shared_ptr<comm_handle> target, join_args&& args, Token&& token) {
  return asio::async_initiate<Token, void(error, communicator)>(
      initiation<comm_handle, join_call, communicator>(std::move(target)), token, std::move(args));
}

}  // namespace convene::detail
