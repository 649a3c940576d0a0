#pragma once

// The sockets between the ranks of a communicator. They carry raw bytes, matched by order alone.
// Nothing here is called with the lock held.

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

namespace stand_in {

/// Each pair of ranks has one socket of each kind.
enum class channel { collective, direct, receipts, connects };

struct transfer {
  int peer;
  channel way;
  bool sending;
  void* data;
  std::size_t size;  // What is left.
};

/// Asked every few milliseconds whether to go on, and told whether a needed peer has vanished.
using patience = std::function<bool(bool peer_lost)>;

class wires {
 public:
  wires(int rank, int size);
  wires(const wires&) = delete;
  wires& operator=(const wires&) = delete;
  ~wires();

  /// Meets the ranks that give the same name. False if patience ran out, or the system refused.
  bool connect(const std::string& name, const patience& go_on);
  /// Those of one peer, channel and direction go in order. False if patience ran out.
  bool exchange(std::vector<transfer>& transfers, const patience& go_on);
  /// Sends garbage for what is left to send, as far as the sockets take it.
  void abandon(const std::vector<transfer>& transfers);
  /// Drops up to `most` bytes that have arrived, and returns how many.
  std::size_t discard(int peer, channel way, std::size_t most);
  /// Says goodbye, and waits until every peer has done so or vanished.
  void disconnect();

 private:
  int& socket_of(int peer, channel way);
  bool dial(const std::string& name, int peer, channel way, const patience& go_on);
  bool answer(int listener, const patience& go_on);

  int rank_;
  int size_;
  std::vector<int> sockets_;
};

}  // namespace stand_in
