"""Starts the processes of elastic/member.cpp."""

from support.processes import MEMBER, ProcessTest


class MemberTest(ProcessTest):
    def setUp(self):
        super().setUp()
        self.door = self.reserve_port()

    def member(self, *arguments, prefix=(), **variables):
        return self.start(*prefix, MEMBER, *arguments, **{"DOOR_PORT": self.door, **variables})

    def group(self, size, *arguments, each=lambda rank: {}, **variables):
        """`each` gives a rank's own variables, and its `prefix`."""
        place = {"WORLD_SIZE": size, "MASTER_PORT": self.reserve_port(), **variables}
        return [self.member(*arguments, RANK=r, **{**place, **each(r)}) for r in range(size)]
