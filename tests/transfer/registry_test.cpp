#include <atomic>
#include <thread>

#include <catch2/catch_test_macros.hpp>

#include <convene/group_registry.hpp>

#include "support/loop.hpp"

namespace convene::test {
namespace {

struct with_registry : two_ranks {
  error route_error(int sender, int receiver, device where = {}) const {
    try {
      groups.between(sender, receiver, where);
    } catch (const exception& e) {
      return e.error();
    }
    return {};
  }

  std::string add_error(std::string_view name, communicator group,
                        std::vector<int> members = {}) const {
    try {
      groups.add(name, std::move(group), std::move(members));
    } catch (const exception& e) {
      if (e.error() == errc::invalid_argument) return e.what();
    }
    return {};
  }

  const group_registry groups;
};

TEST_CASE_METHOD(with_registry, "groups are found by name, in every copy of a registry") {
  const std::string odd("a/b: \0{}", 8);
  groups.add(world[0]);
  group_registry(groups).add(odd, world[1]);
  CHECK(groups.names() == std::vector<std::string>{odd, "default"});
  CHECK(groups.at().rank() == 0);
  CHECK(groups.find(odd).rank() == 1);
  CHECK(!groups.find("a/b: "));
  CHECK_THROWS_AS(groups.at("other"), exception);
  CHECK(group_registry().names().empty());

  CHECK(groups.remove());
  CHECK(!groups.remove());
  groups.add("default", world[1]);
  CHECK(groups.at().rank() == 1);
}

TEST_CASE_METHOD(with_registry, "a rejected group changes nothing") {
  groups.add("a", world[0]);
  CHECK(add_error("a", world[1]) == R"(add: there is already a group called "a")");
  CHECK(add_error("", world[0]) == "add: the group's name is empty");
  CHECK(add_error("b", {}) == R"(add: the communicator of "b" is empty)");
  CHECK(add_error("b", world[0], {1, 2, 3}) == R"(add: "b" has 2 ranks, but 3 members are given)");
  CHECK(add_error("b", world[0], {7, 7}) == R"(add: ranks 0 and 1 of "b" are both member 7)");
  CHECK(groups.names().size() == 1);
  CHECK(groups.at("a").rank() == 0);
}

TEST_CASE_METHOD(with_registry, "a registry holds a group open until it is removed") {
  groups.add(std::exchange(world[0], {}));
  std::optional<error> outcome;
  groups.at().barrier([](const error&) {});
  world[1].barrier(store_in(outcome));
  run();
  CHECK(succeeded(outcome));
  groups.remove();
  world[1].barrier(store_in(outcome));
  run();
  CHECK(outcome.value() == errc::closed);
}

TEST_CASE_METHOD(with_registry, "members are ranks of the world by default") {
  world[0].split(0, 1, [&](const error&, communicator part) { groups.add("reversed", part); });
  world[1].split(0, 0, [](const error&, const communicator&) {});
  run();
  const group_route route = groups.between(0, 1);
  CHECK(route.name == "reversed");
  CHECK(route.group.id() == groups.at("reversed").id());
  CHECK(route.sender == 1);
  CHECK(route.receiver == 0);
  CHECK(groups.between(1, 1).receiver == 0);
}

TEST_CASE_METHOD(with_registry, "each lack of a route has its own code") {
  CHECK(route_error(10, 20).code() == group_errc::no_group);
  const std::vector<communicator> other = local_world(io.get_executor(), 3);
  groups.add("pair", world[0], {10, 20});
  groups.add("trio", other[2], {30, 40, 10});
  CHECK(groups.between(10, 20).sender == 0);
  CHECK(groups.between(10, 40).sender == 2);
  CHECK(route_error(20, 30).code() == group_errc::no_group);
  CHECK(route_error(0, 10).code() == group_errc::sender_missing);
  CHECK(route_error(0, 1).code() == group_errc::sender_missing);
  CHECK(route_error(10, 1).code() == group_errc::receiver_missing);
  CHECK(route_error(10, 1).code() == std::errc::invalid_argument);

  groups.add("twin", world[0].lane(0), {10, 20});
  const error several = route_error(10, 20);
  CHECK(several.code() == group_errc::several_groups);
  CHECK(several.message().ends_with(R"(share 2 groups for host tensors: "pair", "twin")"));
  groups.remove("pair");
  CHECK(groups.between(10, 20).name == "twin");
}

TEST_CASE_METHOD(with_registry, "a route is for one kind of device") {
  CHECK(!world[0].cuda_device());
  CHECK(!communicator().cuda_device());
  groups.add("host", world[0]);
  CHECK(route_error(0, 1, device::cuda(0)).code() == group_errc::no_group);
  groups.add("cuda", world[0], {}, device_kinds::cuda);
  groups.add("both", world[0], {1, 2}, device_kinds::both);
  CHECK(groups.between(0, 1).name == "host");
  CHECK(groups.between(0, 1, device::cuda(5)).name == "cuda");
  CHECK(groups.between(1, 2).name == "both");
  CHECK(groups.between(1, 2, device::cuda(0)).name == "both");
  groups.remove("cuda");
  CHECK(route_error(0, 1, device::cuda(0)).code() == group_errc::sender_missing);
}

TEST_CASE_METHOD(with_registry, "threads share a registry, and one at a time has a name") {
  groups.add("fixed", world[0]);
  std::atomic<int> faults = 0;
  const auto contend = [&](int member) {
    for (int round = 0; round < 200; ++round) {
      if (groups.between(0, 1).name != "fixed" || groups.names().size() > 2) ++faults;
      if (!add_error("prize", world[0], {0, member}).empty()) continue;
      if (route_error(0, member) || !groups.find("prize") || !groups.remove("prize")) ++faults;
    }
  };
  {
    const std::jthread first(contend, 2);
    const std::jthread second(contend, 3);
    contend(4);
  }
  CHECK(faults == 0);
}

}  // namespace
}  // namespace convene::test
