"""Clients that are not ranks, ranks that lie about lengths, and crowds."""

import os
import resource
import signal
import socket
import struct
import subprocess

from support import protocol as p
from support import store_client as q
from support.processes import ProcessTest, eventually

JUNK = (b"\xff" * 100, struct.pack("<I", 100) + b"\0" * 100, p.MAGIC + b"\xff" * 100)
FEW_DESCRIPTORS = ("prlimit", "--nofile=256")
TOO_MUCH = "a limit was exceeded"


def listeners(process, kind):
    table = subprocess.check_output(["ss", "-Hlnp", kind], text=True).splitlines()
    return [row.split() for row in table if f"pid={process.pid}," in row]


class StrayTest(ProcessTest):
    def connectors(self, rank_0):
        """Functions that connect to rank 0's store, coordinator, TCP listener and Unix listener."""
        eventually(lambda: len(listeners(rank_0, "--tcp")) == 3)
        ports = [int(row[3].rpartition(":")[2]) for row in listeners(rank_0, "--tcp")]
        (name,) = (
            row[4]
            for row in listeners(rank_0, "--unix")
            if row[0] == "u_str" and "secret" not in row[4]
        )

        def connect_unix():
            connection = self.enterContext(socket.socket(socket.AF_UNIX))
            connection.connect("\0" + name[1:])
            return connection

        return [*(lambda port=port: self.connect(port) for port in ports), connect_unix]

    def test_strays_do_not_keep_the_group_from_forming(self):
        for link, secret in (("tcp", ""), ("shm", "hush")):
            settings = {"CONVENE_LINK": link, "CONVENE_SECRET": secret}
            rank_0 = self.rank(0, 2, CONVENE_SECRET=secret)
            for connect in self.connectors(rank_0):
                connect()
                connect().close()
                for junk in JUNK:
                    connect().sendall(junk)
            self.assertEqual(self.all_succeed([rank_0, self.rank(1, 2, **settings)]), ["", ""])

    def test_each_listener_closes_on_junk_and_on_silence(self):
        rank_0 = self.rank(0, 2, "--timeout", "forever")
        p.FakeRank(self).join(1, 2).await_members(2)
        strays = []
        for connect in self.connectors(rank_0):
            for junk in (*JUNK, b"", b"\0"):
                strays.append(connect())
                strays[-1].sendall(junk)
        for stray in strays:
            self.assertTrue(q.is_closed(stray))
        self.assertIsNone(rank_0.poll())

    def test_more_silent_strays_than_descriptors_do_not_either(self):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        rank_0 = self.rank(0, 3, prefix=FEW_DESCRIPTORS, CONVENE_LOG="info")
        for connect in self.connectors(rank_0):
            for _ in range(300):
                connect()
        self.assertLess(len(os.listdir(f"/proc/{rank_0.pid}/fd")), 64)
        logs = self.all_succeed([rank_0, self.rank(1, 3), self.rank(2, 3, CONVENE_LINK="tcp")])
        self.assertIn("linked to rank 1 by shared memory", logs[0])

    def test_a_crowd_of_ranks_gets_through_a_small_pending_set(self):
        # 48 connect at the same moment, and rank 0 has room for 16 pending connections.
        rank_0 = self.rank(0, 1024, prefix=FEW_DESCRIPTORS, CONVENE_SECRET="hush")
        client = p.FakeRank(self, b"hush").join(1, 1024)
        rank_0.send_signal(signal.SIGSTOP)
        for rank in range(2, 50):
            self.rank(rank, 1024, CONVENE_SECRET="hush")
        # A listener's first number is the length of its queue.
        eventually(lambda: any(row[1] == "48" for row in listeners(rank_0, "--tcp")))
        rank_0.send_signal(signal.SIGCONT)
        self.assertEqual(sorted(client.await_members(50).addresses), list(range(50)))

    def test_a_rank_that_is_dropped_connects_again(self):
        self.rank(0, 3)
        self.rank(2, 3)
        listener = self.listen()
        p.FakeRank(self).join(1, 3, listener.getsockname()[1])
        for _ in range(3):
            with self.accept(listener) as connection:
                self.assertEqual(p.read(connection, len(p.MAGIC)), p.MAGIC)


class LengthTest(ProcessTest):
    def test_a_bad_hello_is_dropped(self):
        rank_0 = self.rank(0, 2)
        huge_string = struct.pack("<Biiq", p.JOINED, 1, 2, 1 << 60)
        for hello in (struct.pack("<I", 8193), p.framed(huge_string), p.framed(b"\3\1")):
            connection = p.FakeRank(self).connect().socket
            connection.sendall(hello)
            self.assertTrue(q.is_closed(connection))
        self.all_succeed([rank_0, self.rank(1, 2)])

    def test_a_members_bad_message_fails_the_bootstrap(self):
        linked = p.framed(struct.pack("<BHH", p.LINKED, 1, 0))
        for message, finding, code in (
            (struct.pack("<I", 8193), "a message of 8193 bytes, where the limit is 8192", TOO_MUCH),
            (p.framed(b"\1" * 8192), "a malformed message", "a rank was lost"),
            (p.framed(struct.pack("<BH", p.LINKED, 0)), "a malformed message", "a rank was lost"),
            (linked * 2, "a malformed message", "a rank was lost"),
        ):
            ranks = [self.rank(r, 4) for r in range(2)]
            p.FakeRank(self).join(2, 4).await_members(3).socket.sendall(message)
            self.all_fail(ranks, rf"error \[2\] connect: rank 2 sent {finding}", code)

    def test_a_rank_that_has_all_its_links_closes_new_connections(self):
        rank_0 = self.rank(0, 2, CONVENE_LOG="info")
        client = p.FakeRank(self).join(1, 2).await_members(2)
        for use in (p.KEEPALIVE, p.MESSAGES):
            link = self.connect(client.addresses[0][0])
            key = p.authenticate(link, client.secret, b"rank 0 by TCP", client.bootstrap_id, use, 1)
        p.stay_in_the_clear(link, key)
        self.assertTrue(any("linked to rank 1" in line for line in rank_0.stderr))
        self.assertTrue(q.is_closed(client.connect_unix(0)))
        client.socket.close()
        self.all_fail([rank_0], "rank 0 has lost contact with rank 1")

    def test_a_stores_overlong_value_is_rejected_unread(self):
        listener = self.listen(self.port)
        rank = self.rank(1, 2)
        # The probe's key is absent, the wait has ended, and here comes the value.
        self.accept(listener).sendall(b"\1\0" + q.encode((8 << 20) + 1))
        self.all_fail([rank], "the store sent a value of 8388609 bytes", TOO_MUCH)
