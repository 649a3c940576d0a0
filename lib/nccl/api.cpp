#include "nccl/api.hpp"

#include <cstring>

#include "core/failure.hpp"
#include "cuda/library.hpp"

namespace convene::nccl {

const api& api::load(const std::string& path) {
  static constexpr std::array sonames{"libnccl.so.2"};
  return cuda::load_once<api>({"NCCL", "CONVENE_NCCL", sonames}, path);
}

api::api(const cuda::library& file) {
  result (*get_version)(int*) = nullptr;
  file.resolve(get_version, "ncclGetVersion");
  int version = 0;
  get_version(&version);
  // Before 2.27, the state of a non-blocking launch belonged to the thread that began it.
  if (version < 22700) {
    const int major = version < 10000 ? 1000 : 10000;
    file.reject_version(fmt::format("{}.{}", version / major, version % major / 100), "2.27");
  }
  CONVENE_NCCL_FUNCTIONS(CONVENE_RESOLVE_FUNCTION)
  if (version >= 22807) file.resolve(revoke, "ncclCommRevoke");
}

result api::state_of(handle raw) const {
  result state = success;
  const result asked = get_state(raw, &state);
  return is_error(asked) ? asked : state;
}

error api::failure(result code, std::string_view action) const {
  // All of the process's communicators write NCCL's last message, so it is only a hint.
  const char* last = last_error(nullptr);
  const std::string hint = last == nullptr ? "" : std::string(last, strnlen(last, 400));
  return core::failure(errc::backend_failure, "{}: {} (NCCL error {}){}{}", action, describe(code),
                       code, hint.empty() ? "" : "; NCCL's last warning: ", hint);
}

}  // namespace convene::nccl
