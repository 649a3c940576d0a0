#include "transfer/offer_protocol.hpp"

#include <algorithm>

#include "transfer/access.hpp"
#include "transfer/receive_buffers.hpp"

namespace convene::transfer {
namespace {

// The longest manifest body or selection in an inline message. A longer one follows as an ordinary
// message, which is subject to credit. At this size 100,000 unmatched offers fit the quota.
constexpr std::size_t max_inline_bytes = 480;

enum class reply : std::uint8_t { all, some };  // `some` is followed by a `selection`.

/// The label of an inline message, sent before the elements, that tells the receiver not to succeed
/// until the sender confirms with another inline message.
constexpr std::uint64_t hold_label = 1;

task move_via_mesh(composed_op& op, route way, const void* data, std::size_t size) {
  if (size > 0)
    co_await finish(op, op.start(way.carrying(bytes_at(data, size)), {.via_mesh = true}));
}

/// Gives `m` uninitialised metadata of `size` bytes, and returns it for the caller to fill in.
char* make_metadata(manifest& m, std::size_t size) try {
  const auto bytes =
      size > 0 ? std::make_shared_for_overwrite<char[]>(size) : nullptr;  // NOLINT(*-c-arrays)
  access::set_metadata(m, {bytes, bytes.get()}, size);
  return bytes.get();
} catch (const std::bad_alloc&) {
  // A peer chose the size, so only the transfer fails. A `bad_alloc` would fail the engine.
  throw exception(core::out_of_memory());
}

const manifest& require_known(const manifest* before) {
  if (before == nullptr) raise_malformed("the manifest refers to one that has not come");
  return *before;
}

task send_reply(composed_op& op, const selection& wanted) {
  const bool fits = wanted.bits.size() <= max_inline_bytes;
  core::encoder message;
  message.put(wanted.has_all() ? reply::all : reply::some);
  if (fits) message.append(wanted.bits);
  op.stream->send(message.bytes());
  if (!fits)
    co_await move_via_mesh(op, route::on_stream(op, op_kind::send), wanted.bits.data(),
                           wanted.bits.size());
}

task receive_reply(composed_op& op, std::size_t tensors, selection& wanted) {
  co_await await_inline(op);
  core::decoder message(op.stream->message());
  const std::size_t size = message.get<reply>() == reply::all ? 0 : selection::bytes_for(tensors);
  const bool fits = size <= max_inline_bytes;
  fits ? wanted.bits.assign(message.take(size)) : wanted.bits.assign(size, '\0');
  if (!message.finished()) raise_malformed("it is no answer to an offer");
  op.stream->pop_message();
  if (!fits)
    co_await move_via_mesh(op, route::on_stream(op, op_kind::recv), wanted.bits.data(), size);
}

task send_to_self(composed_op& op, send_source src, comm::stream_topic topic) {
  op.stream.open(op.rank, topic);
  co_await offer_and_send(op, src);
}

/// Only a backend can copy device memory, so this rank sends the bundle to itself.
task receive_through_backend(composed_op& op, send_source src, const intake& terms,
                             const readiness& targets, bundle& result) {
  const comm::stream_topic topic{comm::stream_mode::revocable, ++op.comm.loopbacks, object_service};
  op.stream.accept(op.rank, topic);
  comm::sub_op& sender =
      op.fork([&](composed_op& other) { return send_to_self(other, src, topic); });
  while (!op.stream) co_await op.event();
  auto& offered = op.keep<manifest>();
  auto& taken = op.keep<bundle>();
  co_await receive_offer(op, terms, offered);
  co_await accept_and_receive(op, offered, terms, targets, taken);
  op.stream.release().close({});
  co_await finish(op, sender);
  result = std::move(taken);
}

}  // namespace

task await_inline(composed_op& op) {
  while (!op.stream->has_message()) {
    if (op.stream->ended()) throw exception(op.stream->ended());
    co_await op.event();
  }
}

void put_whole(core::encoder& out, const manifest& m, const manifest_head& head) {
  put(out, head);
  for (const manifest::entry& entry : std::span(m.begin(), head.tensors)) put(out, entry);
  out.append(m.metadata());
}

manifest get_body(core::decoder& in, const manifest_head& head, const manifest* before) {
  const std::string_view entries = in.take(head.entries_bytes);
  const std::string_view metadata = in.take(head.metadata_bytes);
  if (!in.ok()) raise_malformed("the manifest is cut short");
  manifest result = head.flags == manifest_head::as_before ? require_known(before) : manifest();
  if (head.flags != manifest_head::as_before) {
    for (entry_reader reader(head, entries, result); reader.read_next();) continue;
  }
  metadata.copy(make_metadata(result, metadata.size()), metadata.size());
  return result;
}

task send_body(composed_op& op, const manifest& m, manifest_head head, route way) {
  auto& entries = op.keep<core::encoder>();
  entries.reserve(head.entries_bytes);
  for (const manifest::entry& entry : std::span(m.begin(), head.tensors)) {
    put(entries, entry);
    co_await op.yield_if_due(cost_per_tensor / 4 + entry.name.size());
  }
  co_await move_via_mesh(op, way, entries.bytes().data(), head.entries_bytes);
  co_await move_via_mesh(op, way, m.metadata().data(), head.metadata_bytes);
}

task receive_body(composed_op& op, manifest_head head, route way, manifest& result,
                  const manifest* before) {
  const bool known = head.flags == manifest_head::as_before;
  if (known) result = require_known(before);
  const auto* entries = reinterpret_cast<const char*>(op.scratch(head.entries_bytes).data());
  co_await move_via_mesh(op, way, entries, head.entries_bytes);
  co_await move_via_mesh(op, way, make_metadata(result, head.metadata_bytes), head.metadata_bytes);
  if (known) co_return;
  for (entry_reader reader(head, {entries, head.entries_bytes}, result); reader.read_next();)
    co_await op.yield_if_due(cost_per_tensor + result.end()[-1].name.size());
}

task offer_and_send(composed_op& op, send_source src) {
  const manifest& m = src.value.manifest();
  const manifest_head head = manifest_head::of(m, src.known);
  const bool fits = head.body_bytes() <= max_inline_bytes;
  const route way = route::on_stream(op, op_kind::send);
  core::encoder message;
  fits ? put_whole(message, m, head) : put(message, head);
  op.stream->send(message.bytes());
  if (!fits) co_await send_body(op, m, head, way);

  auto& wanted = op.keep<selection>();
  co_await receive_reply(op, m.size(), wanted);
  if (src.accepted != nullptr) *src.accepted = true;
  const detail::buffer_list* tensors = &access::buffers_of(src.value);
  if (!wanted.has_all()) {
    auto& some = op.keep<detail::buffer_list>();
    some.reserve(tensors->size());
    for (std::size_t i = 0; i < tensors->size(); ++i) {
      if (wanted.has(i)) some.push_back(*tensors, i);
      co_await op.yield_if_due(cost_per_tensor / 4);
    }
    tensors = &some;
  }
  // The receiver waits for a confirmation in two cases. A progress hook may yet fail the transfer.
  // And with no elements, the receiver could succeed before the sender has seen its reply.
  const bool confirms = op.opts.progress || std::ranges::all_of(tensors->tensors(), &tensor::empty);
  if (op.opts.progress) op.stream->send({}, hold_label);
  co_await move_elements(op, *tensors, way, src.ready);
  if (confirms) op.stream->send({});
  op.has_sent_all = true;
  while (!op.stream->finished()) co_await op.event();
}

task receive_offer(composed_op& op, const intake& terms, manifest& offered,
                   const manifest* before) {
  if (op.stream->ended()) throw exception(op.stream->ended());
  co_await await_inline(op);
  core::decoder message(op.stream->message());
  const manifest_head head = get_head(message);
  if (const error fault = head.check()) fail(op, fault);
  require_within_cap(op, head.body_bytes(), terms);
  const bool fits = head.body_bytes() <= max_inline_bytes;
  if (fits) offered = get_body(message, head, before);
  if (!message.finished()) raise_malformed("it is no offer");
  op.stream->pop_message();
  if (!fits) co_await receive_body(op, head, route::on_stream(op, op_kind::recv), offered, before);
}

task accept_and_receive(composed_op& op, const manifest& offered, const intake& terms,
                        const readiness& targets, bundle& result) {
  if (op.stream->ended()) throw exception(op.stream->ended());
  auto& buffers = op.keep<receive_buffers>();
  buffers.ready = targets;
  const route way = route::on_stream(op, op_kind::recv);
  co_await prepare_buffers(op, offered, terms, buffers);
  const core::time_point accepted = core::clock::now();
  co_await send_reply(op, buffers.wanted);
  co_await move_elements(op, buffers.tensors, way, buffers.ready);
  // Wait for the sender's confirmation if there are no elements, or if `hold_label` has come.
  for (bool held = buffers.taken.size_bytes() == 0 || op.stream->has_message(); held;) {
    co_await await_inline(op);
    held = op.stream->label() == hold_label;
    op.stream->pop_message();
  }
  // A sender that fails after its last send waits only `time_for_outcome` for this end. If it may
  // have given up, look for its close behind the elements, so that both ends fail alike.
  if (core::clock::now() - accepted > composed_op::time_for_outcome / 2) op.read_links();
  if (op.stream->was_closed_early()) throw exception(op.stream->ended());
  result = buffers.result(way.peer);
}

task receive_local(composed_op& op, send_source src, const intake& terms, const readiness& targets,
                   int sender, bundle& result) {
  const manifest& offered = src.value.manifest();
  const detail::buffer_list& sources = access::buffers_of(src.value);
  const bool shares =
      sources.is_plain() && !access::terms_of(terms).targets && !access::terms_of(terms).allocate;
  if (!shares && offered.on_gpu()) {
    co_await receive_through_backend(op, src, terms, targets, result);
    co_return;
  }
  auto& buffers = op.keep<receive_buffers>();
  if (shares) {
    co_await choose_tensors(op, offered, terms, buffers);
  } else {
    co_await prepare_buffers(op, offered, terms, buffers);
  }
  for (std::size_t i = 0, next = 0; i < offered.size(); ++i) {
    co_await op.yield_if_due(cost_per_tensor / 4);
    if (!buffers.wanted.has(i)) continue;
    if (shares) {
      buffers.tensors.push_back(sources[i]);
    } else {
      co_await copy_elements(op, cursor_at(buffers.tensors, next++), cursor_at(sources, i));
    }
  }
  if (offered.on_gpu() && op.engine.offloader.has_gpu()) {
    const std::function<void()> order = [&] { order_after(op.engine, src.ready, op.opts); };
    co_await op.upcall("ordering the stream", order);
  }
  co_await report_progress(op, buffers.taken.size_bytes(), buffers.taken.size_bytes());
  result = buffers.result(sender);
}

}  // namespace convene::transfer
