"""The library and its tools compile with other versions of fmt than the build's."""

import json
import os
import shlex
import unittest

from package.installation import in_parallel, run
from support.processes import BUILD

FOLDERS = os.environ.get("FMT_INCLUDE_FOLDERS", "").split(":")


def check_syntax(entry, folder):
    words = shlex.split(entry["command"])
    compiler = words[: next(i for i, word in enumerate(words) if word.startswith("-"))]
    flags = [word for word in words if word.startswith(("-I", "-isystem", "-D", "-std"))]
    run(*compiler, f"-isystem{folder}", *flags, "-fsyntax-only", entry["file"], cwd=BUILD)


@unittest.skipUnless(FOLDERS[0], "FMT_INCLUDE_FOLDERS is not set")
class FmtTest(unittest.TestCase):
    def test_what_is_installed_compiles(self):
        entries = json.loads((BUILD / "compile_commands.json").read_text(encoding="utf-8"))
        installed = [e for e in entries if e["output"].startswith(("lib/libconvene_", "tools/"))]
        unity = [entry for entry in installed if "unity" in entry["file"]]
        self.assertGreater(len(unity), 5)
        for folder in FOLDERS:
            with self.subTest(folder):
                in_parallel(lambda entry, folder=folder: check_syntax(entry, folder), unity)
