#pragma once

#include <sys/types.h>

#include "link/arena.hpp"
#include "link/arena_window.hpp"
#include "link/loans.hpp"

namespace convene::link {

/// Loans between two processes. What lies in the lender's arena is read in place; anything else is
/// copied once, by `process_vm_readv`, until the kernel refuses that.
class process_desk final : public loan_desk {
 public:
  /// `peer` is 0 if that process may not be read.
  process_desk(ledger& lent, ledger& borrowed, const arena& own, arena_window& theirs, pid_t peer);

  /// Recalls the loans that stand, since their buffers may be reused next.
  ~process_desk() override;

  bool read(std::uint64_t address, std::span<std::byte> to) noexcept override;

 private:
  std::optional<place> place_of(std::span<const std::byte> data) noexcept override;
  const std::byte* view_of(std::uint64_t offset, std::size_t size) override {
    return window_.view(offset, size);
  }
  bool views_hold() const noexcept override { return window_.is_open(); }

  const arena& arena_;
  arena_window& window_;
  const pid_t peer_;
  const std::uint64_t witness_;
};

}  // namespace convene::link
