"""The steps of a run on GPUs, and how each of their cases is started and judged."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import IO

from gpu_host import PROGRAMS, Environment, Skip

# NCCL refuses two ranks on one GPU, unless each has its own NCCL_HOSTID and they use sockets.
SHARING = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
}
AS_OWN_HOST = ["/bin/sh", "-c", 'export NCCL_HOSTID="rank$RANK"; exec "$@"', "sh"]

BLOCKING = {"NCCL_COMM_BLOCKING": "1"}
ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
IMPLICIT_ORDER = {"NCCL_LAUNCH_ORDER_IMPLICIT": "1"}
THREAD_AND_TCP = {"CONVENE_CUDA_POLLING": "thread", "CONVENE_LINK": "tcp"}

# These stall no stream, which with one hardware queue would stall them all.
PLAIN_SCENARIOS = ("every_dtype_and_reduction", "requests_in_any_order_get_their_own_results")
DEATHS = ("a_rank_dies_in_a_kernel", "a_rank_dies_in_a_turn")
BESIDE_OTHERS = (
    "another_library_launches_inside_a_turn",
    "another_library_alternates_with_operations_that_are_enqueued",
)

# What the contract suite prints about a scenario.
FINISHED = re.compile(rb"^\w+: \d+ ms\n", re.MULTILINE)
FAILED = re.compile(rb"^(\w+) failed on rank", re.MULTILINE)


class Failure(Exception):
    """A case went wrong."""


@dataclass(frozen=True)
class Result:
    case: str
    outcome: str
    reason: str = ""
    seconds: float = 0
    output: bytes = b""


@dataclass(frozen=True)
class Limits:
    per_case: float
    deadline: float  # Of the whole run, on the monotonic clock.

    def end_of_case(self, start: float) -> float:
        return min(start + self.per_case, self.deadline)

    def overrun(self, start: float) -> tuple[str, str]:
        """The outcome and reason of a case that began at `start` and ran out of time."""
        if start + self.per_case > self.deadline:
            return "not run", "the budget was spent"
        return "FAILED", f"it took more than {self.per_case:g} s"


@dataclass(frozen=True)
class Step:
    program: str
    ranks: int
    arguments: tuple[str, ...] = ()
    scenarios: tuple[str, ...] = ()  # Of the contract suite, if not all.
    variables: dict[str, str] = field(default_factory=dict)
    in_process: bool = False
    dying: bool = False

    @property
    def group(self) -> str:
        return "bench" if self.program == "convene-gpu-bench" else "tests"


TO_SELF = ("--self", "--sizes", "8,64K,16M,64M,256M")

# Those that tell most come first, since the budget may run out.
STEPS = {
    "overhead": Step("convene-gpu-bench", 1, TO_SELF),
    "overhead-blocking": Step("convene-gpu-bench", 1, TO_SELF, variables=BLOCKING),
    "example": Step("overlap", 2),
    "decode": Step("decode", 2),
    "one-queue": Step("contract", 2, scenarios=PLAIN_SCENARIOS, variables=ONE_QUEUE),
    "death": Step("contract", 3, scenarios=DEATHS, dying=True),
    "one-order": Step("contract", 2, scenarios=BESIDE_OTHERS, variables=IMPLICIT_ORDER),
    "contract-2": Step("contract", 2),
    "contract-1": Step("contract", 1),
    "bench-2": Step("convene-gpu-bench", 2),
    "bench-2-blocking": Step("convene-gpu-bench", 2, variables=BLOCKING),
    "contract-in-process": Step("contract", 2, in_process=True),
    "contract-2-blocking": Step("contract", 2, variables=BLOCKING),
    "contract-2-thread": Step("contract", 2, variables=THREAD_AND_TCP),
    "contract-3": Step("contract", 3),
}


@contextlib.contextmanager
def started(
    command: list[str], environment: Environment, output: IO[bytes]
) -> Iterator["subprocess.Popen[bytes]"]:
    process = subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
    )
    try:
        yield process
    finally:
        process.terminate()  # convene-run passes it on, and kills its ranks after its grace.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()


def contents(log: IO[bytes]) -> bytes:
    """Reads without moving the offset, which the processes that write the log share."""
    return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0)


def ending(status: int) -> str:
    return f"signal {-status}" if status < 0 else f"status {status}"


def run_with_death(
    command: list[str], environment: Environment, ranks: int, timeout: float, log: IO[bytes]
) -> None:
    """The last rank must be killed, and the others survive it; so each one's end is wanted."""
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        reservation = stack.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        host, port = reservation.getsockname()
        group = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": host, "MASTER_PORT": str(port)}
        processes = []
        for rank in range(ranks):
            output = stack.enter_context(tempfile.TemporaryFile())
            place = {**environment, **group, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            processes.append((stack.enter_context(started(command, place, output)), output))
        problems = []
        for rank, (process, output) in enumerate(processes):
            try:
                status = process.wait(deadline - time.monotonic())
            finally:
                output.seek(0)
                text = output.read()
                log.write(text)
            victim = rank == ranks - 1
            if status != (-signal.SIGKILL if victim else 0):
                problems.append(f"rank {rank} ended with {ending(status)}")
            elif not victim and b"survived" not in text:
                problems.append(f"rank {rank} did not say that it survived")
    if problems:
        raise Failure(", ".join(problems))


def list_scenarios(environment: Environment) -> list[str]:
    command = [str(PROGRAMS / "contract"), "--list"]
    return subprocess.check_output(command, env=environment, text=True).split()


def check_runnable(step: Step, gpus: int) -> None:
    if not (PROGRAMS / step.program).exists():
        raise Skip(f"{step.program} is not in this pack")
    if step.in_process and step.ranks > gpus:
        raise Skip("ranks in one process need a GPU each")


class Launcher:
    """Starts the processes of one step."""

    def __init__(self, step: Step, gpus: int, environment: Environment) -> None:
        self.step = step
        self.program = [str(PROGRAMS / step.program), *step.arguments]
        # The variable overrides the mode that the library asks for, so only the step may set it.
        self.environment = {k: v for k, v in environment.items() if k != "NCCL_COMM_BLOCKING"}
        self.environment.update(step.variables)
        if step.ranks > gpus:
            self.environment.update(SHARING)
            self.program = AS_OWN_HOST + self.program

    def command(self, arguments: list[str]) -> list[str]:
        ranks = str(self.step.ranks)
        if self.step.in_process:
            return [*self.program, *arguments, "--local", ranks]
        launcher = [str(PROGRAMS / "convene-run"), "--grace", "2s", "-n", ranks]
        return [*launcher, *self.program, *arguments]

    def run_case(self, case: str, arguments: list[str], limits: Limits) -> Result:
        """Runs a case in processes of its own."""
        start = time.monotonic()
        allowed = limits.end_of_case(start) - start
        outcome, reason = limits.overrun(start)
        with tempfile.TemporaryFile(buffering=0) as log:
            try:
                if allowed > 0:
                    self.wait_for(arguments, allowed, log)
                    outcome, reason = "passed", ""
            except Failure as failure:
                outcome, reason = "FAILED", str(failure)
            except subprocess.TimeoutExpired:
                pass
            return Result(case, outcome, reason, time.monotonic() - start, contents(log))

    def wait_for(self, arguments: list[str], timeout: float, log: IO[bytes]) -> None:
        if self.step.dying:
            command = [*self.program, *arguments]
            run_with_death(command, self.environment, self.step.ranks, timeout, log)
            return
        with started(self.command(arguments), self.environment, log) as process:
            if (status := process.wait(timeout)) != 0:
                raise Failure(f"it ended with {ending(status)}")

    def run_series(self, scenarios: list[str], options: list[str], limits: Limits) -> list[Result]:
        """Runs scenarios in one set of processes, which take seconds to load CUDA and NCCL.

        Returns the results up to the first scenario that does not pass.
        """
        starts = [time.monotonic()]  # Of the scenarios that have begun.
        with tempfile.TemporaryFile(buffering=0) as log:
            with started(self.command(scenarios + options), self.environment, log) as process:
                while True:
                    status = process.poll()
                    begun = min(len(FINISHED.findall(contents(log))) + 1, len(scenarios))
                    starts += [time.monotonic()] * (begun - len(starts))
                    if status is not None or time.monotonic() > limits.end_of_case(starts[-1]):
                        break
                    time.sleep(0.02)
            output = contents(log)

        outcome, reason = ("passed", "") if status is not None else limits.overrun(starts[-1])
        if status:
            outcome, reason = "FAILED", f"it ended with {ending(status)}"
        # Rank 0 may have finished a scenario in which another rank has failed.
        if (named := FAILED.search(output)) and named[1].decode() in scenarios[: len(starts)]:
            del starts[scenarios.index(named[1].decode()) + 1 :]
        seconds = [end - start for start, end in pairwise([*starts, time.monotonic()])]
        passed = [Result(scenarios[i], "passed", "", took) for i, took in enumerate(seconds[:-1])]
        return [*passed, Result(scenarios[len(passed)], outcome, reason, seconds[-1], output)]
