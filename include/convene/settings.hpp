#pragma once

#include <functional>
#include <string_view>

namespace convene {

/// How a rank reaches its peers.
enum class link_kind {
  automatic,  ///< Shared memory with each peer that can share it, TCP with the others.
  shm,        ///< The same, with a warning for each peer that falls back to TCP.
  tcp,        ///< TCP with every peer.
};

/// What drives TCP sockets.
enum class io_kind {
  automatic,  ///< The faster for the number of peers; epoll where io_uring is refused.
  uring,      ///< io_uring; connecting fails where it is refused.
  epoll,
};

/// Whose algorithms run the collectives. Every rank must choose the same.
enum class algorithm_kind {
  automatic,  ///< Chosen for each operation, by its size and the group's.
  gloo,       ///< Gloo's, except for `reduce_scatter` and reproducible reductions.
  direct,     ///< convene's own.
};

/// Who gets into a group, and what the network sees. Every rank must choose the same.
enum class security_kind {
  encrypt,       ///< Whoever proves the secret, with TLS 1.3 between hosts.
  authenticate,  ///< The same ranks, in the clear.
  none,          ///< Anybody who reaches the port, in the clear. The secret is ignored.
};

/// Who asks CUDA whether a GPU operation has finished.
enum class polling_kind {
  loop,    ///< The communicator's executor.
  thread,  ///< The GPU's launch thread, so that a driver that stalls cannot stall the loop.
};

/// The least serious messages that are logged.
enum class log_level {
  off,
  error,    ///< What no operation can report, such as a trace that cannot be written.
  warning,  ///< Settings that are probably not what was meant.
  info,     ///< Each link and fallback, and each operation that fails.
  debug,    ///< Each operation's start and end.
};

/// Takes messages in place of standard error: each is one line of UTF-8, without its end, from that
/// rank of the world. It is called from any thread, perhaps from several at once, and must not use
/// the world's communicators or plans. Do not call convene while holding a lock that it takes.
using log_sink = std::function<void(log_level level, int rank, std::string_view message)>;

}  // namespace convene
