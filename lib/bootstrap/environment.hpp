#pragma once

// Reads launchers' environment variables. A bad value throws `exception`, naming the variable.

#include <string>
#include <string_view>

#include <convene/settings.hpp>

namespace convene::bootstrap {

struct placement {
  int rank = 0;
  int size = 1;
  /// Whether the launcher says that some ranks are on another host.
  bool spread = false;
  /// Whether the launcher says that all ranks are on this host. Both are false if it does not say.
  bool on_one_host = false;

  /// The job's id, which is the same on all its ranks; empty if the launcher gives none.
  std::string job = {};
  /// A command that shows how to give the ranks an address, in the launcher's own syntax.
  std::string_view example = {};
};

/// This process's placement by the innermost launcher; rank 0 of 1 if there is no launcher.
placement read_placement(int max_size);

/// Like `read_placement`, but gives the default if the job's size differs or a variable is bad.
placement placement_of_job(int size);

/// How many times a group of `size` ranks has been restarted; 0 if its ranks might disagree.
int read_attempt(int size);

/// From `CONVENE_SECRET` or `CONVENE_SECRET_FILE`, without the blanks around it; empty if neither
/// is set.
std::string read_secret();

security_kind read_security();
std::string_view keyword_of(security_kind security) noexcept;

}  // namespace convene::bootstrap
