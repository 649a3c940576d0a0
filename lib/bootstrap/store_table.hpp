#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "bootstrap/store_protocol.hpp"

namespace convene::bootstrap {

class store_session;

/// The keys, values and queues behind a store server. It does no I/O. A change fails, returning
/// false or nothing, if the table would exceed its `capacity`.
class store_table {
 public:
  /// The most bytes that the table holds, with keys and bookkeeping.
  static constexpr std::size_t capacity = std::size_t{256} << 20;

  /// A subscribed session gets an `on_change` for every `set`, `add` and `push`.
  void subscribe(store_session& session) { sessions_.insert(&session); }
  void unsubscribe(store_session& session) noexcept { sessions_.erase(&session); }

  /// Whether `key` has a value or a queue.
  bool contains(const std::string& key) const {
    return values_.contains(key) || queues_.contains(key);
  }

  const std::map<std::string, std::string>& values() const noexcept { return values_; }
  std::string_view value_of(const std::string& key) const;
  /// Returns 0 if the key is absent, and nothing if its value is not a number.
  std::optional<std::int64_t> number_of(const std::string& key) const;
  /// Returns the new total. It also fails if the value is not a number, or would overflow.
  std::optional<std::int64_t> add(const std::string& key, std::int64_t amount);
  bool set(const std::string& key, std::string_view value);
  /// Returns whether the key had a value.
  bool erase(const std::string& key);

  bool push(const std::string& key, const std::string& value);
  std::int64_t queue_length(const std::string& key) const;
  /// For `front` and `pop`, the queue must not be empty.
  const std::string& front(const std::string& key) const { return queues_.at(key).front(); }
  void pop(const std::string& key);

 private:
  void announce(const std::string& key);

  std::map<std::string, std::string> values_;
  std::map<std::string, std::deque<std::string>> queues_;  // A queue is erased once it is empty.
  std::set<store_session*> sessions_;
  std::size_t used_ = 0;
};

/// Executes one connection's requests, after its `validation`, on the table that all share.
class store_session {
 public:
  /// `reply` takes the bytes for the client. Another session's `execute` may also call it, by
  /// ending this session's `wait`. `own_address` is the value of `address_key`.
  store_session(std::shared_ptr<store_table> table, std::function<void(std::string_view)> reply,
                std::string own_address = {});
  store_session(const store_session&) = delete;
  store_session& operator=(const store_session&) = delete;
  ~store_session() { table_->unsubscribe(*this); }

  /// Returns false if the connection must be closed.
  bool execute(const store_request& request);

  /// Called by the table when any session has set `key`, or pushed to it.
  void on_change(const std::string& key);

 private:
  bool add(const std::string& key, std::int64_t amount);
  bool arrive(const std::string& key, std::int64_t parties);
  bool compare_set(const std::string& key, const std::string& expected, const std::string& desired);
  bool get(const std::vector<std::string>& keys);
  void check(const std::vector<std::string>& keys);
  void wait(const std::vector<std::string>& keys);
  void pop(const std::string& key);
  void list_keys();

  template <class T>
  void send_reply(const T& value);

  std::shared_ptr<store_table> table_;
  std::function<void(std::string_view)> reply_;
  std::string own_address_;
  std::set<std::string> awaited_;        // The keys that a `wait` or a `barrier` still needs.
  std::optional<std::int64_t> parties_;  // At a barrier: what the awaited key must count up to.
};

}  // namespace convene::bootstrap
