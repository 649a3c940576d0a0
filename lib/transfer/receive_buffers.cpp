#include "transfer/receive_buffers.hpp"

#include "transfer/access.hpp"

namespace convene::transfer {
namespace {

// How many tensors one upcall allocates.
constexpr std::size_t allocations_per_slice = 32;

task select(composed_op& op, const manifest& offered, const std::vector<std::string>& names,
            receive_buffers& buffers) {
  buffers.wanted.bits.assign(selection::bytes_for(offered.size()), '\0');
  for (const std::string& name : names) {
    const auto index = offered.find(name);
    if (!index) fail(op, errc::mismatch, "{} is wanted, but is not offered", quote(name));
    buffers.wanted.add(*index);
    co_await op.yield_if_due(cost_per_tensor);
  }
  for (std::size_t i = 0; i < offered.size(); ++i) {
    // `append` cannot fail, since a subset of a valid manifest is valid.
    if (buffers.wanted.has(i))
      static_cast<void>(access::append(buffers.taken, offered.at(i), offered.on_gpu()));
    co_await op.yield_if_due(cost_per_tensor);
  }
  access::copy_metadata(buffers.taken, offered);
}

void require_fit(const composed_op& op, const manifest::entry& offered, bool on_gpu,
                 const tensor& place, std::string_view role) {
  if (place.dtype() != offered.dtype || place.shape() != offered.shape) {
    fail(op, errc::mismatch, "the offer has {}, but {} is {} {}", describe(offered), role,
         to_string(place.dtype()), to_string(place.shape()));
  }
  if (place.device().is_cuda() != on_gpu) {
    fail(op, errc::mismatch, "the offer has {} {}, but {} is {}", quote(offered.name),
         name_place(on_gpu), role, name_place(!on_gpu));
  }
  if (place.data() == nullptr && !place.empty())
    fail(op, errc::invalid_argument, "{} for {} is a null pointer", role, quote(offered.name));
}

task find_targets(composed_op& op, const bundle& targets, bool all_of_them,
                  receive_buffers& buffers) {
  const manifest& theirs = targets.manifest();
  for (std::size_t i = 0; i < buffers.taken.size(); ++i) {
    const manifest::entry& entry = buffers.taken.at(i);
    const bool in_order = i < theirs.size() && theirs.at(i).name == entry.name;
    const auto index = in_order ? i : theirs.find(entry.name);
    if (!index) fail(op, errc::mismatch, "the offer has {}, which has no target", describe(entry));
    require_fit(op, entry, buffers.taken.on_gpu(), access::buffers_of(targets)[*index],
                "its target");
    buffers.tensors.push_back(access::buffers_of(targets), *index);
    co_await op.yield_if_due(cost_per_tensor);
  }
  if (!all_of_them || theirs.size() == buffers.taken.size()) co_return;
  for (const manifest::entry& target : theirs) {
    if (!buffers.taken.find(target.name))
      fail(op, errc::mismatch, "{} has a target, but is not offered", quote(target.name));
    co_await op.yield_if_due(cost_per_tensor);
  }
}

/// Allocates under the lock, with the library's `own` allocator if that is not null.
task allocate_on_host(composed_op& op, const intake::allocator* own, receive_buffers& buffers) {
  for (const manifest::entry& entry : buffers.taken) {
    try {
      buffers.tensors.push_back(
          own != nullptr ? (*own)(entry)
                         : allocate(op.engine, entry.dtype, entry.shape, false, op.opts));
    } catch (const std::bad_alloc&) {
      fail(op, errc::limit_exceeded, "there is no memory for {}", describe(entry));
    }
    // The cost is capped, since a large block comes straight from the kernel and is not touched.
    co_await op.yield_if_due(cost_per_tensor + std::min<std::size_t>(entry.size_bytes(), 16 << 10));
  }
}

/// Allocates outside the lock: with the user's allocator, or on the GPU if `users` is null.
task allocate_in_upcall(composed_op& op, const intake::allocator* users, receive_buffers& buffers) {
  const bool on_gpu = buffers.taken.on_gpu();
  const std::function<void()> allocate_some = [&] {
    const std::size_t first = buffers.tensors.size();
    const std::size_t end = std::min(first + allocations_per_slice, buffers.taken.size());
    for (std::size_t i = first; i < end; ++i) {
      const manifest::entry& entry = buffers.taken.at(i);
      buffers.tensors.push_back(
          users != nullptr ? (*users)(entry)
                           : allocate(op.engine, entry.dtype, entry.shape, on_gpu, op.opts));
    }
    if (on_gpu)
      buffers.ready =
          prepare_tensors(op.engine, buffers.tensors, op.opts, {.just_allocated = true}, first);
  };
  for (std::size_t checked = 0; checked < buffers.taken.size();) {
    co_await op.upcall(users != nullptr ? "the allocator" : "allocating", allocate_some);
    for (; checked < buffers.tensors.size(); ++checked)
      require_fit(op, buffers.taken.at(checked), on_gpu, buffers.tensors[checked],
                  "the allocator's tensor");
    buffers.ready.require(op);
  }
}

}  // namespace

bundle receive_buffers::result(int sender) {
  return access::assemble(std::move(taken), std::move(tensors), sender);
}

void require_within_cap(const composed_op& op, std::size_t manifest_bytes, const intake& terms) {
  const auto cap = access::terms_of(terms).max_manifest_bytes;
  if (!cap || manifest_bytes <= *cap) return;
  fail(op, errc::limit_exceeded, "the manifest has {} bytes, but max_manifest_bytes is {}",
       manifest_bytes, *cap);
}

task choose_tensors(composed_op& op, const manifest& offered, const intake& terms,
                    receive_buffers& buffers) {
  const access::terms& t = access::terms_of(terms);
  require_within_cap(op, access::entries_bytes(offered) + offered.metadata().size(), terms);
  if (t.names) {
    co_await select(op, offered, *t.names, buffers);
  } else {
    buffers.taken = offered;
  }
  const std::size_t cap =
      t.max_bytes.value_or(t.targets ? manifest::max_data_bytes : intake::default_max_bytes);
  if (buffers.taken.size_bytes() > cap) {
    fail(op, errc::limit_exceeded, "the tensors have {} bytes, but max_bytes is {}",
         buffers.taken.size_bytes(), cap);
  }
  buffers.tensors.reserve(buffers.taken.size());
}

task prepare_buffers(composed_op& op, const manifest& offered, const intake& terms,
                     receive_buffers& buffers) {
  co_await choose_tensors(op, offered, terms, buffers);
  const access::terms& t = access::terms_of(terms);
  if (t.targets) {
    co_await find_targets(op, *t.targets, !t.names, buffers);
  } else if (t.allocate || buffers.taken.on_gpu()) {
    co_await allocate_in_upcall(op, t.allocate.get(), buffers);
  } else {
    co_await allocate_on_host(op, t.on_host.get(), buffers);
  }
}

}  // namespace convene::transfer
