#pragma once

#include <map>
#include <mutex>
#include <tuple>

#include <convene/barrier_backend.hpp>

#include "contract/scenario.hpp"

namespace convene::test {

/// Pairs operations by their order alone, as NCCL does: it gives the barrier backend a count in
/// place of each id. Ranks that were given different orders would mix up their data, or hang.
class ordered_backend final : public backend {
 public:
  explicit ordered_backend(const asio::any_io_executor& executor) : inner_(executor) {}

  std::string_view name() const override { return "ordered"; }
  bool supports(const arguments& args) const override { return inner_.supports(args); }
  void open(const group& joined) override { inner_.open(joined); }
  void close(const group& left) noexcept override { inner_.close(left); }

  void start(const operation& op) override {
    const bool sends = op.kind == operation_kind::send;
    const int from = sends ? op.rank : (op.kind == operation_kind::recv ? op.peer : -1);
    const int to = sends ? op.peer : (from >= 0 ? op.rank : -1);
    operation renamed = op;
    {
      const std::lock_guard lock(mutex_);
      const std::uint64_t count = ++counts_[{op.group, op.rank, from, to, sends}];
      renamed.id = count << 24U | static_cast<std::uint64_t>((from + 1) * 2048 + to + 1);
      names_[{op.id, op.rank, op.kind}] = renamed.id;
    }
    inner_.start(renamed);
  }

  void cancel(const operation& op) noexcept override {
    operation renamed = op;
    {
      const std::lock_guard lock(mutex_);
      renamed.id = names_[{op.id, op.rank, op.kind}];
    }
    inner_.cancel(renamed);
  }

 private:
  barrier_backend inner_;
  std::mutex mutex_;
  std::map<std::tuple<std::uint64_t, int, int, int, bool>, std::uint64_t> counts_;
  std::map<std::tuple<std::uint64_t, int, operation_kind>, std::uint64_t> names_;
};

}  // namespace convene::test
