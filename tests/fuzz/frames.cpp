// A rank that works as usual, while the fuzzer writes all that its two peers send. Nothing may
// touch memory that is not its own or grow without bound, and every operation must end.

#include <fuzzer/FuzzedDataProvider.h>

#include <cstring>
#include <list>

#include "backend/agreement.hpp"
#include "fuzz/require.hpp"
#include "fuzz/shared_link.hpp"
#include "link/frame_reader.hpp"
#include "mesh/fast_path.hpp"
#include "mesh/protocol.hpp"

namespace {

using namespace convene;
using detail::op_kind;
using mesh::frame_type;
using mesh::stream_mode;
using test::require;
namespace frames = mesh::frames;

constexpr int peers = 3;
constexpr int neighbour = 2;  // It shares memory; the other peer sends bytes, as over TCP.
constexpr std::size_t max_payload = 256;

/// Reads every byte that it is given, so that AddressSanitizer checks them.
struct reading_receive final : mesh::one_step_receive {
  void consume(std::span<const std::byte*> payloads) override {
    for (const std::byte* payload : payloads) {
      if (payload != nullptr) read.insert(read.end(), payload, payload + collective.size);
    }
    require(read.size() == (payloads.size() - 1) * collective.size);
  }

  std::vector<std::byte> read;
};

/// Its buffers are freed as soon as it has ended.
struct operation : mesh::operation {
  mesh::context* on = nullptr;
  mesh::context* formed = nullptr;
  mesh::request sending;
  mesh::request receiving;
  reading_receive all_at_once;
  std::vector<std::byte> in;
  std::vector<std::byte> out;
  std::array<std::optional<kernels::layout>, 2> layouts;  // Of `in`, and of `out`.
  std::optional<detail::op_args> args;
  std::optional<backends::agreement::entry> entry;  // If a backend is to carry it out.
  const mesh::stream* stream = nullptr;
};

/// Waits to accept a stream, or holds one.
struct stream_slot {
  mesh::operation user;
  mesh::context* on = nullptr;
  mesh::stream_acceptor acceptor;
  mesh::stream* stream = nullptr;
};

class rank_under_test {
 public:
  explicit rank_under_test(FuzzedDataProvider& input) : input_(input) {
    for (int peer = 0; peer < peers; ++peer) {
      protocol_.peers.set_link(peer, max_payload, peer == neighbour ? &shared_.rings() : nullptr);
      readers_.emplace_back(protocol_, peer, max_payload);
    }
  }

  void step() {
    const std::size_t choice = below(16);
    if (choice < 6) {
      const int peer = some_peer();
      feed(peer, choice == 0 ? input_.ConsumeRandomLengthString() : plausible_frame(peer));
    } else if (choice < 8) {
      write(some_peer(), 1 + below(255));
    } else if (choice == 8 && !running_.empty()) {
      protocol_.operations.fail(running_.front(), error(errc::cancelled));
    } else if (choice == 15) {
      shared_.clear(some_number());
    } else if (choice >= 12 && !slots_.empty()) {
      use(*std::next(slots_.begin(), static_cast<std::ptrdiff_t>(below(slots_.size()))));
    } else if (!contexts_.empty()) {
      use(*contexts_[below(contexts_.size())]);
    }
    if (protocol_.receives.has_remote_reads() && below(2) == 0) protocol_.receives.read_remote();
    if (protocol_.sweeps.is_behind() && below(2) == 0) protocol_.sweeps.sweep();
    end_operations();
  }

  void finish() {
    for (int peer = 1; peer < peers; ++peer)
      protocol_.disconnected(peer, core::links_closed(some_dead_peer()));
    finish_sweeps();
    end_operations();
    // What is left waits for this rank, or for a control frame that an honest peer would have sent.
    for (operation& op : running_) protocol_.operations.fail(op, error(errc::timed_out));
    finish_sweeps();
    end_operations();
    require(running_.empty());
    for (const stream_slot& slot : slots_) {
      if (slot.stream != nullptr) require(slot.stream->ended || slot.stream->peer == 0);
    }
    while (!contexts_.empty()) leave(*contexts_.back());
    while (!slots_.empty()) end(slots_.front());
    finish_sweeps();
    require(protocol_.held_entries() == 0);
  }

