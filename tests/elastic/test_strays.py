"""What comes to an acceptor's port besides a proper join."""

import contextlib
import os
import struct

from elastic.members import MemberTest
from support import protocol
from support import store_client as q

SECRET = "the door's own"
HELLO, FAILED, RETRY, WELCOME, SUMMARY = range(5)
MAX_WAITING = 128


def send(connection, kind, body):
    connection.sendall(struct.pack("<IB", len(body), kind) + body)


def receive(connection):
    length, kind = struct.unpack("<IB", protocol.read(connection, 5))
    return kind, protocol.read(connection, length)


def has_ended(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(4096):
            pass
    return True


class StrayTest(MemberTest):
    def service(self, callers=1, **options):
        service = self.member("pair", callers, CONVENE_SECRET=SECRET, **options)
        self.all_say([service], "ready")
        return service

    def a_proper_join_works(self, service):
        self.finish(self.member("grow", 2, CONVENE_SECRET=SECRET))
        self.assertEqual(self.finish(service)[0], "paired\n")

    def call(self):
        """Returns a connection that has proved the secret, and its key."""
        connection = self.connect(self.door)
        magic, door = struct.unpack("<8sQ", protocol.read(connection, 16))
        self.assertEqual(magic, b"convenej")
        return connection, protocol.authenticate(connection, SECRET.encode(), b"acceptor", door)

    def welcomed(self):
        connection, key = self.call()
        send(connection, HELLO, struct.pack("<Ii", protocol.VERSION, protocol.ENCRYPT))
        self.assertEqual(receive(connection), (WELCOME, b""))
        protocol.stay_in_the_clear(connection, key)
        return connection

    def test_junk_is_dropped_and_silence_holds_nobody_up(self):
        service = self.service()
        for junk in (b"GET / HTTP/1.1\r\n" + b"x: y\r\n" * 20, os.urandom(4096)):
            stray = self.connect(self.door)
            stray.sendall(junk)
            self.assertTrue(has_ended(stray))
        for _ in range(200):
            self.connect(self.door)
        self.a_proper_join_works(service)

    def test_silent_connections_are_dropped_before_and_after_the_handshake(self):
        service = self.service()
        for silent in (self.connect(self.door), self.call()[0], self.welcomed()):
            self.assertTrue(has_ended(silent))
        self.a_proper_join_works(service)

    def test_strays_cannot_use_up_the_descriptors(self):
        service = self.service(prefix=("prlimit", "--nofile=64"))
        for _ in range(100):
            self.connect(self.door)
        self.a_proper_join_works(service)

    def test_another_version_is_told_so(self):
        service = self.service()
        connection, _ = self.call()
        send(connection, HELLO, struct.pack("<I", 999) + b"fields of the future")
        kind, body = receive(connection)
        self.assertEqual((kind, body[0]), (FAILED, protocol.MISMATCH))
        self.assertIn(b"but the caller has version 999", body)
        self.a_proper_join_works(service)

    def test_a_bad_request_never_reaches_accept(self):
        service = self.service()

        def request(size=1, note=b""):
            return struct.pack("<iQi", size, 0, 0) + q.encode((b"", b"", note))

        for body in (b"", request(size=0), request(size=1025), request(note=bytes(4097))):
            connection = self.welcomed()
            send(connection, SUMMARY, body)
            self.assertTrue(has_ended(connection))
        connection = self.welcomed()
        connection.sendall(struct.pack("<IB", 2**32 - 1, SUMMARY))
        self.assertTrue(has_ended(connection))
        self.a_proper_join_works(service)

    def test_callers_past_the_cap_are_told_to_call_again(self):
        service = self.service()
        waiting = [self.call()[0] for _ in range(MAX_WAITING)]
        kind, body = receive(self.call()[0])
        self.assertEqual(kind, RETRY)
        self.assertIn(b"128 callers are waiting", body)
        caller = self.member("grow", 2, CONVENE_SECRET=SECRET)
        for connection in waiting:
            connection.close()
        self.finish(caller)
        self.finish(service)
