#include "core/failure.hpp"

#include <cerrno>
#include <new>

namespace convene::core {

const error& out_of_memory() noexcept {
  // It is never destroyed, since other threads may outlive the statics.
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): it is made as the library is loaded
  static const error& made = *new error(errc::limit_exceeded, "out of memory");
  return made;
}

[[maybe_unused]] static const error& made_in_advance = out_of_memory();

error system_failure(std::string_view action, std::error_code reason) {
  const int value = reason.value();
  const bool exhausted = value == EMFILE || value == ENFILE || value == ENOMEM || value == ENOBUFS;
  return failure(exhausted ? errc::limit_exceeded : errc::backend_failure, "{}: {}{}", action,
                 reason.message(), value == EMFILE ? " (raise the limit with ulimit -n)" : "");
}

void raise_errno(std::string_view action) {
  throw exception(system_failure(action, {errno, std::system_category()}));
}

error to_error(const std::exception_ptr& thrown) noexcept try {
  try {
    std::rethrow_exception(thrown);
  } catch (const exception& e) {
    return e.error();
  } catch (const std::system_error& e) {
    if (e.code().value() == ECANCELED) return error(errc::cancelled);
    return system_failure("a system call failed", e.code());
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  } catch (const std::exception& e) {
    return error(errc::backend_failure, e.what());
  } catch (...) {
    return error(errc::backend_failure, "an exception of an unknown type");
  }
} catch (const std::bad_alloc&) {
  return out_of_memory();
}

error thrown_by(std::string_view name) noexcept try {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return failure(errc::limit_exceeded, "{} ran out of memory", name);
  } catch (const std::exception& e) {
    const auto* ours = dynamic_cast<const exception*>(&e);
    if (ours != nullptr && ours->code().category() == error_category())
      return within(name, ours->error());
    return failure(errc::invalid_argument, "{} threw: {}", name, e.what());
  } catch (...) {
    return failure(errc::invalid_argument, "{} threw", name);
  }
} catch (const std::bad_alloc&) {
  return out_of_memory();
}

error within(std::string_view operation, const error& cause) noexcept try {
  return error(cause.code(), fmt::format("{}: {}", operation, cause.message()),
               {cause.ranks().begin(), cause.ranks().end()});
} catch (const std::bad_alloc&) {
  return cause;
}

error cause_of(const error& failed) {
  const std::string_view text = failed.message();
  const std::size_t colon = text.find(": ");
  return error(failed.code(), std::string(colon == text.npos ? text : text.substr(colon + 2)),
               {failed.ranks().begin(), failed.ranks().end()});
}

error on_rank(int rank, const error& cause) {
  return error(cause.code(), fmt::format("on rank {}, {}", rank, cause.message()), {rank});
}

error cancelled_by(int rank) {
  return error(errc::cancelled, fmt::format("cancelled by rank {}", rank), {rank});
}

std::string name_ranks(std::span<const int> sorted, std::string_view one,
                       std::string_view several) {
  std::string text = std::string(sorted.size() == 1 ? one : several) + " ";
  for (std::size_t first = 0; first < sorted.size();) {
    std::size_t last = first;
    while (last + 1 < sorted.size() && sorted[last + 1] == sorted[last] + 1) ++last;
    if (last - first < 3) last = first;
    if (first > 0) text += ", ";
    text += std::to_string(sorted[first]);
    if (last > first) text += fmt::format("-{}", sorted[last]);
    first = last + 1;
  }
  return text;
}

std::string name_duration(std::chrono::nanoseconds duration) {
  const double seconds = std::chrono::duration<double>(duration).count();
  return seconds >= 1 ? fmt::format("{:g} s", seconds) : fmt::format("{:g} ms", seconds * 1e3);
}

}  // namespace convene::core
