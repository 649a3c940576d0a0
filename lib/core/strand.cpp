#include "core/strand.hpp"

#include <memory>

#include <asio/strand.hpp>

namespace convene::core {
namespace {

/// An executor that is small enough for `any_io_executor` to store in place, and so not to count.
class shared_strand {
  using strand = asio::strand<asio::any_io_executor>;

 public:
  explicit shared_strand(strand inner) : inner_(std::make_shared<const strand>(std::move(inner))) {}

  template <class Function>
  void execute(Function&& function) const {
    inner_->execute(std::forward<Function>(function));
  }

  template <class Property>
    requires asio::can_query_v<const strand&, Property>
  decltype(auto) query(const Property& property) const noexcept {
    return asio::query(*inner_, property);
  }

  template <class Property>
    requires asio::can_require_v<const strand&, Property>
  shared_strand require(const Property& property) const {
    return shared_strand(asio::require(*inner_, property));
  }

  template <class Property>
    requires asio::can_prefer_v<const strand&, Property>
  shared_strand prefer(const Property& property) const {
    return shared_strand(asio::prefer(*inner_, property));
  }

  bool operator==(const shared_strand& other) const noexcept { return *inner_ == *other.inner_; }

 private:
  std::shared_ptr<const strand> inner_;
};

}  // namespace

asio::any_io_executor make_erased_strand(const asio::any_io_executor& executor) {
  return shared_strand(asio::make_strand(executor));
}

}  // namespace convene::core
