#include "link/frame_reader.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace convene::link {
namespace {

// Bytes that are read past the current frame may need an extra copy, but save a system call. So
// more are read while the frames are short.
constexpr std::size_t read_ahead = std::size_t{16} << 10;
constexpr std::size_t read_ahead_of_short_frames = std::size_t{64} << 10;

}  // namespace

std::optional<frame_head> frame_reader::buffered_head() const noexcept {
  if (end_ - begin_ < sizeof(frame_head)) return std::nullopt;
  frame_head head{};
  std::memcpy(&head, &buffer_[begin_], sizeof head);
  return head;
}

/// Makes the partly buffered frame direct, if the endpoint has a destination for its payload. This
/// is left until just before the read, when the receive is most likely to have been posted.
void frame_reader::begin_direct() {
  const auto head = buffered_head();
  if (!head) return;
  std::byte* destination = owner_->receive_buffer(peer_, *head);
  if (destination == nullptr) return;
  const std::size_t received = end_ - begin_ - sizeof *head;
  std::memcpy(destination, buffer_.data() + begin_ + sizeof *head, received);
  begin_ = end_;
  direct_ = {.head = *head, .received = received, .destination = destination};
}

std::span<iovec> frame_reader::prepare() {
  if (!direct_) begin_direct();

  std::size_t count = 0;
  if (direct_) {
    direct_->destination = owner_->receive_buffer(peer_, direct_->head);
    if (direct_->destination == nullptr) {
      discard_.resize(direct_->head.length);
      direct_->destination = discard_.data();
    }
    targets_[count++] = {direct_->destination + direct_->received,
                         direct_->head.length - direct_->received};
  }

  if (begin_ > 0) {
    std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
    end_ -= std::exchange(begin_, 0);
  }
  const auto head = buffered_head();
  const std::size_t limit = (head ? sizeof *head + head->length : end_) +
                            (is_behind_ ? read_ahead_of_short_frames : read_ahead);
  if (buffer_.size() < limit) buffer_.resize(limit);
  targets_[count++] = {buffer_.data() + end_, limit - end_};
  return std::span(targets_).first(count);
}

bool frame_reader::commit(std::size_t bytes) {
  if (direct_) {
    const std::size_t filled = std::min(bytes, direct_->head.length - direct_->received);
    direct_->received += filled;
    bytes -= filled;
    if (direct_->received < direct_->head.length) return true;
    const direct_frame whole = *direct_;
    direct_.reset();
    // Another peer's frame, read in the same batch, may have ended the operation since `prepare`.
    // `destination` then dangles, but the endpoint drops this frame without reading its payload.
    if (!owner_->received(peer_, whole.head, whole.destination)) return false;
  }
  end_ += bytes;
  // Several frames have filled the buffer, so more like them are probably waiting.
  const auto first = buffered_head();
  is_behind_ = bytes >= read_ahead && first && first->length <= read_ahead / 2;
  return deliver_buffered();
}

bool frame_reader::deliver_buffered() {
  while (const auto head = buffered_head()) {
    if (head->length > max_payload_) return false;
    const std::size_t size = sizeof *head + head->length;
    if (end_ - begin_ < size) break;
    if (!owner_->received(peer_, *head, buffer_.data() + begin_ + sizeof *head)) return false;
    begin_ += size;
  }
  return true;
}

}  // namespace convene::link
