#pragma once

#include <span>
#include <vector>

#include "mesh/peer_table.hpp"

namespace convene::mesh {

/// A collective of one step, in which all messages have the same size.
struct one_step_collective {
  static constexpr int all = -1;

  /// Whether rank `from` sends a message to rank `to`.
  bool flows(int from, int to) const noexcept {
    return (sender == all || sender == from) && (receiver == all || receiver == to);
  }

  signature sig;
  std::size_t size = 0;
  int sender = all;
  int receiver = all;
  const std::byte* data = nullptr;  ///< The message to rank r is at `data + r * stride`.
  std::size_t stride = 0;
};

/// Writes all the frames of collective number `sequence` straight into the rings, or returns false
/// and writes none. The frames are those that `sender` would send.
bool send_one_step(peer_table& peers, const context& ctx, std::uint64_t sequence,
                   const one_step_collective& c) noexcept;

/// One receive for all the messages of a one-step collective. Only `one_step_tracker` changes it
/// once it is posted.
class one_step_receive {
 public:
  enum class phase : std::uint8_t {
    idle,    ///< Not posted, or declined: some message is not eager, or not the expected one.
    posted,  ///< Some messages are missing.
    done,    ///< `consume` has been called.
  };

  /// `payloads` has each sender's message, by rank. Its other entries are free for this call's use.
  virtual void consume(std::span<const std::byte*> payloads) = 0;

  one_step_collective collective;
  phase state = phase::idle;
  int missing = 0;

 protected:
  ~one_step_receive() = default;
};

/// Receives the messages of one-step collectives, with no request for each. The messages wait as
/// unexpected frames until the last one comes, which is consumed straight from the link. This class
/// alone writes `operation::one_step`.
class one_step_tracker {
 public:
  one_step_tracker(protocol& owner, int peers)
      : protocol_(owner), payloads_(static_cast<std::size_t>(peers)) {}
  void clear() noexcept { posted_ = 0; }

  // For the layers above.

  /// Sends the messages of `op`, unless they were `sent_ahead`, and posts `receive`. Returns false,
  /// having done nothing, if they cannot all go now. `op` becomes runnable when `receive` is no
  /// longer `posted`. If it is then `idle`, its messages still wait, for ordinary receives.
  bool start(operation& op, one_step_receive& receive);

  // For the other parts only.

  bool has_posted() const noexcept { return posted_ > 0; }

  /// Takes a message for an operation that has a `one_step` receive.
  void on(operation& op, const incoming& frame);

  /// The peers whose messages the `one_step` receive of `op` lacks.
  static std::vector<int> awaited(const operation& op);

  /// Takes back the `one_step` receive of `op`.
  void detach(operation& op) noexcept {
    std::exchange(op.one_step, nullptr)->state = one_step_receive::phase::idle;
    --posted_;
  }

 private:
  void complete(operation& op, const incoming* last);
  bool collect(const operation& op, int peer, const header& head,
               const std::byte* payload) noexcept;

  protocol& protocol_;
  std::vector<const std::byte*> payloads_;  // By rank. All null, except within `complete`.
  std::size_t posted_ = 0;
};

}  // namespace convene::mesh
