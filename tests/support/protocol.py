"""Plays a rank's part in a meeting, sharing no code with the library."""

import hmac
import os
import socket
import struct

from support import store_client as q

MESSAGES, LIFELINE = range(2)
HELLO, FAILED, JOINED, LINKED = range(4)
VERSION = 7
MAGIC = b"convene1"
GREETING_BYTES, CHALLENGE_BYTES, PROOF_BYTES = 58, 41, 32
REFUSED = bytes(PROOF_BYTES)
PROBE = bytes([q.CHECK]) + q.encode([b"convene: who is there?"])
GUARDED = b"\3"
KEY = b"/convene/default"


def read(connection, size):
    data = b""
    while len(data) < size and (more := connection.recv(size - len(data))):
        data += more
    return data


def opening(secret):
    return MAGIC + bytes([bool(secret)]) + os.urandom(32)


def greeting(secret, meeting=0, use=MESSAGES, caller=0):
    return opening(secret) + struct.pack("<QBQ", meeting, use, caller)


def proof(secret, role, audience, transcript):
    return hmac.digest(secret, q.encode((role, audience, transcript)), "sha256")


def greet(connection, first):
    """Returns the transcript."""
    connection.sendall(first)
    return first + read(connection, CHALLENGE_BYTES)


def answer(connection, claim):
    connection.sendall(claim)
    return read(connection, PROOF_BYTES)


def introduce(connection, secret, audience, *details):
    transcript = greet(connection, greeting(secret, *details))
    reply = answer(connection, proof(secret, b"caller", audience, transcript))
    if reply != proof(secret, b"listener", audience, transcript):
        raise AssertionError("the listener did not prove itself")
    return connection


def probe(connection):
    """Takes a connection to a store with a secret as far as the handshake."""
    connection.sendall(q.GREETING + PROBE)
    if read(connection, 1) != GUARDED:
        raise AssertionError("the store asks for no secret")
    return connection


def framed(body):
    return struct.pack("<I", len(body)) + body


class Guest:
    """Finds the coordinator of a test's group, and connects to it."""

    def __init__(self, test, secret=b""):
        self.test, self.secret = test, secret
        connection = test.dial()
        if secret:
            introduce(probe(connection), secret, b"store")
        notice = q.StoreClient(connection, greet=not secret).get(KEY)
        self.audience = b"coordinator " + notice
        self.port, self.meeting = map(int, notice.split()[1:3])
        self.contacts = {}
        self.socket = None

    def connect(self):
        ticket = int.from_bytes(os.urandom(7), "little")
        for use in (LIFELINE, MESSAGES):
            self.socket = self.test.dial(self.port)
            introduce(self.socket, self.secret, self.audience, self.meeting, use, ticket)
        return self

    def join(self, rank, size, port=1):
        """Its peers will look for it at that loopback port."""
        contact = q.encode(b"127.0.0.1") + struct.pack("<H", port) + q.encode(b"")
        hello = struct.pack("<BIii", HELLO, VERSION, rank, size)
        hello += q.encode((b"CONVENE_ALGORITHM=auto", contact))
        self.connect().socket.sendall(framed(hello))
        return self

    def await_members(self, count):
        """Fills `contacts` with each one's TCP port and the address of its Unix socket."""
        while len(self.contacts) < count:
            body = read(self.socket, struct.unpack("<I", read(self.socket, 4))[0])
            self.test.assertEqual(body[0], JOINED, body)
            host = max(map(q.encode, (b"127.0.0.1", b"::", b"0.0.0.0")), key=body.count)
            port, _, name = body.partition(host)[2].partition(q.encode(40))
            rank = struct.unpack_from("<i", body, 5)[0]
            self.contacts[rank] = (struct.unpack_from("<H", port)[0], b"\0" + name)
        return self

    def call_unix(self, rank):
        connection = self.test.enterContext(socket.socket(socket.AF_UNIX))
        connection.connect(self.contacts[rank][1])
        return connection
