"""The folder that tools/dev pack makes, and its script, on the stand-in."""

import os
import tempfile
import unittest
from pathlib import Path

from support.processes import BUILD, ROOT, ProcessTest

STAND_IN = BUILD / "tests/stand_in"


@unittest.skipIf(
    "-fsanitize" in os.environ.get("BUILD_COMPILER", ""), "Python cannot load a sanitized library"
)
class PackTest(ProcessTest):
    def setUp(self):
        super().setUp()
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.folder = self.scratch / "pack"

    def pack(self, status=0):
        return self.finish(self.start(ROOT / "tools/pack.py", BUILD, self.folder), status)

    def run_pack(self, *arguments, status=0, **variables):
        (cudart,) = STAND_IN.glob("libcudart.so.[0-9][0-9]")
        libraries = {"CONVENE_CUDART": cudart, "CONVENE_NCCL": STAND_IN / "libnccl.so.2"}
        arguments = [*arguments, "--out", self.scratch / "out"]
        script = self.start(self.folder / "run", *arguments, cwd="/", **{**libraries, **variables})
        return self.finish(script, status)[0]

    def table(self):
        rows = (self.scratch / "out/gpu.tsv").read_text().splitlines()[1:]
        return [tuple(row.split("\t")[:3]) for row in rows]

    def test_it_is_small_and_runs_elsewhere(self):
        self.pack()
        self.folder = self.folder.rename(self.scratch / "some: where")
        files = list(self.folder.rglob("*"))
        self.assertLess(sum(file.stat().st_size for file in files), 60 << 20)
        self.assertFalse([file for file in files if file.is_symlink()])
        names = {file.name.split(".")[0] for file in files}
        self.assertIn("libglpN", names)
        self.assertFalse(names & {"libc", "libcuda", "libcudart", "libnccl"})

        output = self.run_pack("--quick")
        self.assertIn(f"from {STAND_IN}/libnccl.so.2", output)
        self.assertIn("every_dtype_and_reduction", output)
        self.assertRegex(output, r"Under 1 us more for a call in a turn: (met|missed)")
        self.assertRegex(output, r"Under 15 us more for a turn: (met|missed)")
        self.assertIn("At least 98% of the bandwidth from 64 MiB", output)
        self.assertIn("send to self", output)
        self.assertRegex(output, "all +3 passed, 0 failed, 0 skipped, 0 not run")

    def test_it_tells_the_survivors_from_the_rank_that_dies(self):
        self.pack()
        output = self.run_pack("death")
        self.assertEqual((self.scratch / "out/gpu.log").read_text().count("survived"), 4)
        self.assertIn("2 passed, 0 failed", output)

    def test_it_goes_on_after_a_failure_and_reports_it(self):
        self.pack()
        scenarios = ["--scenario", "no_such_scenario", "--scenario", "every_dtype_and_reduction"]
        output = self.run_pack("contract-2", *scenarios, "--jobs", "1", status=1)
        self.assertIn("1 passed, 1 failed", output)
        expected = [
            ("contract-2", "no_such_scenario", "FAILED"),
            ("contract-2", "every_dtype_and_reduction", "passed"),
        ]
        self.assertEqual(self.table(), expected)

    def test_a_failure_in_a_series_is_blamed_on_its_scenario(self):
        self.pack()
        names = ["dtypes_that_only_move", "no_such_scenario", "a_rank_can_send_to_itself"]
        scenarios = [word for name in names for word in ("--scenario", name)]
        self.run_pack("contract-2", *scenarios, "--jobs", "1", status=1)
        outcomes = [row[1:] for row in self.table()]
        self.assertEqual(outcomes, list(zip(names, ["passed", "FAILED", "passed"], strict=True)))

    def test_it_ends_a_case_that_takes_too_long(self):
        self.pack()
        output = self.run_pack("one-queue", "--timeout", "0.001", status=1)
        self.assertIn("it took more than 0.001 s", output)
        self.assertEqual([row[2] for row in self.table()], ["FAILED", "FAILED"])

    def test_it_lists_what_its_budget_did_not_reach(self):
        self.pack()
        self.run_pack("contract-2", "--budget", "0.001")
        self.assertGreater(len(self.table()), 50)
        self.assertEqual({row[2] for row in self.table()}, {"not run"})

    def test_it_skips_and_says_what_is_missing(self):
        self.pack()
        self.assertRegex(self.run_pack(STAND_IN_DRIVER_ERROR=35), "skipped: the NVIDIA driver")
        self.assertRegex(self.run_pack(STAND_IN_DRIVER_ERROR=100), "skipped: there is no GPU")
        required = self.run_pack("--require-gpu", status=1, STAND_IN_DRIVER_ERROR=100)
        self.assertIn("FAILED: there is no GPU", required)
        absent = self.scratch / "absent.so"
        self.assertRegex(self.run_pack(CONVENE_NCCL=absent), "skipped: .*libnccl.*absent.so")

    def test_it_replaces_only_an_earlier_pack(self):
        self.folder.mkdir()
        notes = self.folder / "notes.txt"
        notes.write_text("mine")
        self.assertIn("not an earlier pack", self.pack(1)[1])
        self.assertEqual(list(self.folder.iterdir()), [notes])

        notes.unlink()
        self.pack()
        self.pack()
        notes.write_text("mine")
        self.assertIn("notes.txt", self.pack(1)[1])
        self.assertEqual(notes.read_text(), "mine")
