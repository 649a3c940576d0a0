#pragma once

// A shortcut does an errand's work without one, when nothing is in the way. It is a function of the
// `mesh::node`, and runs under the engine's lock.

#include <utility>

#include "comm/errand.hpp"

namespace convene::comm {

enum class attempt {
  done,
  needs_frames,  ///< It may be tried again when some have come, or the errand may begin.
  needs_errand,
};

struct no_shortcut {
  attempt operator()(mesh::node& /*node*/) const noexcept { return attempt::needs_errand; }
};

/// An errand that has yet to begin, since its shortcut `needs_frames`.
class put_off_errand {
 public:
  virtual attempt retry(mesh::node& node) = 0;
  virtual errand::task operator()(errand& e) = 0;
  virtual void destroy(core::pool& source) noexcept = 0;

 protected:
  ~put_off_errand() = default;
};

template <class Make, class Shortcut>
class put_off_errand_of final : public put_off_errand {
 public:
  put_off_errand_of(Make&& make, const Shortcut& shortcut) noexcept
      : make_(std::move(make)), shortcut_(shortcut) {}

  attempt retry(mesh::node& node) override { return shortcut_(node); }
  errand::task operator()(errand& e) override { return make_(e); }
  void destroy(core::pool& source) noexcept override { source.destroy(*this); }

 private:
  Make make_;
  Shortcut shortcut_;
};

}  // namespace convene::comm
