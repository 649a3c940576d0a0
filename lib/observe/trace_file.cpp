#include "observe/trace_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <thread>
#include <tuple>

#include "core/clock.hpp"

namespace convene::observe {
namespace {

constexpr std::string_view closing = "]\n";

// Every `trace_file` holds a read lock on the first byte for as long as it is open. A write lock on
// the second byte guards changes to the file.
constexpr off_t presence_byte = 0;
constexpr off_t write_lock_byte = 1;

enum class lock_result { acquired, taken, unsupported };

timespec wall_time() noexcept {
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  return now;
}

const timespec process_began = wall_time();

/// Takes an open file description lock, which also excludes other worlds of the same process.
lock_result lock(int file, off_t byte, short type) noexcept {
  struct flock range{};
  range.l_type = type;
  range.l_whence = SEEK_SET;
  range.l_start = byte;
  range.l_len = 1;
  if (fcntl(file, F_OFD_SETLK, &range) == 0) return lock_result::acquired;
  return errno == EAGAIN || errno == EACCES ? lock_result::taken : lock_result::unsupported;
}

/// Also returns true if the file system has no locks.
bool try_lock(int file, off_t byte, short type) noexcept {
  return lock(file, byte, type) != lock_result::taken;
}

/// Holds the file's write lock, unless `timeout` passes first. It polls, since the holder may be a
/// stopped process. It reopens the file, or else a child that was forked earlier would share the
/// lock, and keep it when this process dies.
class write_lock {
 public:
  write_lock(int file, std::chrono::nanoseconds timeout)
      : own_(open(fmt::format("/proc/self/fd/{}", file).c_str(), O_RDWR | O_CLOEXEC)),
        file_(own_ ? own_.get() : file) {
    const core::time_point deadline = core::after(core::clock::now(), timeout);
    while (!try_lock(file_, write_lock_byte, F_WRLCK)) {
      if (core::clock::now() >= deadline) return;
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    held_ = true;
  }
  write_lock(const write_lock&) = delete;
  write_lock& operator=(const write_lock&) = delete;
  ~write_lock() {
    if (held_) try_lock(file_, write_lock_byte, F_UNLCK);
  }

  explicit operator bool() const noexcept { return held_; }

 private:
  core::descriptor own_;
  int file_;
  bool held_ = false;
};

bool predates_process(const struct stat& status) noexcept {
  return std::tie(status.st_mtim.tv_sec, status.st_mtim.tv_nsec) <
         std::tie(process_began.tv_sec, process_began.tv_nsec);
}

}  // namespace

trace_file::trace_file(std::string path, bool continues)
    : path_(std::move(path)),
      file_(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0666)) {
  struct stat status{};
  const bool opened = file_ && fstat(file_.get(), &status) == 0;
  if (!opened || !S_ISREG(status.st_mode)) {
    const std::string reason =
        opened ? "it is not a regular file" : std::generic_category().message(errno);
    core::raise(errc::invalid_argument, "cannot write the trace (CONVENE_TRACE) to \"{}\": {}",
                path_, reason);
  }
  // A short timeout will do: if another process holds the lock, the file is in use and not stale.
  const write_lock held(file_.get(), std::chrono::milliseconds(20));
  if (held && !continues && try_lock(file_.get(), presence_byte, F_WRLCK) &&
      fstat(file_.get(), &status) == 0 && predates_process(status) &&
      ftruncate(file_.get(), 0) != 0) {
    core::raise_errno(fmt::format("cannot empty the trace \"{}\"", path_));
  }
  has_locks_ = lock(file_.get(), presence_byte, F_RDLCK) != lock_result::unsupported;
}

bool trace_file::append(std::string_view lines, std::chrono::nanoseconds timeout) {
  const write_lock held(file_.get(), timeout);
  if (!held) return false;
  // The constructor's read lock fails if another process was testing for an earlier run just then.
  try_lock(file_.get(), presence_byte, F_RDLCK);
  const off_t end = end_of_elements();
  std::string text = fmt::format("{}{}", lines, closing);
  if (end == 0) text.front() = '[';
  const auto end_with = [&](std::string_view bytes) {
    write_at(end, bytes);
    return ftruncate(file_.get(), end + std::ssize(bytes));
  };
  try {
    end_with(text);
  } catch (const exception&) {
    end_with(end == 0 ? "" : closing);  // Restores valid JSON, in the space that the file had.
    throw;
  }
  // Set the time precisely: the kernel's coarse stamp could seem to predate this process.
  const std::array times{timespec{0, UTIME_OMIT}, wall_time()};
  futimens(file_.get(), times.data());
  return true;
}

/// The offset just past the last complete element's line, or 0 if there is none.
off_t trace_file::end_of_elements() const {
  std::array<char, 4096> block{};
  const off_t size = lseek(file_.get(), 0, SEEK_END);
  for (off_t end = size; end > 0;) {
    const off_t begin = std::max<off_t>(end - std::ssize(block), 0);
    const ssize_t got = pread(file_.get(), block.data(), static_cast<size_t>(end - begin), begin);
    if (got < 0) core::raise_errno(fmt::format("cannot read the trace \"{}\"", path_));
    std::string_view tail(block.data(), static_cast<std::size_t>(got));
    if (end == size && tail.ends_with(closing)) tail.remove_suffix(closing.size());
    if (const std::size_t last = tail.rfind('\n'); last != std::string_view::npos)
      return begin + static_cast<off_t>(last) + 1;
    end = begin;
  }
  return 0;
}

void trace_file::write_at(off_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(file_.get(), bytes.data(), bytes.size(), offset);
    if (written < 0) core::raise_errno(fmt::format("cannot write the trace \"{}\"", path_));
    bytes.remove_prefix(static_cast<std::size_t>(written));
    offset += written;
  }
}

}  // namespace convene::observe
