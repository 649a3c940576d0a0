"""The store that a waiting rank 0 hosts, spoken to as PyTorch's client would."""

from support import store_client as q
from support.processes import ProcessTest


class StoreTest(ProcessTest):
    def setUp(self):
        super().setUp()
        self.rank_0 = self.rank(0, 2)
        self.store = self.client()
        self.store.get(b"/convene/default")

    def tearDown(self):
        # Whatever the clients did, the group still forms.
        self.all_succeed([self.rank_0, self.rank(1, 2)])

    def client(self):
        return q.StoreClient(self.connect())

    def test_values(self):
        store = self.store
        self.assertEqual(store.ask(q.GET, b"absent").string(), b"")
        self.assertEqual(store.ask(q.CHECK, [b"a"]).read(1), b"\1")
        store.ask(q.SET, b"a", b"").ask(q.APPEND, b"b", b"x\0").ask(q.APPEND, b"b", b"y")
        store.ask(q.MULTI_SET, [(b"c", b"1"), (b"d", b"2")])
        self.assertEqual(store.ask(q.CHECK, [b"a", b"d"]).read(1), b"\0")
        store.ask(q.MULTI_GET, [b"b", b"d"])
        self.assertEqual([store.string(), store.string()], [b"x\0y", b"2"])
        self.assertEqual([store.ask(q.DELETE, b"c").number() for _ in range(2)], [1, 0])
        self.assertEqual(store.ask(q.COUNT).number(), 4)
        keys = {store.string() for _ in range(store.ask(q.LIST_KEYS).number())}
        self.assertEqual(keys, {b"a", b"b", b"d", b"/convene/default"})

    def test_add_keeps_decimal_text(self):
        self.assertEqual(self.store.ask(q.ADD, b"n", 3).number(), 3)
        self.assertEqual(self.store.ask(q.ADD, b"n", -5).number(), -2)
        self.assertEqual(self.store.get(b"n"), b"-2")
        self.store.ask(q.SET, b"n", b"two").ask(q.ADD, b"n", 1)
        self.assertTrue(q.is_closed(self.store.socket))

    def test_compare_set(self):
        def swap(expected, desired):
            return self.store.ask(q.COMPARE_SET, b"k", expected, desired).string()

        self.assertEqual(swap(b"guess", b"1"), b"guess")
        self.assertEqual(self.store.ask(q.CHECK, [b"k"]).read(1), b"\1")
        self.assertEqual([swap(b"", b"1"), swap(b"9", b"2"), swap(b"1", b"3")], [b"1", b"1", b"3"])

    def test_a_wait_ends_when_all_its_keys_exist(self):
        other = self.client()
        self.store.ask(q.WAIT, [b"x", b"y"])
        other.ask(q.ADD, b"x", 1).number()
        self.assertEqual(self.store.ask(q.GET, b"x").string(), b"1")
        other.ask(q.SET, b"y", b"")
        self.assertEqual(self.store.read(1), b"\0")

    def test_a_cancelled_wait_is_forgotten(self):
        self.assertEqual(self.store.ask(q.WAIT, [b"x"]).ask(q.CANCEL_WAIT).read(1), b"\1")
        self.assertEqual(self.store.ask(q.ADD, b"x", 7).number(), 7)

    def test_a_barrier_answers_all_when_the_last_comes(self):
        self.assertEqual(self.store.ask(q.BARRIER, b"b", 2).ask(q.GET, b"b").string(), b"1")
        self.assertEqual(self.client().ask(q.BARRIER, b"b", 2).read(1), b"\0")
        self.assertEqual(self.store.read(1), b"\0")

    def test_queues(self):
        self.store.ask(q.PUSH, b"q", b"first").ask(q.PUSH, b"q", b"second")
        self.assertEqual(self.store.ask(q.QUEUE_LENGTH, b"q").number(), 2)
        for length, value in ((2, b"first"), (1, b"second")):
            self.assertEqual(self.store.ask(q.POP, b"q").number(), length)
            self.assertEqual(self.store.string(), value)
        self.assertEqual(self.store.ask(q.POP, b"q").number(), 0)

    def test_requests_may_come_a_byte_at_a_time_and_hold_up_nobody(self):
        other = self.client()
        for byte in bytes([q.MULTI_SET]) + q.encode([(b"k", b"v")]) + bytes([q.PING]) + b"ping":
            self.store.socket.sendall(bytes([byte]))
            other.ask(q.COUNT).number()
        self.assertEqual(self.store.read(4), b"ping")
        self.assertEqual(other.get(b"k"), b"v")

    def test_the_limits_are_inclusive(self):
        key, value = b"k" * 8192, b"v" * (8 << 20)
        self.assertEqual(self.store.ask(q.SET, key, value).get(key), value)
        for start in (
            bytes([q.GET]) + q.encode(8193),
            bytes([q.SET]) + q.encode(b"k") + q.encode((8 << 20) + 1),
            bytes([q.CHECK]) + q.encode(131073),
            bytes([q.GET]) + q.encode(-1),
        ):
            client = self.client()
            client.socket.sendall(start)
            self.assertTrue(q.is_closed(client.socket))

    def test_a_bad_start_closes_the_connection(self):
        for start in (b"\0junk", bytes([q.COUNT]), q.GREETING * 2, b"GET / HTTP/1.1\r\n\r\n"):
            connection = self.connect()
            connection.sendall(start)
            self.assertTrue(q.is_closed(connection))
