#include <vector>

#include <convene/intake.hpp>

#include "core/failure.hpp"
#include "tensor/overlap.hpp"
#include "transfer/access.hpp"

namespace convene {
namespace {

/// Throws unless the targets can all be written. They may overlap only if they are exactly the same
/// memory, as tied weights are.
void require_writable_targets(const bundle& targets) {
  const detail::buffer_list& buffers = transfer::access::buffers_of(targets);
  std::vector<kernels::region> regions;
  regions.reserve(buffers.size());
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (buffers.is_read_only(i) || kernels::overlaps_itself(buffers.layout(i))) {
      core::raise(errc::invalid_argument, "into: the target {} {}",
                  transfer::quote(targets.name(i)),
                  buffers.is_read_only(i) ? "is read-only" : "has elements that share memory");
    }
    regions.push_back({buffers[i].data(), buffers.layout(i), buffers[i].size_bytes(), true});
  }
  const auto clash = kernels::find_overlap(regions, kernels::ties::allowed);
  if (!clash) return;
  core::raise(errc::invalid_argument, "into: the targets {} and {} overlap",
              transfer::quote(targets.name(clash->first)),
              transfer::quote(targets.name(clash->second)));
}

}  // namespace

intake intake::allocated_by(allocator allocate) {
  if (!allocate) core::raise(errc::invalid_argument, "allocated_by: the function is empty");
  intake made = allocated();
  made.terms_.edit().allocate = std::make_shared<const allocator>(std::move(allocate));
  return made;
}

intake intake::into(bundle targets) {
  require_writable_targets(targets);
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
