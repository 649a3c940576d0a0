#include "tagger.hpp"

#include <fcntl.h>
#include <poll.h>

#include <array>
#include <cerrno>

namespace convene::run {
namespace {

// A longer line is broken, so that a rank that never ends one cannot exhaust our memory.
constexpr std::size_t max_line = std::size_t{1} << 20;

}  // namespace

tagger::tagger(core::descriptor source, int destination, std::string tag)
    : source_(std::move(source)), destination_(destination), tag_(std::move(tag)) {
  fcntl(source_.get(), F_SETFL, O_NONBLOCK);
}

bool tagger::pump() {
  if (!source_) return false;
  std::array<char, std::size_t{64} << 10> bytes;
  const ssize_t size = read(source_.get(), bytes.data(), bytes.size());
  if (size > 0) unfinished_.append(bytes.data(), static_cast<std::size_t>(size));
  if (size == 0 || (size < 0 && errno != EAGAIN)) source_ = {};
  emit(!source_);
  return size > 0;
}

void tagger::finish() {
  while (pump()) {
  }
  emit(true);
}

void tagger::emit(bool everything) {
  std::string text;
  std::string_view rest = unfinished_;
  while (!rest.empty()) {
    const std::size_t end = rest.find('\n');
    if (end == std::string_view::npos && !everything && rest.size() < max_line) break;
    text.append(tag_).append(rest.substr(0, end)).append("\n");
    rest.remove_prefix(end == std::string_view::npos ? rest.size() : end + 1);
  }
  unfinished_.erase(0, unfinished_.size() - rest.size());

  for (rest = text; !rest.empty();) {
    const ssize_t written = write(destination_, rest.data(), rest.size());
    if (written < 0 && (errno == EAGAIN || errno == EINTR)) {
      // Another program that shares our output may have made it non-blocking.
      pollfd output{.fd = destination_, .events = POLLOUT, .revents = 0};
      poll(&output, 1, -1);
      continue;
    }
    if (written < 0) {
      source_ = {};  // Our output has failed, so close the rank's too.
      return;
    }
    rest.remove_prefix(static_cast<std::size_t>(written));
  }
}

}  // namespace convene::run
