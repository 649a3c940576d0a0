#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <span>
#include <vector>

#include "link/transport.hpp"

namespace convene::link {

/// Turns frames into the buffers of one `sendmsg`. The kernel reads long runs where they lie, and
/// short ones from a packed copy.
class frame_writer {
 public:
  /// The result is valid until the next call, and no longer than the frames.
  std::span<iovec> prepare(std::span<const frame> frames) {
    std::size_t to_pack = 0;
    for (const frame& f : frames) to_pack += f.payload.has_short_runs() ? f.payload.size() : 0;
    if (packed_.size() < to_pack) packed_.resize(to_pack);
    parts_.clear();
    std::span<std::byte> room = packed_;
    for (const frame& f : frames) {
      const std::size_t size = f.payload.size();
      if (!f.head.empty()) add(f.head);
      if (f.payload.has_short_runs()) {
        f.payload.pack(room.data(), size);
        add(room.first(size));
        room = room.subspan(size);
      } else {
        f.payload.for_each_run(size, [this](std::span<const std::byte> run) { add(run); });
      }
    }
    return parts_;
  }

 private:
  void add(std::span<const std::byte> part) {
    parts_.push_back({const_cast<std::byte*>(part.data()), part.size()});
  }

  std::vector<iovec> parts_;
  std::vector<std::byte> packed_;
};

}  // namespace convene::link
