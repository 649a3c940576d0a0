#include "elastic/merger.hpp"

#include <asio/as_tuple.hpp>

#include "comm/internal_calls.hpp"
#include "comm/observing.hpp"
#include "core/codec.hpp"
#include "elastic/open_request.hpp"
#include "net/hmac.hpp"

namespace convene::elastic {
namespace {

using detail::op_kind;

// How long a rank that has voted waits for the outcome when it is cancelled or times out. The
// others may succeed from then on, and should not be left with a world that has lost this rank.
constexpr std::chrono::seconds time_for_outcome(1);

// The plan and each member's record are padded to these sizes, for the collectives.
constexpr std::size_t plan_bytes = 192;
constexpr std::size_t record_bytes = 192;

constexpr std::string_view lost_before_voting =
    "a rank of the new world was lost, or gave up, before it voted";

std::string padded(const core::encoder& fields, std::size_t size) {
  std::string bytes = fields.bytes();
  if (bytes.size() > size) core::raise(errc::limit_exceeded, "an address is too long");
  bytes.resize(size);
  return bytes;
}

/// Hides or reveals the new world's secret, since the old world's links may be in the clear.
std::string masked(std::string secret, const std::string& old_secret, std::uint64_t id) {
  const std::string mask = net::hmac(old_secret, core::encoder().put("mask").put(id).bytes());
  for (std::size_t i = 0; i < secret.size(); ++i)
    secret[i] = static_cast<char>(secret[i] ^ mask[i]);
  return secret;
}

std::string_view name_group(bool admits) noexcept {
  return admits ? "the admitting group" : "the joining group";
}

}  // namespace

merger::merger(const asio::any_io_executor& strand, communicator lane, detail::join_args given)
    : lane_(std::move(lane)),
      given_(std::move(given)),
      origin_(*detail::handle_of(lane_)->engine->settings.origin),
      tasks_(strand),
      records_came_(strand) {}

asio::awaitable<communicator> merger::run() {
  tasks_.spawn(watch_lane());
  tasks_.spawn(form());
  const error outcome = co_await tasks_.join();
  const error cause = outcome ? explain(outcome) : error();
  if (cause && given_.request) given_.request->refuse(cause);
  if (cause && other_)
    other_->connection.write(message_type::failed,
                             core::within(fmt::format("in {}", name_group(admits())), cause));
  other_.reset();
  wireup_.reset();
  communicator made = std::move(world_);
  if (!cause) co_return made;
  // Dropping the world is enough for the others' vote to end, but not for NCCL's setup.
  if (made && comm::sets_up_gpus(*detail::handle_of(made)->engine)) made.abort();
  throw exception(cause);
}

void merger::interrupt(const error& cause) {
  note_failure(cause);
  if (is_voting_) tasks_.spawn(give_up_later(cause));
}

/// Once this rank is voting, only the new world decides. A failure elsewhere then just explains a
/// `false`.
void merger::note_failure(const error& cause) {
  if (tasks_.ended()) return;
  if (!failure_) failure_ = cause;
  if (is_voting_) return;
  // Ending the tasks cancels this rank's collective, which the others must not take for the cause.
  detail::handle_of(lane_)->abort(explain(cause));
  tasks_.end(cause);
}

asio::awaitable<void> merger::give_up_later(error cause) {
  co_await core::sleep_for(time_for_outcome);
  tasks_.end(std::move(cause));
}

/// Returns the error for the old group. An `outcome` that is not `failure_` has arisen on this
/// rank, and any ranks that it names are the new world's.
error merger::explain(const error& outcome) const {
  if (failure_ == errc::timed_out && is_root() && !is_voting_) {
    std::string status;
    if (caller_ && !other_) status = caller_->status();
    if (other_ && failure_.ranks().empty())
      status = fmt::format("waiting for {}", name_group(!admits()));
    if (status.empty()) return failure_;
    return error(errc::timed_out, fmt::format("{}: {}", failure_.message(), status));
  }
  if (failure_) return failure_;
  if (outcome.ranks().empty()) {
    const bool is_this_ranks = wireup_ && outcome != errc::peer_lost;
    return is_this_ranks ? core::on_rank(lane_.rank(), outcome) : outcome;
  }
  const error renumbered = core::within("in the new world", outcome);
  std::vector<int> members;
  for (const int rank : outcome.ranks()) {
    const int member = rank - plan_.first_rank;
    if (member >= 0 && member < lane_.size()) members.push_back(member);
  }
  return error(renumbered.code(), std::string(renumbered.message()), std::move(members));
}

asio::awaitable<void> merger::report_calling() {
  using namespace std::chrono_literals;
  const core::logger log = comm::logger_of(settings_);
  for (auto waited = 0s, pause = 10s; true; pause = std::min(2 * pause, 60s)) {
    co_await core::sleep_for(pause);
    if (other_) co_return;
    waited += pause;
    log(log_level::warning, "still joining after {}: {}", core::name_duration(waited),
        caller_->status());
  }
}

asio::awaitable<void> merger::watch_lane() {
  const auto [stopped, cause] = co_await comm::initiate_internal<error>(
      lane_, {op_kind::failed, {}, {}, 0, {}}, asio::as_tuple(asio::deferred));
  note_failure(stopped ? core::cause_of(stopped) : cause);
}

asio::awaitable<void> merger::read_other_root() try {
  while (true) {
    message received = co_await other_->connection.read(config::max_size * record_bytes);
    if (received.type != message_type::records) co_return note_failure(error_in(received));
    // The other root cannot send the next records before it has had this one's.
    if (their_records_.size() == 2 ||
        received.body.size() != static_cast<std::size_t>(other_->group.size) * record_bytes) {
      net::raise_protocol_error();
    }
    their_records_.push_back(std::move(received.body));
    records_came_.notify();
  }
} catch (const std::system_error& e) {
  note_failure(core::failure(errc::peer_lost, "the root of {} was lost: {}", name_group(!admits()),
                             net::is_from_system(e) ? e.code().message() : e.what()));
}

asio::awaitable<void> merger::on_lane(detail::op_args args) {
  const auto [e] =
      co_await comm::initiate_internal(lane_, std::move(args), asio::as_tuple(asio::deferred));
  if (!e) co_return;
  note_failure(core::cause_of(e));
  throw exception(e);
}

asio::awaitable<void> merger::form() {
  settings_ = origin_.settings;
  if (!settings_.backend) settings_.backend = origin_.users_backend.lock();
  if (is_root()) co_await meet_other_root();
  co_await share_plan();
  settings_.rank = plan_.first_rank + lane_.rank();
  settings_.size = plan_.size;
  settings_.security = plan_.security;
  co_await link();
  co_await vote();
  tasks_.end();
}

std::optional<asio::ip::address> merger::own_address() const {
  if (settings_.network_interface.empty()) return origin_.address;
  return bootstrap::interface_address(settings_.network_interface,
                                      origin_.address && origin_.address->is_v6());
}

asio::awaitable<void> merger::meet_other_root() {
  const std::optional<asio::ip::address> address = own_address();
  const group_summary own{
      .size = lane_.size(),
      .epoch = lane_.epoch(),
      .security = std::min(settings_.security,
                           admits() ? given_.request->settings->security : given_.where.security),
      .terms = comm::terms_of(settings_),
      .address = address ? address->to_string() : "",
      .note = given_.note};
  if (admits()) {
    other_.emplace(given_.request->take());
    other_->connection.stream().move_to(strand());
    other_->connection.write(message_type::summary, encode(own));
  } else {
    caller_.emplace(given_.where, own);
    tasks_.spawn(report_calling());
    other_root found = co_await caller_->call();
    other_.emplace(std::move(found));
  }
  // Both roots find any fault here, so neither needs to hear of it from the other.
  const group_summary& theirs = other_->group;
  if (theirs.terms != own.terms) {
    core::raise(errc::mismatch, "this group has {}, but {} has {}", own.terms,
                name_group(!admits()), theirs.terms);
  }
  if (own.size + theirs.size > config::max_size) {
    core::raise(errc::limit_exceeded, "the groups have {} and {} ranks, but a world has at most {}",
                own.size, theirs.size, config::max_size);
  }
  plan_ = make_plan();
  plan_.security = std::min(own.security, theirs.security);
  tasks_.spawn(read_other_root());
  co_await other_->connection.flush();
}

/// A group on one host listens where the roots' connection meets that host. If that is loopback,
/// the other root is on the same host, and may know how the rest of its group reaches it.
merger::plan merger::make_plan() {
  const group_summary& theirs = other_->group;
  net::secure_stream& stream = other_->connection.stream();
  const asio::ip::address near = net::local_endpoint(stream.socket().native_handle()).address();
  return {
      .first_rank = admits() ? 0 : theirs.size,
      .size = lane_.size() + theirs.size,
      .epoch = std::max(lane_.epoch(), theirs.epoch) + 1,
      .security = {},
      .id = core::decoder(net::hmac(stream.key(), "world's id")).get<std::uint64_t>(),
      .secret = net::hmac(stream.key(), "world's secret"),
      .address = near.is_loopback() && !theirs.address.empty() ? theirs.address : near.to_string()};
}

asio::awaitable<void> merger::share_plan() {
  core::encoder out;
  out.put(plan_.first_rank).put(plan_.size).put(plan_.epoch).put(plan_.security).put(plan_.id);
  out.append(masked(plan_.secret, origin_.secret, plan_.id)).put(plan_.address);
  std::string bytes = padded(out, plan_bytes);
  co_await on_lane({op_kind::broadcast, {}, bytes, given_.root, {}});
  core::decoder in(bytes);
  plan_.first_rank = in.get<int>();
  plan_.size = in.get<int>();
  plan_.epoch = in.get<std::uint64_t>();
  plan_.security = in.get<security_kind>();
  plan_.id = in.get<std::uint64_t>();
  plan_.secret = masked(std::string(in.take(net::hmac_bytes)), origin_.secret, plan_.id);
  plan_.address = in.get_string();
  if (!in.ok() || plan_.size > config::max_size || plan_.first_rank < 0 ||
      plan_.first_rank > plan_.size - lane_.size()) {
    core::raise(errc::peer_lost, "the root sent a malformed message");
  }
}

/// An all-gather over both groups. Returns the records, with their padding, in the new order.
asio::awaitable<std::vector<std::string>> merger::exchange(std::string record) {
  std::string ours(static_cast<std::size_t>(lane_.size()) * record_bytes, '\0');
  co_await on_lane({op_kind::gather, record, ours, given_.root, {}});
  std::string all(static_cast<std::size_t>(plan_.size) * record_bytes, '\0');
  if (is_root()) {
    other_->connection.write(message_type::records, ours);
    co_await other_->connection.flush();
    while (their_records_.empty()) co_await records_came_.wait();
    all = admits() ? ours + their_records_.front() : their_records_.front() + ours;
    their_records_.erase(their_records_.begin());
  }
  co_await on_lane({op_kind::broadcast, {}, all, given_.root, {}});
  std::vector<std::string> records;
  for (std::size_t at = 0; at < all.size(); at += record_bytes)
    records.push_back(all.substr(at, record_bytes));
  co_return records;
}

asio::awaitable<void> merger::link() {
  const asio::ip::address address = own_address().value_or(asio::ip::make_address(plan_.address));
  link::wireup_settings how = comm::wireup_settings_of(settings_);
  how.is_paced = true;
  wireup_.emplace(tasks_, how, comm::logger_of(settings_));
  core::encoder own;
  own.put(wireup_->listen(address)).put(settings_.cuda_device.has_value());
  std::vector<std::string> records = co_await exchange(padded(own, record_bytes));

  comm::world_facts facts{
      .id = plan_.id, .epoch = plan_.epoch, .secret = plan_.secret, .tracing = origin_.tracing};
  std::vector<std::string> addresses;
  for (const std::string& record : records) {
    core::decoder in(record);
    addresses.emplace_back(in.get_string());
    if (in.get<std::uint8_t>() == 0)
      facts.without_gpu.push_back(static_cast<int>(addresses.size()) - 1);
  }
  const net::credentials credentials{plan_.secret, {}, plan_.id, false};
  link::connections links = co_await wireup_->link_all(std::move(addresses), credentials, address);
  co_await comm::load_gpu_libraries(settings_, facts);
  own.clear();
  own.put(static_cast<std::uint16_t>(comm::host_of(settings_.rank, links)));
  const std::shared_ptr<comm::engine> engine =
      comm::make_engine(lane_.get_executor(), settings_, facts, std::move(links));

  // This exchange also keeps each rank from voting until all have their engines.
  records = co_await exchange(padded(own, record_bytes));
  std::vector<int> hosts;
  hosts.reserve(records.size());
  for (const std::string& record : records)
    hosts.push_back(core::decoder(record).get<std::uint16_t>());
  engine->comms.set_hosts(std::move(hosts));
  // Opening the world begins NCCL's setup, which a rank that has failed must not take part in.
  if (tasks_.ended()) throw exception(error(errc::cancelled));
  world_ = detail::comm_handle::open_world(engine);
}

/// The outcome is an `agree` in the new world, which covers both groups. A rank that has failed
/// closes its links without voting, so the answer is then `false`.
asio::awaitable<void> merger::vote() {
  // The vote begins with NCCL's setup, which is better left to finish than aborted.
  is_voting_ = true;
  if (comm::sets_up_gpus(*detail::handle_of(world_)->engine)) {
    const auto [e] = co_await comm::initiate_internal(world_, {op_kind::barrier, {}, {}, 0, {}},
                                                      asio::as_tuple(asio::deferred));
    if (e == errc::aborted || e == errc::closed)
      throw exception(error(errc::peer_lost, std::string(lost_before_voting)));
    if (e) throw exception(core::within("setting up the GPUs", core::cause_of(e)));
  }
  // A rank that gives up fails the others' calls, although one of them may have the answer by then.
  error e(errc::cancelled);
  bool all_voted = false;
  while (e == errc::cancelled) {
    detail::op_args yes(op_kind::agree, {}, {}, 0, {});
    yes.flag = true;
    std::tie(e, all_voted) = co_await comm::initiate_internal<bool>(world_, std::move(yes),
                                                                    asio::as_tuple(asio::deferred));
  }
  if (e) core::raise(errc::peer_lost, "in the new world: {}", core::cause_of(e).message());
  if (!all_voted) throw exception(error(errc::peer_lost, std::string(lost_before_voting)));
}

}  // namespace convene::elastic
