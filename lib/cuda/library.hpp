#pragma once

#include <mutex>
#include <span>
#include <string>
#include <string_view>

namespace convene::cuda {

/// One of NVIDIA's shared libraries. It is never unloaded, since it starts threads of its own.
class library {
 public:
  struct description {
    std::string_view name;
    const char* variable;  ///< An environment variable that may hold a path.
    std::span<const char* const> sonames;
  };

  /// Loads `path`, or if that is empty the path in `what.variable`. With neither, it takes the
  /// first soname that is loaded, or else that can be found. Throws `exception` (`unsupported`).
  library(const description& what, std::string path);

  /// Throws `exception` (`invalid_argument`) if `path` names another file.
  void require_same(const std::string& path) const;

  /// Throws `exception` (`unsupported`) if the library has no such function.
  template <class Function>
  void resolve(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(find(symbol));
  }

  /// Throws `exception` (`unsupported`), saying that the library is too old.
  [[noreturn]] void reject_version(std::string_view found, std::string_view least) const;

 private:
  void* find(const char* symbol) const;
  std::string file() const;

  description what_;
  void* handle_ = nullptr;
};

/// The process's one `Api`, which is made from a `library` by the first call that succeeds.
template <class Api>
const Api& load_once(const library::description& what, const std::string& path) {
  struct loaded {
    library file;
    Api api{file};
  };
  static std::mutex mutex;
  static const loaded* only = nullptr;
  const std::lock_guard lock(mutex);
  if (only == nullptr) only = new loaded{library(what, path)};
  only->file.require_same(path);
  return only->api;
}

}  // namespace convene::cuda
