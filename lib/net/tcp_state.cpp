#include "net/tcp_state.hpp"

#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace convene::net {
namespace {

// The offset of `tcpi_bytes_received` in the kernel's `tcp_info`. glibc's struct ends before that
// field, and the kernel's header cannot be included beside glibc's.
constexpr std::size_t bytes_received_offset = 128;

template <class T>
T read_at(const void* base, std::size_t offset = 0) noexcept {
  T value;
  std::memcpy(&value, static_cast<const char*>(base) + offset, sizeof value);
  return value;
}

/// Copies the address, and returns the port.
std::uint16_t split(const sockaddr_storage& endpoint, void* address) noexcept {
  if (endpoint.ss_family == AF_INET) {
    const auto v4 = read_at<sockaddr_in>(&endpoint);
    std::memcpy(address, &v4.sin_addr, sizeof v4.sin_addr);
    return v4.sin_port;
  }
  const auto v6 = read_at<sockaddr_in6>(&endpoint);
  std::memcpy(address, &v6.sin6_addr, sizeof v6.sin6_addr);
  return v6.sin6_port;
}

}  // namespace

bool has_input(int socket) noexcept {
  int unread = 0;
  return ioctl(socket, SIOCINQ, &unread) == 0 && unread > 0;
}

std::size_t unacknowledged(int socket) noexcept {
  int outstanding = 0;
  return ioctl(socket, SIOCOUTQ, &outstanding) == 0 ? static_cast<std::size_t>(outstanding) : 0;
}

void keep_alive(int socket, std::chrono::seconds interval, int probes) {
  const auto set = [socket](int level, int name, int value) {
    if (setsockopt(socket, level, name, &value, sizeof value) != 0)
      core::raise_errno("cannot set up keepalive");
  };
  set(IPPROTO_TCP, TCP_KEEPIDLE, static_cast<int>(interval.count()));
  set(IPPROTO_TCP, TCP_KEEPINTVL, static_cast<int>(interval.count()));
  set(IPPROTO_TCP, TCP_KEEPCNT, probes);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
}

tcp_traffic traffic_of(int socket) noexcept {
  std::array<char, std::max(sizeof(tcp_info), bytes_received_offset + 8)> bytes{};
  socklen_t size = bytes.size();
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, bytes.data(), &size);
  const auto info = read_at<tcp_info>(bytes.data());
  return {.bytes_received = read_at<std::uint64_t>(bytes.data(), bytes_received_offset),
          .round_trip = std::chrono::microseconds(info.tcpi_rtt),
          .idle = std::chrono::milliseconds(info.tcpi_last_data_recv),
          .silence = std::chrono::milliseconds(
              std::min(info.tcpi_last_data_recv, info.tcpi_last_ack_recv))};
}

tcp_name name_of(int socket) noexcept {
  sockaddr_storage local{};
  sockaddr_storage remote{};
  socklen_t size = sizeof local;
  getsockname(socket, reinterpret_cast<sockaddr*>(&local), &size);
  getpeername(socket, reinterpret_cast<sockaddr*>(&remote), &size);
  tcp_name name{.family = static_cast<std::uint8_t>(local.ss_family)};
  name.id.idiag_sport = split(local, name.id.idiag_src);
  name.id.idiag_dport = split(remote, name.id.idiag_dst);
  name.id.idiag_cookie[0] = name.id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
  return name;
}

tcp_inspector::tcp_inspector() noexcept
    : netlink_(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG)) {}

std::optional<std::chrono::milliseconds> tcp_inspector::silence_of(
    const tcp_name& name) const noexcept {
  const std::optional<report> found = ask(name);
  return found && found->is_established ? std::optional(found->silence) : std::nullopt;
}

std::optional<uid_t> tcp_inspector::peer_user_of(const tcp_name& name) const noexcept {
  tcp_name reverse = name;
  std::swap(reverse.id.idiag_sport, reverse.id.idiag_dport);
  std::swap(reverse.id.idiag_src, reverse.id.idiag_dst);
  const std::optional<report> found = ask(reverse);
  return found && found->is_established ? std::optional(found->user) : std::nullopt;
}

std::optional<tcp_inspector::report> tcp_inspector::ask(const tcp_name& name) const noexcept {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{};
  request.header.nlmsg_len = sizeof request;
  request.header.nlmsg_type = SOCK_DIAG_BY_FAMILY;
  request.header.nlmsg_flags = NLM_F_REQUEST;
  request.body.sdiag_family = name.family;
  request.body.sdiag_protocol = IPPROTO_TCP;
  request.body.idiag_ext = 1 << (INET_DIAG_INFO - 1);
  request.body.id = name.id;
  if (send(netlink_.get(), &request, sizeof request, 0) < 0) return std::nullopt;

  // The kernel has replied within `send`: a header, the connection, and a list of attributes.
  std::array<char, 2048> reply{};
  const ssize_t size = recv(netlink_.get(), reply.data(), reply.size(), 0);
  if (size < 0 || read_at<nlmsghdr>(reply.data()).nlmsg_type != SOCK_DIAG_BY_FAMILY)
    return std::nullopt;
  std::size_t at = sizeof(nlmsghdr) + sizeof(inet_diag_msg);
  while (at + sizeof(nlattr) + sizeof(tcp_info) <= static_cast<std::size_t>(size)) {
    const auto attribute = read_at<nlattr>(reply.data(), at);
    if (attribute.nla_type == INET_DIAG_INFO) {
      const auto info = read_at<tcp_info>(reply.data(), at + sizeof attribute);
      return report{info.tcpi_state == TCP_ESTABLISHED,
                    read_at<inet_diag_msg>(reply.data(), sizeof(nlmsghdr)).idiag_uid,
                    std::chrono::milliseconds(info.tcpi_last_ack_recv)};
    }
    if (attribute.nla_len == 0) break;
    at += (std::size_t{attribute.nla_len} + 3) / 4 * 4;
  }
  return std::nullopt;
}

}  // namespace convene::net
