"""How each library's benchmark is started, and its times are compared."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

UNSUPPORTED = 3
MPIS = ("Open MPI", "MPICH")
SIZES = "8,1K,64K,1M,16M"

Times = dict[int, float]  # microseconds by size in bytes
Round = dict[str, Times]  # by contender


@dataclass(frozen=True)
class Contender:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)

    def with_arguments(self, *arguments: str) -> "Contender":
        return replace(self, command=[*self.command, *arguments])


@dataclass(frozen=True)
class Setup:
    build: Path
    mpich: str
    rounds: int

    @property
    def bench(self) -> str:
        return str(self.build / "tools" / "bench" / "convene-bench")

    def launch(self, ranks: int, link: str, pinned: bool = True) -> Contender:
        run = str(self.build / "tools" / "run" / "convene-run")
        command = [run, "-n", str(ranks), *(["--pin"] if pinned else []), self.bench]
        return Contender("convene", command, {"CONVENE_LINK": link})


def find_contenders(setup: Setup, link: str, ranks: int, pinned: bool = True) -> list[Contender]:
    """Stock Gloo's ranks are never pinned to a core, since its threads would then stall."""
    programs = setup.build / "tools" / "bench"
    run = [str(setup.build / "tools" / "run" / "convene-run"), "-n", str(ranks)]
    crowded = ranks > len(os.sched_getaffinity(0))
    found = [setup.launch(ranks, link, pinned)]
    if link == "tcp":
        found.append(Contender("Gloo", [*run, str(programs / "gloo-bench")]))

    open_mpi = shutil.which("mpirun.openmpi") or shutil.which("mpirun")
    if open_mpi and (programs / "openmpi-bench").exists():
        binding = ("core:overload-allowed" if crowded else "core") if pinned else "none"
        flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", binding, "-n", str(ranks)]
        settings = {
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,tcp" if link == "tcp" else "self,vader",
            "OMPI_MCA_btl_tcp_if_include": "lo",
            "OMPI_MCA_oob_tcp_if_include": "lo",
            "OMPI_MCA_mpi_yield_when_idle": str(int(crowded)),
        }
        found.append(
            Contender("Open MPI", [open_mpi, *flags, str(programs / "openmpi-bench")], settings)
        )

    # MPICH never yields, so with too few cores each step of it takes a time slice.
    if shutil.which(setup.mpich) and (programs / "mpich-bench").exists() and not crowded:
        flags = ["-iface", "lo", "-bind-to", "core" if pinned else "none", "-n", str(ranks)]
        settings = {
            "MPIR_CVAR_NOLOCAL": str(int(link == "tcp")),
            "UCX_TLS": "self,tcp" if link == "tcp" else "self,sm,tcp",
            "UCX_NET_DEVICES": "lo",
            "FI_PROVIDER": "tcp",
            "FI_TCP_IFACE": "lo",
        }
        found.append(
            Contender("MPICH", [setup.mpich, *flags, str(programs / "mpich-bench")], settings)
        )
    return found


def run_once(contender: Contender, arguments: list[str]) -> str | None:
    """Returns its output, or None if it lacks the operation."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, **contender.environment, "GLOO_STORE": folder}
        done = subprocess.run(
            contender.command + arguments,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
    if done.returncode == UNSUPPORTED:
        return None
    if done.returncode != 0:
        sys.exit(f"{contender.name} failed, or its results were wrong:\n{done.stdout}{done.stderr}")
    return done.stdout


def run_round(contenders: list[Contender], arguments: list[str]) -> Round:
    times: Round = {}
    for contender in contenders:
        if output := run_once(contender, [*arguments, "--out-of-place", "--json"]):
            rows = json.loads(output)["results"]
            times[contender.name] = {row["bytes"]: row["out_of_place"]["time_us"] for row in rows}
    return times


def run_rounds(
    setup: Setup, contenders: list[Contender], operation: str, sizes: str
) -> list[Round]:
    arguments = [operation, "--sizes", sizes, "--time", "0.02"]
    return [run_round(contenders, arguments) for _ in range(setup.rounds)]


def ratio(rounds: list[Round], rivals: list[str], size: int) -> float:
    """Against the rival that is fastest at this size."""
    return max(
        statistics.median(times["convene"][size] / times[rival][size] for times in rounds)
        for rival in rivals
    )
