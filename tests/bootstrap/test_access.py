"""Groups that have been given no secret, and the settings that say who is let in."""

import os
import signal
import socket
import tempfile
import unittest
from pathlib import Path

from support import protocol as p
from support import store_client as q
from support.hosts import TwoHosts
from support.launcher_store import LauncherStore
from support.processes import ACTOR, RUN, ProcessTest, eventually

NOBODY = ("--user", 65534)
WHAT_TO_SET = "with no secret, .* set CONVENE_SECRET or CONVENE_SECRET_FILE to the same"
IN_LAUNCHERS_STORE = {"TORCHELASTIC_USE_AGENT_STORE": True}


@unittest.skipIf(os.geteuid() != 0, "becoming another user needs root")
class OtherUserTest(ProcessTest):
    def refuse_another_user(self, **variables):
        for link in ("auto", "tcp"):
            rank_0 = self.rank(0, 2, CONVENE_LINK=link, **variables)
            p.FakeRank(self).connect()
            strangers = [
                self.rank(r, 2, *NOBODY, CONVENE_LINK=link, **variables, **more)
                for r, more in ((0, {}), (1, {}), (1, {"CONVENE_SECURITY": "none"}))
            ]
            self.all_fail(strangers, f"does not admit this rank: {WHAT_TO_SET}", "unauthorized")
            log, _ = self.all_succeed([rank_0, self.rank(1, 2, CONVENE_LINK=link, **variables)])
            self.assertRegex(log, f"warning: refused a connection from 127.0.0.1: {WHAT_TO_SET}")
            self.assertEqual(log.count("warning"), 1, log)
            yield

    def test_cannot_join_at_our_store(self):
        for _ in self.refuse_another_user():
            pass

    def test_cannot_join_at_a_launchers_store(self):
        store = LauncherStore(self)
        for _ in self.refuse_another_user(**IN_LAUNCHERS_STORE):
            store.values.clear()

    def test_cannot_draw_our_ranks_to_a_group_of_its_own(self):
        store = LauncherStore(self)
        for security in ("encrypt", "none"):
            store.values.clear()
            lure = self.rank(0, 2, *NOBODY, CONVENE_SECURITY=security, **IN_LAUNCHERS_STORE)
            eventually(lambda: p.KEY in store.values)
            self.all_fail([self.rank(1, 2, **IN_LAUNCHERS_STORE)], WHAT_TO_SET, "unauthorized")
            self.assertIsNone(lure.poll())
            lure.kill()

    def test_gets_no_secret_and_no_store(self):
        store = LauncherStore(self)
        self.rank(0, 2, *NOBODY, **IN_LAUNCHERS_STORE)
        bootstrap_id = int(eventually(lambda: store.values.get(p.KEY)).split()[2])
        self.assertEqual(p.fetch_secret(bootstrap_id), b"")
        self.setUp()
        self.rank(0, 2, *NOBODY)
        client = q.StoreClient(self.connect())
        self.assertTrue(q.is_closed(client.ask(q.SET, p.KEY, b"x" * 100).socket))

    def test_gets_no_store_by_closing_early(self):
        rank_0 = self.rank(0, 2, *NOBODY)
        self.connect()
        rank_0.send_signal(signal.SIGSTOP)
        client = q.StoreClient(self.connect()).ask(q.GET, p.KEY * 9)
        client.socket.shutdown(socket.SHUT_WR)
        rank_0.send_signal(signal.SIGCONT)
        self.assertTrue(q.is_closed(client.socket))

    def test_a_secret_that_it_offers_is_not_taken(self):
        LauncherStore(self).put(
            p.KEY, b"127.0.0.1 %d 7 0" % (lure := self.listen()).getsockname()[1]
        )
        offer = self.enterContext(socket.socket(socket.AF_UNIX))
        offer.bind(p.secret_socket(7))
        offer.listen()
        rank = self.rank(1, 2, *NOBODY, **IN_LAUNCHERS_STORE)
        self.assertTrue(q.is_closed(self.accept(offer)))
        self.assertEqual(p.read(self.accept(lure), len(p.MAGIC)), p.MAGIC)
        self.assertIsNone(rank.poll())

    def test_joins_where_security_is_off(self):
        settings = {"CONVENE_SECURITY": " None "}
        self.all_succeed(
            [self.rank(0, 2, CONVENE_SECRET="x", **settings), self.rank(1, 2, *NOBODY, **settings)]
        )


