#include <catch2/generators/catch_generators.hpp>

#include "elastic/caller.hpp"
#include "elastic/door.hpp"
#include "support/pairs.hpp"

namespace convene::test {
namespace {

TEST_CASE_METHOD(with_a_door, "an acceptor alone leaves its executor no work") {
  CHECK(door.port() != 0);
  CHECK(io.run() == 0);
}

TEST_CASE_METHOD(with_a_door, "a deadline ends an accept, a join and a connect") {
  const auto soon = std::chrono::steady_clock::now() + 2ms;
  awaited<join_request> accepted;
  door.accept({.deadline = soon}, accepted.handler());
  wait_for(accepted);
  CHECK(*accepted.failure == errc::timed_out);
  CHECK(std::chrono::steady_clock::now() >= soon);

  door.close();
  awaited<communicator> joined;
  join(io.get_executor(), where, "", {.deadline = soon}, joined.handler());
  config pair = where;
  pair.rank = 1;
  pair.size = 2;
  awaited<communicator> connected;
  connect(io.get_executor(), pair, {.deadline = soon}, connected.handler());
  wait_for(joined, connected);
  CHECK(*joined.failure == errc::timed_out);
  CHECK(*connected.failure == errc::timed_out);
}

TEST_CASE_METHOD(with_a_door, "an accept ends on a timeout, a cancellation or a close") {
  std::array<awaited<join_request>, 5> accepts;
  door.accept({.timeout = 0s}, accepts[0].handler());
  door.accept({.timeout = 2ms}, accepts[1].handler());
  door.accept(asio::cancel_after(1ms, accepts[2].handler()));
  door.accept(accepts[3].handler());
  CHECK(!accepts[0].failure);
  wait_for(accepts[0], accepts[1], accepts[2]);
  door.close();
  door.accept(accepts[4].handler());
  wait_for(accepts[3], accepts[4]);
  CHECK(*accepts[0].failure == errc::timed_out);
  check_error(*accepts[1].failure, errc::timed_out, "accept: no request came within 2 ms");
  CHECK(*accepts[2].failure == errc::cancelled);
  check_error(*accepts[3].failure, errc::closed, "accept: the acceptor has been closed");
  CHECK(*accepts[4].failure == errc::closed);
  CHECK_NOTHROW(acceptor(io.get_executor(), where));
}

TEST_CASE_METHOD(with_a_door, "a loop that only polls finds a request") {
  const pending<communicator> joining = join(io.get_executor(), where, "", eager);
  for (bool found = false; !found;) {
    awaited<join_request> polled;
    door.accept({.timeout = 0s}, polled.handler());
    wait_for(polled);
    found = static_cast<bool>(polled.value);
    REQUIRE((found || *polled.failure == errc::timed_out));
  }
}

TEST_CASE_METHOD(with_a_door, "an acceptor says why it cannot listen") {
  const auto opening = [this](const config& settings) { acceptor(io.get_executor(), settings); };
  CHECK_THROWS_WITH(opening(where), ContainsSubstring("acceptor: cannot listen at 127.0.0.1 port"));
  where.host = "localhost:80";
  CHECK_THROWS_WITH(opening(where), ContainsSubstring("give only the host"));
  CHECK_THROWS_WITH(acceptor().accept(asio::detached), "accept: the acceptor is empty");
  where.host = "localhost";
  where.port = 0;
  CHECK_NOTHROW(opening(where));
}

TEST_CASE_METHOD(with_a_door, "a note of any bytes arrives whole, up to its limit") {
  std::string note(join_request::max_note_bytes, '\0');
  note.back() = '\xff';
  awaited<communicator> joined;
  join(io.get_executor(), where, note, joined.handler());
  {
    const join_request request = next_request();
    CHECK((request && request.size() == 1 && request.note() == note));
  }
  wait_for(joined);
  check_error(*joined.failure, errc::cancelled, "join: the request was declined");
  check_error(refusal_of(where, note + 'x'), errc::limit_exceeded, "longer than 4096 bytes");
}

TEST_CASE_METHOD(with_a_door, "a request is answered once") {
  const pending<communicator> joining = join(io.get_executor(), where, "note", eager);
  const join_request request = next_request();
  request.decline();
  request.decline();
  CHECK((!request && request.note() == "note"));
  CHECK_THROWS_WITH(request.admit(asio::detached), ContainsSubstring("has been answered"));
}

TEST_CASE_METHOD(with_a_door, "a caller that has given up is never accepted") {
  check_error(refusal_of(where, "", {.timeout = 200ms}), errc::timed_out, "port");
  const pending<communicator> joining = join(io.get_executor(), where, "second", eager);
  CHECK(next_request().note() == "second");
}

TEST_CASE_METHOD(with_a_door, "only the right secret and security get in") {
  config settings;
  settings.secret = "right";
  settings.log = log_level::off;
  open(settings);
  settings = where;
  settings.secret = "wrong";
  check_error(refusal_of(settings), errc::unauthorized, "has a different secret");
  settings.secret = "";
  check_error(refusal_of(settings), errc::unauthorized, "has a secret, but this rank has none");
  settings = where;
  settings.security = security_kind::authenticate;
  check_error(refusal_of(settings), errc::mismatch, "caller has CONVENE_SECURITY=authenticate");
  const pending<communicator> joining = join(io.get_executor(), where, "right", eager);
  CHECK(next_request().note() == "right");
}

TEST_CASE_METHOD(with_a_door, "a join never founds a group, and says where it has called") {
  door.close();
  where.connect_timeout = 300ms;
  check_error(
      refusal_of(where), errc::timed_out,
      fmt::format("at 127.0.0.1 port {}, no acceptor answers (Connection refused)", where.port));
}

TEST_CASE_METHOD(with_a_door, "a waiting caller moves on if its acceptor closes or is not used") {
  const acceptor second(io.get_executor(), config());
  where.host = fmt::format("localhost, 127.0.0.1:{}", second.port());
  const pending<communicator> joining = join(io.get_executor(), where, "note", eager);
  io.run_for(20ms);
  if (GENERATE(false, true)) door.close();
  awaited<join_request> accepted;
  second.accept(accepted.handler());
  wait_for(accepted);
  CHECK(accepted.value.note() == "note");
}

TEST_CASE("a list of acceptors is read as people write it") {
  config where;
  where.port = 7;
  where.host = " a,b:1 , [::1]:65535,[::2]\t::3,10.0.0.1:2,";
  std::string read;
  for (const auto& [host, port] : elastic::parse_acceptors(where))
    read += fmt::format("{} {}; ", host, port);
  CHECK(read == "a 7; b 1; [::1] 65535; [::2] 7; ::3 7; 10.0.0.1 2; ");

  const auto [host, text] =
      GENERATE(table<std::string, std::string>({{"", "names no acceptor"},
                                                {"a:", "port is not from"},
                                                {"a:65536", "port is not from"},
                                                {"a:0", "there is no port"},
                                                {"tcp://a:1", "it is a URL"}}));
  where.host = host;
  CHECK_THROWS_WITH(elastic::parse_acceptors(where), ContainsSubstring(text));
}

}  // namespace
}  // namespace convene::test
