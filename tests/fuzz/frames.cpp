// A rank that works as usual, while the fuzzer writes all that its two peers send. Nothing may
// touch memory that is not its own or grow without bound, and every operation must end.

#include <fuzzer/FuzzedDataProvider.h>

#include <cstring>
#include <list>

#include "backend/agreement.hpp"
#include "fuzz/require.hpp"
#include "fuzz/shared_link.hpp"
#include "link/frame_reader.hpp"
#include "mesh/protocol.hpp"

namespace {

using namespace convene;
using detail::op_kind;
using mesh::frame_type;
using mesh::topic_kind;
using test::require;

constexpr int peers = 3;
constexpr int neighbour = 2;  // It shares memory, and the other is behind a stream of bytes.
constexpr std::size_t max_payload = 256;

/// Its buffers are freed as soon as it has ended.
struct operation : mesh::operation {
  mesh::context* on = nullptr;
  mesh::context* formed = nullptr;
  mesh::request sending;
  mesh::request receiving;
  std::vector<std::byte> in;
  std::vector<std::byte> out;
  std::optional<detail::op_args> args;
  std::optional<backends::agreement::entry> entry;  // If a backend is to carry it out.
  const mesh::stream* line = nullptr;
};

/// Listens for a line, or holds one.
struct call {
  mesh::operation user;
  mesh::context* on = nullptr;
  mesh::stream_acceptor ear;
  mesh::stream* line = nullptr;
};

class subject {
 public:
  explicit subject(FuzzedDataProvider& input) : input_(input) {
    for (int peer = 0; peer < peers; ++peer) {
      node_.set_link(peer, max_payload, peer == neighbour ? &shared_.rings() : nullptr);
      readers_.emplace_back(node_, peer, max_payload);
    }
  }

  void step() {
    const std::size_t choice = below(16);
    if (choice < 6) {
      const int peer = some_peer();
      hear(peer, choice == 0 ? input_.ConsumeRandomLengthString() : plausible_frame(peer));
    } else if (choice < 8) {
      write(some_peer(), 1 + below(255));
    } else if (choice == 8 && !running_.empty()) {
      node_.fail(running_.front(), error(errc::cancelled));
    } else if (choice == 15) {
      shared_.clear(some_number());
    } else if (choice >= 12 && !calls_.empty()) {
      use(*std::next(calls_.begin(), static_cast<std::ptrdiff_t>(below(calls_.size()))));
    } else if (!lanes_.empty()) {
      use(*lanes_[below(lanes_.size())]);
    }
    if (node_.has_remote_reads() && below(2) == 0) node_.read_remote();
    if (node_.is_behind() && below(2) == 0) node_.sweep();
    end_operations();
  }

  void finish() {
    for (int peer = 1; peer < peers; ++peer) node_.disconnected(peer, core::process_ended);
    finish_sweeps();
    end_operations();
    // What is left waits for this rank, or for a notice that an honest peer would have sent.
    for (operation& op : running_) node_.fail(op, error(errc::timed_out));
    finish_sweeps();
    end_operations();
    require(running_.empty());
    for (const call& c : calls_) {
      if (c.line != nullptr) require(c.line->ended || c.line->peer == 0);
    }
    while (!lanes_.empty()) leave(*lanes_.back());
    while (!calls_.empty()) end(calls_.front());
    finish_sweeps();
    require(node_.held_entries() == 0);
  }

 private:
  std::size_t below(std::size_t bound) { return input_.ConsumeIntegral<std::uint8_t>() % bound; }
  int some_peer() { return 1 + static_cast<int>(below(peers - 1)); }
  int some_rank(const mesh::context& ctx) {
    return static_cast<int>(below(static_cast<std::size_t>(ctx.ranks->size())));
  }
  // The last is more than a slice of a loan.
  std::size_t some_size() { return std::array<std::size_t, 5>{0, 8, 256, 600, 4696}[below(5)]; }
  std::uint64_t some_number() {
    const std::size_t choice = below(8);
    return choice < 7 ? choice : input_.ConsumeIntegral<std::uint64_t>();
  }
  mesh::signature some_signature() {
    return {.count = below(2), .kind = below(2) == 0 ? op_kind::send : op_kind::all_reduce};
  }

