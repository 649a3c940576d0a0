#pragma once

// Encodes values as bytes. Integers are little-endian; a string is a u64 length and its bytes.

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

#include <convene/error.hpp>

namespace convene::core {

/// FNV-1a. Unlike `std::hash`, it is the same in every build, so ranks can compare its results.
constexpr std::uint64_t fnv1a(std::string_view bytes) noexcept {
  std::uint64_t hash = 0xCBF29CE484222325U;
  for (const char c : bytes) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001B3U;
  return hash;
}

static_assert(std::endian::native == std::endian::little, "convene needs a little-endian machine");

template <class T>
concept scalar = std::is_integral_v<T> || std::is_enum_v<T>;

class encoder {
 public:
  template <scalar T>
  encoder& put(T value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }

  encoder& put(std::string_view text) {
    put(std::uint64_t{text.size()});
    bytes_ += text;
    return *this;
  }

  /// Appends the bytes with no length before them.
  encoder& append(std::string_view bytes) {
    bytes_ += bytes;
    return *this;
  }

  /// Appends `size` bytes for the caller to fill in.
  char* extend(std::size_t size) {
    bytes_.resize(bytes_.size() + size);
    return bytes_.data() + bytes_.size() - size;
  }

  void reserve(std::size_t size) { bytes_.reserve(size); }
  void clear() noexcept { bytes_.clear(); }

  /// Appends at most `max_error_bytes`: a long message or list of ranks is truncated.
  encoder& put(const error& cause);

  const std::string& bytes() const noexcept { return bytes_; }

  static constexpr std::size_t max_error_bytes = 4096;

 private:
  std::string bytes_;
};

/// The payload of a frame or a message that only says why something has failed.
inline std::string encoded(const error& cause) { return encoder().put(cause).bytes(); }

/// Reads what `encoder` wrote, as untrusted input. A read past the end or of a malformed value
/// returns an empty result and clears `ok()` for good. Returned views point into the input.
class decoder {
 public:
  explicit decoder(std::string_view bytes) noexcept : rest_(bytes) {}

  template <scalar T>
  T get() noexcept {
    T value{};
    const std::string_view bytes = take(sizeof value);
    if (ok_) std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  std::string_view get_string() noexcept { return take(get<std::uint64_t>()); }

  error get_error();

  std::string_view take(std::uint64_t size) noexcept {
    ok_ = ok_ && size <= rest_.size();
    if (!ok_) return {};
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  bool ok() const noexcept { return ok_; }
  std::size_t remaining() const noexcept { return rest_.size(); }

  /// Whether every read has succeeded, and no bytes are left over.
  bool finished() const noexcept { return ok_ && rest_.empty(); }

 private:
  std::string_view rest_;
  bool ok_ = true;
};

}  // namespace convene::core