 private:
  std::size_t below(std::size_t bound) { return input_.ConsumeIntegral<std::uint8_t>() % bound; }
  int some_peer() { return 1 + static_cast<int>(below(peers - 1)); }
  int some_rank(const mesh::context& ctx) {
    return static_cast<int>(below(static_cast<std::size_t>(ctx.ranks->size())));
  }
  // The last is more than one slice of a single-copy message.
  std::size_t some_size() { return std::array<std::size_t, 5>{0, 8, 256, 600, 4696}[below(5)]; }
  std::uint64_t some_number() {
    const std::size_t choice = below(8);
    return choice < 7 ? choice : input_.ConsumeIntegral<std::uint64_t>();
  }
  mesh::signature some_signature() {
    return {.count = below(2), .kind = below(2) == 0 ? op_kind::send : op_kind::all_reduce};
  }

  mesh::stream_topic some_topic() {
    constexpr std::array kinds{stream_mode::queued, stream_mode::revocable,
                               stream_mode::simultaneous};
    return {kinds[below(kinds.size())], below(2)};
  }

  std::string some_vote() {
    mesh::vote v{.links = {}, .proposal = below(16), .accepted = below(16)};
    if (below(2) == 0) v.links = {below(16), below(16), below(16)};
    v.accepted_in = static_cast<std::uint32_t>(below(4));
    v.own_flag = v.accepted_flag = below(2) == 0;
    v.decided = below(4) == 3;
    return encode(v, peers);
  }

  /// Random bytes seldom get past the first checks.
  std::string plausible_frame(int peer) {
    constexpr std::size_t types = static_cast<std::size_t>(frame_type::stream_ack) + 2;
    const auto type = static_cast<frame_type>(below(types));
    // An envelope is as large as the largest of the other frames, so this fills any of them.
    auto fields = std::bit_cast<mesh::envelope>(
        std::array{some_number(), some_number(), some_number(), some_number(), some_number()});
    if (type <= frame_type::status_query) fields.sig = some_signature();
    mesh::header head(type, fields);
    if (below(3) == 2) head = aim_at_a_stream(peer);
    const std::array payloads{std::string(some_size() % 512, 'x'),
                              core::encoder().put(std::uint64_t{some_size()}).bytes(),
                              core::encoded(error(errc::aborted)), some_vote()};
    std::string payload = payloads[below(payloads.size())];
    if (!contexts_.empty() && below(4) == 3) aim_at_a_context(head, payload, peer);
    if (!running_.empty() && below(2) == 1) aim_at_a_request(head, payload, peer);
    if (peer == neighbour && head.type == frame_type::single_copy_rts)
      shared_.expose(head.fields.rts_id);
    if ((head.type == frame_type::open || head.type == frame_type::leave) && below(2) == 0) {
      payload.clear();
      for (std::size_t copies = below(3); copies > 0; --copies)
        payload.append(reinterpret_cast<const char*>(&head), sizeof head);
      head = frames::notices{};
    }
    head.length = static_cast<std::uint32_t>(payload.size());
    return std::string(reinterpret_cast<const char*>(&head), sizeof head) + payload;
  }

  /// A peer, `core::no_peer`, or a number just outside those.
  int some_dead_peer() { return static_cast<int>(below(peers + 3)) - 2; }

  /// Makes `head` a frame about one of this rank's contexts, or about a shrink that it has begun.
  void aim_at_a_context(mesh::header& head, std::string& payload, int peer) {
    const mesh::context& parent = *contexts_[below(contexts_.size())];
    const mesh::context* ctx = &parent;
    if (parent.votes && !parent.votes->unfinished.empty() && below(2) == 0)
      ctx = parent.votes->unfinished.back();
    const std::uint64_t id = ctx->of(peer).id;
    head = std::array<mesh::header, 10>{
        frames::open{1 + below(8), parent.of(peer).id, below(4), below(2)},
        frames::status{id, some_number(), some_number()},
        frames::leave{id, some_number(), below(2) == 0},
        frames::failed{id, some_number(), some_number(), below(2) == 0, some_dead_peer()},
        frames::broken{id, below(2) == 0, some_dead_peer()},
        frames::vote{id},
        frames::vote_failed{id, some_number()},
        frames::shrinking{id, some_number(), some_number()},
        frames::evicted{id, below(peers + 1), below(peers + 1)},
        frames::excluded{id}}[below(10)];
    payload = head.type == frame_type::vote ? some_vote() : core::encoded(error(errc::aborted));
  }

