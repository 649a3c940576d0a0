#include "supervisor.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstring>
#include <map>

#include <fmt/format.h>

#include "bootstrap/addresses.hpp"
#include "core/clock.hpp"
#include "node_agent.hpp"
#include "process.hpp"
#include "reservation.hpp"
#include "tagger.hpp"
#include "variables.hpp"

namespace convene::run {
namespace {

// When a rank fails, the others usually fail too and print why. They get this long before SIGTERM.
constexpr auto time_to_explain = std::chrono::milliseconds(200);
// A node that is stopping waits at most this long to exchange statuses with the others.
constexpr auto time_to_notify_nodes = std::chrono::seconds(2);
// A node prints that it is waiting only after this long. Nodes that start together connect sooner.
constexpr auto time_to_connect_quietly = std::chrono::seconds(2);

bool ends_the_job(int signal) noexcept {
  return signal == SIGINT || signal == SIGTERM || signal == SIGHUP || signal == SIGQUIT;
}

/// Starts this node's ranks, forwards signals and output, and stops the ranks when one fails. It is
/// one thread in a `poll` loop. Its destructor kills whatever the ranks have left running.
class supervisor {
 public:
  explicit supervisor(options opts) : options_(std::move(opts)) {
    const sigset_t signals = handled_signals();
    signals_ = core::descriptor(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK),
                                "cannot watch signals");
    prctl(PR_SET_CHILD_SUBREAPER, 1);  // The ranks' orphans become ours, so they can be found.
  }
  supervisor(const supervisor&) = delete;
  supervisor& operator=(const supervisor&) = delete;
  ~supervisor() {
    kill_children();
    for (tagger& t : taggers_) t.finish();
  }

  int run() {
    if (options_.node == 0) reserve_port();
    if (options_.nodes == 1) {
      start_all({0, options_.ranks});
    } else {
      agent_.emplace(options_, secret_);
      explain_at_ = core::clock::now() + time_to_connect_quietly;
    }
    while (!ranks_.empty() || awaits_nodes()) {
      wait_for_events();
      for (signalfd_siginfo info{}; read(signals_.get(), &info, sizeof info) > 0;) {
        // SIGCHLD names the first of several children to exit. Reap it first, so its status wins.
        if (info.ssi_signo == SIGCHLD) reap(static_cast<pid_t>(info.ssi_pid));
        on_signal(static_cast<int>(info.ssi_signo));
      }
      if (agent_) poll_agent();
      escalate();
    }
    return status_;
  }

 private:
  void reserve_port() {
    // With several nodes, reserve the port on every address: the others may use any of them.
    reservation_.emplace(options_.nodes > 1 ? bootstrap::any_address().to_string() : options_.host,
                         options_.port);
    options_.port = reservation_->port();
  }

  void start_all(const share& part) try {
    part_ = part;
    explain_at_ = core::never;
    const std::vector<std::size_t> processors = allowed_processors();
    for (int local = 0; local < options_.ranks; ++local)
      start(local, processors[static_cast<std::size_t>(local) % processors.size()]);
  } catch (const launch_error& e) {
    print_error(e.what());
    status_ = e.status;
    signal_all(SIGKILL);
    begin_stopping();
  }

  void start(int local_rank, std::size_t processor) {
    const int rank = part_->first_rank + local_rank;
    launch what{.command = options_.command,
                .environment = rank_variables(options_, *part_, local_rank, secret_),
                .processor = options_.pin ? std::optional(processor) : std::nullopt,
                .input = local_rank == 0};
    core::descriptor output;
    core::descriptor errors;
    if (options_.tag) {
      what.output = (output = tap(rank, STDOUT_FILENO)).get();
      what.errors = (errors = tap(rank, STDERR_FILENO)).get();
    }
    ranks_.emplace(start_process(what), rank);
  }

  /// Returns the write end of a pipe whose lines are copied to `destination`, tagged with `rank`.
  core::descriptor tap(int rank, int destination) {
    auto [source, sink] = make_pipe();
    const std::size_t width = std::to_string(part_->world_size - 1).size();
    taggers_.emplace_back(std::move(source), destination, fmt::format("[{:>{}}] ", rank, width));
    return std::move(sink);
  }

  bool awaits_nodes() const {
    return agent_ && agent_->source() >= 0 && core::clock::now() < leave_at_;
  }

  void poll_agent() {
    while (const auto event = agent_->take_event()) {
      if (event->failure != 0) {
        note_failure(event->failure);
      } else if (!stopping_) {
        start_all(event->part);
      }
    }
    const auto now = core::clock::now();
    if (!part_ && agent_->source() < 0) note_failure(own_failure);
    if (now >= explain_at_ && status_ == 0) {
      print_error(fmt::format("node {} of {} is waiting for the others at {} port {}",
                              options_.node, options_.nodes, options_.host, options_.port));
    }
    if (now >= explain_at_) explain_at_ = core::never;
    const bool failing = status_ != 0 && !options_.keep_going;
    if (failing || (part_ && ranks_.empty())) agent_->report(status_);
    if ((failing || stopping_) && ranks_.empty())
      leave_at_ = std::min(leave_at_, part_ ? now + time_to_notify_nodes : now);
  }

