"""The inference server, as real processes on loopback."""

import json
import os
import re
import runpy
import select
import signal
import socket
import struct

from support.processes import BUILD, LINKS, ROOT, RUN, TIMEOUT, ProcessTest, eventually

SERVER = BUILD / "examples/server/server"
LOAD = ROOT / "tools/bench/server.py"
# No timeout ends anything unless a test asks for it.
PATIENT = {"--idle-timeout": 240, "--request-timeout": 240, "--drain-timeout": 240}


def message(start, *headers, body=b""):
    lines = [f"{start} HTTP/1.1", "Host: test", *headers, "", ""]
    return "\r\n".join(lines).encode("latin-1") + body


def post(body, *headers):
    return message("POST /embed", f"Content-Length: {len(body)}", *headers, body=body)


def embed(text, *headers):
    return post(json.dumps({"text": text}).encode(), *headers)


class Client:
    """Sends exactly the bytes that it is given."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), TIMEOUT)
        self.input = self.socket.makefile("rb")
        self.headers = {}

    def close(self):
        self.input.close()
        self.socket.close()

    def reset(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def send(self, data):
        self.socket.sendall(data)
        return self

    def read(self, head=False):
        """Returns the status and the body."""
        status = int(re.fullmatch(rb"HTTP/1\.1 (\d+) [A-Z].*\r\n", self.input.readline())[1])
        self.headers = {}
        while line := self.input.readline().strip():
            self.headers.update([line.decode().split(": ")])
        if head or status == 100:
            return status, None
        return status, json.loads(self.input.read(int(self.headers["Content-Length"])))

    def ended(self):
        return self.input.read() == b""


class ServerTest(ProcessTest):
    def command(self, flags):
        defaults = [f"{name}={value}" for name, value in PATIENT.items() if name not in flags]
        return (SERVER, "--port", 0, *defaults, *flags)

    def await_listening(self, process):
        line = process.stdout.readline()
        if not (found := re.fullmatch(r"listening on http://127\.0\.0\.1:(\d+)\n", line)):
            self.fail(line or process.stderr.read())
        self.http_port = int(found[1])

    def serve(self, size, *flags, **variables):
        """Starts the ranks with no launcher, so that each gets its own signals."""
        place = {"WORLD_SIZE": size, "MASTER_PORT": self.port, **variables}
        ranks = [self.start(*self.command(flags), RANK=r, **place) for r in range(size)]
        self.await_listening(ranks[0])
        return ranks

    def stop(self, ranks, status=0):
        """Returns what each logged. The status shows a sanitizer's findings too."""
        ranks[0].terminate()
        return [self.finish(rank, status)[1] for rank in ranks]

    def freeze(self, rank):
        """No request can finish until the rank gets SIGCONT."""
        rank.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, rank.pid, os.WSTOPPED)

    def client(self):
        client = Client(self.http_port)
        self.addCleanup(client.close)
        return client

    def ask(self, request):
        client = self.client()
        answer = client.send(request).read()
        client.close()
        return answer

    def curl(self, path, *flags, status=0):
        url = f"http://127.0.0.1:{self.http_port}{path}"
        return self.finish(self.start("curl", "-qsS", "--noproxy", "*", *flags, url), status)

    def health(self):
        return self.ask(message("GET /health"))

    def counts(self, name):
        return [rank[name] for rank in self.ask(message("GET /stats"))[1]["ranks"]]

    def await_running(self, count):
        eventually(lambda: self.health()[1]["running"] == count)

    def await_counts(self, name, expected):
        eventually(lambda: self.counts(name) == expected)

    def assert_error(self, answer, status, pattern):
        self.assertEqual(answer[0], status, answer)
        self.assertRegex(answer[1]["error"], pattern)