  /// Makes `head` a frame that one of an operation's requests could be waiting for.
  void aim_at_a_request(mesh::header& head, std::string& payload, int peer) {
    const operation& op =
        *std::next(running_.begin(), static_cast<std::ptrdiff_t>(below(running_.size())));
    if (op.one_step != nullptr) {
      head = {frame_type::eager, mesh::envelope{op.ctx->of(peer).id, op.sequence, 0, op.sig}};
      payload.assign(8 * below(2), 'x');
    }
    if (op.ctx == nullptr || op.requests.empty() || op.ctx->ranks->rank_of(peer) < 0) return;
    const mesh::request& req = below(2) == 0 ? op.requests.front() : op.requests.back();
    const std::size_t choice = below(7);
    if (choice < 2) {
      const std::uint64_t sequence =
          op.stream != nullptr ? mesh::stream::first_tag + op.stream->key : op.sequence;
      head = {choice == 0 ? frame_type::rts : frame_type::single_copy_rts,
              mesh::envelope{op.ctx->of(peer).id, sequence,
                             ++last_rts_ids_[static_cast<std::size_t>(peer)], op.sig}};
      payload = core::encoder().put(req.buffer.size()).bytes();
    } else if (choice == 2) {
      head = frames::data{req.rts_id};
      payload.assign(std::min(below(4) == 3 ? 5 : max_payload, req.buffer.remaining()), 'x');
    } else {
      const auto step = static_cast<frames::agreement::step>(below(4));
      head = std::array<mesh::header, 4>{
          frames::cts{req.rts_id, some_number()}, frames::ats{req.rts_id},
          frames::send_failed{req.rts_id},
          frames::agreement{step, below(2), req.rts_id, below(2) == 0}}[choice - 3];
    }
  }

  /// A `stream_open`, or a frame for one of the peer's streams, claimed or not.
  mesh::header aim_at_a_stream(int peer) {
    std::uint64_t context_id = below(2);
    std::uint64_t key = below(8);
    for (const stream_slot& slot : slots_) {
      if (slot.stream == nullptr || slot.stream->peer != peer || below(2) == 1) continue;
      key = slot.stream->key;
      if (slot.stream->ctx != nullptr) context_id = slot.stream->ctx->of(peer).id;
      break;
    }
    const std::size_t choice = below(8);
    if (choice < 2) {
      const mesh::stream_topic about =
          below(3) == 0 ? mesh::stream_topic{stream_mode::substream, key} : some_topic();
      const std::uint64_t id =
          below(8) < 7 ? ++last_stream_ids_[static_cast<std::size_t>(peer)] : some_number();
      return frames::stream_open{context_id, id, static_cast<std::uint64_t>(about.mode),
                                 about.number};
    }
    const mesh::envelope to{context_id,
                            mesh::stream::first_tag + key,
                            some_number(),
                            {.count = below(2), .kind = op_kind::send}};
    return std::array<mesh::header, 6>{frames::stream_inline{key, 0, below(2) == 0},
                                       frames::stream_close{key},
                                       frames::stream_ack{key, some_number()},
                                       mesh::header(frame_type::rts, to),
                                       mesh::header(frame_type::eager, to),
                                       mesh::header(frame_type::tombstone, to)}[choice - 2];
  }

  void feed(int peer, std::string_view bytes) {
    if (dropped_[static_cast<std::size_t>(peer)]) return;
    if (peer == neighbour ? takes_frame(bytes) : takes_bytes(peer, bytes)) return;
    dropped_[static_cast<std::size_t>(peer)] = true;
    protocol_.disconnected(peer, core::malformed_frame);
  }

  bool takes_frame(std::string_view bytes) {
    link::frame_head head{};
    if (bytes.size() < sizeof head) return true;
    std::memcpy(&head, bytes.data(), sizeof head);
    if (head.length > max_payload) return false;
    std::string payload(bytes.substr(sizeof head));
    payload.resize(head.length);
    return protocol_.received(neighbour, head, reinterpret_cast<const std::byte*>(payload.data()));
  }

