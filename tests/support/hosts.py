"""Network namespaces that stand in for hosts."""

import os
import shutil
import subprocess

from support.processes import ProcessTest

SECRET = {"CONVENE_SECRET": "the job's own"}


class Hosts(ProcessTest):
    def make_namespace(self, name):
        name = f"convene-test-{os.getpid()}-{name}"
        if subprocess.run(["ip", "netns", "add", name], check=False).returncode != 0:
            self.skipTest("making a network namespace needs root")
        self.addCleanup(subprocess.check_call, ["ip", "netns", "delete", name])
        subprocess.check_call(["ip", "-n", name, "link", "set", "lo", "up"])
        return name

    def ip(self, host, command):
        subprocess.check_call(["ip", "-n", self.hosts[host], *command.split()])

    def tc(self, host, command):
        subprocess.check_call(["tc", "-n", self.hosts[host], *command.split()])

    def enter(self, host):
        """What to put before a command."""
        return (shutil.which("ip"), "netns", "exec", self.hosts[host])

    def address(self, host):
        return f"10.77.1.{host + 1}"

    def is_listening(self, host, port):
        return subprocess.check_output([*self.enter(host), "ss", "-Hltn", "sport", "=", str(port)])

    def on_host(self, host, rank, size, *flags, **variables):
        prefix = self.enter(host)
        defaults = {"CONVENE_LOG": "info", "MASTER_ADDR": self.address(0), **SECRET}
        return self.rank(rank, size, *flags, prefix=prefix, **{**defaults, **variables})


class SwitchedHosts(Hosts):
    """Any number of network namespaces on one bridge, which can be divided in two."""

    def make_hosts(self, count):
        self.hosts = [self.make_namespace(name) for name in (*range(count), "switch")]
        for bridge in ("main", "apart"):
            self.ip(-1, f"link add {bridge} up type bridge")
        for host in range(count):
            self.ip(-1, f"link add port{host} up type veth peer front netns {self.hosts[host]}")
            self.ip(host, f"address add {self.address(host)}/24 dev front")
            self.ip(host, "link set front up")
            self.plug(host)

    def plug(self, host, bridge="main"):
        self.ip(-1, f"link set port{host} master {bridge}")

    def unplug(self, host):
        """Its packets still leave it, and are dropped."""
        self.ip(-1, f"link set port{host} nomaster")

    def divide(self, apart):
        for host in range(len(self.hosts) - 1):
            self.plug(host, "apart" if host in apart else "main")


class TwoHosts(Hosts):
    """Two network namespaces, joined by two cables."""

    def setUp(self):
        super().setUp()
        self.hosts = [self.make_namespace(i) for i in range(2)]
        for cable, net in (("front", 1), ("back", 2)):
            self.ip(0, f"link add {cable} type veth peer name {cable} netns {self.hosts[1]}")
            for i in range(2):
                self.ip(i, f"address add 10.77.{net}.{i + 1}/24 dev {cable}")
                self.ip(i, f"address add fd77:{net}::{i + 1}/64 dev {cable} nodad")
                self.ip(i, f"link set {cable} up")

    def silence_front_cable(self):
        """Packets still leave each host, but are addressed to nobody."""
        for i in range(2):
            nobody = "lladdr 02:00:00:00:00:01 nud permanent"
            self.ip(i, f"neighbour replace 10.77.1.{2 - i} {nobody} dev front")
