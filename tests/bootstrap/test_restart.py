"""What an earlier attempt leaves behind, in a store that outlives it."""

import signal

from support.launcher_store import LauncherStore
from support.processes import ProcessTest, eventually
from support.protocol import KEY, FakeRank

SUPERSEDED = r"belongs to attempt 0, but the group has been restarted as attempt 1"


class RestartTest(ProcessTest):
    def setUp(self):
        super().setUp()
        self.store = LauncherStore(self)

    def worker(self, rank, size, attempt=0, **variables):
        launcher = {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": attempt}
        return self.rank(rank, size, MASTER_ADDR="127.0.0.1", **launcher, **variables)

    def test_an_address_that_leads_to_silence_or_junk_is_left_behind(self):
        for reply in (b"", b"HTTP/1.1 400 Bad Request\r\n" * 9):
            stale = self.listen()
            self.store.put(KEY, b"127.0.0.1 %d 7 0" % stale.getsockname()[1])
            second = self.worker(1, 2)
            self.accept(stale).sendall(reply)
            first = self.worker(0, 2)
            self.accept(stale).sendall(reply)
            self.all_succeed([first, second])

    def test_a_key_that_holds_anything_else_is_overwritten(self):
        for value in (b"", b"nowhere 1 2 0", b"127.0.0.1 1 7 99", b"\xff" * (1 << 20)):
            self.store.put(KEY, value)
            self.all_succeed([self.worker(r, 2) for r in range(2)])

    def test_a_stopped_rank_0_is_replaced_and_does_no_harm_when_it_wakes(self):
        old = self.worker(0, 3)
        FakeRank(self).join(1, 3).await_members(2)
        address = self.store.values[KEY]
        old.send_signal(signal.SIGSTOP)
        first = self.worker(0, 2)
        eventually(lambda: self.store.values[KEY] != address)
        old.send_signal(signal.SIGCONT)
        self.all_fail([old], "two processes both claim to be rank 0")
        self.all_succeed([first, self.worker(1, 2)])

    def test_a_later_attempt_ends_an_earlier_one_that_is_still_waiting(self):
        old = [self.worker(r, 4) for r in range(2)]
        FakeRank(self).join(2, 4).await_members(3)
        new = [self.worker(r, 4, 1) for r in (3, 2, 0)]
        self.all_fail(old, SUPERSEDED, "unauthorized")
        self.all_succeed([*new, self.worker(1, 4, 1)])

    def test_stragglers_of_an_earlier_attempt_are_refused(self):
        early = self.worker(1, 2)
        first = self.worker(0, 2, 1)
        self.all_fail([early], SUPERSEDED, "unauthorized")
        self.all_fail([self.worker(0, 2)], SUPERSEDED, "unauthorized")
        self.all_succeed([first, self.worker(1, 2, CONVENE_ATTEMPT=1)])

    def test_an_address_that_an_earlier_attempt_overwrites_is_restored(self):
        first = self.worker(0, 2, 1)
        FakeRank(self)
        self.store.put(KEY, b"127.0.0.1 1 7 0")
        self.all_succeed([first, self.worker(1, 2, 1)])

    def test_restart_counts_may_differ_between_nodes(self):
        self.all_succeed([self.worker(r, 2, r, LOCAL_WORLD_SIZE=1) for r in range(2)])
