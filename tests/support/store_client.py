"""A client for PyTorch's TCPStore protocol that shares no code with the server."""

import socket
import struct

(VALIDATE, SET, COMPARE_SET, GET, ADD, CHECK, WAIT, COUNT, DELETE, APPEND) = range(10)
(MULTI_GET, MULTI_SET, CANCEL_WAIT, PING, PUSH, POP, QUEUE_LENGTH, LIST_KEYS) = range(10, 18)
BARRIER = 18
GREETING = bytes.fromhex("00cef7853c")


def encode(value):
    if isinstance(value, int):
        return struct.pack("<q", value)
    if isinstance(value, list):
        return encode(len(value)) + b"".join(map(encode, value))
    if isinstance(value, tuple):
        return b"".join(map(encode, value))
    return encode(len(value)) + value


class StoreClient:
    def __init__(self, connection, greet=True):
        self.socket = connection
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if greet:
            self.socket.sendall(GREETING)

    def ask(self, query, *arguments):
        self.socket.sendall(bytes([query]) + encode(arguments))
        return self

    def read(self, size):
        data = b""
        while len(data) < size and (more := self.socket.recv(size - len(data))):
            data += more
        return data

    def number(self):
        return struct.unpack("<q", self.read(8))[0]

    def string(self):
        return self.read(self.number())

    def get(self, key):
        self.ask(WAIT, [key]).read(1)
        return self.ask(GET, key).string()


def is_closed(connection):
    try:
        return connection.recv(1) == b""
    except ConnectionResetError:
        return True
