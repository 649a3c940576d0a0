"""How ranks connect, and what they say when they cannot."""

import struct
import subprocess
import time

from support import protocol as p
from support import store_client as q
from support.hosts import TwoHosts
from support.processes import ProcessTest, eventually, listening


class ConnectTest(ProcessTest):
    def test_ranks_start_in_any_order(self):
        for order in ((0, 1, 2), (2, 1, 0), (1, 0, 2)):
            ranks = []
            for rank in order:
                ranks.append(self.rank(rank, 3))
                time.sleep(0.1)
            self.all_succeed(ranks)

    def test_the_host_may_be_a_name_or_either_kind_of_address(self):
        for host in ("localhost", "::1", "[::1]", " 127.0.0.1 "):
            self.all_succeed(
                [self.rank(r, 2, MASTER_ADDR=host, CONVENE_LINK="tcp") for r in range(2)]
            )

    def test_ranks_listen_only_on_the_address_that_routes_to_the_store(self):
        for host, shown in (("127.0.0.1", "127.0.0.1"), ("::1", "[::1]")):
            ranks = [self.rank(r, 3, MASTER_ADDR=host) for r in range(2)]
            # Rank 0 also listens as the store and as the coordinator.
            eventually(lambda ranks=ranks: [len(listening(r)) for r in ranks] == [3, 1])
            self.assertEqual({a for r in ranks for a in listening(r)}, {shown})
            self.all_succeed([*ranks, self.rank(2, 3, MASTER_ADDR=host)])

    def test_an_interface_can_be_named(self):
        self.all_succeed([self.rank(r, 2, CONVENE_INTERFACE="lo") for r in range(2)])
        wrong = self.rank(0, 2, CONVENE_INTERFACE="nope0")
        self.all_fail([wrong], r'CONVENE_INTERFACE\) is "nope0", but .* are: .*lo')

    def test_a_timeout_names_the_ranks_that_never_came(self):
        for impatient in (0, 2):
            ranks = [
                self.rank(r, 8, "--timeout", 2000 if r == impatient else 60000) for r in (0, 2)
            ]
            expected = rf"rank {impatient} timed out after 2 s: ranks 1, 3-7 never came"
            self.all_fail(ranks, r"error \[1,3,4,5,6,7\] connect: " + expected)

    def test_a_timeout_names_an_absent_rank_0_and_the_address(self):
        self.all_fail(
            [self.rank(1, 2, "--timeout", 300)],
            rf"error \[0\] .* rank 0 never came to 127.0.0.1 port {self.port}: .*refused",
        )

    def test_two_ranks_with_one_number_are_told(self):
        for numbers, twice in (((0, 1, 1), 1), ((0, 0, 1), 0)):
            ranks = [self.rank(r, 3) for r in numbers]
            self.all_fail(
                ranks, rf"error \[{twice}\] .* two processes both claim to be rank {twice}"
            )

    def test_a_rank_that_connects_twice_is_not_taken_for_the_latecomer(self):
        self.rank(0, 3)
        p.FakeRank(self).join(1, 3).await_members(2)
        duplicate = p.FakeRank(self).join(1, 3)
        self.assertIn(b"both claim to be rank 1", duplicate.socket.recv(65536))
        time.sleep(0.1)
        latecomer = p.FakeRank(self).join(2, 3)
        self.assertIn(b"both claim to be rank 1", latecomer.socket.recv(65536))

    def test_the_wait_at_the_store_is_probed(self):
        listener = self.listen(self.port)
        self.rank(1, 2)
        self.accept(listener).recv(1)
        question = ["ss", "-Hto", "dport", "=", str(self.port)]
        eventually(lambda: b"keepalive" in subprocess.check_output(question))

    def test_different_sizes_are_told(self):
        self.all_fail(
            [self.rank(0, 2), self.rank(1, 3)],
            "rank 0 has a group size of 2, but rank 1 has a group size of 3",
        )

    def test_different_algorithms_are_told(self):
        self.all_fail(
            [self.rank(0, 2), self.rank(1, 2, CONVENE_ALGORITHM="gloo")],
            "rank 0 has CONVENE_ALGORITHM=auto, but rank 1 has CONVENE_ALGORITHM=gloo",
        )

    def test_different_quorum_rules_are_told(self):
        self.all_fail(
            [self.rank(0, 2), self.rank(1, 2, CONVENE_QUORUM="No")],
            "rank 0 has CONVENE_ALGORITHM=auto, but rank 1 has .* CONVENE_QUORUM=off",
        )

    def test_different_protocol_versions_are_told(self):
        rank_0 = self.rank(0, 2)
        newer = p.FakeRank(self).connect().socket
        newer.sendall(
            p.framed(struct.pack("<BIi", p.HELLO, 999, 1) + b"whatever it has come to hold")
        )
        message = r"rank 0 has protocol version \d+, but rank 1 has protocol version 999"
        self.all_fail([rank_0], message)
        self.assertRegex(newer.recv(65536).decode("latin-1"), message)

    def test_a_rank_finds_the_reason_among_messages_of_another_version(self):
        # The test is rank 0 of version 5, which first lists the ranks that have joined.
        self.rank(0, 2, "--name", "store", CONVENE_SECRET="s")
        p.authenticate(p.probe(store := self.connect()), b"s", b"store")
        listener = self.listen()
        address = b"127.0.0.1 %d 1 0" % listener.getsockname()[1]
        q.StoreClient(store, greet=False).ask(q.SET, p.KEY, address)
        rank = self.rank(1, 2, CONVENE_SECRET="s")
        for _ in (p.KEEPALIVE, p.MESSAGES):
            connection = p.challenge(self.accept(listener), b"s", b"coordinator " + address)
        self.assertEqual(p.read_message(connection)[0], p.HELLO)
        joined = struct.pack("<BIii", p.JOINED, 5, 0, 2) + q.encode((b"terms", b"address"))
        reason = "rank 0 has protocol version 5, but rank 1 has another"
        failed = bytes([p.FAILED, p.MISMATCH]) + q.encode(reason.encode()) + struct.pack("<H", 0)
        connection.sendall(p.framed(joined) + p.framed(failed))
        self.all_fail([rank], reason, "the ranks disagree")

    def test_a_launchers_store_serves_one_attempt_after_another(self):
        # A rank 0 that waits under a name of its own stands in for the launcher.
        self.rank(0, 2, "--name", "launcher")
        self.connect()
        for _ in range(2):
            second = self.rank(1, 2, TORCHELASTIC_USE_AGENT_STORE="True")
            time.sleep(0.1)
            self.all_succeed([self.rank(0, 2, TORCHELASTIC_USE_AGENT_STORE="True"), second])


class TwoHostsTest(TwoHosts):
    def test_ranks_share_memory_within_a_host_and_use_tcp_between_hosts(self):
        for store, interface, second in (
            ("10.77.1.1", "", "10.77.1.2"),
            ("fd77:2::1", "", "[fd77:2::2]"),
            ("10.77.1.1", "back", "10.77.2.2"),
        ):
            settings = {"MASTER_ADDR": store, "CONVENE_INTERFACE": interface}
            logs = self.all_succeed([self.on_host(r // 2, r, 4, **settings) for r in range(4)])
            self.assertIn(f"listening at {second}:", logs[3])
            self.assertIn("linked to rank 2 by shared memory", logs[3])
            self.assertIn("linked to rank 1 by TCP", logs[3])
