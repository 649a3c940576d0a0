"""The manual's C++, against an installation."""

import os
import re
import shlex
import signal

from manual.pages import GUIDE, PAGES, ROOT, TUTORIAL, blocks
from package.installation import CXX, InstallationTest, run
from support.processes import ProcessTest

DEFINES_A_FUNCTION = re.compile(r"(?m)^(?:asio::awaitable<.*>|void) \w+\(")


def as_definitions(page, line, code):
    """A fragment in a namespace of its own, and inside a coroutine unless it has functions."""
    code = f'#line {line} "{page}"\n' + re.sub(r"<<<.*?>>>", "", code)
    if not DEFINES_A_FUNCTION.search(code):
        code = f"asio::awaitable<void> fragment() {{\n{code}co_return;\n}}\n"
    return f"namespace {page.stem}_md::line_{line} {{\n{code}}}\n"


class CodeTest(InstallationTest, ProcessTest):
    def test_every_fragment_compiles(self):
        pages = [page for page in PAGES if page.parent.name == "docs"]
        pages = [page for page in pages if page not in (TUTORIAL, GUIDE)]
        parts = [as_definitions(page, *block) for page in pages for block in blocks(page, "cpp")]
        self.assertGreater(len(parts), 20)
        source = self.write("fragments.cpp", '#include "manual/context.hpp"\n' + "".join(parts))
        run(*CXX, "-fsyntax-only", "-w", *self.cflags, f"-I{ROOT}/tests", source)

    def test_the_tutorial_goes_as_it_says(self):
        code = "".join(code for _, code in blocks(TUTORIAL, "cpp"))
        source = self.write("primes.cpp", code.replace("7000", str(self.port)))
        flags = self.installed.flags("--cflags", "--libs", "convene")
        run(*CXX, "-Wall", "-Wextra", "-Werror", source, *flags, "-o", self.folder / "primes")

        # Each rank tells its id, in place of pgrep.
        rank = ("sh", "-c", "echo $$ > pid$RANK; exec ./primes")
        session = "".join(text for _, text in blocks(TUTORIAL, "console"))
        for command, output in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", session):
            match shlex.split(command):
                case ["convene-run", *options, "./primes", "&"]:
                    job = self.start(self.installed.launcher, *options, *rank, cwd=self.folder)
                    self.assertEqual(job.stdout.readline(), output)
                    rank3 = int((self.folder / "pid3").read_text("utf-8"))
                case ["echo", number, "|", "nc", *_]:
                    self.assertEqual(self.ask(number), output)
                case ["kill", name, "$rank3"]:
                    os.kill(rank3, signal.Signals["SIG" + name[1:]])
                case words:
                    self.assertRegex(words[0], r"^(c\+\+|rank3=)")
        self.assertIn("send a number", self.ask("many"))
        os.kill(rank3, signal.SIGKILL)
        for _ in range(2):
            self.assertRegex(self.ask(1000), "rank 3 .*lost|lost .*rank 3")

    def ask(self, number):
        client = self.connect()
        client.sendall(f"{number}\n".encode())
        with client.makefile() as answer:
            return answer.read()
