"""What the tests of whole processes share. Meson gives them the programs' paths."""

import os
import socket
import subprocess
import time
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["BUILD_ROOT"])
RUN = str(BUILD / "tools/run/convene-run")
ACTOR = str(BUILD / "tests/actor")
MEMBER = str(BUILD / "tests/member")
CONTRACT = str(BUILD / "tests/contract/contract")
SANITIZED = "-fsanitize" in os.environ.get("BUILD_COMPILER", "")
TIMEOUT = 60

DRIVERS = [{"CONVENE_LINK": "tcp", "CONVENE_IO": io} for io in ("epoll", "uring")]
LINKS = [{"CONVENE_LINK": "shm"}, *DRIVERS]

LAUNCHER_PREFIXES = (
    "CONVENE_",
    "MASTER_",
    "RANK",
    "WORLD_SIZE",
    "OMPI_",
    "PMI_",
    "PMIX_",
    "LOCAL_RANK",
    "SLURM_",
    "TORCH",
)
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith(LAUNCHER_PREFIXES)}


def eventually(question):
    """Returns the first true answer."""
    deadline = time.monotonic() + TIMEOUT
    while not (answer := question()):
        if time.monotonic() > deadline:
            raise TimeoutError("it never happened")
        time.sleep(0.005)
    return answer


def listening(process):
    """The addresses at which it listens for TCP."""
    table = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    return [row.split()[3].rpartition(":")[0] for row in table if f"pid={process.pid}," in row]


def unread_errors(process):
    """What it has written to its standard error so far, under a heading; or nothing."""
    if process.stderr.closed:
        return ""
    os.set_blocking(process.stderr.fileno(), False)
    text = (process.stderr.buffer.read() or b"").decode(errors="replace")
    return text and f"\nFrom {process.args}:\n{text}"


class ProcessTest(unittest.TestCase):
    def setUp(self):
        self.port = self.reserve_port()
        self.started = []

    def reserve_port(self):
        """As convene-run does it, in both families."""
        reservation = self.enterContext(socket.socket(socket.AF_INET6))
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        reservation.bind(("::", 0))
        return reservation.getsockname()[1]

    def start(self, *command, cwd=None, **variables):
        process = self.enterContext(
            subprocess.Popen(
                [str(word) for word in command],
                env={**ENVIRONMENT, **{k: str(v) for k, v in variables.items()}},
                cwd=cwd,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        self.addCleanup(process.kill)
        self.started.append(process)
        return process

    def finish(self, process, status=0, stdin=None):
        """Returns its output and its errors."""
        output, errors = process.communicate(stdin, timeout=5 * TIMEOUT)
        if process.returncode != status:
            # One rank's failure is often caused by another's.
            others = "".join(map(unread_errors, self.started))
            self.fail(f"its status is {process.returncode}, not {status}: {output}{errors}{others}")
        return output, errors

    def rank(self, rank, size, *flags, prefix=(), **variables):
        place = {"RANK": rank, "WORLD_SIZE": size, "MASTER_PORT": self.port}
        return self.start(*prefix, ACTOR, *flags, **{**place, **variables})

    def all_succeed(self, ranks):
        """Returns what each logged."""
        results = [self.finish(rank) for rank in ranks]
        for output, _ in results:
            self.assertEqual(output, f"ok {len(ranks) * (len(ranks) + 1) // 2}\n")
        return [errors for _, errors in results]

    def all_fail(self, ranks, pattern, code=None):
        """`code` is the text of the error's code."""
        for rank in ranks:
            output, errors = self.finish(rank, 1)
            self.assertRegex(output, pattern)
            if code:
                self.assertIn(f"code: {code}\n", errors)

    def all_say(self, ranks, line):
        for rank in ranks:
            self.assertEqual(rank.stdout.readline(), line + "\n")

    def resume(self, process):
        """Gives an actor the byte of input that it waits for."""
        process.stdin.write("\n")
        process.stdin.flush()

    def listen(self, port=0):
        """A loopback listener."""
        listener = self.enterContext(socket.create_server(("127.0.0.1", port)))
        listener.settimeout(TIMEOUT)
        return listener

    def accept(self, listener):
        connection = self.enterContext(listener.accept()[0])
        connection.settimeout(TIMEOUT)
        return connection

    def connect(self, port=None):
        """Connects to a loopback port as soon as one of our ranks listens there."""

        def attempt():
            try:
                made = socket.create_connection(("127.0.0.1", port or self.port), TIMEOUT)
            except ConnectionRefusedError:
                return None
            return self.enterContext(made)

        return eventually(attempt)
