"""Groups with several ranks on each host, which reduce there first."""

import json
import subprocess

from support.hosts import SECRET, TwoHosts
from support.processes import CONTRACT

SCENARIOS = """every_count_and_placement large_counts all_ranks_get_the_same_bits
               large_averages cancelling_races_completion""".split()


class ByHostsTest(TwoHosts):
    def bytes_sent(self, host):
        command = ["ip", "-n", self.hosts[host], "-json", "-stats", "link", "show", "front"]
        return json.loads(subprocess.check_output(command))[0]["stats64"]["tx"]["bytes"]

    def test_data_crosses_the_network_once_for_each_host(self):
        for hosts in ((0, 0, 1, 1), (0, 1, 0, 1), (0, 1, 1), (0, 1, 0, 1, 0)):
            before = [self.bytes_sent(host) for host in range(2)]
            self.all_succeed([self.on_host(host, r, len(hosts)) for r, host in enumerate(hosts)])
            for host in range(2):
                # The actor reduces 1 MiB. A ring of these ranks would send a third more, at least.
                self.assertAlmostEqual(
                    (self.bytes_sent(host) - before[host]) / 2**20, 1.1, delta=0.1
                )

    def test_the_contract_holds_on_uneven_hosts(self):
        place = {"WORLD_SIZE": 5, "MASTER_ADDR": "10.77.1.1", "MASTER_PORT": self.port, **SECRET}
        command = (CONTRACT, *SCENARIOS)
        for rank in [self.start(*self.enter(r % 2), *command, RANK=r, **place) for r in range(5)]:
            self.finish(rank)
