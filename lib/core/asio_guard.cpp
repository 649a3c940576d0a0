#include <convene/detail/asio_guard.hpp>

namespace convene::detail {

const char same_asio = 0;

}  // namespace convene::detail
