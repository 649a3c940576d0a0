#include "link/shm.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <optional>

#include "core/clock.hpp"
#include "link/process_memory.hpp"
#include "link/ring.hpp"
#include "link/window_reaper.hpp"

namespace convene::link {
namespace {

// Small enough for the reader to start on a message while the writer is still copying it.
constexpr std::size_t preferred_payload = std::size_t{64} << 10;
// The largest payload of the smallest ring, so that every link has frames to time.
constexpr std::size_t smallest_timed_frame = std::size_t{16} << 10;
constexpr unsigned frames_per_timing = 4;
constexpr int max_read_rounds = 16;

/// Prevents a lost wake-up. A rank that is about to sleep stores its `asleep` flags and then loads
/// the rings (`prepare_to_sleep`); its peer stores to a ring and then loads the flag (`announce`).
/// Both have this fence in between, so at least one sees the other, and the flags can be relaxed.
void store_load_fence() noexcept { std::atomic_thread_fence(std::memory_order_seq_cst); }

enum class close_reason : std::int32_t { none, closes_all, drops_link, evicts };

/// What a live rank writes to a link's socket before closing it. A dying one writes nothing.
/// Only the first message is read, and `evicts` is written in advance.
struct close_message {
  close_reason reason = close_reason::none;
  std::int32_t dead_peer = core::no_peer;
};

core::disconnection read_close_message(int socket) noexcept {
  close_message said;
  recv(socket, &said, sizeof said, MSG_DONTWAIT);
  if (said.reason == close_reason::none) return core::process_ended;
  if (said.reason == close_reason::evicts) return core::ended_after_eviction;
  return said.reason == close_reason::closes_all ? core::links_closed(said.dead_peer)
                                                 : core::connection_reset;
}

struct shm_peer : ring_pair {
  shm_peer(shm_connection&& c, int rank, const arena& own)
      : ring_pair{{c.memory.ring_memory(c.peer < rank), c.memory.capacity()},
                  {c.memory.ring_memory(rank < c.peer), c.memory.capacity()}},
        connection(std::move(c)),
        memory(std::make_unique<process_memory>(out.shared().remote, in.shared().remote, own,
                                                *connection.window, connection.pid)) {
    remote = memory.get();
  }

  /// Rings the peer's doorbell if `asleep` is set, and clears the flag so that it rings only once.
  void wake_if(std::atomic<std::uint32_t>& asleep) const noexcept {
    if (asleep.load(std::memory_order_relaxed) != 0 && asleep.exchange(0) != 0) {
      eventfd_write(connection.doorbell.get(), 1);
    }
  }

  /// Times some large frames for the `copy_chooser`, once the ring's pages have all been touched.
  void push(const frame& f) noexcept {
    if (f.payload.size() < smallest_timed_frame || !f.payload.is_contiguous() ||
        !out.has_wrapped() || large_frames++ % frames_per_timing != 0) {
      return out.push(f);
    }
    const core::time_point start = core::clock::now();
    out.push(f);
    memory->ring_writes.add(f.payload.size(), core::clock::now() - start);
  }

