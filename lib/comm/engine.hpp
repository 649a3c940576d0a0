#pragma once

#include <memory>
#include <span>

#include "comm/job.hpp"
#include "comm/link_set.hpp"
#include "core/poller.hpp"
#include "core/pool.hpp"
#include "cpu/algorithm.hpp"
#include "cpu/short_step.hpp"
#include "link/local.hpp"
#include "mesh/node.hpp"

namespace convene::comm {

struct engine_settings {
  int rank = 0;
  int size = 1;
  algorithm_kind algorithm = algorithm_kind::automatic;
  std::chrono::nanoseconds timeout{};
  std::chrono::nanoseconds liveness{};
};

/// One rank of a group: takes operations from their start to their handlers.
class engine final : public core::poller {
 public:
  /// An engine that is linked to the ranks of `hub`, which are `local_peers` and include its own.
  /// Give it the links to the others before the first operation.
  static std::shared_ptr<engine> create(const asio::any_io_executor& executor,
                                        const engine_settings& settings,
                                        std::shared_ptr<link::local_hub> hub,
                                        std::span<const int> local_peers);

  engine(const asio::any_io_executor& executor, const engine_settings& settings);
  ~engine() override;

  link::endpoint& endpoint() noexcept { return node_; }
  void add_links(std::unique_ptr<link::transport> transport, std::span<const int> peers);
  void set_one_host(bool one_host) noexcept { group_.one_host = one_host; }

  // Any thread may call these.

  int rank() const noexcept { return settings_.rank; }
  int size() const noexcept { return settings_.size; }

  /// Takes ownership of `op`.
  void start(detail::operation& op, asio::cancellation_slot slot);

  /// The last handle has gone: leave once the operations have ended.
  void release();

 private:
  enum class stage {
    open,
    closing,  // Waiting for the operations to end.
    leaving,  // Waiting for the links to deliver.
    closed,
  };

  bool poll() override;
  void tick(core::time_point now) override;
  bool busy() const override;
  core::time_point next_deadline() const override;
  bool prepare_to_sleep() override;
  void wake() override;
  void stop() override;

  void begin(detail::operation& op, std::shared_ptr<cancel_ticket>&& ticket);
  job& make_job(detail::operation& op, std::shared_ptr<cancel_ticket>&& ticket);
  void launch(job& j, const mesh::signature& sig, core::time_point started);
  void begin_close(job& j);
  void begin_transfer(job& j, const mesh::signature& sig);
  bool poll_short_step();
  void settle_short_step();
  void refuse(job& j, const error& cause);
  void schedule(job& j, core::time_point now);
  void schedule_all(core::time_point now);
  void run(job& j);
  bool advance_jobs();
  void advance(job& j);
  void fail_with(job& j, const std::exception_ptr& thrown);
  void cancel(job& j);
  void expire(job& j);
  void interrupt(job& j, const error& cause);
  void end(job& j);
  void note_idleness();
  void advance_closing();
  void close_links();

  const engine_settings settings_;
  core::pool pool_;
  mesh::node node_;
  mesh::lane* lane_;
  link_set links_;
  cpu::short_step short_step_;
  cpu::group_facts group_;
  cpu::algorithms algorithms_;

  /// The operation that is in the short step, and has no job.
  struct {
    detail::operation* op = nullptr;
    std::shared_ptr<cancel_ticket> ticket;
    core::time_point started;
  } stepping_;

  job_schedule jobs_;
  // Jobs with the default timeout get their deadline between turns, and most end before that.
  mesh::list<job, in_unscheduled> unscheduled_;
  mesh::list<job, in_admission> unadmitted_;
  mesh::list<job, in_admission> closers_;
  std::size_t operations_ = 0;  // The jobs other than `close`.
  std::size_t running_ = 0;     // The collectives that have been admitted.
  unsigned reads_put_off_ = 0;

  stage stage_ = stage::open;
  std::chrono::milliseconds check_interval_{1};  // It grows while a slow peer delays leaving.
  core::time_point next_check_;
  /// With no job, until when to go on delivering notices; unset once they are out or given up.
  std::optional<core::time_point> linger_until_;
};

}  // namespace convene::comm
