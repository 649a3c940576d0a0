#pragma once

#include <unistd.h>

#include <csignal>
#include <vector>

#include <convene/backend.hpp>

namespace convene::test {

/// A backend in which a broadcast kills its root's process, and never finishes on the other ranks.
/// It moves no data, so it supports only operations with no elements. Ranks must be processes.
class stalling_backend final : public backend {
 public:
  explicit stalling_backend(bool by_id) : by_id_(by_id) {}

  std::string_view name() const override { return "stalling"; }
  bool supports(const arguments& args) const override {
    return args.in.empty() && args.out.empty();
  }
  bool matches_by_id() const override { return by_id_; }

  void start(const operation& op) override {
    if (op.kind != operation_kind::broadcast) return op.finish();
    if (op.rank == op.peer) kill(getpid(), SIGKILL);
    stalled_.push_back(op);
  }

  void cancel(const operation& op) noexcept override { op.finish(); }

 private:
  bool by_id_;
  std::vector<operation> stalled_;
};

}  // namespace convene::test
