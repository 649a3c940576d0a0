"""Many callers at once, and many joins one after another."""

import re

from elastic.members import MemberTest
from support.processes import LINKS, SANITIZED

CALLERS = 8 if SANITIZED else 64


class GrowthTest(MemberTest):
    def test_callers_that_start_together_all_end_in_one_world(self):
        callers = [self.member("grow", CALLERS + 1) for _ in range(CALLERS)]
        founder = self.member("found", CALLERS + 1)
        for process in (founder, *callers):
            self.assertEqual(self.finish(process)[0], f"{CALLERS + 1} members in epoch {CALLERS}\n")

    def test_callers_that_start_together_are_all_paired(self):
        for link in LINKS:
            callers = [self.member("grow", 2, **link) for _ in range(CALLERS)]
            service = self.member("pair", CALLERS, **link)
            self.assertEqual(self.finish(service)[0], "ready\npaired\n")
            for caller in callers:
                self.assertEqual(self.finish(caller)[0], "2 members in epoch 1\n")

    def test_joins_and_departures_leave_memory_and_descriptors_flat(self):
        rounds = 100 if SANITIZED else 1000
        for link in LINKS[:2]:
            hosts = self.group(2, "host", rounds, **link)
            for process in (*hosts, self.member("visit", rounds, **link)):
                said = self.finish(process)[0]
                memory, descriptors = map(int, re.findall(r"-?\d+", said))
                self.assertLess(memory, 512 << 10, link)
                # A link to the visitor, or its next call, may be open at either count.
                self.assertLessEqual(descriptors, 4, link)
