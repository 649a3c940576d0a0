"""Who is let in."""

import os
import subprocess
import sys
import unittest

from support import protocol as p
from support import store_client as q
from support.hosts import TwoHosts
from support.launcher_store import LauncherStore
from support.processes import ProcessTest, eventually

TEXT = "correct horse battery staple"
SECRET = TEXT.encode()
ADVICE = ".*check that every rank has the same CONVENE_SECRET"
DIFFERENCES = (
    (TEXT, "wrong", "has a different secret"),
    (TEXT, "", "has a secret, but this rank has none"),
    ("", TEXT, "has no secret, but this rank has one"),
)


class SecretTest(ProcessTest):
    def refuse_outsiders(self, whom, external=False):
        variables = {"TORCHELASTIC_USE_AGENT_STORE": external}
        store = LauncherStore(self) if external else None
        for right, wrong, finding in DIFFERENCES:
            rank_0 = self.rank(0, 2, CONVENE_SECRET=right, **variables)
            eventually(lambda: p.KEY in store.values) if store else p.FakeRank(self, right.encode())
            outsiders = [self.rank(r, 2, CONVENE_SECRET=wrong, **variables) for r in range(2)]
            self.all_fail(outsiders, f"{whom} {finding}{ADVICE}", "unauthorized")
            self.all_succeed([rank_0, self.rank(1, 2, CONVENE_SECRET=right, **variables)])
            if store:
                store.values.clear()

    def test_our_store_refuses_other_secrets_and_the_group_still_forms(self):
        self.refuse_outsiders(r"the store at \S+ port \d+")

    def test_behind_a_launchers_store_rank_0_refuses_them(self):
        self.refuse_outsiders(r"rank 0 at \S+", external=True)

    def test_groups_with_their_own_names_and_secrets_share_a_foreign_store(self):
        LauncherStore(self)
        groups = [
            [self.rank(r, 2, "--name", f"group {secret}", CONVENE_SECRET=secret) for r in range(2)]
            for secret in ("", "one", "two")
        ]
        for ranks in groups:
            self.all_succeed(ranks)

    def test_the_store_serves_nobody_who_skips_the_handshake(self):
        rank_0 = self.rank(0, 2, CONVENE_SECRET=TEXT)
        self.assertTrue(q.is_closed(q.StoreClient(self.connect()).ask(q.GET, p.KEY).socket))
        sneak = q.StoreClient(p.probe(self.connect()), greet=False)
        self.assertTrue(q.is_closed(sneak.ask(q.SET, p.KEY, b"x" * 100).socket))
        self.all_succeed([rank_0, self.rank(1, 2, CONVENE_SECRET=TEXT)])

    def test_every_listener_takes_only_a_fresh_proof_made_for_it(self):
        rank_0 = self.rank(0, 2, CONVENE_SECRET=TEXT, CONVENE_LOG="info")
        client = p.FakeRank(self, SECRET).join(1, 2).await_members(2)
        link_port, bootstrap_id = client.addresses[0][0], client.bootstrap_id
        for connect, audience, details in (
            (lambda: p.probe(self.connect()), b"store", ()),
            (lambda: self.connect(client.port), client.audience, (bootstrap_id, p.MESSAGES, 5)),
            (lambda: self.connect(client.port), client.audience, (bootstrap_id, p.KEEPALIVE, 5)),
            (
                lambda: client.connect_unix(0),
                b"rank 0 by shared memory",
                (bootstrap_id, p.MESSAGES, 1),
            ),
            (lambda: self.connect(link_port), b"rank 0 by TCP", (bootstrap_id, p.KEEPALIVE, 1)),
            (lambda: self.connect(link_port), b"rank 0 by TCP", (bootstrap_id, p.MESSAGES, 1)),
        ):
            greeting = p.greeting(SECRET, *details)
            earlier = p.greet(connect(), greeting)
            for secret, role, whom, old in (
                (b"wrong", b"caller", audience, None),
                (SECRET, b"listener", audience, None),
                (SECRET, b"caller", b"rank 1 by TCP", None),
                (SECRET, b"caller", audience, earlier),
            ):
                connection = connect()
                transcript = p.greet(connection, greeting)
                claim = p.proof(secret, role, whom, old or transcript)
                self.assertEqual(p.answer(connection, claim), p.REFUSED)
                self.assertTrue(q.is_closed(connection))
            key = p.authenticate(connection := connect(), SECRET, audience, *details)
        p.stay_in_the_clear(connection, key)
        self.assertTrue(any("linked to rank 1 by TCP" in line for line in rank_0.stderr))

    def test_a_listener_that_reflects_the_callers_proof_is_not_believed(self):
        listener = self.listen(self.port)
        listener.settimeout(0.05)
        caller = self.rank(1, 2, CONVENE_SECRET=TEXT)
        while caller.poll() is None:
            try:
                connection = self.accept(listener)
            except TimeoutError:
                continue
            p.read(connection, len(q.GREETING + p.PROBE))
            connection.sendall(p.GUARDED)
            connection.sendall(p.read(connection, p.GREETING_BYTES)[: p.CHALLENGE_BYTES])
            connection.sendall(p.read(connection, p.PROOF_BYTES))
            self.assertTrue(q.is_closed(connection))
        self.all_fail([caller], "has a different secret", "unauthorized")

    @unittest.skipIf(os.geteuid() != 0, "becoming another user needs root")
    def test_memory_is_shared_only_with_the_same_user(self):
        settings = {"CONVENE_SECRET": TEXT, "CONVENE_LOG": "info"}
        nobody = ("--user", 65534)
        logs = self.all_succeed([self.rank(r, 3, *nobody * (r > 0), **settings) for r in range(3)])
        self.assertIn("no shared memory with rank 0: the peer runs as another user", logs[2])
        self.assertIn("linked to rank 0 by TCP", logs[2])
        self.assertIn("linked to rank 1 by shared memory", logs[2])

        # The listener checks too, even if the caller has the secret.
        rank_0 = self.rank(0, 2, *nobody, **settings)
        client = p.FakeRank(self, SECRET).join(1, 2).await_members(2)
        self.assertTrue(q.is_closed(client.connect_unix(0)))
        self.assertTrue(any("the peer runs as another user" in line for line in rank_0.stderr))

    def test_loopback_needs_no_warning(self):
        for host in ("127.0.0.1", "::1", "::ffff:127.0.0.1"):
            logs = self.all_succeed([self.rank(r, 2, MASTER_ADDR=host) for r in range(2)])
            self.assertEqual(logs, ["", ""])


