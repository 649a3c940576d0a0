#!/usr/bin/env python3
"""Runs convene's contract suite, an example and a benchmark on this host's GPUs.

CUDA's runtime and NCCL are the files in CONVENE_CUDART and CONVENE_NCCL, else those of this
Python's wheels, of the loader's path, or of CUDA_HOME. Without them, a driver or a GPU, it says so
and exits with 0. Otherwise it runs every step, and exits with 1 if any failed.
"""

import argparse
import contextlib
import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

PACK = Path(__file__).resolve().parent
PROGRAMS = PACK / "bin"
NCCL = "libnccl.so.2"

# NCCL and its plugins use these too, and may need the host's, so ours are only spares.
SPARES = ("libstdc++.", "libgcc_s.", "libibverbs.", "libnl-")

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

# A launcher around this script would misplace the ranks.
NOT_INHERITED = ("RANK", "WORLD_SIZE", "MASTER_", "OMPI_", "PMI_", "SLURM_", "TORCHELASTIC_")

QUICK_STEPS = ["contract-2", "bench-2"]
QUICK_SCENARIOS = ["every_dtype_and_reduction", "requests_in_any_order_get_their_own_results"]
QUICK_BENCH = ["--sizes", "8,64K", "--rounds", "2", "--time", "0"]

Environment = dict[str, str]


class Skip(Exception):
    """Something cannot run here, for the reason given."""


class Failure(Exception):
    """A step went wrong."""


@dataclass(frozen=True)
class Step:
    program: str
    ranks: int
    blocking: bool = False
    in_process: bool = False
    dying: bool = False

    @property
    def group(self) -> str:
        return "bench" if self.program == "convene-gpu-bench" else "tests"


STEPS = {
    "contract-1": Step("contract", 1),
    "contract-2": Step("contract", 2),
    "contract-3": Step("contract", 3),
    "contract-2-blocking": Step("contract", 2, blocking=True),
    "contract-in-process": Step("contract", 2, in_process=True),
    "death": Step("contract", 3, dying=True),
    "example": Step("overlap", 2),
    "bench-1": Step("convene-gpu-bench", 1),
    "bench-1-blocking": Step("convene-gpu-bench", 1, blocking=True),
    "bench-2": Step("convene-gpu-bench", 2),
    "bench-2-blocking": Step("convene-gpu-bench", 2, blocking=True),
}


def say(text: str) -> None:
    print(f"run: {text}", flush=True)


def ask_driver() -> None:
    """Exits with 1, saying why, unless there is a GPU. It needs no library but the driver's."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        print(f"there is no NVIDIA driver ({error})")
        sys.exit(1)
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status != 0 or count.value == 0:
        print(f"the NVIDIA driver offers no GPU (CUDA error {status})")
        sys.exit(1)


def candidates(soname: str) -> Iterator[str]:
    for folder in sys.path:
        yield from map(str, sorted(Path(folder).glob(f"nvidia/*/lib/{soname}")))
    yield soname
    for folder in ("lib64", "lib"):
        yield str(Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", folder, soname))


def load(soname: str, variable: str, symbol: str) -> tuple[ctypes.CDLL, Path]:
    """Returns the library and its file."""
    named = os.environ.get(variable)
    problems = []
    for candidate in [named] if named else candidates(soname):
        try:
            library = ctypes.CDLL(candidate)
            function = library[symbol]
        except (OSError, AttributeError) as error:
            problems.append(str(error))
            continue
        info = (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the file's name.
        ctypes.CDLL(None).dladdr(function, info)
        return library, Path(os.fsdecode(info[0] or candidate)).absolute()
    raise Skip(f"cannot load {soname} ({problems[0]}); {variable} may name its file")


def number_from(library: ctypes.CDLL, function: str) -> int:
    """0 if the library does not say."""
    value = ctypes.c_int()
    with contextlib.suppress(AttributeError):
        library[function](ctypes.byref(value))
    return value.value


def find_gpus(cudart_soname: str) -> tuple[int, Path, Path]:
    """Returns how many there are, and the files of CUDA's runtime and of NCCL."""
    cudart, cudart_file = load(cudart_soname, "CONVENE_CUDART", "cudaGetDeviceCount")
    runtime = number_from(cudart, "cudaRuntimeGetVersion")
    say(f"CUDA {runtime // 1000}.{runtime % 1000 // 10} from {cudart_file}")
    nccl, nccl_file = load(NCCL, "CONVENE_NCCL", "ncclGetVersion")
    version = number_from(nccl, "ncclGetVersion")
    say(f"NCCL {version // 10000}.{version // 100 % 100}.{version % 100} from {nccl_file}")

    count = ctypes.c_int()
    status = cudart.cudaGetDeviceCount(ctypes.byref(count))
    if status != 0 or count.value == 0:
        cudart.cudaGetErrorString.restype = ctypes.c_char_p
        # cudaErrorStubLibrary and cudaErrorInsufficientDriver.
        what = (
            "the NVIDIA driver is missing or too old" if status in (34, 35) else "there is no GPU"
        )
        raise Skip(f"{what} (CUDA error {status}: {cudart.cudaGetErrorString(status).decode()})")
    driver = number_from(cudart, "cudaDriverGetVersion")
    say(f"GPUs: {count.value}, with a driver for CUDA {driver // 1000}.{driver % 1000 // 10}")
    return count.value, cudart_file, nccl_file