  mesh::stream_topic some_topic() {
    constexpr std::array kinds{topic_kind::bundle, topic_kind::object, topic_kind::channel_up};
    return {kinds[below(kinds.size())], below(2)};
  }

  std::string some_vote() {
    mesh::vote v{.links = {}, .proposal = below(16), .accepted = below(16)};
    if (below(2) == 0) v.links = {below(16), below(16), below(16)};
    v.accepted_in = static_cast<std::uint32_t>(below(4));
    v.decided = below(4) == 3;
    return encode(v, peers);
  }

  /// Random bytes seldom get past the first checks.
  std::string plausible_frame(int peer) {
    constexpr std::size_t types = static_cast<std::size_t>(frame_type::stream_close) + 2;
    constexpr std::array<std::uint8_t, 8> details{0, 1, 2, 3, 4, 5, 0x80, 0x81};
    mesh::header head{.type = static_cast<frame_type>(below(types)),
                      .detail = details[below(details.size())],
                      .context_id = some_number(),
                      .sequence = some_number(),
                      .number = some_number(),
                      .sig = some_signature()};
    if (below(3) == 2) aim_at_a_line(head, peer);
    if (head.type == frame_type::stream_open && below(8) < 7)
      head.number = ++dials_[static_cast<std::size_t>(peer)];
    const std::array payloads{std::string(some_size() % 512, 'x'),
                              core::encoder().put(std::uint64_t{some_size()}).bytes(),
                              mesh::encoded(error(errc::aborted)), some_vote()};
    std::string payload = payloads[below(payloads.size())];
    if (!running_.empty() && below(2) == 1) aim_at_a_transfer(head, payload, peer);
    if (peer == neighbour && head.is_single_copy()) shared_.lend(head.number);
    head.length = static_cast<std::uint32_t>(payload.size());
    return std::string(reinterpret_cast<const char*>(&head), sizeof head) + payload;
  }

  /// Makes it a frame that one of an operation's transfers could be waiting for.
  void aim_at_a_transfer(mesh::header& head, std::string& payload, int peer) {
    const operation& op =
        *std::next(running_.begin(), static_cast<std::ptrdiff_t>(below(running_.size())));
    if (op.ctx == nullptr || op.requests.empty() || op.ctx->ranks->rank_of(peer) < 0) return;
    const mesh::request& req = below(2) == 0 ? op.requests.front() : op.requests.back();
    constexpr std::array types{frame_type::rts, frame_type::data, frame_type::cts, frame_type::ats,
                               frame_type::send_failed};
    head.type = types[below(types.size())];
    head.context_id = op.ctx->of(peer).id;
    head.sig = op.sig;
    head.number = req.head.number;
    if (head.type == frame_type::rts) {
      head.sequence = op.line != nullptr ? mesh::stream::first_tag + op.line->key : op.sequence;
      head.number = ++offers_[static_cast<std::size_t>(peer)];
      payload = core::encoder().put(std::uint64_t{req.size}).bytes();
    } else if (head.type == frame_type::data) {
      payload.assign(std::min(max_payload, req.size - req.moved), 'x');
    }
  }

  /// Makes it a dial, or a frame for one of the peer's lines, which may be one that is not held.
  void aim_at_a_line(mesh::header& head, int peer) {
    constexpr std::array types{frame_type::stream_open,   frame_type::stream_open,
                               frame_type::stream_inline, frame_type::stream_close,
                               frame_type::rts,           frame_type::eager,
                               frame_type::tombstone};
    const mesh::stream_topic about = some_topic();
    head.type = types[below(types.size())];
    head.sig.kind = op_kind::send;
    head.context_id = below(2);
    std::uint64_t key = below(8);
    for (const call& c : calls_) {
      if (c.line == nullptr || c.line->peer != peer || below(2) == 1) continue;
      key = c.line->key;
      if (c.line->ctx != nullptr) head.context_id = c.line->ctx->of(peer).id;
      break;
    }
    if (head.type == frame_type::stream_open) {
      const bool branches = below(3) == 0;
      head.detail = static_cast<std::uint8_t>(branches ? topic_kind::substream : about.kind);
      head.sequence = branches ? key : about.number;
    } else if (head.type > frame_type::stream_open) {
      head.number = key;
    } else {
      head.sequence = mesh::stream::first_tag + key;
    }
  }

