// The entry points that allocate, free, fill and copy.

#include <algorithm>
#include <cstring>
#include <utility>

#include "stand_in/call.hpp"
#include "stand_in/memory.hpp"

using namespace stand_in;

namespace {

/// The pool and the size of each stream-ordered allocation.
using pooled_blocks =
    std::unordered_map<void*, std::pair<std::shared_ptr<memory_pool>, std::size_t>>;

auto& pool_handles() { return immortal<handles<cudaMemPool_t, memory_pool>>(); }

std::shared_ptr<memory_pool> find_pool(const call& self, cudaMemPool_t handle) {
  return pool_handles().find(handle, self.name, "uses an unknown pool");
}

void* reserve_within_limit(device& owner, std::size_t size) {
  require(std::cmp_less_equal(size, owner.memory_limit), cudaErrorMemoryAllocation);
  return size == 0 ? nullptr : reserve(owner, size);
}

// The host's side goes through a staging buffer, so the stream never touches the caller's memory.
void copy_in_order(call& self, void* to, const void* from, std::size_t size, cudaMemcpyKind kind,
                   cudaStream_t handle, bool wait) {
  const auto on = self.enter_to_queue(handle);
  if (size == 0) return;
  const bool to_device = is_device_address(to);
  const bool from_device = is_device_address(from);
  const cudaMemcpyKind actual =
      from_device ? (to_device ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost)
                  : (to_device ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost);
  require(to != nullptr && from != nullptr && (kind == cudaMemcpyDefault || kind == actual));
  wait |= !to_device;
  if (wait) check_not_capturing(*on);

  const auto staged = std::make_shared<std::vector<std::byte>>(to_device && from_device ? 0 : size);
  if (!from_device) std::memcpy(staged->data(), from, size);
  const mark copied = on->push({[=, name = self.name](lock& held) {
    const auto target = to_device ? pin(to, size, name) : nullptr;
    const auto source = from_device ? pin(from, size, name) : nullptr;
    held.unlock();
    std::memmove(target ? target.get() : staged->data(), source ? source.get() : staged->data(),
                 size);
    held.lock();
  }});
  if (!wait) return;
  copied.wait(self.held);
  check_sticky_error(on->owner);
  if (!to_device) std::memcpy(to, staged->data(), size);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaMalloc(void** pointer, std::size_t size) {
  return cuda_call(__func__, may_block::yes, [&](call& self) {
    device& owner = self.enter(self.context());
    check_capture_mode();
    *pointer = reserve_within_limit(owner, size);
    commit(self.held, *pointer);
  });
}

cudaError_t cudaFree(void* pointer) {
  return cuda_call(__func__, may_block::yes, [&](call& self) {
    device& current = self.context();
    device& owner = owner_of(pointer) != nullptr ? *owner_of(pointer) : current;
    self.stall(owner);
    check_capture_mode();
    if (pointer != nullptr) {
      wait_for_all(self.held, tails(owner));
      release(pointer, self.name);
    }
    check_sticky_error(owner);
  });
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* handle, const cudaMemPoolProps* properties) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    self.context();
    require(properties->allocType == cudaMemAllocationTypePinned &&
            properties->location.type == cudaMemLocationTypeDevice &&
            std::ranges::count(properties->reserved, 0) == std::ssize(properties->reserved));
    device& owner = self.enter(device_at(properties->location.id));
    *handle = pool_handles().add(owner.pools.emplace_back(std::make_shared<memory_pool>()));
  });
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t handle, cudaMemPoolAttr attribute, void* value) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    require(attribute == cudaMemPoolAttrReleaseThreshold);
    find_pool(self, handle)->release_threshold = *static_cast<std::uint64_t*>(value);
  });
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t handle, std::size_t keep) {
  return cuda_call(__func__, may_block::yes, [&](call& self) {
    self.enter(self.context()).trim(*find_pool(self, handle), keep);
  });
}

cudaError_t cudaMallocFromPoolAsync(void** pointer, std::size_t size, cudaMemPool_t from,
                                    cudaStream_t handle) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    const auto on = self.enter_to_queue(handle);
    const auto pool = find_pool(self, from);
    require(std::ranges::count(on->owner.pools, pool) == 1);
    *pointer = reserve_within_limit(on->owner, size);
    if (pool->cached < size) ++on->owner.mappings;
    on->owner.trim(*pool, pool->cached - std::min(size, pool->cached));
    immortal<pooled_blocks>()[*pointer] = {pool, size};
    on->push({[reserved = *pointer](lock& held) { commit(held, reserved); }});
  });
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t handle) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    const auto on = find_stream(handle, self.context(), self.name);
    self.stall(on->owner);
    self.check_no_launch(*on);
    const auto free = [pointer, owner = &on->owner](lock&) {
      release(pointer, "cudaFreeAsync");
      if (const auto block = immortal<pooled_blocks>().extract(pointer)) {
        block.mapped().first->cached += block.mapped().second;
        owner->cached_bytes += static_cast<long>(block.mapped().second);
      }
    };
    if (pointer != nullptr) on->push({.run = free, .despite_error = true});
    check_sticky_error(on->owner);
  });
}

cudaError_t cudaMemsetAsync(void* pointer, int value, std::size_t size, cudaStream_t handle) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    const auto on = self.enter_to_queue(handle);
    if (size == 0) return;
    require(is_device_address(pointer));
    on->push({[=](lock& held) {
      const auto target = pin(pointer, size, "cudaMemsetAsync");
      held.unlock();
      std::memset(target.get(), value, size);
      held.lock();
    }});
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t size, cudaMemcpyKind kind,
                            cudaStream_t handle) {
  return cuda_call(__func__, size == 0 || is_device_address(to) ? may_block::no : may_block::yes,
                   [&](call& self) { copy_in_order(self, to, from, size, kind, handle, false); });
}

cudaError_t cudaMemcpy2DAsync(void* to, std::size_t to_pitch, const void* from,
                              std::size_t from_pitch, std::size_t width, std::size_t rows,
                              cudaMemcpyKind kind, cudaStream_t handle) {
  return cuda_call(__func__, may_block::yes, [&](call& self) {
    const auto on = self.enter_to_queue(handle);
    require(width <= std::min(to_pitch, from_pitch), cudaErrorInvalidPitchValue);
    require(kind == cudaMemcpyDefault && rows > 0 && is_device_address(to) &&
            is_device_address(from));
    on->push({[=](lock& held) {
      const auto target = pin(to, (rows - 1) * to_pitch + width, "cudaMemcpy2DAsync");
      const auto source = pin(from, (rows - 1) * from_pitch + width, "cudaMemcpy2DAsync");
      held.unlock();
      for (std::size_t row = 0; row < rows; ++row)
        std::memcpy(target.get() + row * to_pitch, source.get() + row * from_pitch, width);
      held.lock();
    }});
  });
}

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t size, cudaMemcpyKind kind) {
  return cuda_call(__func__, may_block::yes,
                   [&](call& self) { copy_in_order(self, to, from, size, kind, nullptr, true); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    device& current = self.context();
    device* owner = owner_of(pointer);
    self.enter(owner != nullptr ? *owner : current);
    *attributes = {};
    attributes->type = owner != nullptr ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
    attributes->device = owner != nullptr ? owner->index : cudaInvalidDeviceId;
    if (owner != nullptr) attributes->devicePointer = const_cast<void*>(pointer);
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
