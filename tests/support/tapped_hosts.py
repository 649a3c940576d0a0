"""Two hosts whose every packet passes through the test, which may keep it or change it."""

import fcntl
import os
import select
import struct
import subprocess
import threading

from support.hosts import Hosts

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
SYN = 0x02


def is_tcp(packet):
    """Over IPv4, with a header of 20 bytes."""
    return packet[0] == 0x45 and packet[9] == 6


def flipped(packet, at):
    """With a checksum that is right again, as a fault in a router's memory may leave it."""
    packet = bytearray(packet)
    packet[at] ^= 1
    packet[36:38] = b"\0\0"
    covered = packet[12:20] + struct.pack("!HH", 6, len(packet) - 20) + packet[20:]
    total = int.from_bytes(covered + b"\0" * (len(covered) % 2), "big") % 0xFFFF
    packet[36:38] = struct.pack("!H", 0xFFFF - total)
    return packet


class Stream:
    """One direction of a TCP connection, whose bytes count once however often they are sent."""

    def __init__(self, first_sequence):
        self.first_sequence = first_sequence
        self.bytes = bytearray()
        self.flip = None  # The place of a byte that is changed whenever it passes.

    def record(self, sequence, payload):
        """Returns the place of the payload, and whether all of it is new."""
        place = (sequence - self.first_sequence) % 2**32
        is_new = place >= len(self.bytes)
        self.bytes.extend(bytes(max(0, place - len(self.bytes))))
        self.bytes[place : place + len(payload)] = payload
        return place, is_new


class TappedHosts(Hosts):
    def setUp(self):
        super().setUp()
        self.hosts = [self.make_namespace(i) for i in range(2)]
        self.streams = []  # The bytes of each direction of each connection.
        self.open_streams = {}  # By sender and ports.
        self.sabotage = None  # Given a sender and a new payload, it may return a place to change.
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
                os.write(ends[1 - sender], self.tap(sender, packet) if is_tcp(packet) else packet)

    def tap(self, sender, packet):
        """Records a TCP packet, and returns what goes on in its place."""
        key, sequence = (sender, packet[20:24]), int.from_bytes(packet[24:28], "big")
        stream = self.open_streams.get(key)
        if packet[33] & SYN and not (stream and stream.first_sequence == sequence + 1):
            stream = self.open_streams[key] = Stream(sequence + 1)
            self.streams.append(stream.bytes)
        offset = 20 + (packet[32] >> 4) * 4
        if not (payload := packet[offset:]):
            return packet
        place, is_new = stream.record(sequence, payload)
        if is_new and self.sabotage and (at := self.sabotage(sender, payload)) is not None:
            stream.flip, self.sabotage = place + at, None
        if stream.flip is not None and place <= stream.flip < place + len(payload):
            return flipped(packet, offset + stream.flip - place)
        return packet

    def traffic(self):
        return b"".join(self.streams)