RECORDER = """
import socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE: it reads only at the end.
tap.bind(("front", 0))
print(flush=True)
sys.stdin.read()
tap.setblocking(False)
try:
    while True:
        sys.stdout.buffer.write(tap.recv(1 << 17))
except BlockingIOError:
    pass
"""


class BetweenHostsTest(TwoHosts):
    def test_the_secret_is_neither_sent_nor_logged(self):
        command = ["ip", "netns", "exec", self.hosts[0], sys.executable, "-c", RECORDER]
        recorder = self.enterContext(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        recorder.stdout.readline()
        settings = {"CONVENE_SECRET": TEXT, "CONVENE_LOG": "debug"}
        rank_0 = self.on_host(0, 0, 2, **settings)
        outsider = self.on_host(1, 1, 2, CONVENE_SECRET=TEXT + "!", CONVENE_LOG="debug")
        said = self.finish(outsider, 1)
        logs = self.all_succeed([rank_0, self.on_host(1, 1, 2, **settings)])
        traffic = recorder.communicate()[0]
        # Both ends' first messages: to the store, coordinator and link, and on two keepalives.
        self.assertGreaterEqual(traffic.count(p.MAGIC + b"\1"), 10)
        self.assertNotIn(SECRET[:8], traffic)
        self.assertNotIn(TEXT[:8], "".join([*said, *logs]))
        self.assertNotIn("warning", "".join(logs))
