#include "cuda/library.hpp"

#include <dlfcn.h>
#include <link.h>

#include "core/environment.hpp"
#include "core/failure.hpp"

namespace convene::cuda {

library::library(const description& what, std::string path) : what_(what) {
  if (path.empty()) path = core::read_text(what.variable).value_or("");
  const char* const chosen = path.c_str();
  const std::span<const char* const> files = path.empty() ? what.sonames : std::span(&chosen, 1);
  std::string reasons;
  // Look among the loaded libraries first: a program linked to one version must not get a second.
  for (const int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
    reasons.clear();
    for (const char* name : files) {
      handle_ = dlopen(name, flags);
      if (handle_ != nullptr) return;
      if (const char* reason = dlerror()) reasons += fmt::format("{}; ", reason);
    }
  }
  core::raise(errc::unsupported, "cannot load {} ({}{} can name its file)", what.name, reasons,
              what.variable);
}

void library::require_same(const std::string& path) const {
  if (path.empty() || dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD) == handle_) return;
  core::raise(errc::invalid_argument, "cannot load {} from {}: this process already uses {}",
              what_.name, path, file());
}

void library::reject_version(std::string_view found, std::string_view least) const {
  core::raise(errc::unsupported, "{} in {} has version {}, but {} or later is needed", what_.name,
              file(), found, least);
}

void* library::find(const char* symbol) const {
  if (void* address = dlsym(handle_, symbol)) return address;
  core::raise(errc::unsupported, "{} should be {}, but has no {}", file(), what_.name, symbol);
}

std::string library::file() const {
  link_map* map = nullptr;
  return dlinfo(handle_, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : what_.sonames.front();
}

}  // namespace convene::cuda