  bool takes_bytes(int peer, std::string_view bytes) {
    link::frame_reader& reader = readers_[static_cast<std::size_t>(peer)];
    const std::size_t piece = 1 + 4 * below(256);
    while (!bytes.empty()) {
      const iovec target = reader.prepare().front();
      const std::size_t size = std::min({target.iov_len, piece, bytes.size()});
      std::memcpy(target.iov_base, bytes.data(), size);
      bytes.remove_prefix(size);
      if (!reader.commit(size)) return false;
    }
    return true;
  }

  void write(int peer, std::size_t most) {
    if (peer == neighbour) shared_.take_frame();
    std::array<link::frame, 1> frame;
    if (protocol_.outgoing(peer, frame, 1) == 0) return;
    std::vector<std::byte> read_as_a_link_would(frame[0].payload.size());
    frame[0].payload.pack(read_as_a_link_would.data(), read_as_a_link_would.size());
    require(read_as_a_link_would.size() <= core::encoder::max_error_bytes);
    protocol_.written(peer, peer == neighbour ? frame[0].size() : std::min(most, frame[0].size()));
  }

  void use(mesh::context& ctx) {
    const std::size_t choice = below(14);
    if (choice == 0 && ctx.depth < mesh::context::max_depth) {
      contexts_.push_back(
          &protocol_.contexts.open(ctx, {.number = below(2), .internal = below(4) == 3}));
    } else if (choice == 1) {
      protocol_.failures.abort(ctx, error(errc::aborted));
    } else if (choice == 2 && !is_in_use(ctx)) {
      leave(ctx);
    } else if (choice == 3) {
      operation& op = running_.emplace_back();
      op.on = &ctx;
      op.formed = below(2) == 0 ? &protocol_.votes.begin_shrink(op, ctx, true)
                                : &protocol_.votes.begin_agree(op, ctx, true, below(2) == 0);
    } else if (choice == 13) {
      protocol_.evictions.evict(ctx, static_cast<int>(below(ctx.ranks->peers().size())));
    } else if (choice == 11 && ctx.ranks->rank_of(neighbour) >= 0) {
      // A group with only the neighbour, whose collectives can take the fast path.
      mesh::context& pair = protocol_.contexts.open(ctx, {mesh::context_kind::split, below(2)});
      protocol_.contexts.narrow(pair, {0, neighbour});
      contexts_.push_back(&pair);
    } else if (choice == 12 && ctx.ranks->rank_of(neighbour) >= 0) {
      try_fast_path(ctx, ctx.ranks->rank_of(neighbour));
    } else if (choice == 8) {
      claim(slots_.emplace_back(), protocol_.streams.open(ctx, some_rank(ctx), some_topic()));
    } else if (choice > 8) {
      begin_accept(slots_.emplace_back(), ctx);
    } else if (choice > 3) {
      begin_operation(ctx);
    }
  }

  /// The neighbour's frame is the awaited one, or differs from it in one byte.
  void try_fast_path(mesh::context& ctx, int rank) {
    const mesh::signature sig = some_signature();
    const bool collective = is_collective(sig.kind);
    const std::vector<std::byte> data(some_size() % (max_payload + 1));
    protocol_.sweeps.bring_up_to_date(ctx);
    if (!collective && below(2) == 0) {
      fast_path_.send(ctx, sig, rank, 0, data);
      return;
    }
    if (!running_.empty() || protocol_.sweeps.is_behind() || ctx.ranks->size() == 1) return;
    if (collective ? !fast_path_.begin_collective(
                         ctx, {.sig = sig, .size = data.size(), .data = data.data()})
                   : !fast_path_.begin_receive(ctx, sig, rank, 0, data.size())) {
      return;
    }
    const mesh::envelope to{ctx.of(neighbour).id, collective ? ctx.collectives.started() : 0, 0,
                            sig};
    auto head = std::bit_cast<link::frame_head>(mesh::header(frame_type::eager, to, data.size()));
    const bool differs = below(2) == 0;
    if (differs) head.rest[below(head.rest.size())] ^= std::byte{1};
    shared_.put_frame(&head, data);

    std::array<const std::byte*, peers> payloads{};
    if (fast_path_.peek(payloads) == mesh::ring_status::all_here) {
      require(!differs);
      require(std::ranges::equal(data,
                                 std::span(payloads[static_cast<std::size_t>(rank)], data.size())));
      return fast_path_.finish(ctx);
    }
    operation& op = running_.emplace_back();
    op.on = &ctx;
    op.out = data;
    op.sent_ahead = true;
    collective ? protocol_.operations.begin_collective(op, ctx, sig)
               : protocol_.operations.begin_point_to_point(op, ctx, sig, rank, 0);
    protocol_.matching.receive(op, op.receiving, rank, op.out);
    if (shared_.rings().in.has_frame()) shared_.rings().in.pop(head.length);
    feed(neighbour, {reinterpret_cast<const char*>(&head), sizeof head});
  }