class AnswerTest(ServerTest):
    def answers(self, size, *flags, **variables):
        ranks = self.serve(size, *flags, **variables)
        texts = ("a", "ab", "ba", 'naïve "quoted" \\ \0 \n 🙂', "long " * 50)
        answers = [self.curl("/embed", "-f", "-d", json.dumps({"text": t}))[0] for t in texts]
        self.assertEqual(self.stop(ranks), [""] * size)
        return answers

    def test_any_number_of_ranks_gives_the_answers_of_one(self):
        expected = self.answers(1)
        self.assertEqual(len(set(expected)), len(expected))
        self.assertEqual(len(json.loads(expected[0])["embedding"]), 64)
        for size, link in zip((4, 3, 2), LINKS, strict=True):
            self.assertEqual(self.answers(size, **link), expected)
        # So the comparison would notice a single hidden unit that no rank computed.
        self.assertNotEqual(self.answers(1, "--hidden", 255), expected)

    def test_a_rank_may_have_no_hidden_units(self):
        self.assertEqual(self.answers(3, "--hidden", 2), self.answers(1, "--hidden", 2))

    def test_no_answer_is_wrong_under_wrk_while_clients_hang_up(self):
        load = (LOAD, "--build", BUILD, "--ranks", 3, "--seconds", 3, "--tokens", 4, "--json")
        report = json.loads(self.finish(self.start(*load, "--", "--layers=2", "--hidden=16"))[0])
        self.assertEqual((report["wrong"], report["errors"]), (0, 0))
        self.assertGreater(report["right"], 0)
        self.assertGreater(report["hang_ups"], 0)
        ended = {rank["completed"] + rank["cancelled"] for rank in report["ranks"]}
        self.assertEqual((len(report["ranks"]), len(ended)), (3, 1))

    def test_the_load_script_notices_wrong_answers(self):
        ranks = self.serve(1, "--hidden", 1)
        run_wrk = runpy.run_path(str(LOAD))["run_wrk"]
        report = run_wrk(self.http_port, {'{"text": "a"}': '{"embedding":[]}\n'}, 1, 1)
        self.assertEqual(report["right"], 0)
        self.assertGreater(report["wrong"], 0)
        self.stop(ranks)


