"""CONVENE_TRACE and CONVENE_LOG, with whole processes."""

import fcntl
import json
import os
import signal
import struct
import tempfile
from pathlib import Path

from support.processes import BUILD, CONTRACT, RUN, ProcessTest, eventually

HELLO = BUILD / "examples/hello"


class TraceTest(ProcessTest):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.path = self.folder / 'a "trace".json'

    def trace(self, *command, status=0, **variables):
        job = self.start(*command, cwd=self.folder, **{"CONVENE_TRACE": self.path, **variables})
        return self.finish(job, status)[1]

    def rows(self, path=None):
        """Each row's name and its operations, which are each a start and maybe an end."""
        events = json.loads((path or self.path).read_text(encoding="utf-8"))
        rows = {e["pid"]: (e["args"]["name"], {}) for e in events if e["name"] == "process_name"}
        for e in events:
            if e["ph"] != "M":
                rows[e["pid"]][1].setdefault(e["id2"]["local"], []).append(e)
        return [(name, list(operations.values())) for _, (name, operations) in sorted(rows.items())]

    def test_all_ranks_are_on_one_time_line_and_a_new_run_replaces_the_old(self):
        for ranks in (8, 3):
            self.assertEqual(self.trace(RUN, "-n", ranks, HELLO), "")
            rows = self.rows()
            self.assertEqual([name for name, _ in rows], [f"rank {r}" for r in range(ranks)])
            for _, operations in rows:
                seen = [(e["name"], e["ph"]) for pair in operations for e in pair]
                self.assertEqual(seen, [(n, p) for n in ("all_reduce", "close") for p in "be"])
                self.assertEqual(operations[0][1]["args"]["bytes"], 4 << 20)
            starts, ends = zip(*(operations[0] for _, operations in rows), strict=True)
            # No rank can finish before the last has begun.
            self.assertLess(max(e["ts"] for e in starts), min(e["ts"] for e in ends))

    def test_the_worlds_of_one_run_and_a_restart_are_kept(self):
        scenario = "a_late_rank_fails_what_others_cancelled"
        self.trace(CONTRACT, "--local", 3, scenario, scenario)
        self.assertEqual(len(self.rows()), 6)
        ends = [pair[1]["args"] for _, operations in self.rows() for pair in operations]
        self.assertIn("cancelled", [end.get("failure", {}).get("code") for end in ends])

        # As if a process had died while it wrote.
        os.truncate(self.path, self.path.stat().st_size - 40)
        self.trace(HELLO, CONVENE_ATTEMPT=1)
        self.assertEqual(len(self.rows()), 7)

    def test_what_a_killed_rank_was_waiting_for_is_there(self):
        waiting = self.rank(0, 2, "--then", "barrier", CONVENE_TRACE=self.path)
        self.rank(1, 2, "--then", "pause")
        eventually(lambda: self.path.exists() and "barrier" in self.path.read_text("utf-8"))
        waiting.kill()
        self.finish(waiting, -signal.SIGKILL)
        ((_, operations),) = self.rows()
        seen = [(e["name"], e["ph"]) for pair in operations for e in pair]
        self.assertEqual(seen, [("all_reduce", "b"), ("all_reduce", "e"), ("barrier", "b")])

    def test_settings_as_people_type_them(self):
        for value, file in ((" ON ", "convene-trace.json"), ("~/t.json", "t.json"), ("0", None)):
            self.trace(HELLO, CONVENE_TRACE=value, HOME=self.folder, CONVENE_FLIGHT_RECORDER="yes")
            self.assertEqual([p.name for p in self.folder.iterdir()], [file] if file else [])
            if file:
                self.assertEqual(len(self.rows(self.folder / file)), 1)
                (self.folder / file).unlink()
        errors = self.trace(HELLO, status=1, CONVENE_FLIGHT_RECORDER="lots")
        self.assertIn('CONVENE_FLIGHT_RECORDER is "lots"', errors)

    def test_a_path_that_cannot_be_written_fails_every_rank(self):
        os.mkfifo(self.folder / "pipe")
        for name, reason in (("no/t", "No such file"), (".", "directory"), ("pipe", "regular")):
            ranks = [self.rank(0, 2), self.rank(1, 2, CONVENE_TRACE=self.folder / name)]
            self.all_fail(ranks, rf"rank 1.*CONVENE_TRACE.*{reason}")

    def test_a_full_disk_ends_only_the_tracing(self):
        self.trace(HELLO)
        before = self.rows()
        limit = f"--fsize={self.path.stat().st_size + 100}"
        errors = self.trace("prlimit", limit, HELLO, CONVENE_ATTEMPT=1)
        self.assertRegex(errors, "error: cannot write the trace .*; tracing stops here")
        self.assertEqual(self.rows(), before)

    def test_a_process_that_keeps_the_file_locked_holds_nobody_for_ever(self):
        with self.path.open("w") as file:
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi", fcntl.F_WRLCK, 0, 1, 1, 0))
            self.assertIn("another process keeps it locked", self.trace(HELLO))

    def test_a_file_system_without_locks_is_named(self):
        rank = self.rank(0, 1, "--refuse", "F_OFD_SETLK", CONVENE_TRACE=self.path)
        self.assertRegex(self.all_succeed([rank])[0], "warning: the trace .* cannot be locked")
        self.assertEqual(len(self.rows()), 1)

    def test_the_log_tells_of_failures_and_then_of_everything(self):
        command = (RUN, "-n", 3, "--keep-going", BUILD / "examples/requests")
        failed = r"rank 1: \[\d+\] all_reduce #0 of 32 bytes on lane 3: failed after .*7 int32"
        for level, has_failures, has_all in (("", 0, 0), ("info", 1, 0), ("debug", 1, 1)):
            log = self.trace(*command, status=128 + signal.SIGKILL, CONVENE_LOG=level)
            (self.assertRegex if has_failures else self.assertNotRegex)(log, failed)
            self.assertEqual(": done in " in log, bool(has_all))
