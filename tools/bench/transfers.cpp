#include "transfers.hpp"

#include <algorithm>
#include <cstring>
#include <fstream>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <convene/convene.hpp>

#include "blocking.hpp"
#include "comparison.hpp"
#include "gpt2.hpp"
#include "harness.hpp"
#include "responsiveness.hpp"

namespace convene::bench {
namespace {

using namespace std::chrono_literals;

struct scale {
  std::size_t rounds;
  int model_width;
  int small_tensors;
  int messages;
};

constexpr scale full_scale{
    .rounds = 15, .model_width = 768, .small_tensors = 10'000, .messages = 2000};
constexpr scale quick_scale{.rounds = 1, .model_width = 6, .small_tensors = 100, .messages = 40};

/// The right value of an element, by its index in the whole bundle. The period is a prime.
float value_at(std::size_t index) { return static_cast<float>(index % 65'521); }

/// Sets the right elements on rank 0, and wrong ones on rank 1.
void fill_bundle(const bundle& data, int rank) {
  std::size_t index = 0;
  for (const tensor& t : data.tensors())
    for (float& element : t.as<float>()) element = rank == 0 ? value_at(index++) : -1;
}

std::size_t count_right(const bundle& data) {
  std::size_t index = 0;
  std::size_t right = 0;
  for (const tensor& t : data.tensors())
    for (const float element : t.as<float>()) right += element == value_at(index++) ? 1U : 0U;
  return right;
}

bundle gpt2_weights(int width) {
  bundle weights;
  for (const auto& [name, extents] : gpt2_shapes(width))
    weights.add(name, tensor(dtype::float32, extents));
  return weights;
}

bundle equal_tensors(int count, std::size_t bytes) {
  bundle data;
  for (int i = 0; i < count; ++i)
    data.add(fmt::format("tensor.{}", i), tensor(dtype::float32, bytes / sizeof(float)));
  return data;
}

/// One way to get rank 0's `data` to rank 1. Both ranks call `run`, which returns what they have.
struct method {
  bundle data;
  std::function<asio::awaitable<bundle>()> run;
  int messages = 1;  ///< What its time is divided by.
};

// A method outlives its runs, so these coroutines can use their captures.

method plain_sends(const communicator& world, const bundle& data) {
  return {data, [=]() -> asio::awaitable<bundle> {
            if (world.rank() == 0) {
              for (const tensor& t : data.tensors()) co_await world.send(t, 1);
            } else {
              for (const tensor& t : data.tensors()) co_await world.recv(t, 0);
            }
            co_return data;
          }};
}

method one_bundle(const communicator& world, const bundle& data, const intake& terms) {
  return {data, [=]() -> asio::awaitable<bundle> {
            if (world.rank() == 1) co_return co_await recv_bundle(world, 0, terms);
            co_await send_bundle(world, data, 1);
            co_return data;
          }};
}

/// A run of small messages, like `data`.
struct traffic {
  communicator world;
  bundle data;
  int messages;
  bool ping_pong;

  /// Each message carries a countdown, which ends at the right value of its first element.
  template <class Send, class Receive>
  method through(Send send, Receive receive) const {
    const auto run = [*this, send, receive]() -> asio::awaitable<bundle> {
      float& stamp = data.at(0).as<float>()[0];
      bundle last = data;
      const int rank = world.rank();
      for (int i = 0; i < messages; ++i) {
        const auto left = static_cast<float>(messages - 1 - i);
        if (rank == (ping_pong ? i % 2 : 0)) {
          stamp = left;
          if (left == 0) last = data;
          co_await send();
        } else {
          if constexpr (std::is_void_v<decltype(receive()(asio::use_future).get())>) {
            co_await receive();
          } else {
            last = co_await receive();
            // What goes back is what has come, wherever that was put.
            if (i == 0) std::memmove(&stamp, last.at(0).data(), data.size_bytes());
          }
          if (*static_cast<const float*>(last.tensors()[0].data()) != left)
            throw std::runtime_error("a message was wrong or out of order");
        }
      }
      co_return last;
    };
    return {data, run, messages};
  }

  method by_sends() const {
    const int peer = 1 - world.rank();
    const tensor_view view = data.at(0);
    return through([comm = world, view, peer] { return comm.send(view, peer); },
                   [comm = world, view, peer] { return comm.recv(view, peer); });
  }

  method by_channels(const channel_options& settings, const intake& terms) const {
    const int peer = 1 - world.rank();
    const channel out(world, 0, world.rank(), {peer}, settings);
    const channel in(world, 0, peer, {world.rank()}, settings);
    return through([out, value = data] { return out.write(value); },
                   [in, terms] { return in.read(terms); });
  }

  method by_bundles() const {
    const int peer = 1 - world.rank();
    return through([comm = world, value = data, peer] { return send_bundle(comm, value, peer); },
                   [comm = world, terms = intake::into(data), peer] {
                     return recv_bundle(comm, peer, terms);
                   });
  }
};

/// Both ranks take the same measurements, and end up with the same figures.
class transfer_figures {
 public:
  transfer_figures(communicator world, std::size_t rounds, bool json)
      : world_(std::move(world)), rounds_(rounds), json_(json) {}

  /// Measures peak memory. Call it before any other transfer has touched the links' buffers.
  asio::awaitable<void> weigh(const method& m) {
    fill_bundle(m.data, world_.rank());
    co_await world_.barrier();
    std::ofstream("/proc/self/clear_refs") << 5;  // Lowers the peak to the present level.
    const double before = peak_mebibytes();
    const bundle result = co_await m.run();
    memory_.at(static_cast<std::size_t>(world_.rank())) = peak_mebibytes() - before;
    co_await world_.all_reduce(memory_, memory_);
    check(m, result);
  }

  asio::awaitable<void> compare(std::string label, const method& m, const method& plain,
                                std::string_view target = {}) {
    const trial measured = [&] { return time(m); };
    const trial baseline = [&] { return time(plain); };
    const comparison result = co_await compare_in_turns(rounds_, measured, baseline);
    comparisons_.push_back(comparison_row(label, result, target, json_));
  }

  /// Runs `m` back to back, `times` for each round, next to a timer.
  asio::awaitable<void> feel(std::string label, const method& m, std::size_t times) {
    fill_bundle(m.data, world_.rank());
    co_await world_.barrier();
    bundle result;
    const auto repeat = [&]() -> asio::awaitable<void> {
      for (std::size_t i = 0; i < times * rounds_; ++i) result = co_await m.run();
    };
    const lateness own = co_await lateness_during(repeat(), 1ms);
    std::array late{own.p99_ms, own.worst_ms};
    co_await world_.all_reduce(late, late, {.op = reduce_op::max});
    check(m, result);
    const auto layout = fmt::runtime(json_ ? R"("{}": {{"p99_ms": {}, "worst_ms": {}}})"
                                           : "{:<44} {:>10.2f} {:>10.2f}");
    lateness_.push_back(fmt::format(layout, label, late[0], late[1]));
  }

  /// Prints the figures, and returns the exit status.
  asio::awaitable<int> finish() {
    const std::span wrong(&wrong_, 1);
    co_await world_.all_reduce(wrong, wrong);
    if (world_.rank() == 0) print();
    co_return wrong_ == 0 ? 0 : 1;
  }

 private:
  /// The seconds that `m` takes on the slower rank, and so until the receiver has everything.
  asio::awaitable<double> time(const method& m) {
    fill_bundle(m.data, world_.rank());
    co_await world_.barrier();
    const auto start = clock::now();
    const bundle result = co_await m.run();
    std::array seconds{seconds_since(start)};
    co_await world_.all_reduce(seconds, seconds, {.op = reduce_op::max});
    check(m, result);
    co_return seconds[0] / m.messages;
  }

  void check(const method& m, const bundle& result) {
    wrong_ += m.data.size_bytes() / sizeof(float) - count_right(result);
  }

  void print() const {
    if (json_) {
      fmt::print(
          R"({{"link": "{}", "wrong": {}, "comparisons": {{{}}}, "lateness": {{{}}}, "sender_memory_mib": {}, "receiver_memory_mib": {}}})"
          "\n",
          world_.transport(1), wrong_, fmt::join(comparisons_, ", "), fmt::join(lateness_, ", "),
          memory_[0], memory_[1]);
      return;
    }
    fmt::print(
        "Over {}, against plain sends, with {} wrong elements. A ratio is a time over the plain "
        "one:\n"
        "the median, the best and the worst of {} rounds. Small messages are timed one way.\n\n",
        world_.transport(1), wrong_, rounds_);
    fmt::print("{}\n{}\n\n", comparison_heading("Microseconds", "plain"),
               fmt::join(comparisons_, "\n"));
    fmt::print("{:<44} {:>10} {:>10}\n{}\n\n", "Milliseconds that a 1 ms timer was late", "p99",
               "worst", fmt::join(lateness_, "\n"));
    fmt::print(
        "The first transfer of the weights took {:.1f} MiB more on the sender, and {:.1f} MiB on "
        "the receiver (target: under 16).\n",
        memory_[0], memory_[1]);
  }

  communicator world_;
  std::size_t rounds_;
  bool json_;
  std::vector<std::string> comparisons_;
  std::vector<std::string> lateness_;
  std::array<double, 2> memory_{};
  std::uint64_t wrong_ = 0;
};

asio::awaitable<void> measure_weights(communicator world, int width, transfer_figures& figures) {
  const bundle weights = gpt2_weights(width);
  const method bundled = one_bundle(world, weights, intake::into(weights));
  co_await figures.weigh(bundled);

  const method plain = plain_sends(world, equal_tensors(1, weights.size_bytes()));
  const std::string label =
      fmt::format("{} weights of {:.0f} MB in all, into targets", weights.size(),
                  static_cast<double>(weights.size_bytes()) / 1e6);
  co_await figures.compare(label, bundled, plain, "1.11, which is 90% of the bandwidth");
  co_await figures.feel(label, bundled, 1);
}

asio::awaitable<void> measure_small_tensors(communicator world, int count,
                                            transfer_figures& figures) {
  const bundle data = equal_tensors(count, 1024);
  const method plain = plain_sends(world, data);
  for (const bool allocated : {false, true}) {
    const method bundled =
        one_bundle(world, data, allocated ? intake::allocated() : intake::into(data));
    const std::string label =
        fmt::format("{} tensors of 1 KiB, {}", count, allocated ? "allocated" : "into targets");
    co_await figures.compare(label, bundled, plain, "0.33 over TCP");
    co_await figures.feel(label, bundled, 10);
  }
}

asio::awaitable<void> measure_messages(const traffic& messages, transfer_figures& figures) {
  const std::string kind = fmt::format("{} of {} B, ", messages.ping_pong ? "ping-pong" : "stream",
                                       messages.data.size_bytes());
  const method plain = messages.by_sends();
  const intake targets = intake::into(messages.data);
  const method fixed = messages.by_channels({.static_shape = true}, targets);
  co_await figures.compare(kind + "static channel", fixed, plain, "2");
  const method allocating = messages.by_channels({.static_shape = true}, intake::allocated());
  co_await figures.compare(kind + "static, allocated", allocating, plain);
  const method varying = messages.by_channels({}, targets);
  co_await figures.compare(kind + "channel", varying, plain);
  const method bundled = messages.by_bundles();
  co_await figures.compare(kind + "send_bundle", bundled, plain);
}

asio::awaitable<int> measure_all_transfers(bool json, scale size) {
  const auto world =
      co_await connect(co_await asio::this_coro::executor, config::from_environment());
  if (world.size() != 2) throw std::invalid_argument("--transfers needs two ranks");
  transfer_figures figures(world, size.rounds, json);
  co_await measure_weights(world, size.model_width, figures);
  co_await measure_small_tensors(world, size.small_tensors, figures);
  for (const bool ping_pong : {true, false}) {
    for (const std::size_t bytes : {8U, 1024U}) {
      const traffic messages{world, equal_tensors(1, bytes), size.messages, ping_pong};
      co_await measure_messages(messages, figures);
    }
  }
  const int status = co_await figures.finish();
  co_await world.close();
  co_return status;
}

}  // namespace

int measure_transfers(bool json, bool quick) {
  asio::io_context io;
  const scale size = quick ? quick_scale : full_scale;
  return run_for_result(io,
                        asio::co_spawn(io, measure_all_transfers(json, size), asio::use_future));
}

}  // namespace convene::bench
