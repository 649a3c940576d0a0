#pragma once

// The sockets between the ranks of a communicator. They carry raw bytes, matched by order alone.
// Nothing here is called with the lock held.

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

namespace stand_in {

/// Each pair of ranks has one socket of each kind.
enum class channel { collective, direct, acks, connects };

struct transfer {
  int peer;
  channel way;
  bool sending;
  void* data;
  std::size_t size;  // What is left.
};

/// Asked every few milliseconds whether to go on, and told whether a needed peer has vanished.
using wait_predicate = std::function<bool(bool peer_lost)>;

class wires {
 public:
  wires(int rank, int size);
  wires(const wires&) = delete;
  wires& operator=(const wires&) = delete;
  ~wires();

  /// Connects to the ranks that give the same name. False if `go_on` or a system call said no.
  bool connect(const std::string& name, const wait_predicate& go_on);
  /// Transfers of one peer, channel and direction go in order. False if `go_on` said no.
  bool exchange(std::vector<transfer>& transfers, const wait_predicate& go_on);
  /// Sends garbage for what is left to send, as far as the sockets take it.
  void send_garbage(const std::vector<transfer>& transfers);
  /// Drops up to `most` bytes that have arrived, and returns how many.
  std::size_t discard(int peer, channel way, std::size_t most);
  /// Shuts the sockets down for writing.
  void shut_down();
  /// As `shut_down`, and waits until every peer has done so or vanished.
  void disconnect();

 private:
  int& socket_of(int peer, channel way);
  bool connect_to(const std::string& name, int peer, channel way, const wait_predicate& go_on);
  bool accept_one(int listener, const wait_predicate& go_on);

  int rank_;
  int size_;
  std::vector<int> sockets_;
};

}  // namespace stand_in
