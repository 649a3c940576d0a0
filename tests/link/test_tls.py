"""What crosses the network between two hosts, and what happens when it is changed."""

import time

from support.hosts import SECRET, SwitchedHosts
from support.processes import CONTRACT, DRIVERS
from support.tapped_hosts import TappedHosts

KEY_UPDATE_BYTES = 5 + 1 + 16  # Its message, the type of its content, and the tag.


def record_lengths(stream):
    """From the first record, which is a handshake's, on."""
    at = min(found for kind in (b"\1", b"\3") if (found := stream.find(b"\x16\3" + kind)) >= 0)
    while at < len(stream):
        length = int.from_bytes(stream[at + 3 : at + 5], "big")
        yield length
        at += 5 + length


class WireTest(TappedHosts):
    def pair(self, first, second, *flags, **variables):
        steps = (first, second)
        return [self.on_host(r, r, 2, *flags, "--then", steps[r], **variables) for r in range(2)]

    def test_no_tensor_name_or_error_is_in_the_clear_unless_that_is_asked_for(self):
        # The fourth of the actor's messages, an error from a link and one from the bootstrap.
        markers = (b"\3" * 64, b"called barrier", b"CONVENE_ALGORITHM=gloo")
        names = ("--name", "group of marked name")
        for security, transport in (("encrypt", "tls"), ("authenticate", "tcp")):
            self.streams.clear()
            settings = {"CONVENE_SECURITY": security, "CONVENE_JOB": "job of marked name"}
            ranks = self.pair(
                "transport send=4 barrier", "transport recv=4 all_gather", *names, **settings
            )
            self.all_fail(ranks, f"(?s)transport {transport}.*called barrier")
            differing = [
                self.on_host(r, r, 2, CONVENE_ALGORITHM=algorithm, **settings)
                for r, algorithm in enumerate(("gloo", "auto"))
            ]
            self.all_fail(differing, "CONVENE_ALGORITHM=gloo")
            for marker in markers:
                self.assertEqual(marker in self.traffic(), security == "authenticate", marker)
            self.assertNotIn(b"marked name", self.traffic())

    def test_a_flipped_bit_ends_the_link_and_gives_no_data(self):
        for driver in DRIVERS:
            for at in (0, 2, 5, 4000):  # A record's type, its version, and two of its text.
                ranks = self.pair("pause send=64 barrier", "recv=64", **driver)
                self.all_say(ranks, "ok 3")
                self.sabotage = lambda sender, payload, at=at: (
                    at if sender == 0 and len(payload) > 4000 and payload[0] == 0x17 else None
                )
                self.resume(ranks[0])
                altered = "rank 1 has lost contact with rank 0: a TLS record was altered"
                self.all_fail(ranks[1:], altered, "a rank was lost")
                self.all_fail(ranks[:1], "rank 0 has lost contact with rank 1: .* was reset")

    def test_a_flipped_bit_while_connecting_fails_at_once(self):
        # The first record of a TLS handshake: first with the coordinator, and then on the link.
        for spared in range(2):
            hellos = []

            def sabotage(sender, payload, hellos=hellos, spared=spared):
                if sender == 1 and (start := payload.find(b"\x16\3\1")) >= 0:
                    hellos.append(payload)
                    time.sleep(0.5)  # TCP sends it again, and the copy must not count as a hello.
                    return start + 20 if len(hellos) > spared else None
                return None

            self.sabotage = sabotage
            ranks = self.pair("", "", "--timeout", "forever")
            self.all_fail(ranks[:1], "the TLS handshake has failed", "unauthorized")
            ranks[1].kill()

    def test_keys_are_updated_on_a_long_stream(self):
        for rank in self.pair("count=140000", "count=140000"):
            self.finish(rank)
        for stream in sorted(self.streams, key=len)[-2:]:
            self.assertEqual(list(record_lengths(stream)).count(KEY_UPDATE_BYTES), 2)


class ContractTest(SwitchedHosts):
    def run_contract(self, hosts, *arguments, **variables):
        job = {"WORLD_SIZE": len(hosts), "MASTER_ADDR": self.address(0), "MASTER_PORT": self.port}
        ranks = [
            self.start(
                *self.enter(host), CONTRACT, *arguments, RANK=r, **job, **SECRET, **variables
            )
            for r, host in enumerate(hosts)
        ]
        for rank in ranks:
            self.finish(rank)

    def test_it_holds_with_either_driver(self):
        self.make_hosts(4)
        self.run_contract((0, 1), **DRIVERS[0])
        self.run_contract((0, 1, 2, 3), **DRIVERS[1])

    def test_it_holds_with_threads_and_shared_memory(self):
        self.make_hosts(2)
        self.run_contract((0, 1, 0), "--threads", 4)

    def test_it_holds_when_links_are_full(self):
        self.make_hosts(3)
        scenarios = ("a_stopped_rank_delays_no_cancellation", "a_root_that_exits_loses_nothing")
        for driver in DRIVERS:
            self.run_contract((0, 1, 2), *scenarios, **driver)
        for scenario in ("a_fast_sender_does_not_grow_its_receiver", "cancellations_leave_nothing"):
            self.run_contract((0, 1), scenario)

    def test_only_what_leaves_a_host_is_encrypted(self):
        self.make_hosts(2)
        ranks = [self.on_host(r // 2, r, 3, CONVENE_LINK="tcp") for r in range(3)]
        log = self.all_succeed(ranks)[0]
        self.assertIn("linked to rank 1 by TCP\n", log)
        self.assertIn("linked to rank 2 by TCP, with TLS\n", log)
