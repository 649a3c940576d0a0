"""Network namespaces that stand in for hosts."""

import os
import shutil
import subprocess

from support.processes import ProcessTest


class TwoHosts(ProcessTest):
    """Two network namespaces, joined by two cables."""

    def setUp(self):
        super().setUp()
        self.hosts = [f"convene-test-{os.getpid()}-{i}" for i in range(2)]
        for host in self.hosts:
            if subprocess.run(["ip", "netns", "add", host], check=False).returncode != 0:
                self.skipTest("making a network namespace needs root")
            self.addCleanup(subprocess.check_call, ["ip", "netns", "delete", host])
        for cable, net in (("front", 1), ("back", 2)):
            self.ip(0, f"link add {cable} type veth peer name {cable} netns {self.hosts[1]}")
            for i in range(2):
                self.ip(i, f"address add 10.77.{net}.{i + 1}/24 dev {cable}")
                self.ip(i, f"address add fd77:{net}::{i + 1}/64 dev {cable} nodad")
                self.ip(i, f"link set {cable} up")
                self.ip(i, "link set lo up")

    def ip(self, host, command):
        subprocess.check_call(["ip", "-n", self.hosts[host], *command.split()])

    def tc(self, host, command):
        subprocess.check_call(["tc", "-n", self.hosts[host], *command.split()])

    def enter(self, host):
        """What to put before a command."""
        return (shutil.which("ip"), "netns", "exec", self.hosts[host])

    def on_host(self, host, rank, size, *flags, **variables):
        prefix = self.enter(host)
        defaults = {"CONVENE_LOG": "info", "MASTER_ADDR": "10.77.1.1"}
        return self.rank(rank, size, *flags, prefix=prefix, **{**defaults, **variables})

    def silence_front_cable(self):
        """Packets still leave each host, but are addressed to nobody."""
        for i in range(2):
            nobody = "lladdr 02:00:00:00:00:01 nud permanent"
            self.ip(i, f"neighbour replace 10.77.1.{2 - i} {nobody} dev front")
