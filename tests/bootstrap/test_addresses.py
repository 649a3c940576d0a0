"""The many ways in which MASTER_ADDR may lead to rank 0, or fail to."""

import socket
import sys
import tempfile
from pathlib import Path

from support.hosts import SECRET, TwoHosts
from support.processes import TIMEOUT, ProcessTest, eventually, listening

# As a Service does, it passes connections on from an address that is not rank 0's.
PROXY = """
import asyncio, sys
port = int(sys.argv[1])
async def pump(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()
async def serve(reader, writer):
    try:
        onward = await asyncio.open_connection("10.77.1.1", port)
        await asyncio.gather(pump(reader, onward[1]), pump(onward[0], writer))
    except OSError:
        writer.close()
async def main():
    await (await asyncio.start_server(serve, "10.77.2.2", port)).serve_forever()
asyncio.run(main())
"""

# It knows no name, and prints a line for each question about an IPv4 address.
NAME_SERVER = """
import socket
server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
print("ready", flush=True)
while True:
    question, asker = server.recvfrom(512)
    if question.endswith(bytes([0, 1, 0, 1])):
        print("asked", flush=True)
    server.sendto(question[:2] + bytes([0x81, 0x83]) + question[4:], asker)
"""


class OneHostTest(ProcessTest):
    def test_a_loopback_address_stays_private_without_a_secret_or_on_one_host(self):
        for variables in ({}, {**SECRET, "LOCAL_WORLD_SIZE": 2}):
            first = self.rank(0, 2, MASTER_ADDR="localhost", **variables)
            eventually(lambda first=first: len(listening(first)) == 3)
            self.assertEqual(set(listening(first)), {"127.0.0.1"})
            self.all_succeed([first, self.rank(1, 2, MASTER_ADDR="localhost", **variables)])

    def test_a_taken_port_is_reported_as_taken(self):
        taken = rf"port {self.port} \(MASTER_PORT\) is taken"
        listener = self.listen(self.port)
        self.all_fail(
            [self.rank(0, 2, "--name", name) for name in ("default", "other")], taken + ".*silent"
        )
        listener.close()
        bound = self.enterContext(socket.socket())
        bound.bind(("127.0.0.1", 0))
        self.all_fail([self.rank(0, 2, MASTER_PORT=bound.getsockname()[1])], "is taken.*refused")

    def test_ranks_log_whom_they_are_waiting_for(self):
        early = self.rank(0, 3)
        lost = self.rank(1, 2, "--name", "another")
        self.assertIn(
            "still connecting after 10 s: waiting for ranks 1, 2", early.stderr.readline()
        )
        self.assertIn(f"waiting for rank 0 at 127.0.0.1 port {self.port}", lost.stderr.readline())


class TwoHostsTest(TwoHosts):
    def with_files(self, host, **files):
        """What to put before a command, for it to see these files in /etc."""
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        script = ""
        for name, text in {"nsswitch": "hosts: files dns", **files}.items():
            path = folder / (name if name == "hosts" else f"{name}.conf")
            path.write_text(text + "\n")
            # `ip netns exec` has given it mounts of its own.
            script += f"mount --bind {path} /etc/{path.name} && "
        return (*self.enter(host), "sh", "-c", script + 'exec "$@"', "sh")

    def form_group(self, addresses, hosts_files):
        """Forms a group of two ranks on each host."""
        prefixes = [self.with_files(host, hosts=text) for host, text in enumerate(hosts_files)]
        ranks = [
            self.rank(r, 4, prefix=prefixes[r % 2], MASTER_ADDR=addresses[r % 2], **SECRET)
            for r in range(4)
        ]
        self.all_succeed(ranks)

    def test_rank_0s_host_may_call_itself_anything(self):
        files = ("127.0.0.1 localhost\n127.0.1.1 node0", "10.77.1.1 node0")
        for own in ("localhost", "127.0.0.1", "0.0.0.0", "::", "node0"):
            with self.subTest(own):
                self.form_group((own, "node0"), files)
        self.form_group(("0.0.0.0", "fd77:1::1"), files)

    def test_a_name_may_have_addresses_of_both_kinds(self):
        both = "fd77:1::1 node0\n10.77.1.1 node0"
        for seen in (both, "10.77.1.1 node0", "fd77:1::1 node0"):
            with self.subTest(seen):
                self.form_group(("node0", "node0"), (both, seen))

    def test_a_name_may_list_every_host(self):
        everybody = "10.77.1.1 job\n10.77.1.2 job"
        self.form_group(("job", "job"), (everybody, everybody))

    def test_the_address_may_be_a_services(self):
        self.start(*self.enter(1), sys.executable, "-c", PROXY, self.port)
        self.all_succeed([self.on_host(r // 2, r, 3, MASTER_ADDR="10.77.2.2") for r in range(3)])

    def test_lo_gives_its_routable_address(self):
        for host in range(2):
            self.ip(host, f"address add 10.77.3.{host + 1}/32 dev lo")
            self.ip(host, f"route add 10.77.3.{2 - host} via 10.77.1.{2 - host}")
        logs = self.all_succeed([self.on_host(r, r, 2, CONVENE_INTERFACE="lo") for r in range(2)])
        self.assertIn("listening at 10.77.3.2:", logs[1])

    def test_rank_0_on_the_wrong_host_says_so(self):
        misplaced = self.on_host(1, 0, 2, "--timeout", 500, MASTER_ADDR="10.77.1.1")
        self.all_fail([misplaced], "10.77.1.1 is no address of rank 0's host.*MASTER_ADDR")

    def test_a_name_server_that_never_answers_does_not_hold_up_the_timeout(self):
        self.silence_front_cable()
        prefix = self.with_files(0, resolv="nameserver 10.77.1.2\noptions timeout:30 attempts:5")
        rank = self.rank(1, 2, "--timeout", 300, prefix=prefix, MASTER_ADDR="rank0.test")
        rank.wait(TIMEOUT)
        self.all_fail([rank], "rank0.test port .* the name is still being looked up")

    def test_look_ups_of_an_unknown_name_back_off(self):
        server = self.start(*self.enter(0), sys.executable, "-c", NAME_SERVER)
        self.all_say([server], "ready")
        prefix = self.with_files(0, resolv="nameserver 127.0.0.1")
        rank = self.rank(1, 2, "--timeout", 2000, prefix=prefix, MASTER_ADDR="rank0.test.")
        self.all_fail([rank], "rank 0 never came to rank0.test")
        server.kill()
        self.assertIn(server.stdout.read().count("asked"), range(2, 8))