  void hear(int peer, std::string_view bytes) {
    if (dropped_[static_cast<std::size_t>(peer)]) return;
    if (peer == neighbour ? takes_frame(bytes) : takes_stream(peer, bytes)) return;
    dropped_[static_cast<std::size_t>(peer)] = true;
    node_.disconnected(peer, core::malformed_frame);
  }

  bool takes_frame(std::string_view bytes) {
    link::frame_head head{};
    if (bytes.size() < sizeof head) return true;
    std::memcpy(&head, bytes.data(), sizeof head);
    if (head.length > max_payload) return false;
    std::string payload(bytes.substr(sizeof head));
    payload.resize(head.length);
    return node_.received(neighbour, head, reinterpret_cast<const std::byte*>(payload.data()));
  }

  bool takes_stream(int peer, std::string_view bytes) {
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
    if (node_.outgoing(peer, frame, 1) == 0) return;
    const std::vector<std::byte> read_as_a_link_would(frame[0].payload.begin(),
                                                      frame[0].payload.end());
    require(read_as_a_link_would.size() <= core::encoder::max_error_bytes);
    node_.written(peer, peer == neighbour ? frame[0].size() : std::min(most, frame[0].size()));
  }

  void use(mesh::context& ctx) {
    const std::size_t choice = below(11);
    if (choice == 0 && ctx.depth < mesh::context::max_depth) {
      lanes_.push_back(&node_.open(ctx, {.number = below(2), .internal = below(4) == 3}));
    } else if (choice == 1) {
      node_.abort(ctx, error(errc::aborted));
    } else if (choice == 2 && !is_in_use(ctx)) {
      leave(ctx);
    } else if (choice == 3) {
      operation& op = running_.emplace_back();
      op.on = &ctx;
      op.formed = &node_.begin_shrink(op, ctx, true);
    } else if (choice == 8) {
      hold(calls_.emplace_back(), node_.open_stream(ctx, some_rank(ctx), some_topic()));
    } else if (choice > 8) {
      listen(calls_.emplace_back(), ctx);
    } else if (choice > 3) {
      begin_transfers(ctx);
    }
  }

  void listen(call& c, mesh::context& ctx) {
    c.on = &ctx;
    c.ear.user = &c.user;
    c.ear.outlasts_peers = below(2) == 0;
    node_.accept_stream(c.ear, ctx, below(2) == 0 ? mesh::any_peer : some_rank(ctx),
                        {below(2) == 0 ? topic_kind::bundle : topic_kind::object, below(2)});
    wake(c);
  }

  static void hold(call& c, mesh::stream& s) {
    require(s.claimed && s.user == nullptr);
    require(s.ctx == nullptr || s.ctx->ranks->rank_of(s.peer) >= 0);
    c.on = nullptr;
    c.line = &s;
    s.user = &c.user;
  }

  void wake(call& c) {
    if (c.ear.accepted != nullptr) hold(c, *std::exchange(c.ear.accepted, nullptr));
    if (c.ear.failure) end(c);
  }

  void use(call& c) {
    const std::size_t choice = below(8);
    if (choice == 0) return end(c);
    if (c.line == nullptr) return;
    mesh::stream& s = *c.line;
    if (choice == 1) {
      node_.send_inline(s, std::string(some_size() % (max_payload + 1), 'x'));
    } else if (choice == 2 && !s.inlines.empty()) {
      require(std::string(s.first_inline()).size() <= max_payload);
      node_.pop_inline(s);
    } else if (choice == 3 && s.ctx != nullptr) {
      hold(calls_.emplace_back(), node_.open_substream(s));
    } else if (choice == 4 && s.ctx != nullptr) {
      if (mesh::stream* substream = node_.accept_substream(s))
        hold(calls_.emplace_back(), *substream);
    } else if (choice > 4 && !s.ended) {
      begin_on_line(s);
    }
  }

  void begin_on_line(mesh::stream& s) {
    operation& op = running_.emplace_back();
    op.on = s.ctx;
    op.line = &s;
    op.in.resize(some_size());
    const int rank = s.ctx->ranks->rank_of(s.peer);
    node_.begin_on_stream(op, s, {.count = below(2), .kind = op_kind::send});
    below(2) == 0 ? node_.send(op, op.sending, rank, op.in)
                  : node_.receive(op, op.receiving, rank, op.in);
  }