class HttpTest(ServerTest):
    def test_curl_reuses_a_connection_and_may_wait_for_a_100(self):
        ranks = self.serve(2)
        data = ("-d", '{"text": "hello"}')
        expected, _ = self.curl("/embed", *data)
        output, log = self.curl("/embed?n=[1-2]", "-v", "-H", "Expect: 100-continue", *data)
        self.assertEqual(output, 2 * expected)
        self.assertEqual(log.count("< HTTP/1.1 100 Continue"), 2)
        self.assertEqual(log.count("* Connected to"), 1)
        self.assertEqual(
            self.curl("/embed", "-H", "Transfer-Encoding: chunked", *data)[0], expected
        )
        self.assertEqual(self.curl("/embed", "--http1.0", *data)[0], expected)
        self.assertRegex(self.curl("/health", "-I")[0], r"\AHTTP/1.1 200 OK\n")
        self.stop(ranks)

    def test_pipelined_requests_are_answered_in_order_however_they_are_cut(self):
        ranks = self.serve(2)
        first, second = self.ask(embed("first" * 9)), self.ask(embed("2"))
        stream = embed("first" * 9) + b"\r\n" + message("HEAD /health") + post(b"{")
        stream += message("GET http://test/health") + embed("2", "Connection: close")
        for step in (len(stream), 1):
            client = self.client()
            client.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for at in range(0, len(stream), step):
                client.send(stream[at : at + step])
            self.assertEqual(client.read(), first)
            self.assertEqual(client.read(head=True), (200, None))
            self.assertEqual(client.read()[0], 400)
            self.assertEqual(client.read(), (200, {"status": "ok", "ranks": 2, "running": 0}))
            self.assertEqual(client.read(), second)
            self.assertTrue(client.ended())
            client.close()
        self.stop(ranks)

    def test_a_mistaken_request_is_explained_and_its_connection_goes_on(self):
        ranks = self.serve(1)
        client = self.client()
        for request, status, pattern in (
            (post(b""), 400, "not JSON"),
            (post(b'{"text": "\xff"}'), 400, "not JSON.*UTF-8"),
            (post(b'{"text": 1e999}'), 400, "not JSON"),
            (post(b"[" * 4000 + b"]" * 4000), 400, "must be like"),
            (post(b'{"text": 5}'), 400, "must be like"),
            (embed(""), 400, "at least one character"),
            (message('GET /a"b\\\xff'), 404, 'no /a"b\\\\\ufffd;'),
            (message("DELETE /health"), 405, "GET, HEAD"),
            (message("GET /embed"), 405, "POST"),
        ):
            self.assert_error(client.send(request).read(), status, pattern)
        self.assertEqual(client.headers["Allow"], "POST")
        self.assertEqual(self.counts("tokens"), [0])
        self.stop(ranks)

    def test_an_unreadable_request_is_explained_and_its_connection_ends(self):
        ranks = self.serve(1, "--max-body", 20)
        chunked = message("POST /embed", "Transfer-Encoding: chunked")
        self.assertEqual(self.ask(embed("12345678"))[0], 200)
        for request, status, pattern in (
            (embed("123456789"), 413, "over 20 bytes"),
            (embed("x" * 100_000), 413, "over 20 bytes"),
            (message("POST /embed", "Content-Length: 21", "Expect: 100-continue"), 413, "over 20"),
            (chunked + b"8\r\n12345678\r\n" * 3, 413, "over 20 bytes"),
            (chunked + b"1;" + b"x" * 9000, 431, "over 8192 bytes"),
            (message("GET /health", "Long: " + "x" * 9000), 431, "over 8192 bytes"),
            (message("GET /" + "x" * 5000, "Long: " + "x" * 5000), 431, "over 8192 bytes"),
            (b"not http\r\n\r\n", 400, "malformed"),
            (chunked + b"zz\r\n", 400, "malformed"),
            (message("POST /embed", "Content-Length: -1"), 400, "Content-Length"),
            (post(b"{}", "Content-Length: 3"), 400, "Content-Length"),
            (post(b"{}", "Transfer-Encoding: chunked"), 400, "Transfer-Encoding"),
            (post(b"{}", "Transfer-Encoding: gzip"), 400, "Transfer-Encoding"),
            (message("POST /embed", "Transfer-Encoding: gzip"), 501, "only .* chunked"),
            (post(b"{}", "Expect: more"), 417, "100-continue"),
            (b"GET /health HTTP/1.1\r\n\r\n", 400, "Host"),
        ):
            with self.subTest(request[:90]):
                client = self.client()
                self.assert_error(client.send(request).read(), status, pattern)
                self.assertTrue(client.ended())
                client.close()
        self.stop(ranks)

    def test_silent_and_slow_clients_are_dropped(self):
        ranks = self.serve(1, "--idle-timeout", 0.2)
        self.assertTrue(self.client().ended())
        # The server is frozen so that the first bytes are there when it accepts.
        self.freeze(ranks[0])
        slow = self.client().send(b"GET /")
        ranks[0].send_signal(signal.SIGCONT)
        while not select.select([slow.socket], [], [], 0.02)[0]:
            slow.send(b"x")
        self.assert_error(slow.read(), 408, "too long")
        slow.close()
        self.stop(ranks)

    def test_a_connection_past_the_limit_waits_its_turn(self):
        ranks = self.serve(1, "--max-connections", 2)
        first, second, third = (self.client().send(embed("a")) for _ in range(3))
        answer = second.read()
        for _ in range(5):
            self.assertEqual(first.read(), answer)
            first.send(embed("a"))
        self.assertEqual(select.select([third.socket], [], [], 0)[0], [])
        first.close()
        self.assertEqual(third.read(), answer)
        self.stop(ranks)

    def test_a_request_past_the_limit_is_refused(self):
        ranks = self.serve(2, "--max-requests", 2)
        expected = self.ask(embed("a"))
        self.freeze(ranks[1])
        admitted = [self.client().send(embed("a")) for _ in range(2)]
        self.await_running(2)
        self.assert_error(self.ask(embed("a")), 503, "too many requests")
        ranks[1].send_signal(signal.SIGCONT)
        self.assertEqual([client.read() for client in admitted], [expected] * 2)
        self.assertEqual(self.ask(embed("a")), expected)
        self.stop(ranks)


