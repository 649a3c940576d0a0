#include <convene/bundle.hpp>

#include "core/failure.hpp"
#include "tensor/checks.hpp"
#include "transfer/access.hpp"

namespace convene {

namespace {

/// Describes the last of `buffers` in `m`. If that fails, it removes the buffer and throws.
void describe_last(detail::buffer_list& buffers, manifest& m, std::string name) try {
  const tensor& added = buffers[buffers.size() - 1];
  error failure = kernels::check_memory(added.data(), added.size(), added.dtype(), "tensor");
  if (!failure) {
    failure = transfer::access::append(m, {std::move(name), added.dtype(), added.shape()},
                                       added.device().is_cuda());
  }
  if (failure) throw exception(core::within("add", failure));
} catch (...) {
  buffers.pop_back();
  throw;
}

bool is_plain_entry(const detail::buffer_list& buffers, std::size_t index) noexcept {
  return buffers.layout(index) == nullptr && !buffers.is_read_only(index);
}

[[noreturn]] void throw_no_tensor(std::string_view operation, const bundle& value,
                                  std::size_t index) {
  core::raise(errc::invalid_argument, "{}: {} is {}, so only `view` can give it", operation,
              transfer::quote(value.name(index)),
              transfer::access::buffers_of(value).is_read_only(index) ? "read-only" : "strided");
}

std::size_t index_of(const manifest& m, const manifest::entry& entry) noexcept {
  return static_cast<std::size_t>(&entry - m.begin());
}

}  // namespace

bundle& bundle::add(std::string name, tensor value) {
  buffers_.edit().push_back(std::move(value));
  describe_last(buffers_.edit(), manifest_, std::move(name));
  return *this;
}

bundle& bundle::add(std::string name, const const_strided_view& value, bool is_read_only) {
  buffers_.edit().push_back(value, is_read_only);
  describe_last(buffers_.edit(), manifest_, std::move(name));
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
  if (!is_plain_entry(*buffers_, index_of(manifest_, manifest_.at(index))))
    throw_no_tensor("at", *this, index);
  return (*buffers_)[index];
}

const tensor& bundle::at(std::string_view name) const {
  return at(index_of(manifest_, manifest_.at(name)));
}

const_strided_view bundle::view(std::size_t index) const {
  return buffers_->view(index_of(manifest_, manifest_.at(index)));
}

const_strided_view bundle::view(std::string_view name) const {
  return buffers_->view(index_of(manifest_, manifest_.at(name)));
}

void bundle::throw_not_plain() const {
  std::size_t index = 0;
  while (is_plain_entry(*buffers_, index)) ++index;
  throw_no_tensor("tensors", *this, index);
}

}  // namespace convene
