#include <convene/bundle.hpp>

#include "core/failure.hpp"
#include "tensor/checks.hpp"
#include "transfer/access.hpp"

namespace convene {

bundle& bundle::add(std::string name, tensor value) {
  error failure = kernels::check_memory(value.data(), value.size(), value.dtype(), "tensor");
  if (!failure) {
    // Reserve first, so that `push_back` cannot throw once the manifest has the entry.
    std::vector<tensor>& all = tensors_.edit();
    if (all.size() == all.capacity()) all.reserve(2 * all.size() + 1);
    failure = transfer::access::append(manifest_, {std::move(name), value.dtype(), value.shape()},
                                       value.device().is_cuda());
  }
  if (failure) throw exception(core::within("add", failure));
  tensors_.edit().push_back(std::move(value));
  return *this;
}

bundle& bundle::set_metadata(std::string bytes) {
  if (bytes.size() > manifest::max_metadata_bytes) {
    core::raise(errc::limit_exceeded, "set_metadata: {} bytes are more than the {} that it takes",
                bytes.size(), manifest::max_metadata_bytes);
  }
  const auto owner = std::make_shared<const std::string>(std::move(bytes));
  transfer::access::set_metadata(manifest_, {owner, owner->data()}, owner->size());
  return *this;
}

const tensor& bundle::at(std::size_t index) const {
  return tensors()[static_cast<std::size_t>(&manifest_.at(index) - manifest_.begin())];
}

const tensor& bundle::at(std::string_view name) const {
  return tensors()[static_cast<std::size_t>(&manifest_.at(name) - manifest_.begin())];
}

}  // namespace convene
