#pragma once

// What launchers say in the environment. A bad value throws `exception`, naming the variable.

namespace convene::rendezvous {

struct placement {
  int rank = 0;
  int size = 1;
};

/// Where the innermost launcher has put this process.
placement read_placement(int max_size);

/// How often a group of `size` ranks has been restarted, as far as its ranks can agree on it.
int read_attempt(int size);

}  // namespace convene::rendezvous
