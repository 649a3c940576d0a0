#include <algorithm>
#include <cstdint>

#include <convene/intake.hpp>

#include "core/failure.hpp"
#include "transfer/access.hpp"

namespace convene {
namespace {

/// Throws if two targets overlap, unless they are exactly the same memory, as tied weights are.
void require_apart(const bundle& targets) {
  std::vector<std::pair<std::uintptr_t, std::size_t>> starts;
  for (std::size_t i = 0; i < targets.size(); ++i) {
    if (const tensor& t = targets.at(i); !t.empty())
      starts.emplace_back(reinterpret_cast<std::uintptr_t>(t.data()), i);
  }
  std::ranges::sort(starts);
  const auto clash = std::ranges::adjacent_find(starts, [&](const auto& a, const auto& b) {
    const std::size_t bytes = targets.at(a.second).size_bytes();
    const bool are_tied = a.first == b.first && bytes == targets.at(b.second).size_bytes();
    return !are_tied && b.first - a.first < bytes;
  });
  if (clash == starts.end()) return;
  core::raise(errc::invalid_argument, "into: the targets {} and {} overlap",
              transfer::quote(targets.name(clash[0].second)),
              transfer::quote(targets.name(clash[1].second)));
}

}  // namespace

intake intake::allocated_by(allocator allocate) {
  if (!allocate) core::raise(errc::invalid_argument, "allocated_by: the function is empty");
  intake made = allocated();
  made.terms_.edit().allocate = std::make_shared<const allocator>(std::move(allocate));
  return made;
}

intake intake::into(bundle targets) {
  require_apart(targets);
  intake made = allocated();
  made.terms_.edit().targets = std::move(targets);
  return made;
}

intake intake::only(std::vector<std::string> names) const {
  intake made = *this;
  made.terms_.edit().names = std::move(names);
  return made;
}

intake intake::max_bytes(std::size_t cap) const {
  intake made = *this;
  made.terms_.edit().max_bytes = cap;
  return made;
}

intake intake::max_manifest_bytes(std::size_t cap) const {
  intake made = *this;
  made.terms_.edit().max_manifest_bytes = cap;
  return made;
}

}  // namespace convene
