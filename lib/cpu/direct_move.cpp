#include "cpu/direct.hpp"
#include "cpu/routes.hpp"

namespace convene::cpu::direct {

task exchange(call& c) {
  const routes all(c);
  const request_array requests(c, 2 * (c.size - 1));
  // Each rank starts with its neighbour, so that they do not all write to one rank at once.
  for (int step = 1; step < c.size; ++step) {
    const int to = c.ahead(step);
    const int from = c.ahead(-step);
    if (const auto& data = all.of(to).send) c.send(requests.at(2 * step - 2), to, *data);
    if (const auto& data = all.of(from).receive) c.receive(requests.at(2 * step - 1), from, *data);
  }
  co_await copy_own(c, all);
  co_await c.wait(requests);
}

task barrier(call& c) {
  const request_array requests(c, 2);
  for (int distance = 1; distance < c.size; distance *= 2) {
    c.send(requests.at(0), c.ahead(distance), {});
    c.receive(requests.at(1), c.ahead(-distance), {});
    co_await c.wait(requests);
  }
}

}  // namespace convene::cpu::direct
