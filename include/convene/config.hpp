#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include <convene/duration.hpp>
#include <convene/settings.hpp>

namespace convene {

class backend;
class observer;

/// Who this rank is, where the group bootstraps, and how it communicates.
class config {
 public:
  /// The most ranks that a group can have.
  static constexpr int max_size = 1024;
  static constexpr std::size_t max_flight_recorder = 1'000'000;

  /// Rank 0 of 1. Having a constructor keeps it clear of g++ 12's bug with aggregates in co_await.
  config();

  /// Reads the variables named below. With no launcher's variables set, it is rank 0 of 1.
  /// Blanks around a value and the case of a keyword are ignored, and an empty value is unset.
  /// Throws `exception` (`invalid_argument`), naming the variable, for a bad value, and
  /// `limit_exceeded` for more than `max_size` ranks.
  static config from_environment();

  int rank = 0;  ///< `RANK`
  int size = 1;  ///< `WORLD_SIZE`

  /// `MASTER_ADDR`: a name or an IPv4 or IPv6 address that leads to rank 0's host, where the ranks
  /// bootstrap. On that host it may also be `localhost` or `0.0.0.0`. Without the variable,
  /// `from_environment` makes it empty for a job on several hosts. An `acceptor` listens there,
  /// and `join` calls there.
  std::string host = "127.0.0.1";
  /// `MASTER_PORT`. More than one rank need it, unless `host` is the default and they are a whole
  /// job of mpirun, mpiexec or srun on one host: then `connect` finds them by the job's identity.
  std::uint16_t port = 0;

  /// Tells apart groups that bootstrap at the same host and port at the same time.
  std::string name = "default";

  /// `CONVENE_JOB`: ranks of different jobs never join one group, even at one port. If it is empty,
  /// and the group has the size of its launcher's job, that job's identity is used.
  std::string job;
  /// `CONVENE_ATTEMPT`, or torchrun's restart count on a single node. A group ignores what a lower
  /// attempt has left at its port, and refuses that attempt's ranks.
  int attempt = 0;
  /// `CONVENE_SECRET`, or the contents of the file that `CONVENE_SECRET_FILE` names: only those who
  /// have it are let in, and TLS is keyed from it. Make it long and random. It is never sent.
  /// If it is empty, only processes of the same user on rank 0's host are let in.
  std::string secret;
  security_kind security = security_kind::encrypt;  ///< `CONVENE_SECURITY`
  /// `CONVENE_INTERFACE`: listen on this interface, not the one that routes to `host`.
  std::string network_interface;

  /// `CONVENE_TIMEOUT`: for collectives, `shrink`, `agree` and `close` that have none of their own.
  saturating_duration timeout = std::chrono::minutes(5);
  /// `CONVENE_CONNECT_TIMEOUT`: for `connect` and `join`, which meanwhile log what they wait for.
  saturating_duration connect_timeout = std::chrono::minutes(10);
  /// `CONVENE_LIVENESS`: a host that has gone silent is lost within this; TCP cannot tell in much
  /// less than 2.3 s. It may be `forever`. It is also the longest that `close`, or a rank with
  /// nothing else to do, waits for a peer to read its control messages.
  saturating_duration liveness = std::chrono::seconds(10);

  /// `CONVENE_QUORUM`: whether `shrink` and `agree` need a majority of the members that may be
  /// alive. Without it, each side of a divided network goes on. Every rank must choose the same.
  bool quorum = true;

  /// `CONVENE_SPIN`: how long a waiting rank polls before it sleeps. Under a CPU quota polling uses
  /// up time that the process needs, so make it 0 there; each wait then costs a wake-up.
  saturating_duration spin = std::chrono::microseconds(100);

  /// If set, tensors on this GPU go through NCCL, and host tensors as usual. Other ranks may have
  /// none, but no two share one: in a `local_world`, rank r has this one plus r. It excludes
  /// `backend`.
  std::optional<int> cuda_device;
  /// If set, it moves the data of the thirteen operations. Every rank needs one of the same name.
  std::shared_ptr<convene::backend> backend;

  link_kind link = link_kind::automatic;                 ///< `CONVENE_LINK`
  io_kind io = io_kind::automatic;                       ///< `CONVENE_IO`
  algorithm_kind algorithm = algorithm_kind::automatic;  ///< `CONVENE_ALGORITHM`
  log_level log = log_level::warning;                    ///< `CONVENE_LOG`

  /// If set, it takes the log in place of standard error.
  convene::log_sink log_sink;
  /// If set, it sees each operation start and end.
  std::shared_ptr<convene::observer> observer;
  /// `CONVENE_FLIGHT_RECORDER`: how many operations `communicator::recent_operations` keeps.
  std::size_t flight_recorder = 0;
  /// `CONVENE_TRACE`: a file for Perfetto, to which every rank adds its operations. It replaces an
  /// earlier run's. A group's `close`, and the end of the world, then wait for it to be written.
  std::string trace_path;

  /// `CONVENE_CUDART` and `CONVENE_NCCL`: the libraries' files. With neither the member nor the
  /// variable, they are found by their sonames. A process loads each once, and rejects another.
  std::string cudart_library;
  std::string nccl_library;
  polling_kind cuda_polling = polling_kind::loop;  ///< `CONVENE_CUDA_POLLING`

  /// `TORCHELASTIC_USE_AGENT_STORE`: a launcher serves the store, so rank 0 does not.
  bool external_store = false;

  /// `CONVENE_SINGLE_COPY`: whether this rank may read large messages from a peer on its host with
  /// `process_vm_readv`. A refusal does no harm; turn it off where a sandbox kills for that call.
  bool single_copy = true;
};

}  // namespace convene
