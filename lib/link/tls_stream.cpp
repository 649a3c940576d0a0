#include "link/tls_stream.hpp"

#include <algorithm>
#include <array>

namespace convene::link {
namespace {

constexpr std::size_t frames_per_batch = 32;
// The peer decrypts one batch while this rank encrypts the next.
constexpr std::size_t batch_bytes = std::size_t{128} << 10;
constexpr std::size_t max_read_size = std::size_t{256} << 10;
// Copying a part this short costs less than a record of its own.
constexpr std::size_t max_packed_part = std::size_t{4} << 10;

}  // namespace

std::span<iovec> tls_stream::unwritten() noexcept {
  const asio::const_buffer records = session_->output().data();
  part_ = {const_cast<void*>(records.data()), records.size()};
  return {&part_, records.size() > 0 ? 1U : 0U};
}

std::span<iovec> tls_stream::prepare_write() {
  if (batch_.empty()) encrypt_batch();
  return unwritten();
}

void tls_stream::encrypt_batch() {
  std::array<frame, frames_per_batch> frames;
  const std::size_t count = owner_->outgoing(peer_, frames, batch_bytes);
  // Reserves all the room while the output is empty, since growing it later would move the batch.
  std::size_t total = 0;
  for (const frame& f : std::span(frames).first(count)) total += f.size();
  session_->output().prepare(std::min(total, batch_bytes) + max_packed_part);
  std::size_t room = batch_bytes;
  for (const frame& f : std::span(frames).first(count)) {
    const kernels::buffer_cursor payload =
        f.payload.part(std::min<std::size_t>(f.payload.size(), room));
    add(f.head);
    payload.is_contiguous() ? add(payload.peek(payload.size())) : add_strided(payload);
    is_in_frame_ = payload.size() < f.payload.size();
    if (is_in_frame_) break;
    room -= payload.size();
  }
  encrypt_packed();
}

void tls_stream::add(std::span<const std::byte> part) {
  const bool is_short = part.size() <= max_packed_part;
  if (!is_short || packed_.size() + part.size() > net::tls_session::max_record_payload)
    encrypt_packed();
  if (!is_short) return encrypt(part);
  packed_.insert(packed_.end(), part.begin(), part.end());
}

void tls_stream::add_strided(kernels::buffer_cursor payload) {
  constexpr std::size_t record = net::tls_session::max_record_payload;
  while (payload.remaining() > 0) {
    if (packed_.size() == record) encrypt_packed();
    const std::size_t size = std::min(record - packed_.size(), payload.remaining());
    packed_.resize(packed_.size() + size);
    payload.pack(packed_.data() + packed_.size() - size, size);
    payload.advance(size);
  }
}

void tls_stream::encrypt_packed() {
  if (!packed_.empty()) encrypt(packed_);
  packed_.clear();
}

void tls_stream::encrypt(std::span<const std::byte> text) {
  session_->encrypt(text);
  const std::size_t before = batch_.empty() ? 0 : batch_.back().plain;
  batch_.push_back({session_->output().size(), before + text.size()});
}

void tls_stream::commit_write(std::size_t bytes) {
  session_->output().consume(bytes);
  written_.encrypted += bytes;
  const auto rest = std::ranges::upper_bound(batch_, written_.encrypted, {}, &boundary::encrypted);
  const std::size_t plain = rest == batch_.begin() ? 0 : std::prev(rest)->plain;
  const std::size_t added = plain - std::exchange(written_.plain, plain);
  if (rest != batch_.end() && !std::exchange(is_buffered_, true))
    owner_->buffered(peer_, batch_.back().plain);
  // `written` refers to the latest `outgoing`, so that must be called again.
  if (added > 0 && is_buffered_) {
    std::array<frame, frames_per_batch> frames;
    owner_->outgoing(peer_, frames, added);  // A cancellation may have replaced some of the frames.
  }
  if (added > 0) owner_->written(peer_, added);
  if (rest != batch_.end()) return;
  batch_.clear();
  written_ = {};
  is_buffered_ = false;
}

std::span<iovec> tls_stream::prepare_last(const frame_head& head) noexcept try {
  if (is_in_frame_ || session_->output().size() > 0) return {};
  session_->encrypt(std::as_bytes(std::span(&head, 1)));
  return unwritten();
} catch (const std::exception&) {
  return {};
}

std::span<iovec> tls_stream::prepare_read() {
  const asio::mutable_buffer room = session_->input().prepare(read_size_);
  part_ = {room.data(), room.size()};
  return {&part_, 1};
}

std::optional<core::disconnection> tls_stream::commit_read(std::size_t bytes,
                                                           frame_reader& reader) {
  session_->input().commit(bytes);
  if (bytes == read_size_) read_size_ = std::min(2 * read_size_, max_read_size);
  while (session_->has_input()) {
    const iovec target = reader.prepare().front();
    const std::optional<std::size_t> filled =
        session_->decrypt({static_cast<std::byte*>(target.iov_base), target.iov_len});
    if (!filled) return core::record_altered;
    if (!reader.commit(*filled)) return core::malformed_frame;
  }
  return std::nullopt;
}

}  // namespace convene::link