def unmet_needs(environment: Environment) -> list[str]:
    """The loader's complaints about libraries that are missing or too old."""
    tracing = {**environment, "LD_TRACE_LOADED_OBJECTS": "1"}
    lines = []
    for program in PROGRAMS.iterdir():
        done = subprocess.run([program], env=tracing, capture_output=True, text=True, check=False)
        lines += (done.stdout + done.stderr).splitlines()
    return [line.split("(required by")[0].strip() for line in lines if "not found" in line]


def prepare(links: Path, cudart_soname: str, cudart: Path, nccl: Path) -> Environment:
    """Links the libraries into one folder, so that no neighbour of theirs is loaded by mistake."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(NOT_INHERITED)}
    path = filter(None, [str(links), os.environ.get("LD_LIBRARY_PATH")])
    environment.update(
        LD_LIBRARY_PATH=":".join(path),
        CONVENE_CUDART=str(cudart),
        CONVENE_NCCL=str(nccl),
        CONTRACT_BACKEND="nccl",
    )
    environment.setdefault("NCCL_DEBUG", "WARN")  # NCCL explains its errors only then.
    # Scenarios stall streams, and need the others to go on.
    environment.setdefault("CUDA_MODULE_LOADING", "EAGER")
    environment.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    if Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free < 1 << 30:
        say("/dev/shm has under 1 GiB free, which may be too little for NCCL")
    (links / cudart_soname).symlink_to(cudart)
    (links / NCCL).symlink_to(nccl)

    unused = set((PACK / "lib").iterdir())
    wanted = {library for library in unused if not library.name.startswith(SPARES)}
    while True:
        for library in wanted:
            (links / library.name).symlink_to(library)
        unused -= wanted
        needs = unmet_needs(environment)
        wanted = {library for library in unused if any(library.name in need for need in needs)}
        if not needs:
            return environment
        if not wanted:
            sys.exit(f"run: pack the programs on a system as old as this one: {needs[0]}")


@contextlib.contextmanager
def started(
    command: list[str], environment: Environment, output: IO[bytes] | None = None
) -> Iterator["subprocess.Popen[bytes]"]:
    process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output)
    try:
        yield process
    finally:
        process.terminate()  # convene-run passes it on, and kills its ranks after 5 s.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
        process.kill()


def ending(status: int) -> str:
    return f"signal {-status}" if status < 0 else f"status {status}"


def run_to_success(command: list[str], environment: Environment, timeout: float) -> None:
    with started(command, environment) as process:
        if (status := process.wait(timeout)) != 0:
            raise Failure(f"it ended with {ending(status)}")


def run_with_death(
    command: list[str], environment: Environment, ranks: int, timeout: float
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
                text = output.read().decode(errors="replace")
                print(text, end="", flush=True)
            victim = rank == ranks - 1
            if status != (-signal.SIGKILL if victim else 0):
                problems.append(f"rank {rank} ended with {ending(status)}")
            elif not victim and "survived" not in text:
                problems.append(f"rank {rank} did not say that it survived")
    if problems:
        raise Failure(", ".join(problems))


def run_step(step: Step, gpus: int, environment: Environment, options: argparse.Namespace) -> None:
    if not (PROGRAMS / step.program).exists():
        raise Skip(f"{step.program} is not in this pack")
    command = [str(PROGRAMS / step.program)]
    if step.dying:
        command.append("a_rank_dies_in_a_kernel")
    elif step.program == "contract":
        command += options.scenario or (QUICK_SCENARIOS if options.quick else [])
    elif step.group == "bench" and options.quick:
        command += QUICK_BENCH

    # The variable overrides the mode that the library asks for, so only the step may set it.
    environment = {k: v for k, v in environment.items() if k != "NCCL_COMM_BLOCKING"}
    if step.blocking:
        environment["NCCL_COMM_BLOCKING"] = "1"
    if step.ranks > gpus:
        if step.in_process:
            raise Skip("ranks in one process need a GPU each")
        say("the ranks share a GPU, in turns and through sockets, so their timings mean little")
        environment.update(SHARING)
        command = AS_OWN_HOST + command

    if step.dying:
        run_with_death(command, environment, step.ranks, options.timeout)
    elif step.in_process:
        run_to_success([*command, "--local", str(step.ranks)], environment, options.timeout)
    else:
        launcher = [str(PROGRAMS / "convene-run"), "-n", str(step.ranks)]
        run_to_success(launcher + command, environment, options.timeout)


def run_steps(gpus: int, environment: Environment, options: argparse.Namespace) -> bool:
    """Returns whether none failed."""
    summary = []
    for name in options.steps:
        say(f"--- {name}")
        start = time.monotonic()
        try:
            run_step(STEPS[name], gpus, environment, options)
            outcome = "passed"
        except Skip as reason:
            outcome = f"skipped: {reason}"
        except Failure as reason:
            outcome = f"FAILED: {reason}"
        except subprocess.TimeoutExpired:
            outcome = f"FAILED: it took more than {options.timeout:g} s"
        summary.append((outcome, f"{name:20} {time.monotonic() - start:6.1f} s  {outcome}"))
        say(summary[-1][1])
    say("--- summary")
    for _, line in summary:
        say(line)
    passed, failed, skipped = (
        sum(outcome.startswith(word) for outcome, _ in summary)
        for word in ("passed", "FAILED", "skipped")
    )
    say(f"{passed} passed, {failed} failed, {skipped} skipped")
    return failed == 0


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help='only "tests", "bench", or steps from --list')
    add("--list", action="store_true", help="print the steps, and run nothing")
    add("--quick", action="store_true", help="two scenarios and a tiny benchmark, on 2 ranks")
    add("--scenario", action="append", metavar="NAME", help="only this contract scenario")
    add(
        "--timeout", type=float, default=540, metavar="SECONDS", help="for each step (default: 540)"
    )
    add("--ask-driver", action="store_true", help="only exit with 1 unless the driver has a GPU")
    options = parser.parse_intermixed_args()
    if unknown := set(options.steps) - {"tests", "bench", *STEPS}:
        parser.error(f"there is no step {min(unknown)}; try tests, bench, {', '.join(STEPS)}")
    named = options.steps or ["tests", "bench"]
    options.steps = [
        name
        for name, step in STEPS.items()
        if name in named or (step.group in named and (name in QUICK_STEPS or not options.quick))
    ]
    return options


def main() -> None:
    options = parse_options()
    if options.list:
        print("\n".join(options.steps))
        return
    if options.ask_driver:
        ask_driver()
        return
    manifest = PACK / "convene-pack.json"
    if not manifest.exists():
        sys.exit("run: this runs from a folder that tools/dev pack has made")
    cudart_soname = json.loads(manifest.read_text(encoding="utf-8"))["cudart"]
    try:
        gpus, cudart, nccl = find_gpus(cudart_soname)
    except Skip as reason:
        say(f"skipped: {reason}")
        return
    # As an exception, it stops the ranks on its way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory() as links:
        environment = prepare(Path(links), cudart_soname, cudart, nccl)
        sys.exit(0 if run_steps(gpus, environment, options) else 1)


if __name__ == "__main__":
    main()
