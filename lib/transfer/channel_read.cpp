#include "transfer/access.hpp"
#include "transfer/channel_end.hpp"
#include "transfer/offer_protocol.hpp"

namespace convene::transfer {
namespace {

const manifest* known_shape(const channel_end& end) noexcept {
  return end.shape ? &*end.shape : nullptr;
}

/// Sets `end.shape` to the manifest of the value in `message`, and leaves that at the elements.
void read_small_manifest(core::decoder& message, bool bare, channel_end& end) {
  if (bare && end.shape) {
    access::set_metadata(*end.shape, nullptr, 0);
  } else {
    const manifest_head head = get_head(message);
    if (const error fault = head.check()) throw exception(fault);
    end.shape = get_body(message, head, known_shape(end));
  }
  if (end.shape->on_gpu() || end.shape->size_bytes() != message.remaining())
    raise_malformed("the elements are not those of the manifest");
}

/// Returns a bundle of uninitialised tensors for `m`, which share one allocation.
bundle allocate_together(manifest m) {
  constexpr std::size_t alignment = 64;
  std::size_t space = m.size_bytes() + alignment * m.size();
  const auto block = std::make_shared_for_overwrite<std::byte[]>(space);  // NOLINT(*-c-arrays)
  void* place = block.get();
  std::vector<tensor> tensors;
  tensors.reserve(m.size());
  for (const manifest::entry& entry : m) {
    std::align(alignment, entry.size_bytes(), place, space);
    tensors.emplace_back(tensor_view(place, entry.dtype, entry.shape), block);
    place = static_cast<std::byte*>(place) + entry.size_bytes();
    space -= entry.size_bytes();
  }
  return access::assemble(std::move(m), detail::buffer_list(std::move(tensors)), -1);
}

/// Whether `terms` have no names or caps, and have targets that match `m` entry for entry.
bool are_plain_targets(const intake& terms, const manifest& m) noexcept {
  const access::terms& t = access::terms_of(terms);
  return t.targets && !t.names && !t.max_bytes && !t.max_manifest_bytes &&
         access::have_equal_entries(t.targets->manifest(), m);
}

/// Copies the elements into the targets if those match, or else into new tensors. Returns whether
/// `value` is the read's result as it is. If not, it must go through `read_local`.
bool unpack_small(core::decoder& message, channel_end& end, const intake* terms, bundle& value) {
  const manifest& m = *end.shape;
  const bool in_place = terms != nullptr && are_plain_targets(*terms, m);
  if (in_place) {
    access::copy_metadata(value = *access::terms_of(*terms).targets, m);
  } else {
    value = allocate_together(m);
  }
  const detail::buffer_list& buffers = access::buffers_of(value);
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const std::string_view bytes = message.take(buffers[i].size_bytes());
    if (buffers.layout(i) == nullptr) {
      bytes.copy(static_cast<char*>(buffers[i].data()), bytes.size());
    } else {
      cursor_at(buffers, i).unpack(std::as_bytes(std::span(bytes)));
    }
  }
  access::set_sender(value, end.writer);
  return in_place || (terms != nullptr && access::is_plain(*terms));
}

error other_readers(int rank, const channel_end& end) {
  return error(errc::mismatch,
               fmt::format("channel {} is read by {} on rank {}, but by others on rank {}", end.id,
                           core::name_ranks(end.readers), rank, end.writer),
               {std::min(rank, end.writer), std::max(rank, end.writer)});
}

/// What a read has found in the channel.
enum class found {
  nothing,
  result,  // A value has been put in `result`, so the read is done.
  local,   // The value is the first of `channel_end::local_values`, and needs `read_local`.
  offer,   // The first inline message announces a large value, which needs `read_large`.
};

/// Handles and pops the first inline message, unless it announces a large value. An error, or a
/// malformed message, sets `end.failure` and closes the stream.
found read_inline(int rank, channel_end& end, const intake* terms, bundle& result) {
  const comm::stream parent = end.remote_ends.front().stream;
  core::decoder message(parent.message());
  const std::uint64_t kind = parent.label();
  if (kind == large_label) return found::offer;
  found what = found::nothing;
  try {
    if (kind == small_label || kind == bare_label) {
      read_small_manifest(message, kind == bare_label, end);
      const bool is_result = unpack_small(message, end, terms, result);
      if (!is_result) end.local_values.push_back({std::exchange(result, {}), {}});
      what = is_result ? found::result : found::local;
      parent.acknowledge(end.ack_batch);
    } else if (kind == hello_label) {
      if (message.get<std::uint64_t>() != end.digest()) end.failure = other_readers(rank, end);
      end.ack_batch = message.get<std::uint64_t>() / 2;
    } else {
      if (kind == error_label) end.failure = message.get_error();
      if (!end.failure) raise_malformed("it is not about a channel");
    }
  } catch (const exception& e) {
    end.failure = e.error();
  }
  parent.pop_message();
  if (end.failure) std::exchange(end.remote_ends, {}).front().stream.close(end.failure);
  return what;
}

void pop_local(channel_end& end) {
  end.local_values.pop_front();
  if (!end.writes.empty()) end.writes.front().who.wake();
}

/// Looks for the next value without waiting. A read that must call a progress hook passes null
/// `terms`, and then never gets `found::result`.
found poll_value(int rank, channel_end& end, const intake* terms, bundle& result) {
  while (end.local_values.empty()) {
    if (rank == end.writer || end.failure) return found::nothing;
    const comm::stream parent = end.remote_ends.front().stream;
    // A broken communicator discards its messages, but its sweep may not have reached these yet.
    if (!parent.has_message() || parent.is_broken()) return found::nothing;
    if (const found what = read_inline(rank, end, terms, result); what != found::nothing)
      return what;
  }
  bundle& next = end.local_values.front().value;
  if (terms == nullptr || !access::is_plain(*terms) || next.manifest().on_gpu() ||
      !access::buffers_of(next).is_plain())
    return found::local;
  access::set_sender(result = std::move(next), end.writer);
  pop_local(end);
  return found::result;
}

/// The body of the sub-operation `op`, which receives one large value for its parent, `read`.
task receive_on_substream(composed_op& op, composed_op& read, comm::stream substream,
                          channel_end& end, const intake& terms, const readiness& targets,
                          bundle& result) {
  op.stream.adopt(substream);
  op.opts.progress = read.opts.progress;
  auto& offered = op.keep<manifest>();
  co_await receive_offer(op, terms, offered, known_shape(end));
  end.shape = offered;
  co_await accept_and_receive(op, offered, terms, targets, result);
  read.irrevocable = true;
}

/// Receives the announced value and sets `op.irrevocable`, unless the writer has cancelled it.
task read_large(composed_op& op, channel_end& end, const intake& terms, const readiness& targets,
                bundle& result) {
  const comm::stream parent = end.remote_ends.front().stream;
  parent.pop_message();
  const comm::stream substream = parent.accept_substream();
  if (!substream) raise_malformed("a value has been announced, but not offered");
  const auto body = [&](composed_op& receiver) {
    return receive_on_substream(receiver, op, substream, end, terms, targets, result);
  };
  comm::sub_op& receiving = op.fork(body, true);
  while (receiving.running != nullptr) co_await op.event();
  if (const error outcome = op.retire(receiving); outcome && !is_cancelled_write(outcome))
    throw exception(outcome);
}

/// Applies `terms` to the first of `local_values`. If that fails, the next read gets the value.
task read_local(composed_op& op, channel_end& end, const intake& terms, const readiness& targets,
                bundle& result) {
  const auto& next = op.keep<ready_bundle>(end.local_values.front());
  const send_source src{next.value, next.ready};
  co_await receive_local(op, src, terms, targets, end.writer, result);
  pop_local(end);
}

}  // namespace

