#pragma once

// Steers the CPU stand-ins for libcudart and libnccl. The first exports these, for dlsym to find.
//
// A misuse that real CUDA or NCCL would punish only sometimes is a violation: it prints
// "stand-in: <what>" and exits with status 70.
//
// Knobs start from STAND_IN_<UPPERCASE NAME>, else from 0 or the default given. For the process:
//   devices          How many there are: 8, and at most 64.
//   seed             Chooses the small delays of stream work, launches and polls.
//   driver_error     A cudaError_t for all that needs a driver. With 35, the driver's version is 0.
//   cudart_version   What cudaRuntimeGetVersion gives, if not the header's version.
//   nccl_version     What ncclGetVersion gives, if not the header's version or at least 2.28.7.
// For each device:
//   hold_kernels     NCCL kernels stall before they exchange anything, until cleared or aborted.
//   hold_launches    Launches stay in progress until cleared or aborted.
//   hold_init        Inits do the same.
//   launch_delay_us  Every launch takes this much longer to reach its stream.
//   poll_delay_us    ncclCommGetAsyncError waits this long before it reads the state.
//   fail_init        An ncclResult_t for inits. The handle stays unwritten, and the group open.
//   fail_launch      An ncclResult_t for launches. In the background, the failure raises the abort
//                    flag at once and shows in the state 50 ms later.
//   async_error      An ncclResult_t that sticks to a communicator that is polled while it has an
//                    unfinished kernel.
//   hold_aborts      ncclCommAbort raises its flag, but does not return until this is cleared.
//   hold_revokes     The same for ncclCommRevoke.
//   hold_destroys    ncclCommDestroy does not return until this is cleared.
//   futile_revokes   ncclCommRevoke succeeds, but stops no kernel.
//   queue_depth      A launch blocks while so many NCCL kernels are unfinished: 1,024. Like NCCL
//                    with its proxy's pool empty, it then ignores the abort flag.
//   silent_death     A vanished peer gives no ncclRemoteError.
//   buffered_sends   A send that fits in a socket's buffer does not wait for its receive.
//   context_lock     CUDA calls stall until cleared, as do inits, launches, aborts and destroys.
//   sticky_error     A cudaError_t for every call. Queued work is dropped. Calls that destroy or
//                    free still do so.
//   memory_limit     The bytes in one allocation: 4 GiB.
//   allow_leaks      Events, streams and communicators may be alive at exit.
// A collective of one rank is queued by its caller, and ignores the holds and delays of launches.
//
// Counters, for each device. These may be reset with stand_in_set:
//   kernels          NCCL kernels that have begun to run.
//   launches         Launches begun.
//   most_queued      The most launched, unfinished NCCL kernels.
//   most_calls       The most calls in one launch.
//   queries_on_loop, queries_off_loop   Calls of cudaEventQuery.
//   calls_on_loop    CUDA calls from a thread that is marked as the loop.
//   events_created   Events, destroyed ones too.
//   ids              Calls of ncclGetUniqueId, under the caller's current device.
//   inits, splits, revokes, aborts, destroys   Calls of those functions of NCCL's.
//   stops            Communicators that have been revoked or aborted.
//   cuda_calls       Calls of CUDA's runtime, under the caller's current device.
//   launches_on_loop Launches from a thread that is marked as the loop.
//   mappings         Stream-ordered allocations that their pool's cache could not serve.
// These tell what is alive now:
//   contexts, events, streams, communicators, allocations, cached_bytes
//
// A graph holds one stream's work. NCCL's Abort and Destroy wait until no graph holds theirs,
// but not after a revoke.

#include <cstddef>

extern "C" {

/// Device -1 means all. An unknown name is a violation.
void stand_in_set(const char* knob, int device, long value);

/// Reads a knob or a counter. Device -1 gives the sum of a counter, or device 0's knob.
long stand_in_get(const char* name, int device);

/// On a marked thread, a call that can block is a violation. Returns this thread's previous mark.
int stand_in_mark_loop(int is_loop);

/// Whether this thread is inside a function of the stand-ins, whose allocations are their own.
int stand_in_is_inside();

/// Where the host can reach device memory, for "kernels" that cudaLaunchHostFunc runs.
void* stand_in_memory(const void* device_pointer, std::size_t bytes);
}
