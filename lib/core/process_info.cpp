#include "core/process_info.hpp"

#include <fstream>
#include <sstream>

#include <fmt/format.h>

namespace convene::core {

process_info process_info_of(pid_t process) {
  // "pid (name) state parent ...", where the name may hold anything.
  std::string text;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), text, '\0');
  std::istringstream fields(text.substr(text.rfind(')') + 1));
  fields.imbue(std::locale::classic());
  process_info found;
  char state = 0;
  fields >> state >> found.parent;
  for (int field = 5; field <= 22; ++field) fields >> found.start_time;  // It is field 22.
  return found;
}

}  // namespace convene::core
