"""Who is declared lost, and who is not. No operation here has a timeout that could do it."""

import itertools
import os
import re
import signal
import subprocess
import time
import unittest

from support.hosts import TwoHosts
from support.processes import DRIVERS, LINKS, ProcessTest

KERNEL = tuple(int(part) for part in os.uname().release.split(".")[:2])


def lost(rank, why=""):
    return rf"error \[{rank}\] \w+: rank {rank} was lost: {why}"


class DeathTest(ProcessTest):
    def kill_one(self, size, victim, activity, flags=(), fork=True, **settings):
        """Returns the survivors. The victim is idle, unless all repeat."""
        ranks = []
        for r in range(size):
            own = activity if r != victim or "--repeat" in activity else ("--then", "pause")
            forks = ("--fork", "connected") if r == victim and fork else ()
            ranks.append(self.rank(r, size, *own, *forks, *flags, **settings))
        if fork:
            self.all_say([ranks[victim]], "forked")
        self.all_say(ranks, f"ok {size * (size + 1) // 2}")
        ranks.pop(victim).kill()
        return ranks

    def test_a_forked_child_does_not_hide_a_death(self):
        # With 4 ranks TCP waits for sockets to be ready, and with 2 it just reads.
        cases = (
            (4, 0, ("--repeat", "yes")),
            (4, 3, ("--then", "barrier")),
            (2, 0, ("--then", "barrier")),
            (2, 1, ("--then", "spin")),
        )
        forever = ("--liveness", "forever")
        for settings in LINKS:
            groups = [(case[1], self.kill_one(*case, forever, **settings)) for case in cases]
            for victim, survivors in groups:
                self.all_fail(survivors, lost(victim))

    @unittest.skipIf(KERNEL < (6, 5), "SO_PEERPIDFD is new in Linux 6.5")
    def test_nor_where_pidfd_open_is_refused(self):
        survivors = self.kill_one(3, 1, ("--then", "barrier"), ("--refuse", "pidfd_open"))
        self.all_fail(survivors, lost(1, "its process ended"))

    def test_a_plain_death_is_noticed_whatever_a_sandbox_refuses(self):
        flags = ("--refuse", "pidfd_open SO_PEERPIDFD")
        for link in ("shm", "tcp"):
            survivors = self.kill_one(3, 1, ("--then", "barrier"), flags, False, CONVENE_LINK=link)
            self.all_fail(survivors, lost(1))

    def test_a_rank_whose_loop_is_destroyed_is_not_said_to_have_died(self):
        # Its links are too full for its last frame.
        for settings in LINKS:
            steps = ("pause cancel_sends=200000 vanish", "pause barrier")
            leaver, other = (self.rank(r, 2, "--then", steps[r], **settings) for r in range(2))
            self.finish(leaver)
            self.all_fail([other], lost(0, "it has closed its links"))

    def test_a_rank_that_exits_after_a_death_is_not_blamed_for_it(self):
        # Rank 1's link to rank 0 is too full for its last frames. Rank 2's child hides the death
        # from rank 0: over TCP for half a second, and over shared memory for want of a pidfd.
        flags = (
            ("--then", "pause barrier", "--refuse", "pidfd_open SO_PEERPIDFD"),
            ("--then", "pause cancel_sends=200000 barrier"),
            ("--then", "pause", "--fork", "connected"),
        )
        for settings in LINKS:
            with self.subTest(**settings):
                ranks = [self.rank(r, 3, *flags[r], **settings) for r in range(3)]
                slow, leaver, victim = ranks
                self.all_say([victim], "forked")
                self.all_say(ranks, "ok 6")
                victim.kill()
                self.all_fail([leaver, slow], lost(2))

    def test_every_descriptor_is_closed_on_exec(self):
        links = ("auto", "tcp", "auto")
        ranks = [self.rank(r, 3, "--then", "pause", CONVENE_LINK=links[r]) for r in range(3)]
        self.all_say(ranks, "ok 6")
        for rank in ranks:
            for fd in set(os.listdir(f"/proc/{rank.pid}/fd")) - {"0", "1", "2"}:
                with open(f"/proc/{rank.pid}/fdinfo/{fd}", encoding="utf-8") as info:
                    flags = next(line for line in info if line.startswith("flags:"))
                self.assertTrue(int(flags.split()[1], 8) & os.O_CLOEXEC, fd)


