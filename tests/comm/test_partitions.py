"""Links that fail between live ranks, which run the manual's recovery loop."""

import re
import signal
import subprocess
import time

from support.hosts import SwitchedHosts
from support.processes import DRIVERS

NO_QUORUM = "refused, no quorum: shrink: rank {} has no quorum"


class PartitionTest(SwitchedHosts):
    def group(self, hosts, liveness=2000, busy=False, **variables):
        """A rank on each of the hosts, with rank 0's address and a name of the group's own."""
        self.groups = getattr(self, "groups", 0) + 1
        flags = ("--name", self.groups, "--liveness", liveness, "--then", f"recover={busy:d}")
        place = {"MASTER_ADDR": self.address(hosts[0]), "CONVENE_LOG": "off", **variables}
        size = len(hosts)
        ranks = [self.on_host(host, r, size, *flags, **place) for r, host in enumerate(hosts)]
        self.all_say(ranks, f"ok {size * (size + 1) // 2}")
        return ranks

    def until(self, rank, pattern):
        """Returns the match, once the rank has printed it."""
        said = ""
        while not (found := re.match(pattern, line := rank.stdout.readline())):
            self.assertTrue(line, f"it never said {pattern}, only: {said}")
            said += line
        return found

    def conclude(self, ranks):
        """Returns what each has said since, with the group that it ended in."""
        for rank in ranks:
            if rank.poll() is None:
                rank.stdin.close()
        outputs = [rank.stdout.read() for rank in ranks]
        self.assertEqual([rank.wait() for rank in ranks], [0] * len(ranks), outputs)
        self.assertNotIn("process ended", "".join(outputs))
        return outputs

    def test_only_one_side_of_a_partition_goes_on(self):
        self.make_hosts(5)
        # Hosts 3 and 4 are cut off. Of two halves, the one with the lowest rank goes on.
        cases = (
            ((0, 1, 3, 4), {0, 1}),
            ((3, 0, 4, 1), {0, 2}),
            ((3, 4, 0, 1, 2), {2, 3, 4}),
            ((3, 0, 3, 0, 0), {1, 3, 4}),
        )
        groups = [
            self.group(hosts, busy=i == 3, **DRIVERS[i % 2]) for i, (hosts, _) in enumerate(cases)
        ]
        self.divide({3, 4})
        for ranks, (_, winners) in zip(groups, cases, strict=True):
            for r, rank in enumerate(ranks):
                self.until(rank, r"heard: rank \d has lost contact with rank \d: its host stopped")
                outcome = self.until(rank, "(group|refused).*")[0]
                if r in winners:
                    self.assertEqual(outcome, f"group {sorted(winners)}")
                else:
                    self.assertIn(NO_QUORUM.format(r), outcome)
        self.divide(set())
        for ranks, (_, winners) in zip(groups, cases, strict=True):
            for r, output in enumerate(self.conclude(ranks)):
                self.assertEqual(f"ends in {sorted(winners)}" in output, r in winners, output)

    def test_without_a_quorum_each_side_goes_on(self):
        self.make_hosts(2)
        ranks = self.group((0, 1, 0, 1, 0), CONVENE_QUORUM="off")
        self.divide({1})
        for r, rank in enumerate(ranks):
            self.until(rank, re.escape(f"group {list(range(r % 2, 5, 2))}"))
        self.conclude(ranks)

    def test_the_dead_do_not_count_against_a_side(self):
        self.make_hosts(2)
        ranks = self.group((1, 0, 0, 0, 0))
        self.divide({1})
        for victim in ranks[3:]:
            victim.kill()
        for rank in ranks[1:3]:
            self.until(rank, re.escape("group [1, 2]"))
        self.until(ranks[0], NO_QUORUM.format(0))

    def test_a_rank_that_slept_through_a_partition_does_not_take_the_others_for_dead(self):
        self.make_hosts(2)
        flags = ("--liveness", 2000, "--then")
        sleeper = self.on_host(0, 0, 3, *flags, "pause recover")
        others = [self.on_host(1, r, 3, *flags, "recover") for r in (1, 2)]
        self.all_say([sleeper, *others], "ok 6")
        self.divide({1})
        for rank in others:
            self.until(rank, re.escape("group [1, 2]"))
        self.divide(set())
        for rank in others:
            rank.kill()
            rank.wait()
        self.resume(sleeper)
        self.assertNotIn("process ended", self.until(sleeper, "heard.*")[0])
        self.until(sleeper, NO_QUORUM.format(0))

    def test_a_blip_of_any_length_costs_no_healthy_rank(self):
        # With this liveness a link counts as lost after a blip of 2.7 to 3.7 s.
        blips = (1.5, 2.7, 2.9, 3.1, 3.3, 3.5, 3.7, 5)
        self.make_hosts(4 + len(blips))
        groups = []
        for i in range(len(blips)):
            hosts = [0, 1, 2, 3]
            for _ in range(1 + i % 2):
                hosts.insert(i % 5, 4 + i)
            groups.append((hosts, self.group(hosts, 4000)))
        start = time.monotonic()
        for i in range(len(blips)):
            self.unplug(4 + i)
        for i, seconds in enumerate(blips):
            time.sleep(max(0, start + seconds - time.monotonic()))
            self.plug(4 + i)
        sizes = []
        for hosts, ranks in groups:
            healthy = [r for r, host in enumerate(hosts) if host < 4]
            outputs = self.conclude(ranks)
            ends = {re.search(r"ends in (.*)|$", outputs[r])[1] for r in healthy}
            self.assertEqual(len(ends), 1, outputs)
            members = [int(r) for r in re.findall(r"\d", ends.pop() or "")]
            self.assertLessEqual(set(healthy), set(members), outputs)
            sizes.append(len(members))
        self.assertEqual(sizes[-1], 4)

    def reset(self, host, other, keepalive_too):
        """As a firewall that has lost its state does."""
        peer = ["dst", self.address(other)]
        table = subprocess.check_output([*self.enter(host), "ss", "-Htnp", *peer], text=True)
        by_descriptor = sorted(
            (int(re.search(r"fd=(\d+)", row)[1]), *row.split()[3:5])
            for row in table.splitlines()
            if row.startswith("ESTAB")
        )
        self.assertEqual(len(by_descriptor), 2, table)
        for _, here, there in by_descriptor[: 1 + keepalive_too]:
            command = [*self.enter(host), "ss", "-Kt", "src", here, "dst", there]
            subprocess.run(command, capture_output=True, check=True)

    def test_all_learn_of_a_reset_between_two_ranks_and_one_of_those_goes(self):
        self.make_hosts(4)
        for busy, keepalive_too in ((False, False), (True, False), (False, True)):
            # No liveness could end these waits.
            ranks = self.group(range(4), "forever", busy, **DRIVERS[busy])
            self.reset(1, 2, keepalive_too)
            for rank in ranks:
                self.until(rank, "heard: .*rank [12] has lost contact with rank [12]")
            for r in (0, 1, 3):
                self.until(ranks[r], re.escape("group [0, 1, 3]"))
            self.until(ranks[2], "refused, a rank was lost: shrink: rank 2 was left out")
            self.conclude(ranks)

    def test_a_host_that_loses_all_but_one_of_its_links_goes_alone(self):
        self.make_hosts(6)
        ranks = self.group(range(6), "forever")
        ranks[0].send_signal(signal.SIGSTOP)  # So that no shrink ends between two of the resets.
        command = [*self.enter(0), "ss", "-Kt", "not", "dst", self.address(5)]
        subprocess.run(command, capture_output=True, check=True)
        ranks[0].send_signal(signal.SIGCONT)
        for rank in ranks[1:]:
            self.until(rank, re.escape("group [1, 2, 3, 4, 5]"))
        self.until(ranks[0], NO_QUORUM.format(0))
        self.conclude(ranks)