fast_result try_read(int rank, channel_end& end, const intake& terms, bundle& result) {
  // A read must not overtake those that are queued.
  if (!end.reads.empty() || !end.is_reader(rank)) return fast_result::needs_slow_path;
  const found what = poll_value(rank, end, &terms, result);
  if (what == found::result) return fast_result::done;
  const bool may_come = what == found::nothing && rank != end.writer && !end.failure &&
                        !end.remote_ends.front().stream.ended();
  return may_come ? fast_result::needs_frames : fast_result::needs_slow_path;
}

task read_value(composed_op& op, std::shared_ptr<channel_end> end, const intake& terms,
                readiness targets, bundle& result) {
  if (!end->is_reader(op.rank)) {
    fail(op, errc::invalid_argument, "channel {} is read by {}", end->id,
         core::name_ranks(end->readers));
  }
  targets.require(op);
  channel_op queued(op, *end, end->reads);
  op.awaited = [writer = end->writer] { return std::vector{writer}; };
  const bool is_writer = op.rank == end->writer;
  if (is_writer) op.stream.watch_context();
  while (!queued.is_first()) co_await op.event();

  while (!op.irrevocable) {  // `read_large` sets this once it has the value.
    const found what = poll_value(op.rank, *end, op.opts.progress ? nullptr : &terms, result);
    if (what == found::result) co_return;
    if (what == found::nothing) {
      if (end->failure) throw exception(end->failure);
      if (!is_writer && end->remote_ends.front().stream.ended())
        throw exception(end->remote_ends.front().stream.ended());
      if (!is_writer) queued.watch_streams();
      co_await op.event();
      continue;
    }
    // A timeout of 0 covers only the wait for a value. Otherwise a reader that polls would time out
    // in the middle of every large value, and fail its write.
    const bool polls = op.opts.timeout && op.opts.timeout->count() <= 0;
    if (polls) op.clear_deadline();
    if (what == found::local) {
      co_await read_local(op, *end, terms, targets, result);
      co_return;
    }
    co_await read_large(op, *end, terms, targets, result);
    if (polls && !op.irrevocable && !end->remote_ends.front().stream.has_message())
      throw exception(error(errc::timed_out, "no value has been written", {end->writer}));
  }
}

}  // namespace convene::transfer
