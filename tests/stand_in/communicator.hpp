#pragma once

// A communicator: its life in communicator.cpp, its launches in launch.cpp, and what they put on a
// stream in kernel.cpp.

#include <nccl.h>

#include <thread>

#include "stand_in/streams.hpp"
#include "stand_in/wires.hpp"

namespace stand_in {

enum class verb { all_reduce, reduce, reduce_scatter, broadcast, all_gather, send, receive };

struct operation {
  bool is_collective() const { return what < verb::send; }
  bool reduces() const { return what <= verb::reduce_scatter; }
  std::size_t element_size() const;
  std::size_t bytes() const { return count * element_size(); }

  verb what;
  const void* input;
  void* output;
  std::size_t count;
  ncclDataType_t type;
  ncclRedOp_t op = ncclSum;
  int peer = 0;  // Or the root.
  const char* name = nullptr;
  std::shared_ptr<stream> on{};
};

/// Keeps `why` for ncclGetLastError, and returns `code`.
ncclResult_t complain(ncclResult_t code, const std::string& why);
const std::string& last_complaint();
/// A knob's value, which may be a code that the header does not know.
inline ncclResult_t injected(long code) { return static_cast<ncclResult_t>(code); }

struct communicator : std::enable_shared_from_this<communicator> {
  communicator(device& its_device, int its_rank, int its_size, bool is_blocking);

  ncclResult_t init(lock& held, std::string id);
  /// Initialises `child`, which has the same ranks, as a job of this one's, and then calls `made`.
  ncclResult_t split(lock& held, const std::shared_ptr<communicator>& child,
                     std::function<void()> made);
  /// Stops the kernels and closes the connections, and then lowers the abort flag again.
  ncclResult_t revoke(lock& held);
  ncclResult_t launch(lock& held, std::vector<operation> group);
  void run_kernel(lock& held, const std::vector<operation>& group);
  /// What ncclCommGetAsyncError gives.
  ncclResult_t status() const { return state != ncclSuccess ? state : kernel_error; }
  /// Waits for its graphs to go and for the device, and for the peers too unless it aborts.
  void end(lock& held, bool abort);

  /// Runs `job` on the caller if the communicator is blocking, and else on a new thread.
  ncclResult_t start(lock& held, std::function<ncclResult_t(lock&)> job);
  /// For a wait on the host, which sets `result` if a peer is seen to vanish.
  wait_predicate host_wait_predicate(ncclResult_t& result);

  struct peer_state {
    unsigned posted = 0;       // The connections whose side we have posted, as bits.
    unsigned received = 0;     // Those whose side the peer has posted.
    std::size_t acks_due = 0;  // For sends that did not wait.
  };
  peer_state& peer(int other) { return peers[static_cast<std::size_t>(other)]; }

  device& owner;
  const int rank;
  const int size;
  const bool blocking;
  wires links;
  std::vector<peer_state> peers;

  ncclResult_t state = ncclSuccess;
  ncclResult_t kernel_error = ncclSuccess;
  bool job_running = false;
  bool abort_flag = false;
  bool ending = false;
  bool revoked = false;
  std::string name;  // Its unique id.
  int children = 0;
  int graph_nodes = 0;
  long unfinished = 0;
  mark last_kernel;
  std::thread::id user;  // The thread that is in a call on it, or has it in an open group.
};

}  // namespace stand_in
