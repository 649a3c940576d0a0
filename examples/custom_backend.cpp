// A backend for ranks that are threads of one process: it sends, receives and broadcasts with one
// copy and no staging. The library does the matching, the checks and the timeouts.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

#include <convene/convene.hpp>

using kind = convene::operation_kind;

class copying_backend final : public convene::backend {
 public:
  std::string_view name() const override { return "copying"; }
  bool matches_by_id() const override { return true; }

  bool supports(const arguments& args) const override {
    const bool moves = args.kind == kind::send || args.kind == kind::recv;
    // One copy must be too short to stall the loop.
    const bool small = args.in.size_bytes() + args.out.size_bytes() <= 64 << 10;
    return (moves || args.kind == kind::broadcast) && small && args.in.device().is_host();
  }

  /// The last part to come copies for all. They are known to agree in size and dtype.
  void start(const operation& op) override {
    const std::lock_guard lock(mutex_);
    std::vector<operation>& parts = waiting_[{op.group, op.id}];
    parts.push_back(op);
    if (std::ssize(parts) < (op.kind == kind::broadcast ? op.size : 2)) return;
    const auto source = std::ranges::find_if(parts, [](const auto& p) { return !p.in.empty(); });
    for (const operation& part : parts) {
      if (!part.out.empty()) std::memcpy(part.out.data(), source->in.data(), part.out.size_bytes());
    }
    for (const operation& part : parts) part.finish();
    waiting_.erase({op.group, op.id});
  }

  void cancel(const operation& op) noexcept override {
    const std::lock_guard lock(mutex_);
    if (const auto parts = waiting_.find({op.group, op.id}); parts != waiting_.end()) {
      std::erase_if(parts->second, [&](auto& p) { return p.rank == op.rank && p.kind == op.kind; });
      if (parts->second.empty()) waiting_.erase(parts);
    }
    op.finish();
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::vector<operation>> waiting_;
};

asio::awaitable<void> rank_main(convene::communicator world) {
  std::vector<int> data(3, world.rank() == 0 ? 42 : 0);
  co_await world.broadcast(data, 0);
  if (world.rank() == 1) co_await world.send(data, 2);
  if (world.rank() == 2) {
    std::vector<int> got(3);
    co_await world.recv(got, 1);
    std::printf("rank 2 got %d by %s\n", got[2], world.transport(1).c_str());
  }
  const auto [e] = co_await world.all_reduce(data, data, asio::as_tuple);
  if (world.rank() == 2) std::printf("%s\n", std::string(e.message()).c_str());
}

int main() try {
  asio::thread_pool threads(3);
  convene::config settings;
  settings.backend = std::make_shared<copying_backend>();
  std::vector<std::future<void>> ranks;
  for (const auto& world : convene::local_world(threads.get_executor(), 3, settings))
    ranks.push_back(asio::co_spawn(threads, rank_main(world), asio::use_future));
  for (auto& rank : ranks) rank.get();
  threads.join();
} catch (const std::exception& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
