#include "cpu/fold_step.hpp"

namespace convene::cpu {

fold_step::fold_step(call& c, std::size_t capacity)
    : call_(c),
      capacity_(capacity),
      scratch_(c.pool, capacity * static_cast<std::size_t>(c.size - 1)),
      sources_(c.pool, static_cast<std::size_t>(c.size)),
      requests_(c, 2 * (c.size - 1)) {}

void fold_step::send(int peer, std::span<const std::byte> data) {
  if (!data.empty()) call_.send(requests_.at(index_of(peer)), peer, data);
}

void fold_step::receive(std::span<const std::byte> own, std::byte* out) {
  own_ = own;
  out_ = out;
  folded_ = 0;
  if (own.empty()) return;
  // Posting a receive may call `consume` at once, which reads the offsets of all the receives.
  // Those not yet posted must not have the last round's offsets.
  for (mesh::request& req : receives()) req.buffer = {};
  for (int step = 1; step < call_.size; ++step) {
    const int peer = call_.ahead(-step);
    call_.receive(receives()[static_cast<std::size_t>(index_of(peer))], peer,
                  {scratch_of(peer), own.size()}, this);
  }
}

bool fold_step::consume(const mesh::request& receive, std::span<const std::byte> bytes) {
  const std::size_t end = receive.buffer.offset() + bytes.size();
  if (end <= folded_) return true;  // It was read in place when another peer's bytes arrived.
  // The range can be folded only if every other peer's bytes are in scratch or readable in place.
  for (const mesh::request& other : receives()) {
    if (&other != &receive && other.buffer.offset() < end && other.in_view() == nullptr)
      return false;
  }
  // In place, the fold must not overwrite bytes that are still to be sent.
  for (const mesh::request& sent : sends()) {
    if (!sent.done() && sent.buffer.data() == out_ && sent.buffer.offset() < end) return false;
  }
  fold_to(receive.buffer.offset());  // This peer's earlier bytes may have gone to scratch.
  fold_to(end, &receive, bytes.data() + (folded_ - receive.buffer.offset()));
  return true;
}

void fold_step::finish() { fold_to(own_.size()); }

void fold_step::fold_to(std::size_t end, const mesh::request* latest, const std::byte* fresh) {
  if (end <= folded_) return;
  for (int r = 0; r < call_.size; ++r) {
    const std::byte*& source = sources_[static_cast<std::size_t>(r)];
    if (r == call_.rank) {
      source = own_.data() + folded_;
      continue;
    }
    const mesh::request& req = receives()[static_cast<std::size_t>(index_of(r))];
    source = &req == latest ? fresh
                            : (req.in_view() != nullptr ? req.in_view() : scratch_of(r)) + folded_;
  }
  kernels::reduce(call_.type, call_.args.opts.op, call_.size, out_ + folded_, sources_,
                  (end - folded_) / size_of(call_.type));
  folded_ = end;
}

}  // namespace convene::cpu
