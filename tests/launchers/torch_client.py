"""Uses every call of PyTorch's TCPStore at a loopback port, and fails on a wrong answer."""

import sys
import threading
import unittest
from datetime import timedelta

import torch.distributed as dist

expect = unittest.TestCase()
store, other = (dist.TCPStore("127.0.0.1", int(sys.argv[1]), is_master=False) for _ in range(2))

store.set("a", "x")
store.append("a", b"\0y")
expect.assertEqual(store.get("a"), b"x\0y")
expect.assertEqual([store.add("n", 3), other.add("n", -5), store.get("n")], [3, -2, b"-2"])
expect.assertEqual([store.compare_set("c", "", "1"), store.compare_set("c", "9", "2")], [b"1"] * 2)
store.multi_set(["d", "e"], ["4", "5" * (1 << 20)])
expect.assertEqual(other.multi_get(["d", "e"]), [b"4", b"5" * (1 << 20)])

keys = store.num_keys()
expect.assertEqual([store.delete_key("d"), store.delete_key("d")], [True, False])
expect.assertEqual(store.num_keys(), keys - 1)
expect.assertEqual([store.check(["a", "e"]), store.check(["a", "d"])], [True, False])

with expect.assertRaises(dist.DistStoreError):
    store.wait(["late"], timedelta(milliseconds=50))
threading.Timer(0.05, other.set, ("late", "here")).start()
expect.assertEqual(store.get("late"), b"here")

store.queue_push("q", "first")
store.queue_push("q", "second")
expect.assertEqual(store.queue_len("q"), 2)
expect.assertEqual([other.queue_pop("q"), other.queue_pop("q")], [b"first", b"second"])

# Later releases have these.
if hasattr(store, "list_keys"):
    expect.assertLessEqual({"a", "late"}, set(store.list_keys()))
if hasattr(store, "barrier"):
    second = threading.Thread(target=other.barrier, args=("gate", 2))
    second.start()
    store.barrier("gate", 2)
    second.join()
