"""Plays a rank's part in the bootstrap, sharing no code with the library."""

import hmac
import os
import socket
import struct

from support import store_client as q

MESSAGES, KEEPALIVE = range(2)
HELLO, FAILED, JOINED, LINKED, WELCOME = range(5)
ENCRYPT = 0
MISMATCH = 2
VERSION = 13
MAGIC = b"convene1"
GREETING_BYTES, CHALLENGE_BYTES, PROOF_BYTES = 58, 41, 32
SOCKET_NAME_BYTES = 40
REFUSED = bytes(PROOF_BYTES)
PROBE = bytes([q.CHECK]) + q.encode([b"convene: who is there?"])
GUARDED = b"\3"
KEY = b"/convene/default"


def read(connection, size):
    data = b""
    while len(data) < size and (more := connection.recv(size - len(data))):
        data += more
    return data


class MadeUp(bytes):
    """A secret that rank 0 has made, for a group that was given none."""


def secret_socket(bootstrap_id):
    return f"\0convene-secret-{bootstrap_id:016x}"


def fetch_secret(bootstrap_id):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(secret_socket(bootstrap_id))
        return MadeUp(read(connection, 32))


def opening(secret):
    return MAGIC + bytes([not isinstance(secret, MadeUp)]) + os.urandom(32)


def greeting(secret, bootstrap_id=0, use=MESSAGES, caller=0):
    return opening(secret) + struct.pack("<QBQ", bootstrap_id, use, caller)


def proof(secret, role, audience, transcript):
    return hmac.digest(secret, q.encode((role, audience, transcript)), "sha256")


def greet(connection, first):
    """Returns the transcript."""
    connection.sendall(first)
    return first + read(connection, CHALLENGE_BYTES)


def answer(connection, claim):
    connection.sendall(claim)
    return read(connection, PROOF_BYTES)


def authenticate(connection, secret, audience, *details):
    """Returns the connection's key."""
    transcript = greet(connection, greeting(secret, *details))
    reply = answer(connection, proof(secret, b"caller", audience, transcript))
    if reply != proof(secret, b"listener", audience, transcript):
        raise AssertionError("the listener did not prove itself")
    return proof(secret, b"session", audience, transcript)


def challenge(connection, secret, audience):
    """The listener's side of `authenticate`."""
    transcript = read(connection, GREETING_BYTES) + (own := opening(secret))
    if answer(connection, own) != proof(secret, b"caller", audience, transcript):
        raise AssertionError("the caller did not prove itself")
    connection.sendall(proof(secret, b"listener", audience, transcript))
    return connection


def stay_in_the_clear(connection, key):
    """As the caller, on loopback."""
    ours, theirs = (hmac.digest(key, q.encode(b"wish") + bytes([r, 0]), "sha256") for r in (0, 1))
    if answer(connection, ours) != theirs:
        raise AssertionError("the listener wants TLS")


def probe(connection):
    """Takes a connection to a store with a secret as far as the handshake."""
    connection.sendall(q.GREETING + PROBE)
    if read(connection, 1) != GUARDED:
        raise AssertionError("the store asks for no secret")
    return connection


def framed(body):
    return struct.pack("<I", len(body)) + body


def read_message(connection):
    return read(connection, struct.unpack("<I", read(connection, 4))[0])


class FakeRank:
    """Finds the coordinator of a test's group, and connects to it."""

    def __init__(self, test, secret=b""):
        self.test = test
        connection = test.connect()
        if secret:
            authenticate(probe(connection), secret, b"store")
        published = q.StoreClient(connection, greet=not secret).get(KEY)
        self.audience = b"coordinator " + published
        self.port, self.bootstrap_id = map(int, published.split()[1:3])
        self.secret = secret or fetch_secret(self.bootstrap_id)
        self.addresses = {}
        self.socket = self.key = None

    def connect(self):
        keepalive_key = int.from_bytes(os.urandom(7), "little")
        for use in (KEEPALIVE, MESSAGES):
            self.socket = self.test.connect(self.port)
            self.key = authenticate(
                self.socket, self.secret, self.audience, self.bootstrap_id, use, keepalive_key
            )
        return self

    def say_hello(self, rank):
        self.connect().socket.sendall(framed(struct.pack("<BIii", HELLO, VERSION, rank, ENCRYPT)))
        self.test.assertEqual(read_message(self.socket), bytes([WELCOME]))
        stay_in_the_clear(self.socket, self.key)
        return self

    def join(self, rank, size, port=1):
        """Its peers will look for it at that loopback port."""
        address = q.encode(b"127.0.0.1") + struct.pack("<H", port) + q.encode(b"")
        self.say_hello(rank)
        joined = struct.pack("<Bii", JOINED, rank, size)
        self.socket.sendall(framed(joined + q.encode((b"CONVENE_ALGORITHM=auto", address)) + b"\0"))
        return self

    def await_members(self, count):
        """Fills `addresses` with each one's TCP port and the address of its Unix socket."""
        while len(self.addresses) < count:
            body = read_message(self.socket)
            self.test.assertEqual(body[0], JOINED, body)
            host = max(map(q.encode, (b"127.0.0.1", b"::", b"0.0.0.0")), key=body.count)
            port, _, rest = body.partition(host)[2].partition(q.encode(SOCKET_NAME_BYTES))
            name = rest[:SOCKET_NAME_BYTES]
            rank = struct.unpack_from("<i", body, 1)[0]
            self.addresses[rank] = (struct.unpack_from("<H", port)[0], b"\0" + name)
        return self

    def connect_unix(self, rank):
        connection = self.test.enterContext(socket.socket(socket.AF_UNIX))
        connection.connect(self.addresses[rank][1])
        return connection
