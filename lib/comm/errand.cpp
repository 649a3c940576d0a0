#include "comm/errand.hpp"

#include "comm/engine.hpp"
#include "core/failure.hpp"

namespace convene::comm {
namespace {

// About 100 µs of copying into pages that have yet to be touched.
constexpr std::size_t effort_per_slice = std::size_t{256} << 10;

/// An operation that nobody waits for.
class detached_call final : public detail::operation {
 public:
  explicit detached_call(detail::op_kind kind) noexcept
      : operation(detail::request(kind, {}, {}, 0, {})) {}

  void complete() override { delete this; }
  void destroy() noexcept override { delete this; }
};

}  // namespace

/// A call outside the lock. It waits among the handlers, and its errand waits for it.
class errand::excursion final : public detail::completion {
 public:
  excursion(errand& e, std::string_view name, std::function<void()> work)
      : host_(e.host), errand_(e), name_(name), work_(std::move(work)) {
    const job* root = &e.job_;
    while (root->as_step != nullptr) root = &root->as_step->parent.job_;
    ticket_ = root->ticket;
  }

  void complete() override {
    run();
    host_.submit([this] {
      const std::unique_ptr<excursion> self(this);

      errand_.away_ = nullptr;
      --host_.excursions_;
      if (host_.failure_) return host_.fail(host_.failure_);
      if (result && !errand_.failed_step_)
        errand_.failed_step_ = core::on_rank(errand_.rank, result);
      errand_.wake();
    });
  }

  void destroy() noexcept override { delete this; }

 private:
  void run() {
    std::unique_lock<std::recursive_mutex> lock;
    if (ticket_) lock = std::unique_lock(ticket_->calling_out);
    try {
      if ((!ticket_ || !ticket_->abandoned) && !host_.has_failed()) return work_();
      result = error(errc::cancelled);
    } catch (...) {
      result = core::thrown_by(name_);
    }
  }

  engine& host_;
  errand& errand_;
  std::string_view name_;
  std::function<void()> work_;
  std::shared_ptr<cancel_ticket> ticket_;
};

errand::errand(engine& runner, job& self) noexcept
    : host(runner),
      node(runner.node_),
      pool(runner.pool_),
      group(self.owner),
      opts(self.user.args.opts),
      rank(self.rank()),
      size(self.owner.ranks->size()),
      job_(self) {}

errand::~errand() {
  script_ = {};
  while (!ended_.empty()) retire(ended_.front());
  while (!running_.empty()) retire(running_.front());  // Only when the engine has failed.
  if (kept_) host.dispose(std::move(kept_));
}

std::span<std::byte> errand::scratch(std::size_t bytes) try {
  return scratch_.emplace_back(pool, bytes);
} catch (const std::bad_alloc&) {
  throw exception(core::on_rank(rank, core::out_of_memory()));
}

/// A `bad_alloc` from the script may have passed through the node, and so fails the whole engine.
void errand::require_memory() const {
  if (script_.done() && script_.thrown()) core::rethrow_if_out_of_memory(script_.thrown());
}

void errand::wake() noexcept { node.make_ready(job_); }

errand::awaiter errand::pace(std::size_t effort) noexcept {
  effort_ += effort;
  if (effort_ < effort_per_slice) return {*this, true};
  effort_ = 0;
  host.batch_is_full_ = true;
  wake();
  return event();
}

errand::awaiter errand::outside(std::string_view name, std::function<void()> work) {
  away_ = new excursion(*this, name, std::move(work));
  ++host.excursions_;
  host.complete(*away_);
  return event();
}

step& errand::start(detail::request args, step_terms terms) {
  const bool on_line = !is_collective(args.kind);
  if (on_line && line_->ended) throw exception(line_->ended);
  args.opts.timeout = forever;
  step& s = pool.make<step>(*this, std::move(args));
  running_.push_back(s);
  host.begin_step(on_line || terms.opening ? group : *inner_, s, std::move(terms));
  return s;
}

step& errand::fork(const std::function<task(errand&)>& make, bool tolerated) {
  step& s = pool.make<step>(*this, detail::request(job_.kind(), {}, {}, 0, opts));
  s.args.opts.timeout = forever;
  s.args.opts.progress = {};
  s.tolerated = tolerated;
  running_.push_back(s);
  host.run_errand(host.make_errand(host.make_step_job(group, s)), make);
  return s;
}

void errand::detach(detail::op_kind kind, const std::function<task(errand&)>& make) {
  detail::operation& op = *new detached_call(kind);
  op.args.unseen = true;
  host.operations_in_hand_.push(op);
  host.run_errand(host.make_errand(host.make_job(group, op, nullptr)), make);
}

error errand::retire(step& ended) noexcept {
  error outcome = std::move(ended.result);
  pool.destroy(ended);
  return outcome;
}

void errand::take_line(mesh::line& w) noexcept {
  line_ = &w;
  w.user = &job_;
  if (w.ended) wake();
}

mesh::line& errand::release_line() noexcept {
  line_->user = nullptr;
  return *std::exchange(line_, nullptr);
}

mesh::exchange& errand::as_user() const noexcept { return job_; }

void errand::listen(int from, const mesh::topic& subject, bool outlasts_peers) {
  stop_listening();
  ear_.user = &job_;
  ear_.outlasts_peers = outlasts_peers;
  node.listen(ear_, *group.lane, from, subject);
  if (ear_.failure) throw exception(ear_.failure);
  if (ear_.answered != nullptr) take_line(*std::exchange(ear_.answered, nullptr));
}

void errand::stop_listening() noexcept {
  if (ear_.answered != nullptr) take_line(*std::exchange(ear_.answered, nullptr));
  if (core::is_linked<mesh::in_queue>(ear_)) mesh::node::stop_listening(ear_, *group.lane);
}

void errand::watch_lane() {
  // Nobody dials a branch of no line.
  listen(mesh::any_peer, {mesh::topic_kind::branch, 0}, true);
}

void errand::lift_deadline() { host.drop_deadline(job_); }

void errand::read_links() { host.read_what_has_come(); }

void errand::open_lane() { inner_ = host.open_inner(group); }

void errand::call_off(const error& cause) { host.call_off(job_, cause, engine::force::none); }

/// What has gone wrong while the script was waiting.
error errand::trouble() {
  if (ear_.answered != nullptr) take_line(*std::exchange(ear_.answered, nullptr));
  if (ear_.failure) return ear_.failure;
  // One that serves all comers only passes their lines on.
  if (line_ != nullptr && line_->ended && !line_->finished && !ear_.outlasts_peers)
    return line_->ended;
  return failed_step_;
}

errand::task finish(errand& e, step& s) {
  while (s.running != nullptr || (s.result && !s.tolerated)) co_await e.event();
  e.retire(s);
}

}  // namespace convene::comm
