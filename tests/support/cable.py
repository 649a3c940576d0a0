"""Two hosts whose every packet passes through the test, which may keep it or change it."""

import fcntl
import os
import select
import struct
import subprocess
import threading

from support.hosts import Hosts

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


def payload_offset(packet):
    """Of an IPv4 packet's TCP payload; its length if it is of another kind."""
    if packet[0] != 0x45 or packet[9] != 6:
        return len(packet)
    return 20 + (packet[32] >> 4) * 4


def flipped(packet, at):
    """With a checksum that is right again, as a fault in a router's memory may leave it."""
    packet = bytearray(packet)
    packet[at] ^= 1
    packet[36:38] = b"\0\0"
    covered = packet[12:20] + struct.pack("!HH", 6, len(packet) - 20) + packet[20:]
    total = int.from_bytes(covered + b"\0" * (len(covered) % 2), "big") % 0xFFFF
    packet[36:38] = struct.pack("!H", 0xFFFF - total)
    return packet


class TappedHosts(Hosts):
    def setUp(self):
        super().setUp()
        self.hosts = [self.make_namespace(i) for i in range(2)]
        self.streams = {}  # The bytes of each direction of each connection, by sender and ports.
        self.sabotage = None  # Given a sender and a payload, it may return a place to change.
        ends = [self.make_end(host) for host in range(2)]
        stop, stopping = os.pipe()
        thread = threading.Thread(target=self.forward, args=(ends, stop))
        thread.start()
        self.addCleanup(os.close, stop)
        self.addCleanup(thread.join)
        self.addCleanup(os.close, stopping)

    def make_end(self, host):
        end = os.open("/dev/net/tun", os.O_RDWR)
        self.addCleanup(os.close, end)
        name = f"tap{os.getpid()}"
        fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
        subprocess.check_call(["ip", "link", "set", name, "netns", self.hosts[host]])
        self.ip(host, f"address add {self.address(host)}/24 dev {name}")
        self.ip(host, f"link set {name} up mtu 9000 txqueuelen 10000")
        return end

    def forward(self, ends, stop):
        while stop not in (ready := select.select([stop, *ends], [], [])[0]):
            for end in ready:
                sender, packet = ends.index(end), os.read(end, 65536)
                offset = payload_offset(packet)
                if payload := packet[offset:]:
                    self.streams.setdefault((sender, packet[20:24]), bytearray()).extend(payload)
                    if self.sabotage and (at := self.sabotage(sender, payload)) is not None:
                        packet, self.sabotage = flipped(packet, offset + at), None
                os.write(ends[1 - sender], packet)

    def traffic(self):
        return b"".join(self.streams.values())
