"""The pages for developers name what the code has, and list all of it."""

import json
import re
import shlex
import subprocess
import unittest

from manual.pages import GUIDE, PAGES, ROOT, blocks, prose
from support.processes import BUILD

DESIGN = ROOT / "docs/design.md"
FOREIGN = {"MPI_Comm_dup", "MPI_Group", "TCP_USER_TIMEOUT", "clone", "exec", "memfd", "ss"}


def code_of(path):
    return re.sub(r"//.*", "", path.read_text("utf-8"))


SOURCES = [code_of(p) for top in ("include", "lib") for p in (ROOT / top).rglob("*.[ch]pp")]
WORDS = [set(re.findall(r"\w+", text)) for text in SOURCES]


def quoted(page):
    return set(re.findall(r"`([^`]+)`", prose(page)))


def enumerators(header, name):
    body = re.search(rf"(?s)enum class {name}\b.*?{{(.*?)}}", code_of(ROOT / "lib" / header))[1]
    return re.findall(r"\w+", body)


def first_columns(title):
    """The names in the first column of each table under that heading."""
    section = re.search(rf"(?ms)^#+ {title}\n(.*?)(?=^#)", PAGES[GUIDE])[1]
    tables = re.findall(r"(?m)(?:^\|.*\n)+", section)
    return [re.findall(r"(?m)^\| `(\w+)`", table) for table in tables]


class InternalsTest(unittest.TestCase):
    def test_every_file_exists(self):
        paths = {q for q in quoted(GUIDE) | quoted(DESIGN) if re.fullmatch(r"\w+/[\w./]*", q)}
        self.assertGreater(len(paths), 30)
        missing = [p for p in paths if not (ROOT / p).exists() and not (ROOT / "lib" / p).exists()]
        self.assertEqual(missing, [])

    def test_every_name_is_in_the_code(self):
        names = {q for q in quoted(GUIDE) | quoted(DESIGN) if re.fullmatch(r"\w+(::\w+)*", q)}
        self.assertGreater(len(names), 200)
        # The parts of a qualified name must be in one file, so a function that moves is noticed.
        missing = [n for n in names - FOREIGN if not any(set(n.split("::")) <= w for w in WORDS)]
        self.assertEqual(missing, [])

    def test_the_tables_have_every_frame_and_state(self):
        for title, enums in {
            "Frames": [("mesh/frames.hpp", "frame_type")],
            "A request": [("mesh/operation.hpp", "phase")],
            "A context": [("mesh/context.hpp", "life_stage"), ("mesh/context_health.hpp", "state")],
            "An offloaded operation": [
                ("backend/agreement.hpp", "stage"),
                ("mesh/operation.hpp", "offload_state"),
            ],
        }.items():
            with self.subTest(title):
                self.assertEqual(first_columns(title), [enumerators(*enum) for enum in enums])

    def test_the_example_compiles_as_the_transfer_layer_does(self):
        code = "".join(code for _, code in blocks(GUIDE, "cpp"))
        self.assertIn("start_composed", code)
        # The example's own kind is not in the table of traits, so one that is stands in for it.
        code = code.replace("op_kind::exclusive_sum", "op_kind::compile")
        units = json.loads((BUILD / "compile_commands.json").read_text("utf-8"))
        command = shlex.split(next(u for u in units if "_collectives" in u["file"])["command"])
        check = [*command[: command.index("-MD")], "-Werror", "-fsyntax-only", "-xc++", "-"]
        subprocess.run(check, input=code, text=True, cwd=BUILD, check=True)
