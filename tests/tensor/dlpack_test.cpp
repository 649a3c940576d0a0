#include <array>
#include <cstdint>
#include <limits>
#include <vector>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <dlpack/dlpack.h>

#include <convene/dlpack.hpp>
#include <convene/error.hpp>

namespace convene::test {
namespace {

using int64s = std::vector<std::int64_t>;

/// Another library's tensor of floats, which counts its deletions.
struct foreign_tensor {
  explicit foreign_tensor(int64s its_extents = {2, 3}, int64s its_strides = {})
      : extents(std::move(its_extents)), strides(std::move(its_strides)) {
    managed.version = {1, 0};
    managed.manager_ctx = &deletions;
    managed.deleter = [](auto* self) { ++*static_cast<int*>(self->manager_ctx); };
    described = {.data = memory.data(),
                 .device = {kDLCPU, 0},
                 .ndim = static_cast<std::int32_t>(extents.size()),
                 .dtype = {kDLFloat, 32, 1},
                 .shape = extents.data(),
                 .strides = strides.empty() ? nullptr : strides.data(),
                 .byte_offset = 0};
  }

  tensor take() { return from_dlpack(&managed); }

  void check_rejected(errc code, const char* words) {
    INFO(words);
    error rejection;
    try {
      take();
    } catch (const exception& e) {
      rejection = e.error();
    }
    CHECK(rejection == code);
    CHECK_THAT(std::string(rejection.message()), Catch::Matchers::StartsWith("from_dlpack: ") &&
                                                     Catch::Matchers::ContainsSubstring(words));
    CHECK(std::exchange(deletions, 0) == 1);
  }

