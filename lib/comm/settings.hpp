#pragma once

#include <string_view>

#include <convene/config.hpp>

namespace convene::comm {

/// Throws `exception` for a setting that no group can have.
void check_settings(const config& settings);

/// Returns the value of `CONVENE_ALGORITHM` that selects `algorithm`.
std::string_view keyword_of(algorithm_kind algorithm) noexcept;

/// `settings` as rank 0 of 1, for a process that belongs to no group yet.
config on_its_own(config settings) noexcept;

}  // namespace convene::comm
