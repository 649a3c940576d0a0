#include "transfer/protocol.hpp"

#include <algorithm>

#include "transfer/access.hpp"
#include "transfer/landing.hpp"

namespace convene::transfer {
namespace {

// A longer manifest or selection follows its note as a message, which is subject to credit.
// With this much, 100,000 unmatched offers stay within the limit of records.
constexpr std::size_t max_inline_bytes = 480;

enum class verdict : std::uint8_t { all, some };

/// The label of a giver's note before its elements: the taker must not succeed until the next note.
constexpr std::uint64_t hold_label = 1;

task move_control(errand& e, route way, const void* data, std::size_t size) {
  if (size > 0) co_await finish(e, e.start(way.carrying(bytes_at(data, size)), {.control = true}));
}

/// Memory for a manifest's metadata, to be filled in.
char* make_metadata(manifest& m, std::size_t size) try {
  const auto bytes =
      size > 0 ? std::make_shared_for_overwrite<char[]>(size) : nullptr;  // NOLINT(*-c-arrays)
  access::set_metadata(m, {bytes, bytes.get()}, size);
  return bytes.get();
} catch (const std::bad_alloc&) {
  // The size is a peer's choice, so only the transfer fails.
  throw exception(core::out_of_memory());
}

const manifest& require_known(const manifest* before) {
  if (before == nullptr) raise_malformed("the manifest refers to one that has not come");
  return *before;
}

task send_verdict(errand& e, const selection& wanted) {
  const bool fits = wanted.bits.size() <= max_inline_bytes;
  core::encoder note;
  note.put(wanted.has_all() ? verdict::all : verdict::some);
  if (fits) note.append(wanted.bits);
  e.node.tell(e.line(), note.bytes());
  if (!fits)
    co_await move_control(e, route::on_line(e, op_kind::send), wanted.bits.data(),
                          wanted.bits.size());
}

task receive_verdict(errand& e, std::size_t tensors, selection& wanted) {
  co_await await_note(e);
  core::decoder note(e.line().first_note());
  const std::size_t size = note.get<verdict>() == verdict::all ? 0 : selection::bytes_for(tensors);
  const bool fits = size <= max_inline_bytes;
  fits ? wanted.bits.assign(note.take(size)) : wanted.bits.assign(size, '\0');
  if (!note.finished()) raise_malformed("it is no answer to an offer");
  e.node.drop_note(e.line());
  if (!fits) co_await move_control(e, route::on_line(e, op_kind::recv), wanted.bits.data(), size);
}

task give_to_self(errand& e, gift g, mesh::topic subject) {
  e.take_line(e.node.dial(*e.group.lane, e.rank, subject));
  co_await give(e, g);
}

/// Only a backend can copy between devices' buffers, so the bundle is sent.
task take_through_backend(errand& e, gift g, const intake& terms, const clearance& targets,
                          bundle& result) {
  const mesh::topic subject{mesh::topic_kind::object, ++e.group.loopbacks};
  e.listen(e.rank, subject);
  comm::step& giver = e.fork([&](errand& other) { return give_to_self(other, g, subject); });
  while (!e.has_line()) co_await e.event();
  auto& offered = e.keep<manifest>();
  auto& taken = e.keep<bundle>();
  co_await hear_offer(e, terms, offered);
  co_await take(e, offered, terms, targets, taken);
  e.node.hang_up(e.release_line(), {});
  co_await finish(e, giver);
  result = std::move(taken);
}

}  // namespace

task await_note(errand& e) {
  while (e.line().notes.empty()) {
    if (e.line().ended) throw exception(e.line().ended);
    co_await e.event();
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

task send_body(errand& e, const manifest& m, manifest_head head, route way) {
  auto& entries = e.keep<core::encoder>();
  entries.reserve(head.entries_bytes);
  for (const manifest::entry& entry : std::span(m.begin(), head.tensors)) {
    put(entries, entry);
    co_await e.pace(effort_per_tensor / 4 + entry.name.size());
  }
  co_await move_control(e, way, entries.bytes().data(), head.entries_bytes);
  co_await move_control(e, way, m.metadata().data(), head.metadata_bytes);
}

task receive_body(errand& e, manifest_head head, route way, manifest& result,
                  const manifest* before) {
  const bool known = head.flags == manifest_head::as_before;
  if (known) result = require_known(before);
  const auto* entries = reinterpret_cast<const char*>(e.scratch(head.entries_bytes).data());
  co_await move_control(e, way, entries, head.entries_bytes);
  co_await move_control(e, way, make_metadata(result, head.metadata_bytes), head.metadata_bytes);
  if (known) co_return;
  for (entry_reader reader(head, {entries, head.entries_bytes}, result); reader.read_next();)
    co_await e.pace(effort_per_tensor + result.end()[-1].name.size());
}

task give(errand& e, gift g) {
  const manifest& m = g.value.manifest();
  const manifest_head head = manifest_head::of(m, g.known);
  const bool fits = head.body_bytes() <= max_inline_bytes;
  const route way = route::on_line(e, op_kind::send);
  core::encoder note;
  fits ? put_whole(note, m, head) : put(note, head);
  e.node.tell(e.line(), note.bytes());
  if (!fits) co_await send_body(e, m, head, way);

  auto& wanted = e.keep<selection>();
  co_await receive_verdict(e, m.size(), wanted);
  if (g.accepted != nullptr) *g.accepted = true;
  std::span<const tensor> tensors = g.value.tensors();
  if (!wanted.has_all()) {
    auto& some = e.keep<std::vector<tensor>>();
    some.reserve(tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (wanted.has(i)) some.push_back(tensors[i]);
      co_await e.pace(effort_per_tensor / 4);
    }
    tensors = some;
  }
  // A hook may yet fail the transfer. And with no element to wait for, the taker could succeed
  // before this end knows that it has accepted.
  const bool confirms = e.opts.progress || std::ranges::all_of(tensors, &tensor::empty);
  if (e.opts.progress) e.node.tell(e.line(), {}, hold_label);
  co_await move_elements(e, tensors, way, g.ready);
  if (confirms) e.node.tell(e.line(), {});
  e.has_sent_all = true;
  while (!e.line().finished) co_await e.event();
}

task hear_offer(errand& e, const intake& terms, manifest& offered, const manifest* before) {
  if (e.line().ended) throw exception(e.line().ended);
  co_await await_note(e);
  core::decoder note(e.line().first_note());
  const manifest_head head = get_head(note);
  if (const error fault = head.check()) refuse(e, fault);
  require_within_cap(e, head.body_bytes(), terms);
  const bool fits = head.body_bytes() <= max_inline_bytes;
  if (fits) offered = get_body(note, head, before);
  if (!note.finished()) raise_malformed("it is no offer");
  e.node.drop_note(e.line());
  if (!fits) co_await receive_body(e, head, route::on_line(e, op_kind::recv), offered, before);
}

task take(errand& e, const manifest& offered, const intake& terms, const clearance& targets,
          bundle& result) {
  if (e.line().ended) throw exception(e.line().ended);
  auto& l = e.keep<landing>();
  l.ready = targets;
  const route way = route::on_line(e, op_kind::recv);
  co_await prepare_landing(e, offered, terms, l);
  const core::time_point accepted = core::clock::now();
  co_await send_verdict(e, l.wanted);
  co_await move_elements(e, l.tensors, way, l.ready);
  for (bool held = l.taken.size_bytes() == 0 || !e.line().notes.empty(); held;) {
    co_await await_note(e);
    held = e.line().first_label() == hold_label;
    e.node.drop_note(e.line());
  }
  // By now the giver may have stopped waiting for this end, and then its notice follows the
  // elements.
  if (core::clock::now() - accepted > errand::time_for_outcome / 2) e.read_links();
  if (e.line().hung_up && !e.line().finished) throw exception(e.line().ended);
  result = l.result(way.peer);
}

task take_own(errand& e, gift g, const intake& terms, const clearance& targets, int sender,
              bundle& result) {
  const manifest& offered = g.value.manifest();
  const bool shares = !access::terms_of(terms).targets && !access::terms_of(terms).allocate;
  if (!shares && offered.on_gpu()) {
    co_await take_through_backend(e, g, terms, targets, result);
    co_return;
  }
  auto& l = e.keep<landing>();
  if (shares) {
    co_await choose_tensors(e, offered, terms, l);
  } else {
    co_await prepare_landing(e, offered, terms, l);
  }
  for (std::size_t i = 0, next = 0; i < offered.size(); ++i) {
    co_await e.pace(effort_per_tensor / 4);
    if (!l.wanted.has(i)) continue;
    const tensor& source = g.value.at(i);
    if (shares) l.tensors.push_back(source);
    if (void* to = l.tensors[next++].data(); to != source.data())
      co_await copy_bytes(e, to, source.data(), source.size_bytes());
  }
  if (offered.on_gpu() && e.host.gpu() != nullptr) {
    const std::function<void()> order = [&] { order_after(e.host, g.ready, e.opts); };
    co_await e.outside("ordering the stream", order);
  }
  co_await report_progress(e, l.taken.size_bytes(), l.taken.size_bytes());
  result = l.result(sender);
}

}  // namespace convene::transfer