class CancellationTest(ServerTest):
    def test_a_hang_up_stops_every_rank_in_the_middle_of_a_layer(self):
        # Over 10^11 multiplications, with no collective before their end.
        tokens = 100_000
        ranks = self.serve(3, "--layers", 1, "--hidden", 16384, "--max-body", 1 << 20)
        expected = self.ask(embed("a"))
        self.await_counts("completed", [1] * 3)
        client = self.client().send(embed("x" * tokens))
        eventually(lambda: min(self.counts("tokens")) > 1)
        self.assertEqual(self.ask(embed("a")), expected)
        client.close()
        self.await_counts("cancelled", [1] * 3)
        self.assertEqual(self.counts("running"), [0] * 3)
        computed = self.counts("tokens")
        self.assertLess(max(computed), tokens)
        self.assertEqual(self.ask(embed("a")), expected)
        self.assertEqual(self.counts("tokens"), [count + 1 for count in computed])
        self.stop(ranks)

    def test_a_rank_that_starts_a_request_late_finds_it_cancelled(self):
        ranks = self.serve(3)
        self.freeze(ranks[2])
        closing, resetting = (self.client().send(embed("a")) for _ in range(2))
        pipelining = self.client().send(embed("a") * 200)
        curl = self.start(
            "curl",
            "-qs",
            "--noproxy",
            "*",
            "-d",
            '{"text": "a"}',
            f"127.0.0.1:{self.http_port}/embed",
        )
        self.await_running(4)
        closing.close()
        resetting.reset()
        pipelining.close()
        curl.terminate()
        self.await_running(0)
        ranks[2].send_signal(signal.SIGCONT)
        self.await_counts("cancelled", [4] * 3)
        self.assertEqual(self.counts("completed"), [0] * 3)
        self.stop(ranks)

    def test_a_stuck_rank_times_requests_out_and_cannot_keep_rank_0_from_stopping(self):
        ranks = self.serve(2, "--request-timeout", 0.1, "--drain-timeout", 0.1)
        self.freeze(ranks[1])
        self.assert_error(self.ask(embed("a")), 504, "timed out after 100 ms")
        self.assert_error(self.ask(message("GET /stats")), 504, "waiting for rank 1")
        self.assertEqual(self.health(), (200, {"status": "ok", "ranks": 2, "running": 0}))
        self.stop(ranks[:1])


