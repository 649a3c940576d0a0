"""The lines with which `tools/dev test` ends, from a run of Meson itself."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from support.processes import ROOT

PROJECT = """
project('sample')
test('slow', find_program('sleep'), args: '1.1', timeout: 2)
test('patient', find_program('sleep'), args: '1.2', timeout: 3600)
test('wrong', find_program('false'))
"""


class SummaryTest(unittest.TestCase):
    def test_it_counts_results_and_names_a_test_that_is_near_its_timeout(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (folder / "meson.build").write_text(PROJECT)
        subprocess.run(["meson", "setup", "build"], cwd=folder, capture_output=True, check=True)
        # The multiplier keeps a busy machine from ending the slow test.
        command = ["meson", "test", "-C", "build", "--timeout-multiplier", "100"]
        subprocess.run(command, cwd=folder, capture_output=True, check=False)
        summary = [sys.executable, ROOT / "tools/test_summary.py", folder / "build"]
        self.assertRegex(
            subprocess.check_output(summary, text=True),
            r"\Awarning: \S*slow took \d+ of its 2 s, so split it\n2 passed, 1 failed\n\Z",
        )
