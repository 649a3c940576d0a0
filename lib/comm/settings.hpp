#pragma once

#include <string_view>

#include <convene/config.hpp>

namespace convene::comm {

/// Throws `exception` for a setting that no group can have.
void check_settings(const config& settings);

/// Returns the value of `CONVENE_ALGORITHM` that selects `algorithm`.
std::string_view keyword_of(algorithm_kind algorithm) noexcept;

}  // namespace convene::comm