  /// `memory` as it is, or else as its two halves in the other order.
  mesh::buffer_cursor lay_out(std::span<std::byte> memory, std::optional<kernels::layout>& layout) {
    const std::size_t half = memory.size() / 2;
    if (below(3) < 2 || half == 0 || memory.size() % 2 != 0) return {memory.data(), memory.size()};
    layout.emplace(1,
                   std::vector<kernels::axis>{{2, -static_cast<std::ptrdiff_t>(half)}, {half, 1}});
    return {&memory[half], &*layout, memory.size()};
  }

  void begin_accept(stream_slot& slot, mesh::context& ctx) {
    slot.on = &ctx;
    slot.acceptor.user = &slot.user;
    slot.acceptor.outlasts_peers = below(2) == 0;
    protocol_.streams.accept(
        slot.acceptor, ctx, below(2) == 0 ? mesh::any_peer : some_rank(ctx),
        {below(2) == 0 ? stream_mode::queued : stream_mode::revocable, below(2)});
    wake(slot);
  }

  static void claim(stream_slot& slot, mesh::stream& s) {
    require(s.claimed && s.user == nullptr);
    require(s.ctx == nullptr || s.ctx->ranks->rank_of(s.peer) >= 0);
    slot.on = nullptr;
    slot.stream = &s;
    s.user = &slot.user;
  }

  void wake(stream_slot& slot) {
    if (slot.acceptor.accepted != nullptr)
      claim(slot, *std::exchange(slot.acceptor.accepted, nullptr));
    if (slot.acceptor.failure) end(slot);
  }

  void use(stream_slot& slot) {
    const std::size_t choice = below(8);
    if (choice == 0) return end(slot);
    if (slot.stream == nullptr) return;
    mesh::stream& s = *slot.stream;
    if (choice == 1) {
      const std::string message(some_size() % (max_payload + 1), 'x');
      const bool on_credit = below(2) == 0 && protocol_.peers[s.peer].credit.covers(message.size());
      protocol_.inlines.send(s, message, 0, on_credit);
    } else if (choice == 2 && !s.inlines.empty()) {
      require(std::string(s.first_inline()).size() <= max_payload);
      protocol_.inlines.pop(s);
      protocol_.inlines.acknowledge(s, below(3));
    } else if (choice == 3 && s.ctx != nullptr) {
      claim(slots_.emplace_back(), protocol_.streams.open_substream(s));
    } else if (choice == 4 && s.ctx != nullptr) {
      if (mesh::stream* substream = protocol_.streams.accept_substream(s))
        claim(slots_.emplace_back(), *substream);
    } else if (choice > 4 && !s.ended) {
      begin_on_stream(s);
    }
  }

  void begin_on_stream(mesh::stream& s) {
    operation& op = running_.emplace_back();
    op.on = s.ctx;
    op.stream = &s;
    op.in.resize(some_size());
    const int rank = s.ctx->ranks->rank_of(s.peer);
    protocol_.operations.begin_on_stream(op, s, {.count = below(2), .kind = op_kind::send});
    below(2) == 0 ? protocol_.sends.send(op, op.sending, rank, op.in)
                  : protocol_.matching.receive(op, op.receiving, rank, op.in);
  }

  void end(stream_slot& slot) {
    if (slot.stream != nullptr) {
      for (operation& op : running_) {
        if (op.stream == slot.stream) protocol_.operations.fail(op, error(errc::cancelled));
      }
      protocol_.streams.close(*slot.stream, below(2) == 0 ? error() : error(errc::cancelled));
    } else if (slot.acceptor.accepted != nullptr) {
      protocol_.streams.close(*slot.acceptor.accepted, {});
    } else {
      mesh::stream_mux::cancel_accept(slot.acceptor, *slot.on);
    }
    slots_.remove_if([&slot](const stream_slot& other) { return &other == &slot; });
  }

