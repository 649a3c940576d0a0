#pragma once

#include <sys/types.h>

#include <string>

namespace convene::core {

struct process_info {
  pid_t parent = 0;
  std::string start_time;  ///< Distinguishes the process from a later one with the same id.
};

/// Reads /proc. The fields keep their defaults if there is no such process.
process_info process_info_of(pid_t process);

}  // namespace convene::core
