#pragma once

#include <map>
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
  std::chrono::nanoseconds setup_timeout{};  ///< For each step of a `gpu_setup`.
  std::uint64_t id = 0;                      ///< The world's.
};

/// One rank of a world, and of every communicator that comes from it: takes operations from their
/// start to their handlers. Its links close when the last of those communicators has left.
class engine final : public core::poller {
 public:
  /// An engine that is linked to the ranks of `hub`, which are `local_peers` and include its own.
  /// Give it the links to the others before `open_world`. `mover` may be null. Throws
  /// `exception` if that cannot open the world.
  static std::shared_ptr<engine> create(const asio::any_io_executor& executor,
                                        const engine_settings& settings,
                                        std::shared_ptr<backend> mover,
                                        std::shared_ptr<link::local_hub> hub,
                                        std::span<const int> local_peers);

  engine(const asio::any_io_executor& executor, const engine_settings& settings);
  ~engine() override;

  link::endpoint& endpoint() noexcept { return node_; }
  void add_links(std::unique_ptr<link::transport> transport, std::span<const int> peers);
  void set_one_host(bool one_host) noexcept { one_host_ = one_host; }

  /// What moves data to `peer`. Any thread may ask, once the world is open.
  std::string transport_to(int peer) const {
    return backend_name_.value_or(std::string(link_names_[static_cast<std::size_t>(peer)]));
  }

  /// Call once.
  std::shared_ptr<session> open_world();

  // Any thread may call these, for a session that it has yet to release.

  /// Takes ownership of `op`.
  void start(const std::shared_ptr<session>& s, detail::operation& op,
             asio::cancellation_slot slot);

  std::shared_ptr<session> open_lane(const std::shared_ptr<session>& parent, std::uint64_t id);
  void abort(const std::shared_ptr<session>& s);

  /// The last handle has gone: leave once the operations have ended.
  void release(const std::shared_ptr<session>& s);

 private:
  enum class stage {
    open,
    leaving,  // Every session has left; waiting for the links to deliver.
    closed,
  };

  // engine.cpp: the loop, and operations.
  bool poll() override;
  void tick(core::time_point now) override;
  bool busy() const override;
  core::time_point next_deadline() const override;
  bool prepare_to_sleep() override;
  void wake() override;
  void stop() override;

  void begin(session& s, detail::operation& op, std::shared_ptr<cancel_ticket>&& ticket,
             std::shared_ptr<const backends::preparation>&& prepared = {});
  job& make_job(session& s, detail::operation& op, std::shared_ptr<cancel_ticket>&& ticket);
  void launch(job& j, const mesh::signature& sig, core::time_point started);
  void begin_collective(job& j, const mesh::signature& sig);
  void begin_transfer(job& j, const mesh::signature& sig);
  bool poll_short_step();
  void settle_short_step();
  void refuse(job& j, const error& cause);
  void run(job& j);
  bool advance_jobs();
  void advance(job& j);
  void fail_with(job& j, const std::exception_ptr& thrown);
  void check_links(core::time_point now);
  void end(job& j);
  void admit_next(session& s);

  // interruption.cpp: deadlines and cancellation.
  void schedule(job& j, core::time_point now);
  void schedule_all(core::time_point now);
  void cancel(job& j, asio::cancellation_type type);
  void expire(job& j);
  void interrupt(job& j, const error& cause);
  void evict(job& j, const error& cause);

  // delegation.cpp: operations that a backend carries out.
  std::shared_ptr<const backends::preparation> prepare_for_gpu(const session& s,
                                                               const detail::operation& op) const;
  void delegate(job& j);
  void attach_backend(session& s);
  bool poll_backend();
  bool may_end(job& j);

  // gpu_setup.cpp: a group's NCCL communicator coming and going.
  void begin_gpu_setup(session& s);
  bool is_set_up_for(job& j);
  void end_setup_step(job& j);
  void abandon_broken_groups();

  // sessions.cpp: communicators coming and going.
  void catch_up();
  void enrol(const std::shared_ptr<session>& s, mesh::lane& l);
  void begin_forming(job& j);
  bool restart_shrink(job& j);
  void end_forming(job& j);
  void begin_watch(job& j);
  void end_watch(job& j);
  void break_family(session& s, const error& cause);
  void begin_close(job& j);
  void close_family(session& s);
  void advance_closing(session& s);
  void await_delivery(job& j);
  void advance_delivery();
  bool has_delivered() const noexcept;
  void note_idleness();
  void close_links();

  const engine_settings settings_;
  core::pool pool_;
  mesh::node node_;
  link_set links_;
  cpu::short_step short_step_;
  cpu::algorithms algorithms_;
  std::shared_ptr<backends::device_backend> gpu_;           // The backend, if it is one.
  std::unique_ptr<backends::dispatcher> backend_;           // Until the links close.
  std::unique_ptr<backends::attachment> world_attachment_;  // Until the world is opened.
  std::optional<std::string> backend_name_;
  std::vector<std::string_view> link_names_;  // By peer.
  bool one_host_ = true;
  int host_;  // The lowest peer that shares memory with this one.

  /// The operation that is in the short step, and has no job.
  struct {
    detail::operation* op = nullptr;
    session* owner = nullptr;
    std::shared_ptr<cancel_ticket> ticket;
    core::time_point started;
  } stepping_;

  mesh::list<session, in_family> groups_;  // The sessions that are not lanes.
  core::sorted<job> jobs_;                 // By when they are due.
  // Jobs with the default timeout get their deadline between turns, and most end before that.
  mesh::list<job, in_unscheduled> unscheduled_;
  // Closers whose sessions have left. Those with the same members are delivered in order.
  std::map<const mesh::group*, mesh::list<job, in_session>> delivering_;
  std::size_t operations_ = 0;  // The sum of the sessions'.
  unsigned lanes_opened_ = 0;
  unsigned reads_put_off_ = 0;

  stage stage_ = stage::open;
  std::chrono::milliseconds check_interval_{1};  // It grows while a slow peer delays leaving.
  core::time_point next_check_;
  /// With no job, until when to go on delivering notices; unset once they are out or given up.
  std::optional<core::time_point> linger_until_;
};

}  // namespace convene::comm
