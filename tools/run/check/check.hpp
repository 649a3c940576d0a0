#pragma once

namespace convene::run {

/// Prints what this machine offers. Returns 1 if a job could not run with these settings, else 0.
int check();

}  // namespace convene::run