class SlowRankTest(ProcessTest):
    def test_a_rank_that_computes_or_is_stopped_with_full_windows_is_not_lost(self):
        # 32 MiB is more than the sockets or a ring hold. 2 s is the least that keepalive can do.
        flags = ("--liveness", 2000, "--then")
        groups = []
        for settings in LINKS * 2:
            sender = self.rank(0, 2, *flags, "pause send=4096", **settings)
            receiver = self.rank(1, 2, *flags, "pause recv=4096", **settings)
            self.all_say([sender, receiver], "ok 3")
            groups.append((sender, receiver))
        for _, receiver in groups[len(LINKS) :]:
            receiver.send_signal(signal.SIGSTOP)
        for sender, _ in groups:
            self.resume(sender)
        time.sleep(6)
        for sender, receiver in groups:
            self.assertIsNone(sender.poll())
            receiver.send_signal(signal.SIGCONT)
            self.assertEqual(self.finish(receiver)[0], "pause done\nrecv done\n")
            self.finish(sender)

    def test_liveness_may_be_tiny_or_huge(self):
        for milliseconds in (1, 1000 * 86400 * 365, "forever"):
            flags = ("--liveness", milliseconds)
            self.all_succeed([self.rank(r, 2, *flags, CONVENE_LINK="tcp") for r in range(2)])


class BetweenHostsTest(TwoHosts):
    def pair(self, first, second, **settings):
        ranks = [
            self.on_host(r, r, 2, *flags, **settings) for r, flags in enumerate((first, second))
        ]
        self.all_say(ranks, "ok 3")
        return ranks

    def test_a_cable_that_drops_everything_is_noticed_idle_or_with_data_in_flight(self):
        # The back cable drops packets before they leave, which keepalive alone would not count.
        groups = []
        for driver, store in itertools.product(DRIVERS, ("10.77.1.1", "10.77.2.1", "fd77:2::1")):
            for activity in (("--then", "recv=1"), ("--repeat", "yes")):
                flags = ("--liveness", 3000, *activity)
                groups.append(self.pair(flags, flags, MASTER_ADDR=store, **driver))
        self.silence_front_cable()
        for host in range(2):
            self.tc(host, "qdisc add dev back root pfifo limit 0")
        for ranks in groups:
            for r, rank in enumerate(ranks):
                view = f"rank {r} has lost contact with rank {1 - r}: its host stopped answering"
                self.all_fail([rank], rf"error \[{1 - r}\] \w+: {view}")

    def test_lost_probes_do_not_matter_while_data_flows(self):
        flags = ("--liveness", 2000, "--repeat", "yes")
        ranks = self.pair(flags, flags)
        # The keepalive connection is the one with the higher descriptor.
        question = [*self.enter(0), "ss", "-Htnp", "state", "established"]
        rows = [row.split() for row in subprocess.check_output(question, text=True).splitlines()]
        keepalive = max(rows, key=lambda row: int(re.search(r"fd=(\d+)", row[4])[1]))
        ours, theirs = (end.rpartition(":")[2] for end in keepalive[2:4])
        rule = f"ipproto tcp sport {ours} dport {theirs} blackhole"
        self.ip(0, f"rule add {rule}")
        time.sleep(3)
        self.ip(0, f"rule delete {rule}")
        # A link that had been judged lost would be shut down at its first quiet moment.
        ranks[1].send_signal(signal.SIGSTOP)
        time.sleep(1)
        self.assertEqual([rank.poll() for rank in ranks], [None, None])

    def test_a_forked_child_on_another_host_does_not_hide_a_death(self):
        survivor = self.on_host(0, 0, 2, "--then", "barrier", "--liveness", "forever")
        victim = self.on_host(1, 1, 2, "--then", "pause", "--fork", "connected")
        self.all_say([victim], "forked")
        self.all_say([survivor, victim], "ok 3")
        victim.kill()
        self.all_fail([survivor], lost(1, "its process ended"))

    def test_what_a_rank_sent_before_it_went_arrives_however_late(self):
        # Its keepalive connection ends while most of the 512 KiB is in its kernel, for a second on
        # this cable.
        for settings, ending in zip((*DRIVERS, DRIVERS[0]), ("vanish", "vanish", "")):
            sender, receiver = self.pair(
                ("--then", f"pause send=64 {ending}"), ("--then", "pause recv=64"), **settings
            )
            self.tc(0, "qdisc add dev front root tbf rate 4mbit burst 8kb limit 4mb")
            self.resume(sender)
            if ending:
                self.finish(sender)
            self.assertEqual(self.finish(receiver)[0], "pause done\nrecv done\n")
            self.tc(0, "qdisc delete dev front root")
