#include "mesh/send_queue.hpp"

#include <algorithm>

namespace convene::mesh {
namespace {

// How much a send writes before the next takes its turn. An algorithm's segments each fit in one
// quantum, so they finish in the order in which it awaits them.
constexpr std::size_t quantum_bytes = std::size_t{256} << 10;

}  // namespace

send_queue::control_frame::control_frame(const header& h, std::string text, bool is_counted)
    : bytes(std::move(text)), counted(is_counted) {
  head = h;
  head.length = static_cast<std::uint32_t>(bytes.size());
  payload = reinterpret_cast<const std::byte*>(bytes.data());
  is_control = true;
}

void send_queue::push_data(request& send, std::size_t max_payload) noexcept {
  max_payload = std::min(max_payload, send.buffer.step_bytes());
  send.head = header(frames::data{send.rts_id}, std::min(max_payload, send.buffer.remaining()));
  send.payload = nullptr;
  if (send.buffer.offset() % quantum_bytes < max_payload) {
    bulk_.push_back(send);
  } else {
    bulk_.push_front(send);
  }
}

void send_queue::push_control(const header& head, std::string payload) {
  if (head.type == frame_type::failed && !urgent_.empty()) {
    outgoing& last = urgent_.back();
    auto merged = last.head.as<frames::failed>();
    const auto next = head.as<frames::failed>();
    if (last.head.type == head.type && !has_begun(last) && merged.context_id == next.context_id &&
        merged.first + merged.count == next.first && merged.is_loss == next.is_loss &&
        merged.dead_peer == next.dead_peer && static_cast<control_frame&>(last).bytes == payload) {
      merged.count += next.count;
      last.head = header(merged, payload.size());
      return;
    }
  }
  urgent_.push_back(*new control_frame(head, std::move(payload), true));
  ++controls_queued_;
}

bool send_queue::push_notice(const header& head, std::size_t max_payload) {
  const std::string_view bytes(reinterpret_cast<const char*>(&head), sizeof head);
  if (urgent_.empty() || urgent_.back().head.type != frame_type::notices ||
      urgent_.back().head.length + sizeof head > max_payload || has_begun(urgent_.back())) {
    push_control(frames::notices{}, std::string(bytes));
    return true;
  }
  auto& last = static_cast<control_frame&>(urgent_.back());
  last.bytes += bytes;
  last.head.length = static_cast<std::uint32_t>(last.bytes.size());
  last.payload = reinterpret_cast<const std::byte*>(last.bytes.data());
  return false;
}

bool send_queue::has_begun(const outgoing& frame) const noexcept {
  auto it = urgent_.begin();
  for (std::size_t left = begun_frames_; left > 0; --left) {
    if (&*it++ == &frame) return true;
  }
  return false;
}

void send_queue::replace(request& send, const header& head, std::string payload) {
  urgent_.insert(urgent_.iterator_to(send), *new control_frame(head, std::move(payload), false));
  unlink<in_queue>(send);
  ++replacements_;
}

std::size_t send_queue::gather(std::span<link::frame> frames, std::size_t bytes) noexcept {
  const std::size_t most = std::min(frames.size(), gathered_.size());
  std::size_t count = 0;
  std::size_t total = 0;
  bytes += begun_bytes_;
  for (list<outgoing, in_queue>* queue : {&urgent_, &bulk_}) {
    for (auto it = queue->begin(); it != queue->end() && count < most && total < bytes; ++it) {
      frames[count] = {std::as_bytes(std::span(&it->head, 1)),
                       it->is_control ? buffer_cursor(it->payload, it->head.length)
                                      : static_cast<request&>(*it).frame_payload()};
      total += frames[count].size();
      gathered_[count++] = &*it;
    }
  }
  if (begun_bytes_ > 0) {
    const std::size_t of_head = std::min(begun_bytes_, sizeof(header));
    const std::size_t of_payload = begun_bytes_ - of_head;
    frames[0] = {frames[0].head.subspan(of_head),
                 frames[0].payload.part(frames[0].payload.size() - of_payload, of_payload)};
  }
  return count;
}

void send_queue::mark_buffered(std::size_t bytes) noexcept {
  begun_frames_ = 0;
  for (std::size_t total = 0; total < begun_bytes_ + bytes; ++begun_frames_)
    total += sizeof(header) + gathered_[begun_frames_]->head.length;
  for (std::size_t i = begun_frames_; i-- > 0;) {
    unlink<in_queue>(*gathered_[i]);
    urgent_.push_front(*gathered_[i]);
  }
}

void send_queue::drop_into(list<outgoing, in_queue>& dropped) noexcept {
  dropped.splice(dropped.end(), urgent_);
  dropped.splice(dropped.end(), bulk_);
  begun_bytes_ = begun_frames_ = 0;
  controls_gone_ = controls_queued_;
  replacements_ = 0;
}

void send_queue::discard(outgoing& frame) noexcept {
  unlink<in_queue>(frame);
  if (frame.is_control) delete static_cast<control_frame*>(&frame);
}

}  // namespace convene::mesh
