"""Joins between network namespaces."""

from elastic.members import MemberTest
from support.hosts import SECRET, SwitchedHosts
from support.tapped_hosts import TappedHosts


class JoinsOnHosts(MemberTest):
    def group_on(self, hosts, *arguments, **variables):
        """A group on one host meets at loopback, and so knows no address of its own."""
        meeting = self.address(hosts[0]) if len(set(hosts)) > 1 else "127.0.0.1"

        def place(rank):
            return {"prefix": self.enter(hosts[rank])}

        return self.group(len(hosts), *arguments, each=place, MASTER_ADDR=meeting, **variables)

    def outputs(self, ranks):
        """It leaves standard input open until each has ended, since its end cancels the join."""
        outputs = [rank.stdout.read() for rank in ranks]
        self.assertEqual([rank.wait() for rank in ranks], [0] * len(ranks), outputs)
        return outputs


class PlacementTest(JoinsOnHosts, SwitchedHosts):
    def test_every_member_is_reached_wherever_the_groups_are(self):
        self.make_hosts(4)
        # The hosts of each group, the root, and the address that the joining group calls.
        cases = (
            ((0, 0), (1, 1), 1, self.address(0)),
            ((0, 1, 0), (2, 3), 1, self.address(1)),
            ((0, 0), (0, 1), 0, "127.0.0.1"),
            ((0, 1), (0, 0), 0, "127.0.0.1"),
        )
        for admitting, joining, root, door in cases:
            with self.subTest(admitting=admitting, joining=joining):
                own = {"DOOR_SECRET": "the door's own"}
                ranks = self.group_on(admitting, "admit", root, DOOR_HOST="", **own, **SECRET)
                ranks += self.group_on(joining, "join", DOOR_HOST=door, CONVENE_SECRET="x", **own)
                for r, output in enumerate(self.outputs(ranks)):
                    link = "local" if r == 0 else "tls" if (*admitting, *joining)[r] else "shm"
                    self.assertIn(f"joined as {r} of {len(ranks)}, by {link} to rank 0\n", output)

    def test_without_a_secret_another_host_is_refused(self):
        self.make_hosts(2)
        service = self.member("pair", 1, prefix=self.enter(0), DOOR_HOST="0.0.0.0")
        stranger = self.member("grow", 2, prefix=self.enter(1), DOOR_HOST=self.address(0))
        self.assertIn("set CONVENE_SECRET", self.finish(stranger, 1)[0])
        self.finish(self.member("grow", 2, prefix=self.enter(0)))
        self.assertIn(f"refused a connection from {self.address(1)}", self.finish(service)[1])

    def test_a_join_passes_over_addresses_that_are_silent(self):
        self.make_hosts(3)
        self.unplug(2)
        service = self.member("pair", 1, prefix=self.enter(0), DOOR_HOST="", **SECRET)
        doors = f"{self.address(2)}, {self.address(0)}:{self.port}, {self.address(0)}"
        self.finish(self.member("grow", 2, prefix=self.enter(1), DOOR_HOST=doors, **SECRET))
        self.finish(service)


class WireTest(JoinsOnHosts, TappedHosts):
    def test_the_note_is_in_the_clear_only_if_that_is_asked_for(self):
        for security, link in (("encrypt", "tls"), ("authenticate", "tcp")):
            self.streams.clear()
            settings = {"CONVENE_SECURITY": security, "DOOR_HOST": self.address(0), **SECRET}
            ranks = self.group_on((0,), "admit", 0, **settings)
            ranks += self.group_on((1,), "join", **settings)
            self.assertIn(f"by {link} to rank 0", self.outputs(ranks)[1])
            self.assertEqual(b"a marked note" in self.traffic(), security == "authenticate")
