#include "comm/settings.hpp"

#include <array>
#include <limits>

#include <convene/backend.hpp>

#include "bootstrap/environment.hpp"
#include "comm/observing.hpp"
#include "core/environment.hpp"
#include "core/failure.hpp"

namespace convene {
namespace {

using namespace std::string_view_literals;

// In the order of the enumerators.
constexpr std::array link_keywords{"auto"sv, "shm"sv, "tcp"sv};
constexpr std::array io_keywords{"auto"sv, "uring"sv, "epoll"sv};
constexpr std::array algorithm_keywords{"auto"sv, "gloo"sv, "direct"sv};
constexpr std::array polling_keywords{"loop"sv, "thread"sv};
constexpr std::array log_keywords{"off"sv, "error"sv, "warning"sv, "info"sv, "debug"sv};

constexpr std::size_t max_name_bytes = 1024;

template <class Setting>
void read_setting(Setting& setting, const char* variable,
                  std::span<const std::string_view> keywords) {
  if (const auto index = core::read_keyword(variable, keywords))
    setting = static_cast<Setting>(*index);
}

void read_log_level(log_level& level) {
  constexpr const char* variable = "CONVENE_LOG";
  // Other libraries' names for the levels, in the same order. "warn" is the commonest.
  constexpr std::array aliases{"none"sv, "err"sv, "warn"sv, "information"sv, "trace"sv};
  if (const auto index = core::read_if_keyword(variable, aliases)) {
    level = static_cast<log_level>(*index);
  } else {
    read_setting(level, variable, log_keywords);
  }
}

void read_timeout(saturating_duration& timeout, const char* variable) {
  const auto given = core::read_duration(variable);
  if (given && given->count() == 0)
    core::raise(errc::invalid_argument, "{} is 0, but must be positive, or forever", variable);
  timeout = given.value_or(timeout);
}

void read_spin(saturating_duration& spin) {
  constexpr const char* variable = "CONVENE_SPIN";
  if (const auto on = core::read_if_switch(variable)) {
    if (!*on) spin = {};
  } else if (const auto text = core::read_text(variable)) {
    // A bare number would be read as seconds, which nobody means for a spin.
    if (text->find_first_not_of("0123456789.") == std::string::npos)
      core::raise(errc::invalid_argument, "{} is \"{}\", but needs a unit, as in 50us", variable,
                  *text);
    spin = core::read_duration(variable).value_or(spin);
  }
}

void require_short(std::string_view text, std::string_view what) {
  if (text.size() <= max_name_bytes) return;
  core::raise(errc::limit_exceeded, "{} has {} bytes, but may have at most {}", what, text.size(),
              max_name_bytes);
}

void require_positive(std::chrono::nanoseconds duration, std::string_view name) {
  if (duration.count() > 0) return;
  core::raise(errc::invalid_argument, "{} is {}, but must be positive", name,
              core::name_duration(duration));
}

}  // namespace

config::config() = default;

config config::from_environment() {
  config settings;
  const bootstrap::placement place = bootstrap::read_placement(max_size);
  settings.rank = place.rank;
  settings.size = place.size;
  // On several hosts there is no default host, since each rank would wait at its own loopback
  // address. That is no error yet, since the caller may still set `host`.
  settings.host = core::read_text("MASTER_ADDR").value_or(place.spread ? "" : settings.host);
  settings.port =
      static_cast<std::uint16_t>(core::read_number("MASTER_PORT", 1, 65535).value_or(0));
  settings.attempt = bootstrap::read_attempt(place.size);
  settings.job = core::read_text("CONVENE_JOB").value_or("");
  settings.secret = bootstrap::read_secret();
  settings.security = bootstrap::read_security();
  settings.network_interface = core::read_text("CONVENE_INTERFACE").value_or("");
  settings.cudart_library = core::read_text("CONVENE_CUDART").value_or("");
  settings.nccl_library = core::read_text("CONVENE_NCCL").value_or("");
  read_setting(settings.cuda_polling, "CONVENE_CUDA_POLLING", polling_keywords);
  read_setting(settings.link, "CONVENE_LINK", link_keywords);
  read_setting(settings.io, "CONVENE_IO", io_keywords);
  read_setting(settings.algorithm, "CONVENE_ALGORITHM", algorithm_keywords);
  read_log_level(settings.log);
  read_timeout(settings.timeout, "CONVENE_TIMEOUT");
  read_timeout(settings.connect_timeout, "CONVENE_CONNECT_TIMEOUT");
  read_timeout(settings.liveness, "CONVENE_LIVENESS");
  read_spin(settings.spin);
  comm::read_observing(settings);
  settings.quorum = core::read_switch("CONVENE_QUORUM").value_or(true);
  settings.single_copy = core::read_switch("CONVENE_SINGLE_COPY").value_or(true);
  settings.external_store = core::read_switch("TORCHELASTIC_USE_AGENT_STORE").value_or(false);
  return settings;
}

void comm::check_settings(const config& settings) {
  if (settings.size < 1 || settings.size > config::max_size) {
    core::raise(settings.size < 1 ? errc::invalid_argument : errc::limit_exceeded,
                "the size is {}, but a group has 1 to {} ranks", settings.size, config::max_size);
  }
  if (settings.rank < 0 || settings.rank >= settings.size) {
    core::raise(errc::invalid_argument, "the rank is {}, but the ranks are 0 to {}", settings.rank,
                settings.size - 1);
  }
  require_short(settings.name, "the name");
  require_short(settings.job, "the job");
  if (settings.backend) require_short(settings.backend->name(), "the backend's name");
  if (settings.attempt < 0)
    core::raise(errc::invalid_argument, "attempt is {}, but counts from 0", settings.attempt);
  if (settings.security < security_kind::encrypt || settings.security > security_kind::none)
    core::raise(errc::invalid_argument, "security is not one of security_kind's values");
  require_positive(settings.timeout, "timeout");
  require_positive(settings.connect_timeout, "connect_timeout");
  require_positive(settings.liveness, "liveness");
  if (settings.spin.count() < 0) {
    core::raise(errc::invalid_argument, "spin is {}, but must not be negative",
                core::name_duration(settings.spin));
  }
  if (settings.cuda_device && settings.backend)
    core::raise(errc::invalid_argument, "cuda_device and backend are both set; choose one");
  constexpr int most = std::numeric_limits<int>::max() - config::max_size;
  if (const int index = settings.cuda_device.value_or(0); index < 0 || index > most)
    core::raise(errc::invalid_argument, "cuda_device is {}, which is no GPU's index", index);
}

config comm::on_its_own(config settings) noexcept {
  settings.rank = 0;
  settings.size = 1;
  return settings;
}

std::string_view comm::keyword_of(algorithm_kind algorithm) noexcept {
  const auto index = static_cast<std::size_t>(algorithm);
  return index < algorithm_keywords.size() ? algorithm_keywords[index] : "unknown";
}

}  // namespace convene
