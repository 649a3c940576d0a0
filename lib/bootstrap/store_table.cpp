#include "bootstrap/store_table.hpp"

#include <algorithm>
#include <charconv>

#include "core/codec.hpp"

namespace convene::bootstrap {
namespace {

constexpr std::uint8_t wait_ended = 0;
constexpr std::uint8_t wait_cancelled = 1;

std::size_t cost(std::string_view key, std::string_view value) noexcept {
  return key.size() + value.size() + 128;
}

}  // namespace

std::string_view store_table::value_of(const std::string& key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? std::string_view() : found->second;
}

std::optional<std::int64_t> store_table::number_of(const std::string& key) const {
  if (!values_.contains(key)) return 0;
  const std::string_view text = value_of(key);
  std::int64_t number = 0;
  const auto [end, failed] = std::from_chars(text.begin(), text.end(), number);
  if (failed != std::errc() || end != text.end()) return std::nullopt;
  return number;
}

std::optional<std::int64_t> store_table::add(const std::string& key, std::int64_t amount) {
  const auto before = number_of(key);
  std::int64_t total = 0;
  if (!before || __builtin_add_overflow(*before, amount, &total) ||
      !set(key, std::to_string(total)))
    return std::nullopt;
  return total;
}

bool store_table::set(const std::string& key, std::string_view value) {
  if (value.size() > max_value_bytes || used_ + cost(key, value) > capacity) return false;
  erase(key);
  values_.emplace(key, value);
  used_ += cost(key, value);
  announce(key);
  return true;
}

bool store_table::erase(const std::string& key) {
  const auto entry = values_.extract(key);
  if (entry) used_ -= cost(key, entry.mapped());
  return !entry.empty();
}

bool store_table::push(const std::string& key, const std::string& value) {
  if (used_ + cost(key, value) > capacity) return false;
  queues_[key].push_back(value);
  used_ += cost(key, value);
  announce(key);
  return true;
}

std::int64_t store_table::queue_length(const std::string& key) const {
  return queues_.contains(key) ? std::ssize(queues_.at(key)) : 0;
}

void store_table::pop(const std::string& key) {
  std::deque<std::string>& queue = queues_.at(key);
  used_ -= cost(key, queue.front());
  queue.pop_front();
  if (queue.empty()) queues_.erase(key);
}

void store_table::announce(const std::string& key) {
  for (store_session* s : sessions_) s->on_change(key);
}

store_session::store_session(std::shared_ptr<store_table> table,
                             std::function<void(std::string_view)> reply, std::string own_address)
    : table_(std::move(table)), reply_(std::move(reply)), own_address_(std::move(own_address)) {
  table_->subscribe(*this);
}

template <class T>
void store_session::send_reply(const T& value) {
  reply_(core::encoder().put(value).bytes());
}

bool store_session::execute(const store_request& request) {
  const std::vector<std::string>& args = request.strings;
  switch (request.what) {
    case query::validate:
      return false;
    case query::set:
    case query::multi_set:
      for (std::size_t i = 0; i < args.size(); i += 2) {
        if (!table_->set(args[i], args[i + 1])) return false;
      }
      return true;
    case query::compare_set:
      return compare_set(args[0], args[1], args[2]);
    case query::get:
    case query::multi_get:
      return get(args);
    case query::add:
      return add(args[0], request.number);
    case query::barrier:
      return arrive(args[0], request.number);
    case query::append:
      return table_->set(args[0], std::string(table_->value_of(args[0])) + args[1]);
    case query::queue_push:
      return table_->push(args[0], args[1]);
    case query::check:
      check(args);
      break;
    case query::wait:
      wait(args);
      break;
    case query::cancel_wait:
      awaited_.clear();
      send_reply(wait_cancelled);
      break;
    case query::count_keys:
      send_reply(std::ssize(table_->values()));
      break;
    case query::delete_key:
      send_reply(std::int64_t{table_->erase(args[0]) ? 1 : 0});
      break;
    case query::ping:
      send_reply(static_cast<std::uint32_t>(request.number));
      break;
    case query::queue_pop:
      pop(args[0]);
      break;
    case query::queue_length:
      send_reply(table_->queue_length(args[0]));
      break;
    case query::list_keys:
      list_keys();
      break;
  }
  return true;
}

bool store_session::add(const std::string& key, std::int64_t amount) {
  const auto total = table_->add(key, amount);
  if (total) send_reply(*total);
  return total.has_value();
}

bool store_session::arrive(const std::string& key, std::int64_t parties) {
  awaited_ = {key};
  parties_ = parties;
  return table_->add(key, 1).has_value();
}

bool store_session::compare_set(const std::string& key, const std::string& expected,
                                const std::string& desired) {
  if (table_->value_of(key) == expected && !table_->set(key, desired)) return false;
  send_reply(table_->values().contains(key) ? table_->value_of(key) : expected);
  return true;
}

bool store_session::get(const std::vector<std::string>& keys) {
  std::size_t bytes = 0;
  for (const std::string& key : keys) bytes += table_->value_of(key).size();
  if (bytes > max_request_bytes) return false;
  for (const std::string& key : keys)
    send_reply(key == address_key ? std::string_view(own_address_) : table_->value_of(key));
  return true;
}

void store_session::check(const std::vector<std::string>& keys) {
  if (keys.size() == 1 && keys[0] == probe_key) return send_reply(store_kind::open);
  const bool all =
      std::ranges::all_of(keys, [&](const auto& key) { return table_->contains(key); });
  send_reply(static_cast<std::uint8_t>(all ? 0 : 1));
}

void store_session::wait(const std::vector<std::string>& keys) {
  awaited_.clear();
  parties_.reset();
  for (const std::string& key : keys) {
    if (!table_->contains(key)) awaited_.insert(key);
  }
  if (awaited_.empty()) send_reply(wait_ended);
}

void store_session::on_change(const std::string& key) {
  if (!awaited_.contains(key) || (parties_ && table_->number_of(key) < parties_)) return;
  awaited_.erase(key);
  if (awaited_.empty()) send_reply(wait_ended);
}

void store_session::pop(const std::string& key) {
  const std::int64_t length = table_->queue_length(key);
  send_reply(length);
  if (length == 0) return;
  send_reply(table_->front(key));
  table_->pop(key);
}

void store_session::list_keys() {
  send_reply(std::ssize(table_->values()));
  for (const auto& entry : table_->values()) send_reply(entry.first);
}

}  // namespace convene::bootstrap
