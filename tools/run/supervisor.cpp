#include "supervisor.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include <fmt/format.h>

#include "core/clock.hpp"
#include "core/environment.hpp"
#include "core/random.hpp"
#include "process.hpp"
#include "tagger.hpp"

namespace convene::run {
namespace {

// Survivors usually fail too, and say why. They get a moment for that before they are stopped.
constexpr auto time_to_explain = std::chrono::milliseconds(200);

bool ends_the_job(int signal) noexcept {
  return signal == SIGINT || signal == SIGTERM || signal == SIGHUP || signal == SIGQUIT;
}

void complain(std::string_view message) {
  static_cast<void>(std::fputs(fmt::format("convene-run: {}\n", message).c_str(), stderr));
}

/// The user's, or else one that keeps out other users, other jobs and earlier runs of this one.
std::string job_secret() {
  if (auto given = core::read_text("CONVENE_SECRET")) return *given;
  return fmt::format("{:016x}", fmt::join(core::random_value<std::array<std::uint64_t, 4>>(), ""));
}

class supervisor {
 public:
  explicit supervisor(const options& opts) : options_(opts), reservation_(opts.port) {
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
    const std::vector<std::size_t> processors = allowed_processors();
    for (int rank = 0; rank < options_.ranks; ++rank) {
      start(rank, processors[static_cast<std::size_t>(rank) % processors.size()]);
    }
    while (!ranks_.empty()) {
      wait_for_events();
      for (signalfd_siginfo info{}; read(signals_.get(), &info, sizeof info) > 0;) {
        // Of several that have ended, the signal names the first.
        if (info.ssi_signo == SIGCHLD) reap(static_cast<pid_t>(info.ssi_pid));
        on_signal(static_cast<int>(info.ssi_signo));
      }
      escalate();
    }
    return status_;
  }

 private:
  void start(int rank, std::size_t processor) {
    const std::string number = std::to_string(rank);
    const std::string size = std::to_string(options_.ranks);
    launch what{.command = options_.command,
                .environment = {{"RANK", number},
                                {"WORLD_SIZE", size},
                                {"LOCAL_RANK", number},
                                {"LOCAL_WORLD_SIZE", size},
                                {"MASTER_ADDR", "127.0.0.1"},
                                {"MASTER_PORT", std::to_string(reservation_.port())},
                                {"CONVENE_SECRET", secret_},
                                {"TORCHELASTIC_USE_AGENT_STORE", "False"}},
                .processor = options_.pin ? std::optional(processor) : std::nullopt,
                .input = rank == 0};
    core::descriptor output;
    core::descriptor errors;
    if (options_.tag) {
      what.output = (output = tap(rank, STDOUT_FILENO)).get();
      what.errors = (errors = tap(rank, STDERR_FILENO)).get();
    }
    ranks_.emplace(start_process(what), rank);
  }

  /// Returns the end of a pipe whose lines go, tagged, to `destination`.
  core::descriptor tap(int rank, int destination) {
    auto [source, sink] = make_pipe();
    const std::size_t width = std::to_string(options_.ranks - 1).size();
    taggers_.emplace_back(std::move(source), destination, fmt::format("[{:>{}}] ", rank, width));
    return std::move(sink);
  }

  void wait_for_events() {
    std::vector<pollfd> watched;
    watched.reserve(taggers_.size() + 1);
    for (const tagger& t : taggers_) watched.push_back({t.source(), POLLIN, 0});
    watched.push_back({signals_.get(), POLLIN, 0});
    const auto due = std::min(terminate_at_, kill_at_);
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
    } else if (signal == abandoned_signal()) {
      signal_all(SIGKILL);
    } else if (signal != SIGPIPE) {
      // A process group with no parent in its session ignores SIGTSTP.
      signal_all(signal == SIGTSTP ? SIGSTOP : signal);
      if (ends_the_job(signal)) begin_stopping();
    }
  }

  bool reap(pid_t which) {
    int wait_status = 0;
    const pid_t pid = waitpid(which, &wait_status, WNOHANG);
    if (pid <= 0) return false;
    const auto rank = ranks_.extract(pid);
    if (rank.empty() || wait_status == 0) return true;
    if (status_ == 0) status_ = exit_status(wait_status);
    if (stopping_) return true;

    for (tagger& t : taggers_) t.pump();  // Its last words come before ours.
    complain(WIFSIGNALED(wait_status)
                 ? fmt::format("rank {} was killed by signal {} ({})", rank.mapped(),
                               WTERMSIG(wait_status), strsignal(WTERMSIG(wait_status)))
                 : fmt::format("rank {} exited with status {}", rank.mapped(),
                               WEXITSTATUS(wait_status)));
    if (!options_.keep_going)
      terminate_at_ = std::min(terminate_at_, core::clock::now() + time_to_explain);
    return true;
  }

  void begin_stopping() {
    terminate_at_ = core::never;
    if (std::exchange(stopping_, true)) return;
    signal_all(SIGCONT);
    kill_at_ = core::clock::now() + options_.grace;
  }

  void escalate() {
    const auto now = core::clock::now();
    if (ranks_.empty()) return;
    if (now >= terminate_at_) {
      complain("stopping the other ranks");
      signal_all(SIGTERM);
      begin_stopping();
    } else if (now >= kill_at_) {
      complain("killing the ranks that have not stopped");
      signal_all(SIGKILL);
      kill_at_ = core::never;
    }
  }

  void signal_all(int signal) const {
    for (const auto& entry : ranks_) kill(-entry.first, signal);
  }

  const options& options_;
  const std::string secret_ = job_secret();
  port_reservation reservation_;
  core::descriptor signals_;
  std::map<pid_t, int> ranks_;  // Those not yet reaped, so their ids cannot have been reused.
  std::vector<tagger> taggers_;
  core::time_point terminate_at_ = core::never;
  core::time_point kill_at_ = core::never;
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
  for (const int signal : {SIGCHLD, SIGPIPE, abandoned_signal()}) sigaddset(&set, signal);
  return set;
}

int supervise(const options& opts) {
  try {
    return supervisor(opts).run();
  } catch (const launch_error& e) {
    complain(e.what());
    return e.status;
  } catch (const std::exception& e) {
    complain(e.what());
    return 125;
  }
}

}  // namespace convene::run
