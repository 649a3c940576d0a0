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

/// The keys and values behind a store server. It does no I/O.
class store_table {
 public:
  /// Serves one connection's requests, after its `validation`.
  class session {
   public:
    /// `reply` takes the bytes for the client. Another session's `execute` may also call it, by
    /// ending this session's `wait`. `own_address` is the value of `address_key`.
    session(std::shared_ptr<store_table> shared, std::function<void(std::string_view)> reply,
            std::string own_address = {});
    session(const session&) = delete;
    session& operator=(const session&) = delete;
    ~session();

    /// Returns false if the connection must be closed.
    bool execute(const store_request& request);

    /// Called by the table when any session has set `key`, or pushed to it.
    void on_change(const std::string& key);

   private:
    bool add(const std::string& key, std::int64_t amount);
    bool arrive(const std::string& key, std::int64_t parties);
    bool compare_set(const std::string& key, const std::string& expected,
                     const std::string& desired);
    bool get(const std::vector<std::string>& keys);
    void check(const std::vector<std::string>& keys);
    void wait(const std::vector<std::string>& keys);
    void pop(const std::string& key);
    void list_keys();

    template <class T>
    void send_reply(const T& value);

    std::shared_ptr<store_table> store_;
    std::function<void(std::string_view)> reply_;
    std::string own_address_;
    std::set<std::string> awaited_;        // The keys that a `wait` or a `barrier` still needs.
    std::optional<std::int64_t> parties_;  // At a barrier: what the awaited key must count up to.
  };

  /// The most bytes that the table holds, with keys and bookkeeping.
  static constexpr std::size_t capacity = std::size_t{256} << 20;

 private:
  bool contains(const std::string& key) const {
    return values_.contains(key) || queues_.contains(key);
  }
  std::string_view value_of(const std::string& key) const;
  /// Returns 0 if the key is absent, and nothing if its value is not a number.
  std::optional<std::int64_t> number_of(const std::string& key) const;
  std::optional<std::int64_t> add(const std::string& key, std::int64_t amount);
  bool set(const std::string& key, std::string_view value);
  bool erase(const std::string& key);
  bool push(const std::string& key, const std::string& value);
  void announce(const std::string& key);

  std::map<std::string, std::string> values_;
  std::map<std::string, std::deque<std::string>> queues_;  // A queue is erased once it is empty.
  std::set<session*> sessions_;
  std::size_t used_ = 0;
};

}  // namespace convene::bootstrap
