// Data-parallel training: a small network learns to tell two spirals apart. Each rank computes the
// gradient on its share of the points, and an all-reduce adds them up. Rank 0 then trains alone,
// with the same code on a group of one, and compares the losses.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include <convene/convene.hpp>

namespace {

constexpr std::size_t hidden = 32;
constexpr int points = 480;
constexpr int steps = 600;
constexpr int report_every = 50;
constexpr double learning_rate = 0.25;
constexpr double momentum = 0.9;

// For each hidden unit: two input weights, a bias and an output weight.
constexpr std::size_t unit_size = 4;
using parameters = std::vector<double>;

struct point {
  double x;
  double y;
  double label;
};

point spiral_point(int index) {
  const double radius = 0.2 + 1.8 * index / points;
  const double label = index % 2;
  const double angle = 2.8 * radius + M_PI * label;
  return {radius * std::cos(angle), radius * std::sin(angle), label};
}

/// Adds the point's part of the mean gradient, and returns its part of the mean cross-entropy.
double backpropagate(const parameters& weights, const point& p, parameters& gradient) {
  std::array<double, hidden> activation{};
  double logit = 0;
  for (std::size_t unit = 0; unit < hidden; ++unit) {
    const double* w = &weights[unit * unit_size];
    activation[unit] = std::tanh(w[0] * p.x + w[1] * p.y + w[2]);
    logit += w[3] * activation[unit];
  }
  const double miss = (1 / (1 + std::exp(-logit)) - p.label) / points;
  for (std::size_t unit = 0; unit < hidden; ++unit) {
    double* g = &gradient[unit * unit_size];
    const double slope =
        miss * weights[unit * unit_size + 3] * (1 - activation[unit] * activation[unit]);
    g[0] += slope * p.x;
    g[1] += slope * p.y;
    g[2] += slope;
    g[3] += miss * activation[unit];
  }
  return (std::log1p(std::exp(logit)) - p.label * logit) / points;
}

/// Returns the loss at each step.
asio::awaitable<std::vector<double>> train(convene::communicator world) {
  parameters weights(hidden * unit_size);
  if (world.rank() == 0) {
    std::mt19937 random(1);  // NOLINT(cert-msc51-cpp, cert-msc32-c): the same run every time
    std::normal_distribution<double> normal(0, 0.7);
    for (double& w : weights) w = normal(random);
  }
  co_await world.broadcast(weights, 0);

  parameters velocity(weights.size());
  std::vector<double> losses(steps + 1);
  for (double& loss : losses) {
    parameters gradient(weights.size());
    for (int index = world.rank(); index < points; index += world.size()) {
      loss += backpropagate(weights, spiral_point(index), gradient);
    }
    // The loss travels while the gradient does.
    const std::span total(&loss, 1);
    const convene::pending<> summed = world.all_reduce(total, total, convene::eager);
    co_await world.all_reduce(gradient, gradient);
    co_await summed.wait();

    for (std::size_t i = 0; i < weights.size(); ++i) {
      velocity[i] = momentum * velocity[i] - learning_rate * gradient[i];
      weights[i] += velocity[i];
    }
  }
  co_return losses;
}

bool report(int ranks, const std::vector<double>& together, const std::vector<double>& alone) {
  std::printf("step   loss on %d ranks   loss on 1 rank\n", ranks);
  double worst = 0;
  for (std::size_t step = 0; step < together.size(); ++step) {
    worst = std::max(worst, std::abs(together[step] - alone[step]));
    if (step % report_every != 0) continue;
    const std::string bar(
        static_cast<std::size_t>(30 * std::min(together[step] / together[0], 1.0)), '#');
    std::printf("%4zu   %15.6f   %14.6f   %s\n", step, together[step], alone[step], bar.c_str());
  }
  const bool match = worst < 1e-9;
  std::printf("The losses %s: they differ by at most %.1e.\n", match ? "match" : "DO NOT match",
              worst);
  return match;
}

asio::awaitable<bool> rank_main() {
  const auto executor = co_await asio::this_coro::executor;
  const auto world = co_await convene::connect(executor, convene::config::from_environment());
  const std::vector<double> together = co_await train(world);
  co_await world.close();
  if (world.rank() != 0) co_return true;

  const convene::communicator solo = convene::local_world(executor, 1).front();
  const std::vector<double> alone = co_await train(solo);
  co_return report(world.size(), together, alone);
}

}  // namespace

int main() try {
  asio::io_context io;
  auto matched = asio::co_spawn(io, rank_main(), asio::use_future);
  io.run();
  return matched.get() ? 0 : 1;
} catch (const std::exception& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
