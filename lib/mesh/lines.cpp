// The node's lines: dialling, answering, notes, and hanging up.

#include <algorithm>
#include <bit>

#include "core/failure.hpp"
#include "mesh/node.hpp"

namespace convene::mesh {
namespace {

switchboard* find_board(lane& l, const topic& subject, int peer) noexcept {
  const auto found = l.boards.find({subject, peer});
  return found == l.boards.end() ? nullptr : &found->second;
}

void tidy_board(lane& l, const topic& subject, int peer) noexcept {
  const auto found = l.boards.find({subject, peer});
  if (found != l.boards.end() && found->second.empty()) l.boards.erase(found);
}

void leave_boards(line& w) noexcept {
  unlink<in_queue>(w);
  unlink<in_any_peers>(w);
  if (w.home == nullptr || w.home->boards.empty()) return;
  tidy_board(*w.home, w.subject, w.peer);
  tidy_board(*w.home, w.subject, any_peer);
}

listener* first_listener(lane& l, const topic& subject, int peer) noexcept {
  listener* first = nullptr;
  for (const int from : {peer, any_peer}) {
    switchboard* board = find_board(l, subject, from);
    if (board == nullptr || board->listeners.empty()) continue;
    if (first == nullptr || board->listeners.front().order < first->order)
      first = &board->listeners.front();
  }
  return first;
}

/// The oldest line of a mutual topic that only one end has dialled, if that end is `ours`.
line* half_open(lane& l, const topic& subject, int peer, bool ours) noexcept {
  switchboard* board = subject.is_mutual() ? find_board(l, subject, peer) : nullptr;
  if (board == nullptr || board->lines.empty()) return nullptr;
  return (board->lines.front().key == 0) == ours ? &board->lines.front() : nullptr;
}

}  // namespace

line& node::make_line(lane& l, int peer, const topic& subject) {
  line& w = pool_.make<line>();
  lines_.push_back(w);
  l.lines.push_back(w);
  w.home = &l;
  w.peer = peer;
  w.subject = subject;
  return w;
}

void node::learn_key(line& w, std::uint64_t key) {
  w.key = key;
  of(w.peer).lines.emplace(key, &w);
}

line* node::find_line(int peer, std::uint64_t key) noexcept {
  const auto found = of(peer).lines.find(key);
  return found == of(peer).lines.end() ? nullptr : found->second;
}

line& node::dial(lane& l, int rank, const topic& subject) {
  const int peer = l.ranks->peer_of(rank);
  line* const met = half_open(l, subject, peer, false);
  line& w = met != nullptr ? *met : make_line(l, peer, subject);
  const std::uint64_t ticket = of(peer).last_dial + 1;
  w.address = 2 * ticket;
  hold(w);
  if (l.broken || l.left) {
    detach(w, l.why_unusable());
  } else if (!is_absent(l, peer)) {
    of(peer).last_dial = ticket;  // Only now, since the peer allows no gap.
    if (!subject.is_mutual()) learn_key(w, w.address + 1);
    if (w.key == 0) l.boards[{subject, peer}].lines.push_back(w);
    const header head{.type = frame_type::dial,
                      .detail = static_cast<std::uint8_t>(subject.kind),
                      .lane = l.name,
                      .sequence = subject.number,
                      .number = ticket};
    if (peer != rank_) {
      notify(peer, head);
    } else {
      // A listener for any peer fails once the other ranks have gone, so a dial from this rank
      // must not be in transit then.
      received(peer, std::bit_cast<link::frame_head>(head), nullptr);
    }
  }
  return w;
}

line& node::dial_branch(line& trunk) {
  lane& l = *trunk.home;
  line& w = dial(l, l.ranks->rank_of(trunk.peer), {topic_kind::branch, trunk.address});
  trunk.branches.push_back(w);
  if (trunk.ended) cut(w, trunk.ended);
  return w;
}

line* node::answer_branch(line& trunk) {
  const auto w = std::ranges::find(trunk.branches, false, &line::held);
  if (w == trunk.branches.end()) return nullptr;
  hold(*w);
  return &*w;
}

void node::hold(line& w) {
  leave_boards(w);
  w.held = true;
  w.kept = {};
  if (!w.ended && is_absent(*w.home, w.peer)) w.ended = absence(*w.home, w.peer);
}

void node::listen(listener& ear, lane& l, int rank, const topic& subject) {
  ear.subject = subject;
  ear.peer = rank == any_peer ? any_peer : l.ranks->peer_of(rank);
  // A broken lane's sweep may have dropped the older lines already.
  if (switchboard* board = l.broken ? nullptr : find_board(l, subject, ear.peer);
      board != nullptr && !(board->lines.empty() && board->any_lines.empty())) {
    ear.answered = ear.peer == any_peer ? &board->any_lines.front() : &board->lines.front();
    return hold(*ear.answered);
  }
  ear.failure = why_silent(ear, l);
  if (ear.failure) return;
  ear.order = ++last_listener_;
  l.boards[{subject, ear.peer}].listeners.push_back(ear);
}

/// Why nobody can call the listener any more, if that is so.
error node::why_silent(const listener& ear, const lane& l) const {
  if (l.broken) return l.broken;
  if (ear.peer != any_peer) return is_absent(l, ear.peer) ? absence(l, ear.peer) : error();
  int last = any_peer;
  for (const int peer : l.ranks->peers()) {
    if (peer == rank_) continue;
    if (ear.outlasts_peers || !is_absent(l, peer)) return {};
    if (last == any_peer || !l.of(peer).left) last = peer;
  }
  return last == any_peer ? error() : absence(l, last);
}

void node::stop_listening(listener& ear, lane& l) noexcept {
  unlink<in_queue>(ear);
  tidy_board(l, ear.subject, ear.peer);
}

void node::tell(line& w, std::string_view note, std::uint64_t label) {
  if (w.ended) return;
  traffic_.count_sent(note.size());
  notify(w.peer, {.type = frame_type::note, .sequence = label, .number = w.address}, note);
}

void node::tell_within_budget(line& w, std::string_view note, std::uint64_t label) {
  of(w.peer).credit -= charge_for(note.size());
  traffic_.count_sent(note.size());
  notify(w.peer, {.type = frame_type::note, .detail = 1, .sequence = label, .number = w.address},
         note);
}

void node::drop_note(line& w) {
  free_budget(w.peer, w.notes.front().head);
  release(w.notes.front());
}

void node::watch_flush(line& w, flush_watch& watch) noexcept {
  watch.on = &w;
  watch.mark = of(w.peer).out.notices_queued();
  watch.flushed = is_flushed(w);
  if (watch.flushed || w.ended) return;
  of(w.peer).flush_watches.push_back(watch);
  w.watches.push_back(watch);
}

void node::end_flush_watches(peer_state& p) noexcept {
  while (!p.flush_watches.empty() && p.flush_watches.front().mark <= p.out.notices_gone()) {
    p.flush_watches.front().flushed = true;
    make_ready(*p.flush_watches.front().user);
    unlink<in_owner>(p.flush_watches.front());
    p.flush_watches.pop_front();
  }
}

/// Of a line that has just ended.
void node::wake_users(line& w) noexcept {
  if (w.user != nullptr) make_ready(*w.user);
  for (; !w.watches.empty(); w.watches.pop_front()) {
    unlink<in_queue>(w.watches.front());
    make_ready(*w.watches.front().user);
  }
}

void node::acknowledge(line& w, std::uint64_t batch) {
  if (w.ended) return;
  if (w.owed++ == 0) in_debt_.push_back(w);
  if (w.owed >= batch) send_receipt(w);
}

void node::send_receipt(line& w) {
  unlink<in_debt>(w);
  notify(w.peer,
         {.type = frame_type::receipt, .sequence = std::exchange(w.owed, 0), .number = w.address});
}

void node::send_receipts() {
  while (!in_debt_.empty()) send_receipt(in_debt_.front());
}

void node::hang_up(line& w, const error& cause) {
  lane* const home = w.home;
  const int peer = w.peer;
  // The peer forgets those that it has not answered, without a word.
  static const error orderly(errc::closed, "the line that it branches from has been hung up");
  for (line& branch : w.branches) cut(branch, cause ? cause : orderly);
  if (home == nullptr || w.hung_up || is_absent(*home, peer)) return destroy(w);
  notify(peer, {.type = frame_type::hang_up, .number = w.address}, cause ? encoded(cause) : "");
  if (w.key == 0) {
    w.held = false;  // It stays, for the peer's dial to meet.
    w.user = nullptr;
    w.branches.clear();
    w.kept = record(of(rank_).records, 2);
  } else {
    destroy(w);
  }
  bound_notices(*home, peer);
}

void node::cut(line& w, const error& cause) {
  if (w.ended) return;
  w.ended = cause;
  wake_users(w);
  for (line& branch : w.branches) cut(branch, cause);
}

/// For a lane that has broken, that this rank has left, or whose peer has gone or left.
void node::check_line(line& w) {
  const lane& l = *w.home;
  if (l.broken || l.left) return forget_line(w);
  if (!is_absent(l, w.peer)) return;
  if (const bool only_waits_to_meet = !w.held && w.key == 0; only_waits_to_meet) return destroy(w);
  if (!w.ended) cut(w, absence(l, w.peer));
}

/// Fails one listener whom nobody can call any more, or else goes on to the next board.
void node::fail_next_listener(lane& l) {
  auto board = l.boards.lower_bound(*l.next_board);
  if (board != l.boards.end()) {
    for (listener& ear : board->second.listeners) {
      ear.failure = why_silent(ear, l);
      if (ear.failure) {
        make_ready(*ear.user);
        return stop_listening(ear, l);
      }
      if (ear.peer != any_peer) break;  // The others wait for the same peer.
    }
    ++board;
  }
  l.next_board = board != l.boards.end() ? std::optional(board->first) : std::nullopt;
}

void node::forget_line(line& w) { w.held ? detach(w, w.home->why_unusable()) : destroy(w); }

void node::detach(line& w, const error& cause) {
  w.finished = w.finished && w.notes.empty() && w.messages.arrived.empty();
  if (!w.finished) w.ended = cause;
  wake_users(w);
  leave_boards(w);
  unlink<in_owner>(w);
  unlink<in_debt>(w);
  of(w.peer).lines.erase(std::exchange(w.key, 0));
  discard_all(w.notes);
  discard_all(w.messages.arrived);
  w.home = nullptr;
}

void node::destroy(line& w) {
  for (auto it = w.branches.begin(); it != w.branches.end();) {
    if (line& branch = *it++; !branch.held) destroy(branch);
  }
  w.user = nullptr;
  detach(w, {});
  pool_.destroy(w);
}

bool node::on_dial(int peer, const header& head) {
  const topic subject{static_cast<topic_kind>(head.detail), head.sequence};
  peer_state& p = of(peer);
  if (subject.kind > topic_kind::channel_down || head.number != p.last_call + 1) return false;
  const std::uint64_t key = 2 * ++p.last_call;
  lane* const home = named_by(peer, head.lane);
  if (home == nullptr || home->left || home->broken) return head.lane <= p.last_name;

  if (line* met = half_open(*home, subject, peer, true)) {
    leave_boards(*met);
    met->held ? learn_key(*met, key) : destroy(*met);
    return true;
  }
  line* const trunk = find_line(peer, subject.number);
  // The caller learns of a trunk's end, and ends its branches itself.
  if (subject.kind == topic_kind::branch && (trunk == nullptr || trunk->home != home)) return true;

  line& w = make_line(*home, peer, subject);
  learn_key(w, key);
  w.address = key + 1;
  w.kept = record(p.records, 2);
  if (subject.kind == topic_kind::branch) {
    trunk->branches.push_back(w);
  } else if (listener* ear = first_listener(*home, subject, peer)) {
    stop_listening(*ear, *home);
    ear->answered = &w;
    hold(w);
    make_ready(*ear->user);
  } else {
    home->boards[{subject, peer}].lines.push_back(w);
    if (!subject.is_mutual()) home->boards[{subject, any_peer}].any_lines.push_back(w);
  }
  return true;
}

void node::on_note(const incoming& frame) {
  line* const w = find_line(frame.peer, frame.head.number);
  if (w == nullptr || w->ended) return free_budget(frame.peer, frame.head);
  traffic_.bytes_received.add(frame.size);
  park(w->notes, frame);
  if (w->user != nullptr) make_ready(*w->user);
}

void node::on_receipt(int peer, const header& head) noexcept {
  line* const w = find_line(peer, head.number);
  if (w == nullptr) return;
  w->receipts += head.sequence;
  if (w->user != nullptr) make_ready(*w->user);
}

void node::on_hang_up(int peer, const header& head, const error& cause) {
  line* const w = find_line(peer, head.number);
  if (w == nullptr || w->ended) return;
  if (!w->held && w->subject.kind == topic_kind::object) return destroy(*w);
  if (!w->held) w->kept = record(of(peer).records, 1 + record::weight_with(cause));
  w->hung_up = true;
  w->finished = !cause;
  if (cause) discard_all(w->messages.arrived);
  static const error orderly(errc::closed, "the other end has hung up");
  cut(*w, cause ? cause : orderly);
}

}  // namespace convene::mesh
