#include "link/local.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <utility>

namespace convene::link {
namespace {

constexpr std::size_t max_local_payload = std::size_t{64} << 10;
constexpr std::size_t mailbox_capacity = std::size_t{256} << 10;

/// What precedes each payload in a mailbox.
struct envelope {
  frame_head head;
  int sender;
};

/// One rank's incoming frames. Senders append under the mutex, and the owner swaps them all out.
struct mailbox {
  /// Tells the owner to look at its mailbox, and wakes it if it sleeps. Requires the mutex.
  void signal() {
    signalled.store(true, std::memory_order_release);
    if (std::exchange(asleep, false)) waker();
  }

  /// Reserves space first, so that a failed allocation cannot leave half a frame.
  void make_room(std::size_t size) {
    if (frames.capacity() - frames.size() < size) frames.reserve(2 * frames.size() + size);
  }

  void append(const void* data, std::size_t size) {
    const auto* bytes = static_cast<const std::byte*>(data);
    frames.insert(frames.end(), bytes, bytes + size);
  }

  void append(const kernels::buffer_cursor& payload) {
    if (payload.is_contiguous()) return append(payload.data(), payload.size());
    frames.resize(frames.size() + payload.size());
    payload.pack(frames.data() + frames.size() - payload.size(), payload.size());
  }

  std::mutex mutex;
  std::vector<std::byte> frames;
  std::vector<int> waiting_for_room;  // The ranks to signal when the owner takes the frames.
  std::vector<int> evicted_by;        // The ranks that have called `reset_on_close` for the owner.
  std::size_t departures = 0;  // How many ranks have departed. Their last frames are already here.
  std::function<void()> waker;
  // Lets `read` poll without the mutex. Its acquire there pairs with the release in `signal`. Every
  // other access holds the mutex, and so can be relaxed.
  std::atomic<bool> signalled{false};
  bool asleep = false;
  bool closed = false;
};

}  // namespace

class local_hub {
 public:
  local_hub(int first, int count)
      : first_(first), boxes_(static_cast<std::size_t>(count)), departed_(boxes_.size()) {}

  mailbox& of(int rank) { return boxes_[static_cast<std::size_t>(rank - first_)]; }
  std::span<mailbox> all() { return boxes_; }

  /// Notifies the others that `rank` has gone. It allocates nothing, since memory may have run out.
  void depart(int rank) noexcept {
    std::unique_lock listing(mutex_);
    departed_[departures_] = rank;
    const std::size_t count = ++departures_;
    listing.unlock();
    for (mailbox& box : boxes_) {
      const std::lock_guard lock(box.mutex);
      box.departures = std::max(box.departures, count);
      if (!box.closed) box.signal();
    }
  }

  /// The rank that was `index`th to depart. It needs no lock, since `depart` wrote the entry before
  /// it raised the caller's `mailbox::departures` under that mailbox's mutex.
  int departed(std::size_t index) const noexcept { return departed_[index]; }

  void signal(const std::vector<int>& ranks) {
    for (const int rank : ranks) {
      const std::lock_guard lock(of(rank).mutex);
      of(rank).signal();
    }
  }

 private:
  int first_;
  std::vector<mailbox> boxes_;
  std::mutex mutex_;  // Serialises the additions to `departed_`.
  std::vector<int> departed_;
  std::size_t departures_ = 0;
};

namespace {

class local_transport final : public transport {
 public:
  local_transport(endpoint& owner, std::shared_ptr<local_hub> hub, int rank,
                  std::function<void()> waker)
      : owner_(owner), hub_(std::move(hub)), mine_(hub_->of(rank)), rank_(rank) {
    mine_.waker = std::move(waker);
  }

  ~local_transport() override {
    {
      const std::lock_guard lock(mine_.mutex);
      mine_.closed = true;
      mine_.asleep = false;
      mine_.waker = nullptr;
      mine_.frames = std::vector<std::byte>();
    }
    hub_->depart(rank_);
  }

  std::string_view name(int /*peer*/) const noexcept override { return "local"; }
  std::size_t max_payload() const noexcept override { return max_local_payload; }

  bool write() override {
    return serve_writers([this](int peer, std::size_t& total) { return write_to(peer, total); }) >
           0;
  }

