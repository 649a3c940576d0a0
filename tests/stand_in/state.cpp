#include "stand_in/state.hpp"

#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>
#include <utility>

#include "stand_in/control.hpp"

namespace stand_in {
namespace {

enum class role { process_knob, knob, counter, gauge };

struct reading {
  std::string_view name;
  long readings::* member;
  role kind;

  bool is_knob() const { return kind <= role::knob; }
};

#define READING(kind, name) (reading{#name, &readings::name, role::kind})
// clang-format off
constexpr std::array all_readings{
    READING(process_knob, devices), READING(process_knob, seed),
    READING(process_knob, driver_error), READING(process_knob, cudart_version),
    READING(process_knob, nccl_version),
    READING(knob, hold_kernels), READING(knob, hold_launches), READING(knob, hold_init),
    READING(knob, launch_delay_us), READING(knob, fail_init), READING(knob, fail_launch),
    READING(knob, async_error), READING(knob, hold_aborts), READING(knob, silent_death),
    READING(knob, buffered_sends), READING(knob, context_lock), READING(knob, sticky_error),
    READING(knob, memory_limit), READING(knob, allow_leaks), READING(knob, hold_destroys),
    READING(knob, hold_revokes), READING(knob, queue_depth), READING(knob, futile_revokes),
    READING(knob, poll_delay_us),
    READING(counter, kernels), READING(counter, launches), READING(counter, most_queued),
    READING(counter, most_calls),
    READING(counter, queries_on_loop), READING(counter, queries_off_loop),
    READING(counter, calls_on_loop), READING(counter, events_created), READING(counter, ids),
    READING(counter, aborts), READING(counter, destroys), READING(counter, revokes),
    READING(counter, stops), READING(counter, inits), READING(counter, splits),
    READING(counter, cuda_calls), READING(counter, launches_on_loop), READING(counter, mappings),
    READING(gauge, contexts), READING(gauge, events), READING(gauge, streams),
    READING(gauge, communicators), READING(gauge, allocations), READING(gauge, cached_bytes)};
// clang-format on
#undef READING

const reading& find_reading(const char* name) {
  for (const reading& each : all_readings)
    if (each.name == name) return each;
  violation(std::string("there is no knob or counter called ") + name);
}

struct machine {
  machine() {
    int index = 0;
    for (device& each : devices) each.index = index++;
    for (const reading& each : all_readings) {
      std::string variable = "STAND_IN_";
      for (const char letter : each.name) variable += static_cast<char>(std::toupper(letter));
      const char* text = std::getenv(variable.c_str());
      if (!each.is_knob() || text == nullptr || *text == 0) continue;
      char* end = nullptr;
      const long value = std::strtol(text, &end, 10);
      if (*end != 0) violation(variable + " is not a number");
      for (device& target : devices) target.*each.member = value;
    }
  }

  std::mutex mutex;
  std::array<device, max_devices> devices;
};

thread_local int loop_mark = 0;

// A library's destructor runs after the program's atexit handlers, which may still clean up.
[[gnu::destructor]] void check_for_leaks() {
  const lock held = take_lock();
  for (const device& each : immortal<machine>().devices) {
    if (each.allow_leaks != 0 || each.events + each.streams + each.communicators == 0) continue;
    std::fflush(stdout);
    violation("device " + std::to_string(each.index) + " leaks " + std::to_string(each.events) +
              " events, " + std::to_string(each.streams) + " streams and " +
              std::to_string(each.communicators) + " communicators");
  }
}

}  // namespace

lock take_lock() { return lock(immortal<machine>().mutex); }

void violation(const std::string& what) {
  std::fprintf(stderr, "stand-in: %s\n", what.c_str());
  std::_Exit(70);
}

bool on_loop() { return loop_mark != 0; }

device& device_at(int index) {
  if (index < 0 || index >= max_devices) violation("there is no device " + std::to_string(index));
  return immortal<machine>().devices[static_cast<std::size_t>(index)];
}

std::uint64_t device::draw(std::uint64_t bound) {
  auto value = static_cast<std::uint64_t>(seed) * max_devices + static_cast<unsigned>(index);
  value = (value << 32U) + ++draws;
  for (int round = 0; round < 3; ++round) value = (value ^ value >> 31U) * 0xD6E8FEB86659FD93;
  return (value >> 32U) % bound;
}

void device::jitter(lock& held) {
  if (draw(16) != 0) return;
  const std::chrono::microseconds delay(draw(200));
  held.unlock();
  std::this_thread::sleep_for(delay);
  held.lock();
}

void device::trim(memory_pool& pool, std::size_t keep) {
  if (pool.cached > keep)
    cached_bytes -= static_cast<long>(std::exchange(pool.cached, keep) - keep);
}

void device::trim_pools() {
  for (const auto& pool : pools) trim(*pool, pool->release_threshold);
}

}  // namespace stand_in

void stand_in_set(const char* knob, int device, long value) {
  using namespace stand_in;
  const lock held = take_lock();
  const reading& found = find_reading(knob);
  if (found.kind == role::gauge) violation(std::string(knob) + " cannot be set");
  if (device != -1) device_at(device).*found.member = value;
  for (auto& each : immortal<machine>().devices) {
    if (device == -1 || found.kind == role::process_knob) each.*found.member = value;
    each.changed.notify_all();
  }
}

long stand_in_get(const char* name, int device) {
  using namespace stand_in;
  const lock held = take_lock();
  const reading& found = find_reading(name);
  if (device != -1) return device_at(device).*found.member;
  if (found.is_knob()) return process().*found.member;
  long sum = 0;
  for (const auto& each : immortal<machine>().devices) sum += each.*found.member;
  return sum;
}

int stand_in_mark_loop(int is_loop) { return std::exchange(stand_in::loop_mark, is_loop); }