class LifeTest(ServerTest):
    def refuses_connections(self):
        try:
            self.client().close()
        except (ConnectionRefusedError, ConnectionResetError):
            return True
        return False

    def test_sigterm_to_any_rank_lets_the_requests_that_have_begun_finish(self):
        for signalled in ([0], [1], [0, 1, 2]):
            ranks = self.serve(3)
            idle, running, arriving = (self.client() for _ in range(3))
            expected = idle.send(embed("a")).read()
            self.await_counts("completed", [1] * 3)
            self.freeze(ranks[2])
            arriving.send(message("GET /health")[:-2])
            running.send(embed("a"))
            self.await_running(1)
            for rank in signalled:
                ranks[rank].terminate()
            self.assertTrue(idle.ended())
            self.assertTrue(self.refuses_connections())
            status, body = arriving.send(b"\r\n").read()
            self.assertEqual((status, body["status"]), (503, "draining"))
            ranks[2].send_signal(signal.SIGCONT)
            self.assertEqual(running.read(), expected)
            self.assertEqual(running.headers["Connection"], "close")
            running.close()
            arriving.close()
            self.assertEqual([self.finish(rank)[1] for rank in ranks], [""] * 3)

    def test_convene_run_passes_sigterm_on_and_the_workers_serve_until_the_end(self):
        job = self.start(RUN, "-n", 3, "--grace", TIMEOUT, *self.command(()))
        self.await_listening(job)
        idle, late = self.client(), self.client()
        expected = idle.send(embed("a")).read()
        head, body = embed("a", "Expect: 100-continue").split(b"\r\n\r\n")
        self.assertEqual(late.send(head + b"\r\n\r\n").read()[0], 100)
        job.terminate()
        self.assertTrue(idle.ended())
        self.assertEqual(late.send(body).read(), expected)
        late.close()
        self.assertEqual(self.finish(job)[1], "")

    def test_draining_gives_up_after_its_timeout(self):
        ranks = self.serve(2, "--drain-timeout", 0.1)
        self.freeze(ranks[1])
        client = self.client().send(embed("a"))
        self.await_running(1)
        ranks[0].terminate()
        self.assertTrue(client.ended())
        self.finish(ranks[0])

    def test_health_names_a_lost_rank_with_no_request_to_find_it(self):
        ranks = self.serve(3)
        self.assertEqual(self.health()[0], 200)
        ranks[1].kill()
        eventually(lambda: self.health()[0] != 200)
        self.assert_error(self.health(), 503, "rank 1 was lost")
        self.assertIn("503", self.curl("/health", "-f", status=22)[1])
        self.assert_error(self.ask(embed("a")), 503, "rank 1 was lost")
        self.assertIn("rank 1 was lost", self.finish(ranks[2], 1)[1])
        self.assertIn("rank 1 was lost", self.stop(ranks[:1], 1)[0])

    def test_with_shrink_the_survivors_give_the_same_answers(self):
        ranks = self.serve(4, "--shrink")
        expected = self.ask(embed("hello"))
        for size in (3, 2):
            victim = ranks.pop(1)
            self.freeze(victim)
            in_flight = self.client().send(embed("hello"))
            self.await_running(1)
            victim.kill()
            self.assert_error(in_flight.read(), 503, rf"rank {4 - size}( of the world\))? was lost")
            recovered = (200, {"status": "ok", "ranks": size, "running": 0})
            eventually(lambda recovered=recovered: self.health() == recovered)
            self.assertEqual(self.ask(embed("hello")), expected)
        self.stop(ranks[::-1])

    def test_a_replacement_rank_is_taken_in_while_requests_run(self):
        for link in LINKS:
            door = self.reserve_port()
            ranks = self.serve(3, "--join-port", door, **link)
            expected = self.ask(embed("hello"))
            joining = self.command(("--join", f"127.0.0.1:{door}"))
            for victim in (1, 2):  # The second is the first's replacement.
                ranks.pop(victim).kill()
                recovered = (200, {"status": "ok", "ranks": 2, "running": 0})
                eventually(lambda recovered=recovered: self.health() == recovered)
                ranks.append(self.start(*joining, **link))
                client = self.client()
                while self.health()[1]["ranks"] == 2:
                    client.send(embed("hello") * 4)
                    self.assertEqual([client.read() for _ in range(4)], [expected] * 4)
                self.assertEqual(self.ask(embed("hello")), expected)
                pids = [rank["pid"] for rank in self.ask(message("GET /stats"))[1]["ranks"]]
                self.assertEqual(pids, [rank.pid for rank in ranks])
            stranger = self.start(*joining, "--seed", 2, **link)
            self.assertIn("declined: the server has --layers 4", self.finish(stranger, 1)[1])
            self.stop(ranks[::-1])

    def test_the_workers_do_not_outlive_rank_0(self):
        for flags in ((), ("--shrink",)):
            ranks = self.serve(3, *flags)
            self.await_counts("running", [0] * 3)
            ranks[0].kill()
            # The second to notice may hear first that the other has left.
            errors = [self.finish(worker, 1)[1] for worker in ranks[1:]]
            self.assertIn("rank 0 was lost", "".join(errors))

    def test_a_wrong_start_is_explained(self):
        self.assertIn("--hidden", self.finish(self.start(SERVER, "--hidden", 0), 2)[1])
        taken = self.listen().getsockname()[1]
        job = self.start(RUN, "-n", 2, SERVER, "--port", taken)
        self.assertIn(f"cannot listen on 127.0.0.1, port {taken}", self.finish(job, 1)[1])
        place = {"WORLD_SIZE": 2, "MASTER_PORT": self.port}
        ranks = [self.start(*self.command(("--seed", r)), RANK=r, **place) for r in range(2)]
        for rank in ranks:
            self.assertIn("the ranks differ", self.finish(rank, 1)[1])
