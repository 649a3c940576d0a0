#include <convene/detail/asio_guard.hpp>

namespace convene::detail {

// Its symbol's name describes the library's Asio, so a program with another Asio fails to link.
const char same_asio = 0;

}  // namespace convene::detail
