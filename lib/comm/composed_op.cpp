#include "comm/composed_op.hpp"

#include "comm/engine.hpp"
#include "core/failure.hpp"

namespace convene::comm {
namespace {

// About 100 µs of copying into pages that have yet to be touched.
constexpr std::size_t cost_per_slice = std::size_t{256} << 10;

/// An operation that nobody waits for.
class detached_call final : public detail::operation {
 public:
  explicit detached_call(detail::op_kind kind) noexcept
      : operation(detail::op_args(kind, {}, {}, 0, {})) {}

  void complete() override { delete this; }
  void destroy() noexcept override { delete this; }
};

}  // namespace

/// An upcall that is queued among the handlers. Its composed operation waits until it has run.
class composed_op::pending_upcall final : public detail::completion {
 public:
  pending_upcall(composed_op& op, std::string_view name, std::function<void()> work)
      : engine_(op.engine), op_(op), name_(name), work_(std::move(work)) {
    const op_state* root = &op.state_;
    while (root->as_sub_op != nullptr) root = &root->as_sub_op->parent.state_;
    cancellation_ = root->cancellation;
  }

  void complete() override {
    run();
    engine_.submit([this] {
      const std::unique_ptr<pending_upcall> self(this);

      op_.upcall_ = nullptr;
      --engine_.upcalls_;
      if (engine_.failure_) return engine_.fail(engine_.failure_);
      if (result && !op_.sub_op_failure_) op_.sub_op_failure_ = core::on_rank(op_.rank, result);
      op_.wake();
    });
  }

  void destroy() noexcept override { delete this; }

 private:
  void run() {
    std::unique_lock<std::recursive_mutex> lock;
    if (cancellation_) lock = std::unique_lock(cancellation_->upcall_mutex);
    try {
      if ((!cancellation_ || !cancellation_->dropped) && !engine_.has_failed()) return work_();
      result = error(errc::cancelled);
    } catch (...) {
      result = core::thrown_by(name_);
    }
  }

  comm::engine& engine_;
  composed_op& op_;
  std::string_view name_;
  std::function<void()> work_;
  std::shared_ptr<cancel_state> cancellation_;
};

composed_op::composed_op(comm::engine& owner, op_state& self) noexcept
    : engine(owner),
      protocol(owner.protocol_),
      pool(owner.pool_),
      comm(self.comm),
      opts(self.user.args.opts),
      rank(self.rank()),
      size(self.comm.ranks->size()),
      state_(self) {}

composed_op::~composed_op() {
  body_ = {};
  while (!ended_.empty()) retire(ended_.front());
  while (!running_.empty()) retire(running_.front());  // Only when the engine has failed.
  if (kept_) engine.dispose(std::move(kept_));
}

std::span<std::byte> composed_op::scratch(std::size_t bytes) try {
  return scratch_.emplace_back(pool, bytes);
} catch (const std::bad_alloc&) {
  throw exception(core::on_rank(rank, core::out_of_memory()));
}

/// A `bad_alloc` from the body may have unwound through the protocol, so it fails the whole engine.
void composed_op::require_memory() const {
  if (body_.done() && body_.thrown()) core::rethrow_if_out_of_memory(body_.thrown());
}

void composed_op::wake() noexcept { protocol.make_runnable(state_); }

composed_op::awaiter composed_op::yield_if_due(std::size_t cost) noexcept {
  cost_ += cost;
  if (cost_ < cost_per_slice) return {*this, true};
  cost_ = 0;
  engine.batch_is_full_ = true;
  wake();
  return event();
}

composed_op::awaiter composed_op::upcall(std::string_view name, std::function<void()> work) {
  upcall_ = new pending_upcall(*this, name, std::move(work));
  ++engine.upcalls_;
  engine.complete(*upcall_);
  return event();
}

sub_op& composed_op::start(detail::op_args args, sub_op_options extra) {
  const bool on_stream = !is_collective(args.kind);
  if (on_stream && stream_->ended) throw exception(stream_->ended);
  args.opts.timeout = forever;
  auto& sub = pool.make<sub_op>(*this, std::move(args));
  running_.push_back(sub);
  engine.begin_sub_op(on_stream || extra.prologue ? comm : *lane_, sub, std::move(extra));
  return sub;
}

sub_op& composed_op::fork(const std::function<task(composed_op&)>& make, bool tolerated) {
  auto& sub = pool.make<sub_op>(*this, detail::op_args(state_.kind(), {}, {}, 0, opts));
  sub.args.opts.timeout = forever;
  sub.args.opts.progress = {};
  sub.tolerated = tolerated;
  running_.push_back(sub);
  engine.run_composed(engine.make_composed(engine.make_sub_op_state(comm, sub)), make);
  return sub;
}

void composed_op::detach(detail::op_kind kind, const std::function<task(composed_op&)>& make) {
  detail::operation& op = *new detached_call(kind);
  op.args.internal = true;
  engine.user_ops_.push(op);
  engine.run_composed(engine.make_composed(engine.make_state(comm, op, nullptr)), make);
}

error composed_op::retire(sub_op& ended) noexcept {
  error outcome = std::move(ended.result);
  pool.destroy(ended);
  return outcome;
}

void composed_op::adopt_stream(mesh::stream& s) noexcept {
  stream_ = &s;
  s.user = &state_;
  if (s.ended) wake();
}

mesh::stream& composed_op::release_stream() noexcept {
  stream_->user = nullptr;
  return *std::exchange(stream_, nullptr);
}

mesh::operation& composed_op::as_user() const noexcept { return state_; }

void composed_op::accept(int from, const mesh::stream_topic& topic, bool outlasts_peers) {
  cancel_accept();
  acceptor_.user = &state_;
  acceptor_.outlasts_peers = outlasts_peers;
  protocol.accept_stream(acceptor_, *comm.ctx, from, topic);
  if (acceptor_.failure) throw exception(acceptor_.failure);
  if (acceptor_.accepted != nullptr) adopt_stream(*std::exchange(acceptor_.accepted, nullptr));
}

void composed_op::cancel_accept() noexcept {
  if (acceptor_.accepted != nullptr) adopt_stream(*std::exchange(acceptor_.accepted, nullptr));
  if (core::is_linked<mesh::in_queue>(acceptor_))
    mesh::protocol::cancel_accept(acceptor_, *comm.ctx);
}

void composed_op::watch_context() {
  // No stream has the address 0, so this accept can only end by failing.
  accept(mesh::any_peer, {mesh::topic_kind::substream, 0}, true);
}

void composed_op::clear_deadline() { engine.drop_deadline(state_); }

void composed_op::read_links() { engine.drain_links(); }

void composed_op::open_private_lane() { lane_ = engine.open_private_lane(comm); }

void composed_op::fail(const error& cause) {
  engine.fail_composed(state_, cause, engine::cancel_mode::graceful);
}

/// The error of the acceptor, the stream or a sub-operation, if one failed while the body waited.
error composed_op::pending_failure() {
  if (acceptor_.accepted != nullptr) adopt_stream(*std::exchange(acceptor_.accepted, nullptr));
  if (acceptor_.failure) return acceptor_.failure;
  // A server for any peer only hands its streams on, so their errors are not its own.
  if (stream_ != nullptr && stream_->ended && !stream_->finished && !acceptor_.outlasts_peers)
    return stream_->ended;
  return sub_op_failure_;
}

composed_op::task finish(composed_op& op, sub_op& sub) {
  while (sub.running != nullptr || (sub.result && !sub.tolerated)) co_await op.event();
  op.retire(sub);
}

}  // namespace convene::comm