class StoreTamperingTest(ProcessTest):
    def test_a_copied_address_does_not_lead_a_rank_into_another_group(self):
        store = LauncherStore(self)
        for secret in ("", "one for both"):
            store.values.clear()
            settings = {"CONVENE_SECRET": secret, **IN_LAUNCHERS_STORE}
            other = self.rank(0, 2, "--name", "other", **settings)
            store.put(p.KEY, *eventually(lambda: list(store.values.values())))
            self.all_fail([self.rank(1, 2, **settings)], "rank 0 at", "unauthorized")
            self.all_succeed([other, self.rank(1, 2, "--name", "other", **settings)])


class OtherHostTest(TwoHosts):
    def test_it_is_refused_and_both_say_what_to_set(self):
        settings = {"CONVENE_SECRET": "", "CONVENE_LOG": "warning"}
        rank_0 = self.on_host(0, 0, 2, **settings)
        eventually(lambda: self.is_listening(0, self.port))
        self.all_fail([self.on_host(1, 1, 2, **settings)], WHAT_TO_SET, "unauthorized")
        self.assertRegex(
            rank_0.stderr.readline(), f"refused a connection from 10.77.1.2: {WHAT_TO_SET}"
        )
        self.all_succeed([rank_0, self.on_host(0, 1, 2, **settings)])

    def test_it_is_refused_behind_a_launchers_store(self):
        self.on_host(0, 0, 2, "--name", "launcher", CONVENE_SECURITY="none")
        eventually(lambda: self.is_listening(0, self.port))
        settings = {"CONVENE_SECRET": "", "CONVENE_LOG": "warning", **IN_LAUNCHERS_STORE}
        rank_0 = self.on_host(0, 0, 2, **settings)
        self.all_fail([self.on_host(1, 1, 2, **settings)], WHAT_TO_SET, "unauthorized")
        self.assertRegex(
            rank_0.stderr.readline(), f"refused a connection from 10.77.1.2: {WHAT_TO_SET}"
        )

    def test_it_is_refused_by_a_rank_0_that_listens_only_on_loopback(self):
        self.on_host(0, 0, 2, "--name", "launcher", CONVENE_SECURITY="none", MASTER_ADDR="0.0.0.0")
        eventually(lambda: self.is_listening(0, self.port))
        settings = {"CONVENE_SECRET": "", **IN_LAUNCHERS_STORE}
        self.on_host(0, 0, 2, CONVENE_INTERFACE="lo", **settings)
        far = self.on_host(1, 1, 2, "--timeout", "forever", **settings)
        self.all_fail([far], f"rank 0 is on another host, .*{WHAT_TO_SET}", "unauthorized")

    def test_a_job_on_one_host_needs_no_secret_whatever_its_address(self):
        settings = {"CONVENE_SECRET": "", "MASTER_ADDR": "10.77.1.2", "LOCAL_WORLD_SIZE": 2}
        self.all_succeed([self.on_host(0, r, 2, **settings) for r in range(2)])

    def test_it_does_not_wait_for_a_rank_0_that_would_refuse_it(self):
        endless = ("--timeout", "forever")
        self.silence_front_cable()
        ranks = [
            self.on_host(1, 1, 2, *endless, CONVENE_SECRET="", MASTER_ADDR=address)
            for address in ("10.77.1.1", "10.77.2.1")
        ]
        self.all_fail(ranks, f"is another host, .*{WHAT_TO_SET}", "unauthorized")
        alone = self.on_host(0, 0, 2, "--timeout", 200, CONVENE_SECRET="")
        self.all_fail([alone], f"rank 1 never came .{WHAT_TO_SET}")

    def test_without_security_listening_beyond_loopback_warns_once(self):
        none = {"CONVENE_SECRET": "", "CONVENE_SECURITY": "none"}
        for log in self.all_succeed([self.on_host(r // 2, r, 4, **none) for r in range(4)]):
            self.assertEqual(log.count("warning"), 1, log)
            self.assertRegex(log, r"warning: listening on 10.77.1.\d with CONVENE_SECURITY=none")
        # Here only rank 0's store is exposed.
        ranks = [self.on_host(0, r, 2, CONVENE_INTERFACE="lo", **none) for r in range(2)]
        self.assertEqual([log.count("warning") for log in self.all_succeed(ranks)], [1, 0])

    def test_ranks_that_differ_in_security_are_told(self):
        for first, second in (("encrypt", "authenticate"), ("authenticate", "encrypt")):
            ranks = [
                self.on_host(r, r, 2, CONVENE_SECURITY=s) for r, s in enumerate((first, second))
            ]
            finding = (
                f"rank 0 has CONVENE_SECURITY={first}, but rank 1 has CONVENE_SECURITY={second}"
            )
            self.all_fail(ranks, finding, "the ranks disagree")
        # A client that has proved nothing must not be able to fail the group.
        rank_0 = self.on_host(0, 0, 2)
        unproved = self.on_host(1, 1, 2, CONVENE_SECURITY="none")
        self.all_fail([unproved], "the same CONVENE_SECRET .* and CONVENE_SECURITY", "unauthorized")
        self.all_succeed([rank_0, self.on_host(1, 1, 2)])


class SecretFileTest(ProcessTest):
    def file(self, content):
        path = Path(self.enterContext(tempfile.TemporaryDirectory()), "the secret")
        path.write_bytes(content)
        return path

    def test_it_means_the_same_as_the_variable_however_its_line_ends(self):
        ranks = [
            self.rank(0, 4, CONVENE_SECRET="hush"),
            self.rank(1, 4, CONVENE_SECRET_FILE=self.file(b"hush\n")),
            self.rank(2, 4, CONVENE_SECRET_FILE=self.file(b" hush\r\n\r\n")),
            self.rank(3, 4, CONVENE_SECRET_FILE=self.file(b"hush"), CONVENE_SECRET="hush"),
        ]
        self.all_succeed(ranks)

    def test_every_byte_of_a_binary_one_counts(self):
        ours, other = self.file(b"\xff\0ours"), self.file(b"\xff\0other")
        rank_0 = self.rank(0, 2, CONVENE_SECRET_FILE=ours)
        self.all_fail([self.rank(1, 2, CONVENE_SECRET_FILE=other)], "has a different secret")
        self.all_succeed([rank_0, self.rank(1, 2, CONVENE_SECRET_FILE=ours)])

    def test_a_bad_one_is_named(self):
        empty = self.file(b"\n")
        for path, fault in (
            (empty, "is empty"),
            (empty.parent, "cannot be read: Is a directory"),
            (empty.with_name("absent"), "cannot be read: No such file"),
            ("/dev/zero", "has more than the 64 KiB"),
        ):
            rank = self.rank(0, 2, CONVENE_SECRET_FILE=path)
            self.all_fail([rank], f'CONVENE_SECRET_FILE is "{path}", which {fault}')
        both = self.rank(0, 2, CONVENE_SECRET_FILE=self.file(b"one"), CONVENE_SECRET="two")
        self.all_fail([both], "give different secrets", "invalid argument")
        self.all_fail([self.rank(0, 2, CONVENE_SECURITY="tls")], "encrypt.*authenticate.*none")

    def test_the_launcher_uses_it_and_keeps_it_out_of_the_environment(self):
        path = self.file(b"hush\n")
        options = ("-n", 1, "--nodes", 2, "--host", "127.0.0.1", "--port", self.port)
        script = ("sh", "-c", f'test -z "$CONVENE_SECRET" && exec {ACTOR}')
        nodes = [
            self.start(RUN, *options, "--node-rank", k, *script, CONVENE_SECRET_FILE=path)
            for k in range(2)
        ]
        self.all_succeed(nodes)
