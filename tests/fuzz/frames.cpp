// A rank that works as usual, while the fuzzer writes all that its two peers send. Nothing may
// touch memory that is not its own or grow without bound, and every operation must end.

#include <fuzzer/FuzzedDataProvider.h>

#include <cstring>
#include <list>

#include "backend/agreement.hpp"
#include "fuzz/require.hpp"
#include "fuzz/shared_link.hpp"
#include "link/frame_reader.hpp"
#include "mesh/node.hpp"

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
struct operation : mesh::exchange {
  mesh::lane* on = nullptr;
  mesh::lane* formed = nullptr;
  mesh::transfer sending;
  mesh::transfer receiving;
  std::vector<std::byte> in;
  std::vector<std::byte> out;
  std::optional<detail::request> args;
  std::optional<backends::agreement::entry> entry;  // If a backend is to carry it out.
  const mesh::line* line = nullptr;
};

/// Listens for a line, or holds one.
struct call {
  mesh::exchange user;
  mesh::lane* on = nullptr;
  mesh::listener ear;
  mesh::line* line = nullptr;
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
    if (node_.has_loans() && below(2) == 0) node_.read_loan();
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
    require(node_.records() == 0);
  }

 private:
  std::size_t below(std::size_t bound) { return input_.ConsumeIntegral<std::uint8_t>() % bound; }
  int some_peer() { return 1 + static_cast<int>(below(peers - 1)); }
  int some_rank(const mesh::lane& l) {
    return static_cast<int>(below(static_cast<std::size_t>(l.ranks->size())));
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

  mesh::topic some_topic() {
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
    constexpr std::size_t types = static_cast<std::size_t>(frame_type::hang_up) + 2;
    constexpr std::array<std::uint8_t, 8> details{0, 1, 2, 3, 4, 5, 0x80, 0x81};
    mesh::header head{.type = static_cast<frame_type>(below(types)),
                      .detail = details[below(details.size())],
                      .lane = some_number(),
                      .sequence = some_number(),
                      .number = some_number(),
                      .sig = some_signature()};
    if (below(3) == 2) aim_at_a_line(head, peer);
    if (head.type == frame_type::dial && below(8) < 7)
      head.number = ++dials_[static_cast<std::size_t>(peer)];
    const std::array payloads{std::string(some_size() % 512, 'x'),
                              core::encoder().put(std::uint64_t{some_size()}).bytes(),
                              mesh::encoded(error(errc::aborted)), some_vote()};
    std::string payload = payloads[below(payloads.size())];
    if (!running_.empty() && below(2) == 1) aim_at_a_transfer(head, payload, peer);
    if (peer == neighbour && head.is_loan()) shared_.lend(head.number);
    head.length = static_cast<std::uint32_t>(payload.size());
    return std::string(reinterpret_cast<const char*>(&head), sizeof head) + payload;
  }

  /// Makes it a frame that one of an operation's transfers could be waiting for.
  void aim_at_a_transfer(mesh::header& head, std::string& payload, int peer) {
    const operation& op =
        *std::next(running_.begin(), static_cast<std::ptrdiff_t>(below(running_.size())));
    if (op.home == nullptr || op.transfers.empty() || op.home->ranks->rank_of(peer) < 0) return;
    const mesh::transfer& t = below(2) == 0 ? op.transfers.front() : op.transfers.back();
    constexpr std::array types{frame_type::offer, frame_type::data, frame_type::grant,
                               frame_type::returned, frame_type::revoke};
    head.type = types[below(types.size())];
    head.lane = op.home->of(peer).name;
    head.sig = op.sig;
    head.number = t.head.number;
    if (head.type == frame_type::offer) {
      head.sequence = op.line != nullptr ? mesh::line::first_tag + op.line->key : op.sequence;
      head.number = ++offers_[static_cast<std::size_t>(peer)];
      payload = core::encoder().put(std::uint64_t{t.size}).bytes();
    } else if (head.type == frame_type::data) {
      payload.assign(std::min(max_payload, t.size - t.moved), 'x');
    }
  }

  /// Makes it a dial, or a frame for one of the peer's lines, which may be one that is not held.
  void aim_at_a_line(mesh::header& head, int peer) {
    constexpr std::array types{frame_type::dial,     frame_type::dial,  frame_type::note,
                               frame_type::hang_up,  frame_type::offer, frame_type::message,
                               frame_type::withdrawn};
    const mesh::topic about = some_topic();
    head.type = types[below(types.size())];
    head.sig.kind = op_kind::send;
    head.lane = below(2);
    std::uint64_t key = below(8);
    for (const call& c : calls_) {
      if (c.line == nullptr || c.line->peer != peer || below(2) == 1) continue;
      key = c.line->key;
      if (c.line->home != nullptr) head.lane = c.line->home->of(peer).name;
      break;
    }
    if (head.type == frame_type::dial) {
      const bool branches = below(3) == 0;
      head.detail = static_cast<std::uint8_t>(branches ? topic_kind::branch : about.kind);
      head.sequence = branches ? key : about.number;
    } else if (head.type > frame_type::dial) {
      head.number = key;
    } else {
      head.sequence = mesh::line::first_tag + key;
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

  void use(mesh::lane& l) {
    const std::size_t choice = below(11);
    if (choice == 0 && l.depth < mesh::lane::max_depth) {
      lanes_.push_back(&node_.open(l, {.number = below(2), .internal = below(4) == 3}));
    } else if (choice == 1) {
      node_.abort(l, error(errc::aborted));
    } else if (choice == 2 && !is_in_use(l)) {
      leave(l);
    } else if (choice == 3) {
      operation& op = running_.emplace_back();
      op.on = &l;
      op.formed = &node_.begin_shrink(op, l, true);
    } else if (choice == 8) {
      hold(calls_.emplace_back(), node_.dial(l, some_rank(l), some_topic()));
    } else if (choice > 8) {
      listen(calls_.emplace_back(), l);
    } else if (choice > 3) {
      begin_transfers(l);
    }
  }

  void listen(call& c, mesh::lane& l) {
    c.on = &l;
    c.ear.user = &c.user;
    c.ear.outlasts_peers = below(2) == 0;
    node_.listen(c.ear, l, below(2) == 0 ? mesh::any_peer : some_rank(l),
                 {below(2) == 0 ? topic_kind::bundle : topic_kind::object, below(2)});
    wake(c);
  }

  static void hold(call& c, mesh::line& w) {
    require(w.held && w.user == nullptr);
    require(w.home == nullptr || w.home->ranks->rank_of(w.peer) >= 0);
    c.on = nullptr;
    c.line = &w;
    w.user = &c.user;
  }

  void wake(call& c) {
    if (c.ear.answered != nullptr) hold(c, *std::exchange(c.ear.answered, nullptr));
    if (c.ear.failure) end(c);
  }

  void use(call& c) {
    const std::size_t choice = below(8);
    if (choice == 0) return end(c);
    if (c.line == nullptr) return;
    mesh::line& w = *c.line;
    if (choice == 1) {
      node_.tell(w, std::string(some_size() % (max_payload + 1), 'x'));
    } else if (choice == 2 && !w.notes.empty()) {
      require(std::string(w.first_note()).size() <= max_payload);
      node_.drop_note(w);
    } else if (choice == 3 && w.home != nullptr) {
      hold(calls_.emplace_back(), node_.dial_branch(w));
    } else if (choice == 4 && w.home != nullptr) {
      if (mesh::line* branch = node_.answer_branch(w)) hold(calls_.emplace_back(), *branch);
    } else if (choice > 4 && !w.ended) {
      begin_on_line(w);
    }
  }

  void begin_on_line(mesh::line& w) {
    operation& op = running_.emplace_back();
    op.on = w.home;
    op.line = &w;
    op.in.resize(some_size());
    const int rank = w.home->ranks->rank_of(w.peer);
    node_.begin_on_line(op, w, {.count = below(2), .kind = op_kind::send});
    below(2) == 0 ? node_.send(op, op.sending, rank, op.in)
                  : node_.receive(op, op.receiving, rank, op.in);
  }

  void end(call& c) {
    if (c.line != nullptr) {
      for (operation& op : running_) {
        if (op.line == c.line) node_.fail(op, error(errc::cancelled));
      }
      node_.hang_up(*c.line, below(2) == 0 ? error() : error(errc::cancelled));
    } else if (c.ear.answered != nullptr) {
      node_.hang_up(*c.ear.answered, {});
    } else {
      mesh::node::stop_listening(c.ear, *c.on);
    }
    calls_.remove_if([&c](const call& other) { return &other == &c; });
  }

  void begin_transfers(mesh::lane& l) {
    operation& op = running_.emplace_back();
    op.on = &l;
    op.in.resize(some_size());
    op.out.resize(some_size());
    const int rank = some_rank(l);
    const mesh::signature sig = some_signature();
    const bool collective = is_collective(sig.kind);
    const bool sends = below(2) == 0;
    if (collective) {
      node_.begin_collective(op, l, sig);
    } else {
      node_.begin_point_to_point(op, l, sig, rank, 0);
    }
    if (!op.failure && below(3) == 0) {
      const op_kind transfer = sends ? op_kind::send : op_kind::recv;
      op.args.emplace(collective ? sig.kind : transfer, op.in, op.out, rank, options());
      return order_.begin(op.entry.emplace(op, *op.args, pool_));
    }
    if (collective || sends) node_.send(op, op.sending, rank, op.in);
    if (collective || !sends) node_.receive(op, op.receiving, rank, op.out);
    node_.close_ring(op);
    node_.probe(op);
  }

  bool is_in_use(const mesh::lane& l) const {
    return std::ranges::find(running_, &l, &operation::on) != running_.end();
  }

  void leave(mesh::lane& l) {
    for (auto it = calls_.begin(); it != calls_.end();) {
      if (call& c = *it++; c.on == &l) end(c);
    }
    std::erase(lanes_, &l);
    node_.leave(l);
  }

  void finish_sweeps() {
    while (node_.is_behind()) node_.sweep();
  }

  void end_operations() {
    while (node_.has_ready()) {
      mesh::exchange& x = node_.take_ready();
      const auto c = std::ranges::find_if(calls_, [&x](const call& k) { return &k.user == &x; });
      if (c != calls_.end()) {
        wake(*c);
        continue;
      }
      auto& op = static_cast<operation&>(x);
      if (op.entry && op.home != nullptr) order_.advance(*op.entry);
      while (auto* agreed = order_.take_next()) {
        if (below(2) == 0) continue;  // It stays in the backend.
        if (&agreed->exchange != &op && below(2) == 0) {
          order_.vouch(*agreed);
          continue;
        }
        node_.untie(agreed->exchange);
        if (&agreed->exchange != &op) node_.make_ready(agreed->exchange);
      }
      if (!op.entry && op.collective() && op.transfers.empty() && op.checked()) node_.finish(op);
      if (op.home != nullptr) continue;
      if (op.formed != nullptr && op.failure) node_.put_away_shrink(*op.formed);
      if (op.formed != nullptr && !op.failure) lanes_.push_back(op.formed);
      running_.remove_if([&op](const operation& other) { return &other == &op; });
    }
  }

  FuzzedDataProvider& input_;
  test::shared_link shared_{input_};
  core::pool pool_;
  mesh::node node_{
      0, peers, {.bytes = 2048, .records = 24, .slice = below(2) == 0 ? 256 : 2}, pool_};
  backends::agreement order_{node_, below(2) == 0};
  std::vector<link::frame_reader> readers_;
  std::array<bool, peers> dropped_{};
  std::array<std::uint64_t, peers> dials_{};
  std::array<std::uint64_t, peers> offers_{};
  std::vector<mesh::lane*> lanes_{&node_.world()};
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
