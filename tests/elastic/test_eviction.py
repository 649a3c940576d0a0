"""A rank that is stopped, evicted, and woken."""

import itertools
import signal

from elastic.members import MemberTest
from support.processes import LINKS


class EvictionTest(MemberTest):
    def evict(self, lanes, **variables):
        *others, stopped = self.group(3, "evict", lanes, CONVENE_LIVENESS="500ms", **variables)
        self.all_say(others, "2 go on")
        return others, stopped

    def test_it_learns_that_it_was_evicted(self):
        for link in LINKS:
            others, stopped = self.evict(0, **link)
            for rank in others:
                self.finish(rank)
            stopped.send_signal(signal.SIGCONT)
            said = self.finish(stopped, 1)[0]
            self.assertEqual(said, "failed: shrink: rank 2 was evicted by rank 0\n")

    def test_it_does_not_go_on_alone_if_the_word_never_reaches_it(self):
        """Its links are full, and end before it wakes. The others may live on in another world."""
        for link, are_killed in itertools.product(LINKS[:2], (False, True)):
            with self.subTest(link=link, are_killed=are_killed):
                others, stopped = self.evict(100000, **link)
                for rank in others:
                    if are_killed:
                        rank.kill()
                    self.finish(rank, -signal.SIGKILL if are_killed else 0)
                stopped.send_signal(signal.SIGCONT)
                self.assertRegex(self.finish(stopped, 1)[0], "failed: shrink: rank 2 has no quorum")
