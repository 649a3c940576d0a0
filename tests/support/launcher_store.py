"""Stands in for the store of torchrun's agent: it knows no secret, and outlives the ranks."""

import socketserver
import struct
import threading

from support import store_client as q


class Session(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def number(self):
        return struct.unpack("<q", self.rfile.read(8))[0]

    def string(self):
        return self.rfile.read(self.number())

    def handle(self):
        try:
            if self.rfile.read(5) == q.GREETING:
                while query := self.rfile.read(1):
                    self.wfile.write(self.execute(query[0]))
        except ConnectionError:
            pass

    def execute(self, query):
        values, changed = self.server.values, self.server.changed
        if query in (q.CHECK, q.WAIT):
            self.number()
        key = self.string()
        arguments = [self.string() for _ in range({q.SET: 1, q.COMPARE_SET: 2}.get(query, 0))]
        with changed:
            if query == q.SET:
                self.server.put(key, arguments[0])
                return b""
            if query == q.COMPARE_SET:
                # Like PyTorch's older server, it wakes nobody.
                if values.get(key, b"") == arguments[0]:
                    values[key] = arguments[1]
                return q.encode(values.get(key, arguments[0]))
            if query == q.WAIT:
                changed.wait_for(lambda: key in values)
            return q.encode(values[key]) if query == q.GET else bytes([key not in values])


class LauncherStore(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, test):
        super().__init__(("127.0.0.1", test.port), Session)
        self.values, self.changed = {}, threading.Condition()
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()
        test.addCleanup(self.server_close)
        test.addCleanup(self.shutdown)

    def put(self, key, value):
        with self.changed:
            self.values[key] = value
            self.changed.notify_all()