  bool read() override {
    if (has_read_all_taken()) {
      if (!mine_.signalled.load(std::memory_order_acquire)) return false;
      take_frames();
    }
    if (offset_ < taken_.size()) {
      envelope header{};
      std::memcpy(&header, &taken_[offset_], sizeof header);
      const std::byte* payload = taken_.data() + offset_ + sizeof header;
      offset_ += sizeof header + header.head.length;
      if (!owner_.received(header.sender, header.head, payload))
        owner_.disconnected(header.sender, core::malformed_frame);
    } else if (departures_read_ < departures_taken_) {
      const int peer = hub_->departed(departures_read_++);
      owner_.disconnected(peer, end_of(peer));
    }
    return true;
  }

  void reset_on_close(int peer) override {
    const std::lock_guard lock(hub_->of(peer).mutex);
    hub_->of(peer).evicted_by.push_back(rank_);
  }

  void write_last(const frame_head& head) noexcept override {
    const envelope header{.head = head, .sender = rank_};
    for (mailbox& box : hub_->all()) {
      const std::lock_guard lock(box.mutex);
      try {
        if (!box.closed && &box != &mine_) box.append(&header, sizeof header);
      } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): that box has no room
      }
    }
  }

  bool prepare_to_sleep() override {
    const std::lock_guard lock(mine_.mutex);
    mine_.asleep = has_read_all_taken() && !mine_.signalled.load(std::memory_order_relaxed);
    return mine_.asleep;
  }

  void wake() override {
    const std::lock_guard lock(mine_.mutex);
    mine_.asleep = false;
  }

 private:
  core::disconnection end_of(int peer) {
    const std::lock_guard lock(mine_.mutex);
    if (std::ranges::count(mine_.evicted_by, peer) > 0) return core::ended_after_eviction;
    return {.why = "its communicator was destroyed", .peer_is_gone = true};
  }

  bool has_read_all_taken() const noexcept {
    return offset_ == taken_.size() && departures_read_ == departures_taken_;
  }

  /// The `serve` of `serve_writers`: returns false only if the endpoint has no frames for `peer`.
  bool write_to(int peer, std::size_t& total) {
    std::array<frame, 16> frames;
    std::size_t count = owner_.outgoing(peer, frames, max_local_payload);
    if (count == 0) return false;

    mailbox& box = hub_->of(peer);
    const std::lock_guard lock(box.mutex);
    if (box.closed) return true;  // `read` is about to report the peer's departure.
    const bool full = box.frames.size() >= mailbox_capacity;
    if (full && frames[0].payload.size() == 0) {
      // A frame with no payload may overfill the mailbox, so a `leave` need not wait for room.
      count = 1;
    } else if (full) {
      auto& waiting = box.waiting_for_room;
      if (std::ranges::find(waiting, rank_) == waiting.end()) waiting.push_back(rank_);
      return true;
    }
    std::size_t bytes = 0;
    for (const frame& f : std::span(frames).first(count)) {
      box.make_room(sizeof(envelope) + f.payload.size());
      envelope header{.head = {}, .sender = rank_};
      std::memcpy(&header.head, f.head.data(), sizeof header.head);
      box.append(&header, sizeof header);
      box.append(f.payload);
      bytes += f.size();
    }
    box.signal();
    owner_.written(peer, bytes);
    total += bytes;
    return true;
  }

  void take_frames() {
    taken_.clear();
    offset_ = 0;
    std::vector<int> waiting;
    {
      const std::lock_guard lock(mine_.mutex);
      mine_.signalled.store(false, std::memory_order_relaxed);
      taken_.swap(mine_.frames);
      departures_taken_ = mine_.departures;
      waiting.swap(mine_.waiting_for_room);
    }
    hub_->signal(waiting);
  }

  endpoint& owner_;
  std::shared_ptr<local_hub> hub_;
  mailbox& mine_;
  int rank_;
  std::vector<std::byte> taken_;  // Frames swapped out of the mailbox, delivered up to `offset_`.
  std::size_t offset_ = 0;
  std::size_t departures_taken_ = 0;
  std::size_t departures_read_ = 0;
};

}  // namespace

std::shared_ptr<local_hub> make_local_hub(int first, int count) {
  return std::make_shared<local_hub>(first, count);
}

std::unique_ptr<transport> make_local_transport(endpoint& owner, std::shared_ptr<local_hub> hub,
                                                int rank, std::function<void()> waker) {
  return std::make_unique<local_transport>(owner, std::move(hub), rank, std::move(waker));
}

}  // namespace convene::link