  void note_failure(int status) {
    if (status_ == 0) status_ = status;
    if (!options_.keep_going && !stopping_)
      terminate_at_ = std::min(terminate_at_, core::clock::now() + time_to_explain);
  }

  void wait_for_events() {
    std::vector<pollfd> watched;
    watched.reserve(taggers_.size() + 2);
    for (const tagger& t : taggers_) watched.push_back({t.source(), POLLIN, 0});
    watched.push_back({signals_.get(), POLLIN, 0});
    if (agent_) watched.push_back({agent_->source(), POLLIN, 0});
    const auto due =
        ranks_.empty() ? std::min(explain_at_, leave_at_) : std::min(terminate_at_, kill_at_);
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(due - core::clock::now()).count();
    poll(watched.data(), watched.size(),
         due == core::never ? -1 : std::max(static_cast<int>(left), 0));
    for (std::size_t i = 0; i < taggers_.size(); ++i) {
      if (watched[i].revents != 0) taggers_[i].pump();
    }
  }

  void on_signal(int signal) {
    if (signal == SIGCHLD) {
      while (reap(-1)) {
      }
    } else if (signal == parent_death_signal()) {
      signal_all(SIGKILL);
      leave_at_ = core::clock::now();
    } else if (signal != SIGPIPE) {
      // A process group with no parent in its session ignores SIGTSTP.
      signal_all(signal == SIGTSTP ? SIGSTOP : signal);
      if (!ends_the_job(signal)) return;
      if (ranks_.empty() && agent_ && status_ == 0) status_ = 128 + signal;
      begin_stopping();
    }
  }

  /// Reaps the child `which`, or any for -1. Returns false if no such child has exited.
  bool reap(pid_t which) {
    int wait_status = 0;
    const pid_t pid = waitpid(which, &wait_status, WNOHANG);
    if (pid <= 0) return false;
    const auto rank = ranks_.extract(pid);
    if (rank.empty() || wait_status == 0) return true;
    note_failure(exit_status(wait_status));
    if (stopping_) return true;

    for (tagger& t : taggers_) t.pump();  // The rank's last output comes before our message.
    print_error(WIFSIGNALED(wait_status)
                    ? fmt::format("rank {} was killed by signal {} ({})", rank.mapped(),
                                  WTERMSIG(wait_status), strsignal(WTERMSIG(wait_status)))
                    : fmt::format("rank {} exited with status {}", rank.mapped(),
                                  WEXITSTATUS(wait_status)));
    return true;
  }

  void begin_stopping() {
    terminate_at_ = core::never;
    if (std::exchange(stopping_, true)) return;
    signal_all(SIGCONT);  // A stopped rank could not handle the signal that it has been sent.
    kill_at_ = core::clock::now() + options_.grace;
  }

  void escalate() {
    const auto now = core::clock::now();
    if (ranks_.empty()) return;
    if (now >= terminate_at_) {
      print_error("stopping the other ranks");
      signal_all(SIGTERM);
      begin_stopping();
    } else if (now >= kill_at_) {
      print_error("killing the ranks that have not stopped");
      signal_all(SIGKILL);
      kill_at_ = core::never;
    }
  }

  void signal_all(int signal) const {
    for (const auto& entry : ranks_) kill(-entry.first, signal);
  }

  options options_;
  const std::string secret_ = job_secret();
  std::optional<port_reservation> reservation_;
  std::optional<node_agent> agent_;
  std::optional<share> part_;  // Set when the ranks are started.
  core::descriptor signals_;
  std::map<pid_t, int> ranks_;  // The ranks not yet reaped, whose pids cannot be reused.
  std::vector<tagger> taggers_;
  core::time_point terminate_at_ = core::never;  // When to send SIGTERM.
  core::time_point kill_at_ = core::never;       // When to send SIGKILL.
  core::time_point explain_at_ = core::never;    // When to print that this node is waiting.
  core::time_point leave_at_ = core::never;      // When to stop waiting for the other nodes.
  bool stopping_ = false;
  int status_ = 0;
};

}  // namespace

sigset_t handled_signals() noexcept {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal :
       {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH, SIGTSTP, SIGCONT}) {
    // What was ignored when we started, as under nohup, stays ignored.
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_IGN) sigaddset(&set, signal);
  }
  for (const int signal : {SIGCHLD, SIGPIPE, parent_death_signal()}) sigaddset(&set, signal);
  return set;
}

int supervise(const options& opts) {
  try {
    name_the_job(opts);
    forget_outer_launchers();
    return supervisor(opts).run();
  } catch (const std::exception& e) {
    print_error(e.what());
    return own_failure;
  }
}

}  // namespace convene::run
