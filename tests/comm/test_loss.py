"""Runs the scenarios of contract/loss.cpp in which ranks are lost."""

import itertools
import signal

from support.processes import CONTRACT, LINKS, ProcessTest


class DeathTest(ProcessTest):
    def play(self, scenario, size, survivors, **variables):
        place = {"WORLD_SIZE": size, "MASTER_PORT": self.port}
        ranks = [self.start(CONTRACT, scenario, RANK=r, **place, **variables) for r in range(size)]
        # The survivors first: finishing a victim ends the child that it forked.
        for r in survivors:
            self.assertIn("survived", self.finish(ranks[r])[0])
        for r in set(range(size)) - set(survivors):
            self.finish(ranks[r], -signal.SIGKILL)

    def test_each_rank_dies_in_turn_idle_or_busy_with_or_without_a_child(self):
        activities = ((0, "auto"), (1, "direct"), (1, "gloo"))
        cases = itertools.product(LINKS, activities, (0, 1))
        for i, (link, (busy, algorithm), fork) in enumerate(cases):
            with self.subTest(link=link, busy=busy, algorithm=algorithm, fork=fork):
                self.play(
                    "survivors_shrink_and_go_on",
                    4,
                    [(i - 1) % 4],
                    CONTRACT_VICTIM=i % 4,
                    CONTRACT_BUSY=busy,
                    CONTRACT_FORK=fork,
                    CONVENE_ALGORITHM=algorithm,
                    **link,
                )

    def test_a_second_rank_dies_while_they_shrink(self):
        for link, turns in itertools.product(LINKS, (0, 1, 2, 4, 8, 50)):
            with self.subTest(link=link, turns=turns):
                self.play(
                    "a_second_death_leaves_agreement", 5, [2, 3, 4], CONTRACT_TURNS=turns, **link
                )

    def test_a_rank_dies_inside_a_backend(self):
        for link, matching in itertools.product(LINKS, ("id", "order")):
            with self.subTest(link=link, matching=matching):
                self.play(
                    "a_death_in_the_backend_ends_the_operation",
                    3,
                    [0, 1],
                    CONTRACT_BACKEND=f"stalling, by {matching}",
                    **link,
                )

    def test_a_rank_dies_while_it_sends_or_receives_a_bundle(self):
        for link, size, receives in itertools.product(LINKS, (2, 3), (0, 1)):
            with self.subTest(link=link, size=size, receives=receives):
                survivors = range(size - 1)
                self.play(
                    "transfers_outlive_a_rank", size, survivors, CONTRACT_RECEIVES=receives, **link
                )

    def test_a_rank_dies_in_a_graph(self):
        for link, victim in itertools.product(LINKS, (0, 2)):
            with self.subTest(link=link, victim=victim):
                survivors = {0, 1, 2, 3} - {victim}
                self.play(
                    "a_lost_rank_fails_every_execution",
                    4,
                    survivors,
                    CONTRACT_VICTIM=victim,
                    **link,
                )
