#include "stand_in/memory.hpp"

#include <cstring>
#include <map>

#include "stand_in/control.hpp"

namespace stand_in {
namespace {

constexpr std::uintptr_t first_address = 0x5AD0'0000'0000'0000;  // Not canonical.
constexpr std::uintptr_t address_space = std::uintptr_t{1} << 52U;
constexpr std::size_t granule = 512;

struct allocation {
  device* owner;
  std::size_t size;
  std::shared_ptr<std::byte> data;
};

struct heap {
  std::map<std::uintptr_t, allocation> allocations;
  std::uintptr_t next = first_address;
};

std::uintptr_t address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

std::pair<const std::uintptr_t, allocation>* allocation_around(const void* pointer) {
  auto& all = immortal<heap>().allocations;
  auto found = all.upper_bound(address_of(pointer));
  if (found == all.begin()) return nullptr;
  --found;
  return address_of(pointer) - found->first < found->second.size ? &*found : nullptr;
}

[[noreturn]] void misuse(const char* user, const char* problem) {
  violation(std::string(user) + " " + problem);
}

}  // namespace

bool is_device_address(const void* pointer) {
  return address_of(pointer) - first_address < address_space;
}

void* reserve(device& owner, std::size_t size) {
  heap& all = immortal<heap>();
  const std::uintptr_t address = all.next;
  all.next += (size / granule + 2) * granule;  // With a gap, so that an overrun hits no neighbour.
  all.allocations.emplace(address, allocation{&owner, size, nullptr});
  ++owner.allocations;
  return std::bit_cast<void*>(address);
}

void commit(lock& held, void* pointer) {
  auto* found = allocation_around(pointer);
  if (found == nullptr) return;  // It was freed after a sticky error.
  const std::size_t size = found->second.size;
  held.unlock();
  std::shared_ptr<std::byte> data(static_cast<std::byte*>(::operator new(size)),
                                  [](std::byte* block) { ::operator delete(block); });
  std::memset(data.get(), poison, size);
  held.lock();
  found = allocation_around(pointer);
  if (found != nullptr) found->second.data = std::move(data);
}

void release(void* pointer, const char* user) {
  auto& all = immortal<heap>().allocations;
  const auto found = all.find(address_of(pointer));
  if (found == all.end()) misuse(user, "frees what is not a live allocation");
  const allocation& block = found->second;
  if (block.owner->sticky_error == 0) {
    if (!block.data) misuse(user, "frees device memory before it exists");
    if (block.data.use_count() > 1) misuse(user, "frees device memory that is in use");
  }
  --block.owner->allocations;
  all.erase(found);
}

device* owner_of(const void* pointer) {
  const auto* found = allocation_around(pointer);
  return found == nullptr ? nullptr : found->second.owner;
}

std::shared_ptr<std::byte> pin(const void* pointer, std::size_t size, const char* user) {
  if (size == 0) return nullptr;
  if (!is_device_address(pointer)) misuse(user, "takes host memory for device memory");
  const auto* found = allocation_around(pointer);
  if (found == nullptr) misuse(user, "uses device memory after it is freed, or out of bounds");
  const auto& [start, block] = *found;
  const std::size_t offset = address_of(pointer) - start;
  if (size > block.size - offset) misuse(user, "uses device memory out of bounds");
  if (!block.data) misuse(user, "uses device memory before it exists");
  return {block.data, block.data.get() + offset};
}

}  // namespace stand_in

void* stand_in_memory(const void* device_pointer, std::size_t bytes) {
  const stand_in::lock held = stand_in::take_lock();
  return stand_in::pin(device_pointer, bytes, "stand_in_memory").get();
}
