#include "transfer/landing.hpp"

#include "transfer/access.hpp"

namespace convene::transfer {
namespace {

// For each call outside the lock.
constexpr std::size_t allocations_per_slice = 32;

task select(errand& e, const manifest& offered, const std::vector<std::string>& names, landing& l) {
  l.wanted.bits.assign(selection::bytes_for(offered.size()), '\0');
  for (const std::string& name : names) {
    const auto index = offered.find(name);
    if (!index) refuse(e, errc::mismatch, "{} is wanted, but is not offered", quote(name));
    l.wanted.add(*index);
    co_await e.pace(effort_per_tensor);
  }
  for (std::size_t i = 0; i < offered.size(); ++i) {
    // Part of a manifest is within every limit.
    if (l.wanted.has(i))
      static_cast<void>(access::append(l.taken, offered.at(i), offered.on_gpu()));
    co_await e.pace(effort_per_tensor);
  }
  access::copy_metadata(l.taken, offered);
}

void require_fit(const errand& e, const manifest::entry& offered, bool on_gpu, const tensor& place,
                 std::string_view role) {
  if (place.dtype() != offered.dtype || place.shape() != offered.shape) {
    refuse(e, errc::mismatch, "the offer has {}, but {} is {} {}", describe(offered), role,
           to_string(place.dtype()), to_string(place.shape()));
  }
  if (place.device().is_cuda() != on_gpu) {
    refuse(e, errc::mismatch, "the offer has {} {}, but {} is {}", quote(offered.name),
           name_place(on_gpu), role, name_place(!on_gpu));
  }
  if (place.data() == nullptr && !place.empty())
    refuse(e, errc::invalid_argument, "{} for {} is a null pointer", role, quote(offered.name));
}

task find_targets(errand& e, const bundle& targets, bool all_of_them, landing& l) {
  const manifest& theirs = targets.manifest();
  for (std::size_t i = 0; i < l.taken.size(); ++i) {
    const manifest::entry& entry = l.taken.at(i);
    const bool in_order = i < theirs.size() && theirs.at(i).name == entry.name;
    const auto index = in_order ? i : theirs.find(entry.name);
    if (!index) refuse(e, errc::mismatch, "the offer has {}, which has no target", describe(entry));
    require_fit(e, entry, l.taken.on_gpu(), targets.at(*index), "its target");
    l.tensors.push_back(targets.at(*index));
    co_await e.pace(effort_per_tensor);
  }
  if (!all_of_them || theirs.size() == l.taken.size()) co_return;
  for (const manifest::entry& target : theirs) {
    if (!l.taken.find(target.name))
      refuse(e, errc::mismatch, "{} has a target, but is not offered", quote(target.name));
    co_await e.pace(effort_per_tensor);
  }
}

/// `own` may be null.
task allocate_on_host(errand& e, const intake::allocator* own, landing& l) {
  for (const manifest::entry& entry : l.taken) {
    try {
      l.tensors.push_back(own != nullptr
                              ? (*own)(entry)
                              : allocate(e.host, entry.dtype, entry.shape, false, e.opts));
    } catch (const std::bad_alloc&) {
      refuse(e, errc::limit_exceeded, "there is no memory for {}", describe(entry));
    }
    // A large one comes straight from the kernel.
    co_await e.pace(effort_per_tensor + std::min<std::size_t>(entry.size_bytes(), 16 << 10));
  }
}

/// `users` may be null.
task allocate_outside(errand& e, const intake::allocator* users, landing& l) {
  const bool on_gpu = l.taken.on_gpu();
  const std::function<void()> allocate_some = [&] {
    const std::size_t first = l.tensors.size();
    const std::size_t end = std::min(first + allocations_per_slice, l.taken.size());
    for (std::size_t i = first; i < end; ++i) {
      const manifest::entry& entry = l.taken.at(i);
      l.tensors.push_back(users != nullptr
                              ? (*users)(entry)
                              : allocate(e.host, entry.dtype, entry.shape, on_gpu, e.opts));
    }
    if (on_gpu)
      l.ready =
          clear(e.host, std::span(l.tensors).subspan(first), e.opts, {.just_allocated = true});
  };
  for (std::size_t checked = 0; checked < l.taken.size();) {
    co_await e.outside(users != nullptr ? "the allocator" : "allocating", allocate_some);
    for (; checked < l.tensors.size(); ++checked)
      require_fit(e, l.taken.at(checked), on_gpu, l.tensors[checked], "the allocator's tensor");
    l.ready.require(e);
  }
}

}  // namespace

bundle landing::result(int sender) {
  return access::assemble(std::move(taken), std::move(tensors), sender);
}

void require_within_cap(const errand& e, std::size_t manifest_bytes, const intake& terms) {
  const auto cap = access::terms_of(terms).max_manifest_bytes;
  if (!cap || manifest_bytes <= *cap) return;
  refuse(e, errc::limit_exceeded, "the manifest has {} bytes, but max_manifest_bytes is {}",
         manifest_bytes, *cap);
}

task choose_tensors(errand& e, const manifest& offered, const intake& terms, landing& l) {
  const access::terms& t = access::terms_of(terms);
  require_within_cap(e, access::entries_bytes(offered) + offered.metadata().size(), terms);
  if (t.names) {
    co_await select(e, offered, *t.names, l);
  } else {
    l.taken = offered;
  }
  const std::size_t cap =
      t.max_bytes.value_or(t.targets ? manifest::max_data_bytes : intake::default_max_bytes);
  if (l.taken.size_bytes() > cap) {
    refuse(e, errc::limit_exceeded, "the tensors have {} bytes, but max_bytes is {}",
           l.taken.size_bytes(), cap);
  }
  l.tensors.reserve(l.taken.size());
}

task prepare_landing(errand& e, const manifest& offered, const intake& terms, landing& l) {
  co_await choose_tensors(e, offered, terms, l);
  const access::terms& t = access::terms_of(terms);
  if (t.targets) {
    co_await find_targets(e, *t.targets, !t.names, l);
  } else if (t.allocate || l.taken.on_gpu()) {
    co_await allocate_outside(e, t.allocate.get(), l);
  } else {
    co_await allocate_on_host(e, t.on_host.get(), l);
  }
}

}  // namespace convene::transfer
