#pragma once

// Device memory. Its addresses fault on the host and are never reused.

#include "stand_in/state.hpp"

namespace stand_in {

/// What new memory holds, and what an aborted kernel writes and sends.
inline constexpr int poison = 0xA5;
inline constexpr int garbage = 0x6B;

bool is_device_address(const void* pointer);

/// Addresses with no memory behind them, until `commit`.
void* reserve(device& owner, std::size_t size);
void commit(lock& held, void* pointer);
void release(void* pointer, const char* user);

/// The device whose allocation holds `pointer`, or null.
device* owner_of(const void* pointer);

/// The host's view of a range. To free the range while this is kept is a violation.
std::shared_ptr<std::byte> pin(const void* pointer, std::size_t size, const char* user);

}  // namespace stand_in