  void end(call& c) {
    if (c.line != nullptr) {
      for (operation& op : running_) {
        if (op.line == c.line) node_.fail(op, error(errc::cancelled));
      }
      node_.close_stream(*c.line, below(2) == 0 ? error() : error(errc::cancelled));
    } else if (c.ear.accepted != nullptr) {
      node_.close_stream(*c.ear.accepted, {});
    } else {
      mesh::protocol::cancel_accept(c.ear, *c.on);
    }
    calls_.remove_if([&c](const call& other) { return &other == &c; });
  }

  void begin_transfers(mesh::context& ctx) {
    operation& op = running_.emplace_back();
    op.on = &ctx;
    op.in.resize(some_size());
    op.out.resize(some_size());
    const int rank = some_rank(ctx);
    const mesh::signature sig = some_signature();
    const bool collective = is_collective(sig.kind);
    const bool sends = below(2) == 0;
    if (collective) {
      node_.begin_collective(op, ctx, sig);
    } else {
      node_.begin_point_to_point(op, ctx, sig, rank, 0);
    }
    if (!op.failure && below(3) == 0) {
      const op_kind transfer = sends ? op_kind::send : op_kind::recv;
      op.args.emplace(collective ? sig.kind : transfer, op.in, op.out, rank, options());
      return order_.begin(op.entry.emplace(op, *op.args, pool_));
    }
    if (collective || sends) node_.send(op, op.sending, rank, op.in);
    if (collective || !sends) node_.receive(op, op.receiving, rank, op.out);
    node_.send_check(op);
    node_.query_status(op);
  }

  bool is_in_use(const mesh::context& ctx) const {
    return std::ranges::find(running_, &ctx, &operation::on) != running_.end();
  }

  void leave(mesh::context& ctx) {
    for (auto it = calls_.begin(); it != calls_.end();) {
      if (call& c = *it++; c.on == &ctx) end(c);
    }
    std::erase(lanes_, &ctx);
    node_.leave(ctx);
  }

  void finish_sweeps() {
    while (node_.is_behind()) node_.sweep();
  }

  void end_operations() {
    while (node_.has_ready()) {
      mesh::operation& mesh_op = node_.take_ready();
      const auto c =
          std::ranges::find_if(calls_, [&mesh_op](const call& k) { return &k.user == &mesh_op; });
      if (c != calls_.end()) {
        wake(*c);
        continue;
      }
      auto& op = static_cast<operation&>(mesh_op);
      if (op.entry && op.ctx != nullptr) order_.advance(*op.entry);
      while (auto* agreed = order_.take_next()) {
        if (below(2) == 0) continue;  // It stays in the backend.
        if (&agreed->mesh_op != &op && below(2) == 0) {
          order_.confirm_done(*agreed);
          continue;
        }
        node_.finish_offloaded(agreed->mesh_op);
        if (&agreed->mesh_op != &op) node_.make_ready(agreed->mesh_op);
      }
      if (!op.entry && op.collective() && op.requests.empty() && op.checked()) node_.finish(op);
      if (op.ctx != nullptr) continue;
      if (op.formed != nullptr && op.failure) node_.pause_shrink(*op.formed);
      if (op.formed != nullptr && !op.failure) lanes_.push_back(op.formed);
      running_.remove_if([&op](const operation& other) { return &other == &op; });
    }
  }

  FuzzedDataProvider& input_;
  test::shared_link shared_{input_};
  core::pool pool_;
  mesh::protocol node_{
      0, peers, {.bytes = 2048, .quota = 24, .slice = below(2) == 0 ? 256 : 2}, pool_};
  backends::agreement order_{node_, below(2) == 0};
  std::vector<link::frame_reader> readers_;
  std::array<bool, peers> dropped_{};
  std::array<std::uint64_t, peers> dials_{};
  std::array<std::uint64_t, peers> offers_{};
  std::vector<mesh::context*> lanes_{&node_.world()};
  std::list<operation> running_;
  std::list<call> calls_;
};

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  FuzzedDataProvider input(data, size);
  subject rank(input);
  while (input.remaining_bytes() > 0) rank.step();
  rank.finish();
  return 0;
}
