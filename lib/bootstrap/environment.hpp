#pragma once

// What launchers say in the environment. A bad value throws `exception`, naming the variable.

#include <string>
#include <string_view>

#include <convene/settings.hpp>

namespace convene::bootstrap {

struct placement {
  int rank = 0;
  int size = 1;
  /// Whether the launcher says that some ranks are on another host.
  bool spread = false;
  /// Whether it says that all are on this one.
  bool on_one_host = false;

  /// What tells its job from any other, the same on all ranks; empty if it does not say.
  std::string job = {};
  /// A command that shows how to give the ranks an address, in the launcher's own syntax.
  std::string_view example = {};
};

/// Where the innermost launcher has put this process.
placement read_placement(int max_size);

/// What the launcher says if its job has this size, and otherwise nothing. It throws no
/// `exception`.
placement placement_of_job(int size);

/// How often a group of `size` ranks has been restarted, as far as its ranks can agree on it.
int read_attempt(int size);

/// From `CONVENE_SECRET` or `CONVENE_SECRET_FILE`, without the blanks around it; empty if neither
/// is set.
std::string read_secret();

security_kind read_security();
std::string_view keyword_of(security_kind security) noexcept;

}  // namespace convene::bootstrap
