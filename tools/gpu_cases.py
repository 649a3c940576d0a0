"""The steps of a run on GPUs, and how each of their cases is started and judged."""

import contextlib
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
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

# Scenarios stall streams, and need the others to go on.
FOR_STALLS = {"CUDA_MODULE_LOADING": "EAGER", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
# These stall nothing.
PLAIN_SCENARIOS = ("every_dtype_and_reduction", "requests_in_any_order_get_their_own_results")


class Failure(Exception):
    """A case went wrong."""


@dataclass(frozen=True)
class Step:
    program: str
    ranks: int
    arguments: tuple[str, ...] = ()
    scenarios: tuple[str, ...] = ()  # Of the contract suite, if not all.
    blocking: bool = False
    in_process: bool = False
    dying: bool = False
    cuda_defaults: bool = False

    @property
    def group(self) -> str:
        return "bench" if self.program == "convene-gpu-bench" else "tests"


TO_SELF = ("--self", "--sizes", "8,64K,16M")

# Those that tell most come first, since the budget may run out.
STEPS = {
    "overhead": Step("convene-gpu-bench", 1, TO_SELF, cuda_defaults=True),
    "overhead-blocking": Step("convene-gpu-bench", 1, TO_SELF, blocking=True, cuda_defaults=True),
    "example": Step("overlap", 2, cuda_defaults=True),
    "cuda-defaults": Step("contract", 2, scenarios=PLAIN_SCENARIOS, cuda_defaults=True),
    "death": Step("contract", 3, scenarios=("a_rank_dies_in_a_kernel",), dying=True),
    "contract-2": Step("contract", 2),
    "contract-1": Step("contract", 1),
    "bench-2": Step("convene-gpu-bench", 2, cuda_defaults=True),
    "bench-2-blocking": Step("convene-gpu-bench", 2, blocking=True, cuda_defaults=True),
    "contract-in-process": Step("contract", 2, in_process=True),
    "contract-2-blocking": Step("contract", 2, blocking=True),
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


def run_case(
    step: Step,
    arguments: list[str],
    gpus: int,
    environment: Environment,
    timeout: float,
    log: IO[bytes],
) -> None:
    """Raises Failure, or subprocess.TimeoutExpired."""
    command = [str(PROGRAMS / step.program), *step.arguments, *arguments]
    # The variable overrides the mode that the library asks for, so only the step may set it.
    environment = {k: v for k, v in environment.items() if k != "NCCL_COMM_BLOCKING"}
    if step.blocking:
        environment["NCCL_COMM_BLOCKING"] = "1"
    if not step.cuda_defaults:
        environment = FOR_STALLS | environment
    if step.ranks > gpus:
        environment.update(SHARING)
        command = AS_OWN_HOST + command

    if step.dying:
        run_with_death(command, environment, step.ranks, timeout, log)
        return
    if step.in_process:
        command += ["--local", str(step.ranks)]
    else:
        command = [str(PROGRAMS / "convene-run"), "--grace", "2s", "-n", str(step.ranks), *command]
    with started(command, environment, log) as process:
        if (status := process.wait(timeout)) != 0:
            raise Failure(f"it ended with {ending(status)}")
