"""Which link a pair of processes ends up with, and what is left when one of them is killed."""

import itertools
import json
import os
import signal
import socket
import tempfile
import time
import unittest
from pathlib import Path

from support.processes import LINKS, TIMEOUT, ProcessTest, eventually


def maps_a_peers_arena(process):
    lines = Path(f"/proc/{process.pid}/maps").read_text(encoding="utf-8").splitlines()
    return any(" r--s " in line and "memfd:convene-arena" in line for line in lines)


class LinkTest(ProcessTest):
    def test_the_link_is_chosen_per_peer(self):
        links = ("auto", "tcp", "auto")
        logs = self.all_succeed(
            [self.rank(r, 3, CONVENE_LINK=links[r], CONVENE_LOG="info") for r in range(3)]
        )
        self.assertIn("linked to rank 1 by TCP", logs[0])
        self.assertIn("linked to rank 2 by shared memory", logs[0])

    def test_both_ends_fall_back_to_tcp_whichever_cannot_share_memory(self):
        # With io_uring, only the handshake needs recvmsg.
        settings = {"CONVENE_LINK": "shm", "CONVENE_IO": "uring"}
        for unable, call in ((1, "memfd_create"), (0, "recvmsg"), (1, "recvmsg")):
            flags = [("--refuse", call) if r == unable else () for r in range(2)]
            logs = self.all_succeed([self.rank(r, 2, *flags[r], **settings) for r in range(2)])
            for rank, log in enumerate(logs):
                self.assertIn(f"warning: linked to rank {1 - rank} by TCP", log)

    @unittest.skipIf(os.geteuid() != 0, "becoming another user needs root")
    def test_too_many_descriptors_in_flight_only_delay_shared_memory(self):
        # The kernel counts them for the real user, and exempts a privileged process.
        ends = [self.enterContext(end) for end in socket.socketpair()]
        socket.send_fds(ends[0], [b"x"], [0] * 200)
        limited = {"prefix": ("prlimit", "--nofile=128"), "CONVENE_LOG": "info"}
        ranks = [self.rank(r, 2, "--user", 65534, **limited) for r in range(2)]
        maps = Path(f"/proc/{ranks[1].pid}/maps")
        eventually(lambda: "memfd:convene" in maps.read_text(encoding="utf-8"))
        time.sleep(0.1)
        ends[1].close()
        self.assertIn("linked to rank 0 by shared memory", self.all_succeed(ranks)[1])

    def test_allocated_memory_is_read_with_no_help_from_its_owner_or_the_kernel(self):
        sender = self.rank(0, 2, "--then", "send_allocated=1")
        sandbox = ("--forbid", "process_vm_readv")
        receiver = self.rank(1, 2, *sandbox, "--then", "recv_allocated")
        self.all_say([receiver], "ok 3")
        self.all_say([receiver], "recv_allocated done")
        self.assertEqual(self.finish(sender, stdin="\n")[0], "ok 3\nsend_allocated done\n")
        self.finish(receiver)

    def test_large_messages_are_read_from_the_senders_process_unless_that_is_turned_off(self):
        for setting, statuses in (("on", (1, -signal.SIGSYS)), (" Off", (0, 0))):
            sandbox = ("--forbid", "process_vm_readv")
            ranks = [
                self.rank(0, 2, "--then", "all_gather"),
                self.rank(1, 2, *sandbox, "--then", "all_gather", CONVENE_SINGLE_COPY=setting),
            ]
            for rank, status in zip(ranks, statuses, strict=True):
                self.finish(rank, status)

    def test_what_cannot_be_read_in_place_goes_through_the_ring(self):
        ranks = [
            self.rank(0, 2, "--then", "all_gather send_allocated"),
            self.rank(
                1, 2, "--refuse", "process_vm_readv mremap", "--then", "all_gather recv_allocated"
            ),
        ]
        last_lines = [self.finish(rank)[0].splitlines()[-1] for rank in ranks]
        self.assertEqual(last_lines, ["send_allocated done", "recv_allocated done"])

    def test_a_receive_does_not_sleep_on_control_frames_that_have_found_room(self):
        first = self.rank(0, 2, "--then", "cancel_sends=400 pause recv=1")
        second = self.rank(1, 2, "--then", "pause drain=400 send=1")
        self.all_say([first, second], "ok 3")
        self.all_say([first], "cancel_sends done")
        self.resume(second)
        time.sleep(0.2)  # For it to empty the ring.
        self.resume(first)
        first.wait(TIMEOUT)
        self.assertIn("recv done", self.finish(first)[0])
        self.finish(second)

    def test_a_limit_on_file_size_only_limits_the_shared_memory(self):
        limited = {"prefix": ("prlimit", f"--fsize={2 << 20}")}
        steps = ("send_allocated", "recv_allocated")
        for rank in [self.rank(r, 2, "--then", steps[r], **limited) for r in range(2)]:
            self.assertIn(" done", self.finish(rank)[0])

    def test_a_limit_on_file_size_that_leaves_no_room_for_rings_means_tcp(self):
        for size, limited in itertools.product((0, 4096, 1 << 20), ({0}, {1}, {0, 1})):
            prefixes = [("prlimit", f"--fsize={size}") * (r in limited) for r in range(2)]
            ranks = [self.rank(r, 2, prefix=prefixes[r], CONVENE_LOG="info") for r in range(2)]
            log = self.all_succeed(ranks)[1]
            if 1 in limited:
                self.assertRegex(log, "(?s)ulimit -f.*linked to rank 0 by TCP")

    def test_a_dead_ranks_memory_is_let_go_while_the_loop_is_held_up(self):
        # A process that has changed its user cannot be reached through /proc, so is mapped at once.
        cases = [((), "recv_allocated pause", "send_allocated pause")]
        cases += [(("--user", 65534), "pause", "pause")] * (os.geteuid() == 0)
        for flags, *steps in cases:
            idle, victim = (self.rank(r, 2, *flags, "--then", steps[r]) for r in range(2))
            for line in ("ok 3", "recv_allocated done")[: len(steps[0].split())]:
                self.all_say([idle], line)
            self.assertTrue(maps_a_peers_arena(idle))
            victim.kill()
            eventually(lambda idle=idle: not maps_a_peers_arena(idle))

    def test_a_rank_that_has_read_nothing_in_place_has_no_thread_and_no_hold_on_its_peer(self):
        ranks = [self.rank(r, 2, "--then", "pause") for r in range(2)]
        self.all_say(ranks, "ok 3")
        self.assertFalse(maps_a_peers_arena(ranks[0]))
        self.assertEqual(len(os.listdir(f"/proc/{ranks[0].pid}/task")), 1)

    def test_a_forked_child_that_exits_normally_leaves_its_parent_alone(self):
        for link in LINKS:
            trace = Path(self.enterContext(tempfile.TemporaryDirectory())) / "trace.json"
            steps = ("--then", "fork barrier all_gather")
            for rank in [self.rank(r, 2, *steps, CONVENE_TRACE=trace, **link) for r in range(2)]:
                lines = self.finish(rank)[0].splitlines()
                self.assertIn("belongs to the parent", lines[1])
                self.assertEqual(lines[2:], ["fork done", "barrier done", "all_gather done"])
            events = json.loads(trace.read_text(encoding="utf-8"))
            starts = [event["name"] for event in events if event["ph"] == "b"]
            self.assertEqual(starts.count("barrier"), 2)

    def test_auto_falls_back_where_io_uring_is_refused(self):
        settings = {"CONVENE_LINK": "tcp", "CONVENE_LOG": "info"}
        refused = ("--refuse", "io_uring_setup")
        logs = self.all_succeed(
            [self.rank(r, 13, *(refused if r == 1 else ()), **settings) for r in range(13)]
        )
        self.assertIn("TCP runs on io_uring", logs[0])
        self.assertIn("io_uring is not available: Operation not permitted", logs[1])
        self.assertIn("TCP runs on epoll", logs[1])

    def test_demanding_io_uring_where_it_is_refused_fails_every_rank(self):
        settings = {"CONVENE_LINK": "tcp", "CONVENE_IO": "uring"}
        ranks = [
            self.rank(0, 2, **settings),
            self.rank(1, 2, "--refuse", "io_uring_setup", **settings),
        ]
        self.all_fail(ranks, "connect: .*io_uring is not available")

    @unittest.skipIf("undefined" in os.environ["BUILD_COMPILER"], "UBSan needs descriptors too")
    def test_running_out_of_descriptors_is_an_error(self):
        starved = self.rank(0, 12, prefix=("prlimit", "--nofile=24"))
        for rank in range(1, 12):
            self.rank(rank, 12, "--timeout", 5000)
        self.all_fail([starved], r"error \[0\] connect: on rank 0, .*ulimit -n")

    def test_a_killed_rank_is_named_and_leaves_no_files(self):
        for link, io in (("shm", "auto"), ("tcp", "epoll"), ("tcp", "uring")):
            folder = self.enterContext(tempfile.TemporaryDirectory())
            settings = {"CONVENE_LINK": link, "CONVENE_IO": io, "TMPDIR": folder, "cwd": folder}
            ranks = [self.rank(r, 4, "--repeat", "yes", **settings) for r in range(4)]
            for rank in ranks:
                self.assertEqual(rank.stdout.readline(), "ok 10\n")
            victim = ranks.pop(1)
            with open(f"/proc/{victim.pid}/maps", encoding="utf-8") as maps:
                shared = [line for line in maps if line.split()[1] == "rw-s"]
            self.assertEqual(sum("/memfd:convene" in line for line in shared), 3 * (link == "shm"))
            self.assertEqual([m for m in shared if "/memfd:" not in m and "io_uring" not in m], [])
            victim.kill()
            self.all_fail(ranks, r"error \[1\] all_reduce: rank 1 was lost")
            self.assertEqual(os.listdir(folder), [])