  void begin_operation(mesh::context& ctx) {
    operation& op = running_.emplace_back();
    op.on = &ctx;
    op.in.resize(some_size());
    op.out.resize(some_size());
    const int rank = some_rank(ctx);
    const mesh::signature sig = some_signature();
    const bool collective = is_collective(sig.kind);
    const bool sends = below(2) == 0;
    if (collective) {
      protocol_.operations.begin_collective(op, ctx, sig);
    } else {
      protocol_.operations.begin_point_to_point(op, ctx, sig, rank, 0);
    }
    if (!op.failure && below(3) == 0) {
      const op_kind direction = sends ? op_kind::send : op_kind::recv;
      op.args.emplace(collective ? sig.kind : direction, op.in, op.out, rank, options());
      return agreement_.begin(op.entry.emplace(op, *op.args, pool_));
    }
    if (collective && !op.failure && below(3) == 0) {
      op.sent_ahead = true;
      op.all_at_once.collective = {.sig = sig, .size = 8 * below(2)};
      return require(protocol_.one_steps.start(op, op.all_at_once));
    }
    if (collective || sends)
      protocol_.sends.send_from(op, op.sending, rank, lay_out(op.in, op.layouts[0]));
    if (collective || !sends)
      protocol_.matching.receive_into(op, op.receiving, rank, lay_out(op.out, op.layouts[1]));
    protocol_.sends.send_check(op);
    protocol_.queries.query(op, 1);
  }

  bool is_in_use(const mesh::context& ctx) const {
    return std::ranges::find(running_, &ctx, &operation::on) != running_.end();
  }

  void leave(mesh::context& ctx) {
    for (auto it = slots_.begin(); it != slots_.end();) {
      if (stream_slot& slot = *it++; slot.on == &ctx) end(slot);
    }
    std::erase(contexts_, &ctx);
    protocol_.contexts.leave(ctx);
  }

  void finish_sweeps() {
    while (protocol_.sweeps.is_behind()) protocol_.sweeps.sweep();
  }

  void end_operations() {
    while (protocol_.operations.has_runnable()) {
      mesh::operation& mesh_op = protocol_.operations.take_runnable();
      const auto slot = std::ranges::find_if(
          slots_, [&mesh_op](const stream_slot& other) { return &other.user == &mesh_op; });
      if (slot != slots_.end()) {
        wake(*slot);
        continue;
      }
      auto& op = static_cast<operation&>(mesh_op);
      if (op.entry && op.ctx != nullptr) agreement_.advance(*op.entry);
      while (auto* agreed = agreement_.take_next()) {
        if (below(2) == 0) continue;  // It stays in the backend.
        if (&agreed->mesh_op != &op && below(2) == 0) {
          agreement_.confirm_done(*agreed);
          continue;
        }
        protocol_.offloads.finish(agreed->mesh_op);
        if (&agreed->mesh_op != &op) protocol_.operations.make_runnable(agreed->mesh_op);
      }
      if (!op.entry && op.collective() && op.requests.empty() && op.checked())
        protocol_.operations.finish(op);
      if (op.ctx != nullptr) continue;
      if (op.formed != nullptr) {
        if (op.failure) {
          protocol_.votes.pause(*op.formed);
        } else if (op.sig.kind == op_kind::agree) {
          protocol_.votes.end_agree(*op.formed);
        } else {
          contexts_.push_back(op.formed);
        }
      }
      running_.remove_if([&op](const operation& other) { return &other == &op; });
    }
  }

  FuzzedDataProvider& input_;
  test::shared_link shared_{input_};
  core::pool pool_;
  mesh::protocol protocol_{
      0, peers, {.bytes = 2048, .quota = 24, .slice = below(2) == 0 ? 256 : 2}, pool_};
  mesh::fast_path fast_path_{protocol_.peers};
  backends::agreement agreement_{protocol_, below(2) == 0};
  std::vector<link::frame_reader> readers_;
  std::array<bool, peers> dropped_{};
  std::array<std::uint64_t, peers> last_stream_ids_{};
  std::array<std::uint64_t, peers> last_rts_ids_{};
  std::vector<mesh::context*> contexts_{&protocol_.world()};
  std::list<operation> running_;
  std::list<stream_slot> slots_;
};

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  FuzzedDataProvider input(data, size);
  rank_under_test rank(input);
  while (input.remaining_bytes() > 0) rank.step();
  rank.finish();
  return 0;
}
