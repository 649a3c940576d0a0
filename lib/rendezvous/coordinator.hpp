#pragma once

#include <list>
#include <string>
#include <vector>

#include "core/scope.hpp"
#include "rendezvous/messages.hpp"

namespace convene::rendezvous {

/// Rank 0's part in forming a group. Every rank, rank 0 too, connects to it and says who it is. It
/// checks them against each other, and tells them all the same story: who has joined, and then
/// either that all are linked or why the meeting has failed.
class coordinator {
 public:
  /// Ranks must agree with `host`, and know `number`. Its tasks run in `tasks`.
  coordinator(core::scope& tasks, core::tcp::acceptor listener, member host, std::uint64_t number);

  /// Waits until the story has ended and everybody has been told.
  asio::awaitable<void> finish();

  /// Once its tasks have stopped: ends the story with `cause`, for those who can be told at once.
  void abandon(const error& cause);

 private:
  struct guest {
    core::tcp::socket socket;
    std::size_t told = 0;  // Bytes of the story.
    bool gone = false;
  };

  asio::awaitable<void> accept_guests();
  asio::awaitable<void> listen_to(core::tcp::socket socket);
  asio::awaitable<void> tell(guest& g);
  error admit(const member& newcomer);
  void hear(int rank, const std::string& message);
  void add_to_story(const core::encoder& message);
  void fail(const error& cause);

  core::scope& tasks_;
  core::tcp::acceptor listener_;
  const member host_;
  const std::uint64_t number_;
  core::notifier changed_;

  std::list<guest> guests_;
  std::vector<bool> joined_;
  int expected_;  // The largest size that any rank has claimed.
  int linked_ = 0;
  bool one_host_ = true;
  std::string story_;
  bool ended_ = false;
  bool awaits_latecomers_ = false;
};

}  // namespace convene::rendezvous
