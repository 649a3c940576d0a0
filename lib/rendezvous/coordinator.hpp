#pragma once

#include <list>
#include <set>
#include <string>
#include <vector>

#include "core/gate.hpp"
#include "rendezvous/conversation.hpp"
#include "rendezvous/local_secret.hpp"

namespace convene::rendezvous {

error rival_claims(int rank);

/// Rank 0's part in forming a group. Every rank, rank 0 too, connects to it and says who it is. It
/// checks them against each other, and tells them all the same story: who has joined, and then
/// either that all are linked or why the meeting has failed.
class coordinator {
 public:
  /// Ranks must agree with `host`, and have `required`. Its tasks run in `tasks`.
  coordinator(core::scope& tasks, core::descriptor listener, member host,
              core::credentials required, std::chrono::nanoseconds liveness,
              const core::logger& log);

  /// Waits until the story has ended and everybody has been told.
  asio::awaitable<void> finish();

  /// Once its tasks have stopped: ends the story with `cause`, for those who can be told at once.
  void abandon(const error& cause);

 private:
  struct guest {
    core::secure_stream connection;
    core::lifelines::key ticket = 0;
    int rank = 0;
    std::size_t told = 0;     // Bytes of the story.
    bool has_joined = false;  // Until then TLS may have yet to start, so it is told nothing.
    bool linked = false;
    bool gone = false;
  };

  asio::awaitable<void> answer(core::gate::visitor& caller);
  asio::awaitable<void> listen_to(guest& g);
  asio::awaitable<void> tell(guest& g);
  asio::awaitable<void> welcome(guest& g);
  error check_hello(const member& newcomer) const;
  error admit(const member& newcomer);
  void hear(guest& g, const message& news);
  void add_to_story(const message& news);
  void fail(const error& cause);

  core::scope& tasks_;
  const member host_;
  const core::credentials required_;
  core::notifier changed_;
  core::lifelines lifelines_;
  refusal_log refusals_;
  core::gate gate_;

  std::list<guest> guests_;
  std::set<int> callers_;  // The ranks that they claim to be.
  std::vector<bool> joined_;
  int expected_;  // The largest size that any rank has claimed.
  int linked_ = 0;
  std::vector<int> hosts_;
  std::string story_;
  bool ended_ = false;
  core::time_point latecomers_until_;
};

}  // namespace convene::rendezvous
