"""Each member of a join dies at each of its steps in turn."""

import itertools
import os
import select
import signal

from elastic.members import MemberTest
from support.processes import SANITIZED

ADMITTING, JOINING = 3, 2
ROOT = 1


def read_line(process, timeout=None):
    """Reads nothing ahead, so that `select` stays right. It gives nothing after the timeout."""
    if not select.select([process.stdout], [], [], timeout)[0]:
        return ""
    line = b""
    while (byte := os.read(process.stdout.fileno(), 1)) not in (b"", b"\n"):
        line += byte
    return line.decode()


class DeathTest(MemberTest):
    def play(self, victim, handlers, link):
        """Returns what each survivor said of the join, or nothing if the victim outlived it."""

        def fate(first):
            return lambda rank: {"DIE_AFTER": handlers} if first + rank == victim else {}

        # Without spinning, each handler is one step.
        settings = {"CONVENE_LINK": link, "CONVENE_SPIN": "off"}
        ranks = self.group(ADMITTING, "admit", ROOT, each=fate(0), **settings)
        self.assertEqual([read_line(rank) for rank in ranks], ["ready"] * ADMITTING)
        ranks += self.group(JOINING, "join", each=fate(ADMITTING), **settings)
        self.assertEqual([read_line(rank) for rank in ranks[ADMITTING:]], ["ready"] * JOINING)
        if read_line(ranks[victim]):
            for rank in ranks:
                rank.stdout.read()
                self.finish(rank)
            return None
        self.finish(ranks[victim], -signal.SIGKILL)

        def side(rank):
            return range(ADMITTING) if rank < ADMITTING else range(ADMITTING, len(ranks))

        own = [r for r in side(victim) if r != victim]
        others = [r for r in range(len(ranks)) if r not in side(victim)]
        said = {r: read_line(ranks[r]) for r in own}
        # A join waits for another acceptor if none has taken it up, and a root for another request.
        said[others[0]] = read_line(ranks[others[0]], 0.05 if "failed" in said[own[0]] else None)
        if not said[others[0]]:
            for r in others:
                ranks[r].stdin.close()
        said |= {r: read_line(ranks[r]) for r in others if not said.get(r)}

        has_joined = {line.startswith("joined") for line in said.values()}
        self.assertEqual(len(has_joined), 1, said)
        for r in said:
            expected = f"{len(side(r)) - (victim in side(r))} go on\n"
            if True in has_joined:
                expected += f"{len(ranks) - 1} go on\n"
            self.assertEqual((ranks[r].stdout.read(), ranks[r].wait()), (expected, 0), said)
        return [said[r] for r in others]

    def sweep(self, victim):
        for link in ("shm", "tcp"):
            heard = []
            for handlers in itertools.count(0, 7 if SANITIZED else 1):
                if (said := self.play(victim, handlers, link)) is None:
                    break
                heard += said
                self.doCleanups()  # Or the sweep would run out of descriptors.
                self.setUp()
            self.assertTrue(any("was lost" in line for line in heard), heard)

    def test_the_admitting_root_dies(self):
        self.sweep(ROOT)

    def test_another_admitting_member_dies(self):
        self.sweep(0)

    def test_the_joining_root_dies(self):
        self.sweep(ADMITTING)

    def test_another_joining_member_dies(self):
        self.sweep(ADMITTING + 1)