  std::array<float, 8> memory{};
  int64s extents;
  int64s strides;
  int deletions = 0;
  DLManagedTensorVersioned managed{};
  DLTensor& described = managed.dl_tensor;
};

TEST_CASE_METHOD(foreign_tensor, "an import shares the memory until its last copy goes") {
  described.byte_offset = 2 * sizeof(float);
  tensor first = take();
  CHECK(first.data() == &memory[2]);
  CHECK(first.dtype() == dtype::float32);
  CHECK(first.shape() == shape(2, 3));
  tensor copy = first;
  first = {};
  CHECK(deletions == 0);
  copy = {};
  CHECK(deletions == 1);

  CHECK(view_dlpack(described).data() == &memory[2]);
  managed.deleter = nullptr;
  take();
  CHECK(deletions == 1);
}

TEST_CASE_METHOD(foreign_tensor, "an unversioned import is deleted once, taken or rejected") {
  DLManagedTensor old{described, &deletions,
                      [](auto* self) { ++*static_cast<int*>(self->manager_ctx); }};
  tensor taken = from_dlpack(&old);
  CHECK(taken.data() == memory.data());
  CHECK(deletions == 0);
  taken = {};
  CHECK(deletions == 1);
  old.dl_tensor.ndim = -1;
  CHECK_THROWS_AS(from_dlpack(&old), exception);
  CHECK(deletions == 2);
  CHECK_THROWS_AS(from_dlpack(static_cast<DLManagedTensor*>(nullptr)), exception);
}

TEST_CASE_METHOD(foreign_tensor, "an import heeds the major version and the read-only flag") {
  managed.version = {2, 0};
  check_rejected(errc::unsupported, "DLPack 2.0, not 1.x");
  managed.version = {1, 99};
  managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  check_rejected(errc::invalid_argument, "read-only");
  CHECK(from_dlpack(&managed, dlpack_access::read_only).data() == memory.data());
  managed.flags = DLPACK_FLAG_BITMASK_IS_COPIED;
  CHECK(take().data() == memory.data());
}

TEST_CASE("only strides that move an element are rejected") {
  foreign_tensor({2, 3}, {1, 2})
      .check_rejected(errc::unsupported, "strided, with shape [2, 3] and strides [1, 2]");
  foreign_tensor({2, 3}, {4, 1}).check_rejected(errc::unsupported, "strided");
  foreign_tensor({2, 3}, {0, 1}).check_rejected(errc::unsupported, "strided");
  foreign_tensor({3}, {-1}).check_rejected(errc::unsupported, "strided");
  CHECK(foreign_tensor({2, 3}, {3, 1}).take().size() == 6);
  CHECK(foreign_tensor({1, 2, 1, 3, 1}, {0, 3, -7, 1, 99}).take().size() == 6);
  CHECK(foreign_tensor({2, 0, 3}, {5, 5, 5}).take().shape() == shape(2, 0, 3));
  CHECK(foreign_tensor(int64s()).take().shape() == shape());
}

TEST_CASE_METHOD(foreign_tensor, "an import's extents and addresses are checked") {
  CHECK(foreign_tensor(int64s(8, 1)).take().size() == 1);
  foreign_tensor(int64s(9, 1)).check_rejected(errc::invalid_argument, "9 dimensions");
  foreign_tensor({0, -3}).check_rejected(errc::invalid_argument, "negative (-3)");
  foreign_tensor({1L << 32, 1L << 32}).check_rejected(errc::invalid_argument, "more than");
  described.byte_offset = std::numeric_limits<std::uint64_t>::max();
  check_rejected(errc::invalid_argument, "overflow");
  described.byte_offset -= reinterpret_cast<std::uintptr_t>(memory.data());
  check_rejected(errc::invalid_argument, "overflow");
  described.data = nullptr;
  check_rejected(errc::invalid_argument, "6 elements at a null pointer");
  described.shape = nullptr;
  check_rejected(errc::invalid_argument, "2 extents at a null pointer");
}

TEST_CASE_METHOD(foreign_tensor, "DLPack's devices are the host, a GPU, or rejected") {
  described.device = {kDLVulkan, 0};
  check_rejected(errc::unsupported, "device type 7");
  described.device = {kDLCUDA, -1};
  check_rejected(errc::invalid_argument, "no GPU's index");
  described.device = {kDLCUDAHost, 1};
  CHECK(take().device() == device::host());
  described.device = {kDLCUDAManaged, 1};
  CHECK(take().device() == device::cuda(1));
  described.device = {kDLCUDA, 3};
  CHECK(from_dlpack(to_dlpack(take())).device() == device::cuda(3));
}

TEST_CASE_METHOD(foreign_tensor, "every dtype has its DLPack type, and others are rejected") {
  constexpr std::array codes{kDLInt,
                             kDLUInt,
                             kDLInt,
                             kDLUInt,
                             kDLInt,
                             kDLUInt,
                             kDLFloat,
                             kDLBfloat,
                             kDLFloat,
                             kDLFloat,
                             kDLInt,
                             kDLBool,
                             kDLFloat8_e4m3fn,
                             kDLFloat8_e5m2,
                             kDLUInt,
                             kDLComplex,
                             kDLComplex,
                             kDLFloat8_e4m3fnuz,
                             kDLFloat8_e5m2fnuz,
                             kDLFloat8_e8m0fnu,
                             kDLFloat4_e2m1fn};
  static_assert(static_cast<dtype>(codes.size()) == dtype::indexed_float32);
  for (std::size_t i = 0; i < codes.size(); ++i) {
    const auto type = static_cast<dtype>(i);
    auto* const given = to_dlpack(tensor(type, shape(2)));
    CHECK(given->dl_tensor.dtype.code == codes[i]);
    const std::size_t lanes = type == dtype::float4_e2m1x2 ? 2 : 1;
    CHECK(given->dl_tensor.dtype.lanes == lanes);
    CHECK(given->dl_tensor.dtype.bits == 8 * size_of(type) / lanes);
    CHECK(from_dlpack(given).dtype() == type);
  }
  for (std::size_t i = codes.size(); size_of(static_cast<dtype>(i)) > 0; ++i) {
    CHECK_THROWS_WITH(to_dlpack(tensor(static_cast<dtype>(i), shape(2))),
                      Catch::Matchers::ContainsSubstring("DLPack has no type for indexed_"));
  }
  described.dtype = {kDLFloat4_e2m1fn, 4, 1};
  check_rejected(errc::unsupported, "1 lanes, not 2");
  described.dtype = {kDLFloat, 32, 4};
  check_rejected(errc::unsupported, "4 lanes");
  described.dtype = {kDLComplex, 32, 1};
  check_rejected(errc::unsupported, "type code 5 with 32 bits");
  described.dtype = {kDLFloat8_e4m3, 8, 1};
  check_rejected(errc::unsupported, "type code 8 with 8 bits");
}

TEST_CASE_METHOD(foreign_tensor, "an export holds the memory until its deleter is called") {
  DLManagedTensorVersioned* const versioned = to_dlpack(take(), dlpack_access::read_only);
  CHECK(versioned->version.major == 1);
  CHECK(versioned->flags == DLPACK_FLAG_BITMASK_READ_ONLY);
  DLManagedTensor* const old = to_dlpack_unversioned(take());
  for (const DLTensor& given : {versioned->dl_tensor, old->dl_tensor}) {
    CHECK(given.data == memory.data());
    CHECK(given.byte_offset == 0);
    CHECK(given.device.device_type == kDLCPU);
    CHECK(int64s(given.shape, given.shape + given.ndim) == int64s{2, 3});
    CHECK(int64s(given.strides, given.strides + given.ndim) == int64s{3, 1});
  }
  CHECK(deletions == 0);
  versioned->deleter(versioned);
  CHECK(deletions == 1);
  old->deleter(old);
  CHECK(deletions == 2);
}

TEST_CASE("scalars and empty tensors are exported, and malformed ones are not") {
  for (const shape& extents : {shape(), shape(0), shape(0, 1L << 58, 1L << 58)}) {
    auto* const given = to_dlpack(tensor(dtype::int8, extents));
    CHECK((given->dl_tensor.data == nullptr) == (extents.elements() == 0));
    CHECK(from_dlpack(given).shape() == extents);
  }
  const tensor unknown(tensor_view(nullptr, static_cast<dtype>(99), shape(0)), nullptr);
  CHECK_THROWS_WITH(to_dlpack(unknown), "to_dlpack: the tensor's dtype is 99, which is not one");
}

}  // namespace
}  // namespace convene::test
