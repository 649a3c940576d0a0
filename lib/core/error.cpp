#include <atomic>

#include <convene/error.hpp>

namespace convene {
namespace {

class category final : public std::error_category {
 public:
  const char* name() const noexcept override { return "convene"; }

  std::string message(int code) const override {
    switch (static_cast<errc>(code)) {
      case errc::invalid_argument:
        return "invalid argument";
      case errc::mismatch:
        return "the ranks disagree";
      case errc::cancelled:
        return "cancelled";
      case errc::timed_out:
        return "timed out";
      case errc::peer_lost:
        return "a rank was lost";
      case errc::closed:
        return "closed";
      case errc::aborted:
        return "aborted";
      case errc::unsupported:
        return "unsupported";
      case errc::limit_exceeded:
        return "a limit was exceeded";
      case errc::unauthorized:
        return "unauthorized";
      case errc::backend_failure:
        return "backend failure";
      case errc::no_quorum:
        return "no quorum";
    }
    return "unknown error";
  }

  std::error_condition default_error_condition(int code) const noexcept override {
    switch (static_cast<errc>(code)) {
      case errc::invalid_argument:
        return std::errc::invalid_argument;
      case errc::cancelled:
        return std::errc::operation_canceled;
      case errc::timed_out:
        return std::errc::timed_out;
      default:
        return {code, *this};
    }
  }
};

}  // namespace

const std::error_category& error_category() noexcept {
  static const category instance;
  return instance;
}

struct error::state {
  std::error_code code;
  std::string message;
  std::vector<int> ranks;
  std::atomic<std::size_t> copies{1};
};

error::error(std::error_code code, std::string message, std::vector<int> ranks) {
  if (!code) return;
  if (message.empty()) message = code.message();
  state_ = new state{.code = code, .message = std::move(message), .ranks = std::move(ranks)};
}

std::error_code error::code() const noexcept {
  return state_ != nullptr ? state_->code : std::error_code();
}

std::string_view error::message() const noexcept {
  return state_ != nullptr ? std::string_view(state_->message) : "";
}

std::span<const int> error::ranks() const noexcept {
  return state_ != nullptr ? state_->ranks : std::span<const int>();
}

void error::retain() const noexcept { state_->copies.fetch_add(1, std::memory_order_relaxed); }

void error::release() noexcept {
  if (state_->copies.fetch_sub(1, std::memory_order_acq_rel) == 1) delete state_;
}

exception::exception(convene::error e) : std::system_error(e.code()), error_(std::move(e)) {}

const char* exception::what() const noexcept {
  return error_.message().data();  // NOLINT(bugprone-suspicious-stringview-data-usage): ends in NUL
}

}  // namespace convene