  shm_connection connection;
  std::unique_ptr<process_memory> memory;
  std::optional<std::size_t> blocked_length;  // The payload length of a frame that found no room.
  unsigned large_frames = 0;
  bool has_ended = false;  // The peer has closed or died, but its ring may still hold frames.
  bool open = true;        // This rank has not shut the link down.
};

class shm_transport final : public transport {
 public:
  shm_transport(endpoint& owner, int rank, core::descriptor doorbell,
                std::shared_ptr<const arena> own, std::vector<shm_connection> connections)
      : owner_(owner),
        arena_(std::move(own)),
        doorbell_(std::move(doorbell)),
        events_(epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll set"),
        max_payload_(std::min(preferred_payload, connections.front().memory.capacity() / 4)) {
    // Edge-triggered, so the doorbell need never be read.
    add_event(doorbell_.get(), EPOLLIN, nullptr);
    peers_.reserve(connections.size());
    std::vector<window_reaper::peer> peers;
    for (shm_connection& connection : connections) {
      const auto peer = static_cast<std::size_t>(connection.peer);
      by_peer_.resize(std::max(by_peer_.size(), peer + 1));
      by_peer_[peer] = &peers_.emplace_back(std::move(connection), rank, *arena_);
      shm_peer& c = peers_.back();
      add_event(c.connection.socket.get(), EPOLLRDHUP, &c);
      if (c.connection.process) add_event(c.connection.process.get(), EPOLLIN, &c);
      peers.push_back({c.connection.window, c.connection.socket.get(), c.connection.process.get()});
    }
    reaper_.emplace(std::move(peers));
  }

  ~shm_transport() override {
    for (shm_peer& c : peers_) {
      c.memory.reset();  // Cancels the regions that are still exposed.
      if (c.open) shut_down(c, close_reason::closes_all);
    }
  }

  std::string_view name(int /*peer*/) const noexcept override { return "shm"; }
  std::size_t max_payload() const noexcept override { return max_payload_; }
  ring_pair* rings_to(int peer) noexcept override { return &of(peer); }
  int descriptor() const noexcept override { return events_.get(); }

  bool write() override {
    const std::size_t bytes =
        serve_writers([this](int peer, std::size_t& total) { return write_to(of(peer), total); });
    if (bytes > 0) announce();
    return bytes > 0;
  }

  void write_last(const frame_head& head) noexcept override {
    for (shm_peer& c : peers_) {
      if (c.open && c.out.has_room(0)) c.out.push(&head, {});
    }
    announce();
  }

  void report_on_close(int dead_peer) noexcept override { dead_peer_ = dead_peer; }

  void reset_on_close(int peer) override { send_close_message(of(peer), close_reason::evicts); }

  void announce() noexcept override {
    store_load_fence();
    for (shm_peer& c : peers_) {
      if (c.out.take_progress()) c.wake_if(c.out.shared().reader_asleep);
      if (c.in.take_progress()) c.wake_if(c.in.shared().writer_asleep);
    }
  }

  /// Reads one frame from each peer, so that an operation can post its next receive before the next
  /// frame is read, which would otherwise be copied to the unexpected queue. Only for operations
  /// that have nothing more to post does it go round again.
  bool read() override {
    std::size_t total = 0;
    for (int rounds = 0; rounds < max_read_rounds; ++rounds) {
      const std::size_t before = total;
      for (std::size_t visits = peers_.size(); visits > 0 && total < step_bytes; --visits) {
        if (++next_reader_ >= peers_.size()) next_reader_ = 0;
        total += read_from(peers_[next_reader_]);
      }
      if (total == before || total > max_payload_ || !owner_.awaits_short_frames()) break;
    }
    if (total > 0) announce();
    return total > 0;
  }

  void check() override {
    std::array<epoll_event, 64> ready;
    const int count = epoll_wait(events_.get(), ready.data(), ready.size(), 0);
    for (const epoll_event& event :
         std::span(ready).first(static_cast<std::size_t>(std::max(count, 0)))) {
      if (event.data.ptr != nullptr) static_cast<shm_peer*>(event.data.ptr)->has_ended = true;
    }
  }

  bool prepare_to_sleep() override {
    check();  // Also clears a doorbell that rang as the last sleep was ending.
    set_asleep(1);
    store_load_fence();
    return std::ranges::none_of(peers_, [](shm_peer& c) {
      return c.open && (c.has_ended || c.in.has_frame() ||
                        (c.blocked_length && c.out.has_room(*c.blocked_length)));
    });
  }

  void wake() override { set_asleep(0); }

 private:
  shm_peer& of(int peer) { return *by_peer_[static_cast<std::size_t>(peer)]; }

  void add_event(int fd, std::uint32_t events, shm_peer* source) {
    epoll_event event{.events = events | EPOLLET, .data = {.ptr = source}};
    if (epoll_ctl(events_.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
      core::raise_errno("cannot watch a shared-memory link");
    }
  }

  void set_asleep(std::uint32_t value) {
    for (const shm_peer& c : peers_) {
      c.in.shared().reader_asleep.store(value, std::memory_order_relaxed);
      if (c.blocked_length) c.out.shared().writer_asleep.store(value, std::memory_order_relaxed);
    }
  }

  bool write_to(shm_peer& c, std::size_t& total) {
    c.blocked_length.reset();
    const std::size_t count = owner_.outgoing(c.connection.peer, frames_, max_payload_);
    std::size_t bytes = 0;
    for (const frame& f : std::span(frames_).first(count)) {
      if (!c.out.has_room(f.payload.size())) {
        c.blocked_length = f.payload.size();
        break;
      }
      c.push(f);
      bytes += f.size();
    }
    if (bytes > 0) {
      owner_.written(c.connection.peer, bytes);
      total += bytes;
    }
    return count > 0;
  }

  /// Delivers one frame, or closes an ended link whose ring is empty. Returns 0 if it did neither.
  std::size_t read_from(shm_peer& c) {
    if (!c.open) return 0;
    if (!c.in.has_frame())
      return c.has_ended ? close(c, read_close_message(c.connection.socket.get())) : 0;
    const frame_head head = c.in.head();  // A copy, so that the peer cannot change it once checked.
    if (head.length > max_payload_ ||
        !owner_.received(c.connection.peer, head, c.in.payload(head.length))) {
      return close(c, core::malformed_frame);
    }
    c.in.pop(head.length);
    return sizeof head + head.length;
  }

  void send_close_message(const shm_peer& c, close_reason reason) const noexcept {
    const close_message message{reason, dead_peer_};
    send(c.connection.socket.get(), &message, sizeof message, MSG_DONTWAIT | MSG_NOSIGNAL);
  }

  void shut_down(shm_peer& c, close_reason reason) noexcept {
    c.open = false;
    send_close_message(c, reason);
    shutdown(c.connection.socket.get(), SHUT_RDWR);  // The peer and the reaper both see this.
  }

  /// Ends one link, while the others stay open. Returns 1, which `read` counts as progress.
  std::size_t close(shm_peer& c, const core::disconnection& end) {
    shut_down(c, close_reason::drops_link);
    owner_.disconnected(c.connection.peer, end);
    return 1;
  }

  endpoint& owner_;
  std::shared_ptr<const arena> arena_;
  core::descriptor doorbell_;
  core::descriptor events_;
  std::size_t max_payload_;
  std::vector<shm_peer> peers_;  // Never reallocated: `by_peer_` and epoll hold pointers into it.
  std::vector<shm_peer*> by_peer_;
  std::optional<window_reaper> reaper_;  // Declared after `peers_`, whose descriptors it polls.
  std::array<frame, 16> frames_;
  std::size_t next_reader_ = 0;
  int dead_peer_ = core::no_peer;
};

}  // namespace

std::unique_ptr<transport> make_shm_transport(endpoint& owner, int rank, core::descriptor doorbell,
                                              std::shared_ptr<const arena> own,
                                              std::vector<shm_connection> connections) {
  return std::make_unique<shm_transport>(owner, rank, std::move(doorbell), std::move(own),
                                         std::move(connections));
}

}  // namespace convene::link
