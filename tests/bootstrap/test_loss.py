"""Ranks that die while a group forms. No timeout could end these waits."""

from support.hosts import TwoHosts
from support.processes import ProcessTest
from support.protocol import FakeRank

ENDLESS = ("--timeout", "forever")


class LossTest(ProcessTest):
    def kill_each_in_turn(self, size, fork):
        """The test is rank 3, which never links. With a size of 5, one rank never comes."""
        flags = (*ENDLESS, "--liveness", "forever")
        for victim in range(3):
            self.setUp()  # Another port, since a child of rank 0 keeps this one.
            forks = ("--fork", "request") if fork else ()
            ranks = [
                self.rank(r, size, *flags, *(forks if r == victim else ()), CONVENE_LOG="info")
                for r in range(3)
            ]
            FakeRank(self).join(3, size).await_members(4)
            # Until then a rank cannot tell rank 0's death from being dropped, and connects again.
            for rank in ranks:
                self.assertTrue(any("rank 0 has answered" in line for line in rank.stderr))
            if fork:
                self.resume(ranks[victim])
                self.all_say([ranks[victim]], "forked")
            ranks.pop(victim).kill()
            expected = rf"error \[{victim}\] connect: rank {victim} was lost: its process ended"
            self.all_fail(ranks, expected, "a rank was lost")

    def test_while_waiting_for_others(self):
        self.kill_each_in_turn(5, fork=False)
        self.kill_each_in_turn(5, fork=True)

    def test_while_linking(self):
        self.kill_each_in_turn(4, fork=False)
        self.kill_each_in_turn(4, fork=True)

    def test_a_rank_that_only_loses_its_connection_is_not_said_to_have_gone(self):
        ranks = [self.rank(r, 4, *ENDLESS) for r in range(2)]
        FakeRank(self).join(2, 4).await_members(3).socket.close()
        expected = r"error \[2\] connect: rank 0 has lost contact with rank 2"
        self.all_fail(ranks, expected, "a rank was lost")

    def test_a_child_forked_meanwhile_does_not_keep_the_port(self):
        rank_0 = self.rank(0, 2, "--fork", "request")
        FakeRank(self)
        self.resume(rank_0)
        self.all_say([rank_0], "forked")
        self.all_say([rank_0, self.rank(1, 2)], "ok 3")
        self.all_succeed([self.rank(r, 2) for r in range(2)])


class SilenceTest(TwoHosts):
    def test_a_host_that_goes_silent_while_linking_is_named(self):
        # Rank 1 gets to the coordinator by the front cable, but nobody gets to rank 1.
        flags = (*ENDLESS, "--liveness", 3000)
        self.tc(0, "qdisc add dev back root pfifo limit 0")
        ranks = [
            self.on_host(0, 0, 3, *flags),
            self.on_host(1, 1, 3, *flags, CONVENE_INTERFACE="back"),
            self.on_host(0, 2, 3, *flags),
        ]
        self.assertTrue(any("linked to rank 0" in line for line in ranks[1].stderr))
        self.silence_front_cable()
        self.all_fail(ranks[:1], r"error \[1\] connect: .*rank 1")
        self.all_fail(
            ranks[1:2], r"error \[0\] connect: rank 1 has lost contact with rank 0: its host"
        )
