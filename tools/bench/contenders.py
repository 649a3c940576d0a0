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
MPIS = ("Open MPI 4", "Open MPI 5", "MPICH", "Intel MPI")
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

    def program(self, name: str) -> Path:
        return self.build / "tools" / "bench" / f"{name}-bench"

    def installed(self, name: str) -> Path:
        """Where tools/dev installs an MPI that the distribution lacks."""
        return self.build.parent / "deps" / name

    @property
    def bench(self) -> str:
        return str(self.program("convene"))

    def launch(self, ranks: int, link: str, pinned: bool = True) -> Contender:
        run = str(self.build / "tools" / "run" / "convene-run")
        command = [run, "-n", str(ranks), *(["--pin"] if pinned else []), self.bench]
        return Contender("convene", command, {"CONVENE_LINK": link})


@dataclass(frozen=True)
class Placement:
    link: str
    ranks: int
    pinned: bool = True

    @property
    def oversubscribed(self) -> bool:
        return self.ranks > len(os.sched_getaffinity(0))


def open_mpi(launcher: str, place: Placement) -> tuple[list[str], dict[str, str]]:
    binding = "core:overload-allowed" if place.oversubscribed else "core"
    flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to"]
    return [launcher, *flags, binding if place.pinned else "none"], {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,tcp" if place.link == "tcp" else "self,vader",
        "OMPI_MCA_btl_tcp_if_include": "lo",
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "PRTE_MCA_if_include": "lo",
        "OMPI_MCA_mpi_yield_when_idle": str(int(place.oversubscribed)),
    }


def mpich(launcher: str, place: Placement) -> tuple[list[str], dict[str, str]]:
    return [launcher, "-iface", "lo", "-bind-to", "core" if place.pinned else "none"], {
        "MPIR_CVAR_NOLOCAL": str(int(place.link == "tcp")),
        "UCX_TLS": "self,tcp" if place.link == "tcp" else "self,sm,tcp",
        "UCX_NET_DEVICES": "lo",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "lo",
    }


def intel_mpi(launcher: str, place: Placement) -> tuple[list[str], dict[str, str]]:
    root = Path(launcher).parents[1]
    return [launcher, "-bootstrap", "fork", "-localhost", "127.0.0.1"], {
        "I_MPI_ROOT": str(root),
        "PATH": f"{root / 'bin'}:{os.environ['PATH']}",
        "I_MPI_FABRICS": "ofi" if place.link == "tcp" else "shm",
        # Otherwise its collectives use shared memory whatever the fabric.
        "I_MPI_COLL_INTRANODE": "pt2pt" if place.link == "tcp" else "shm",
        "I_MPI_PIN": str(int(place.pinned)),
        "FI_PROVIDER": "tcp",
        "FI_PROVIDER_PATH": str(root / "lib"),
        "FI_TCP_IFACE": "lo",
    }


def find_mpis(setup: Setup, place: Placement) -> list[Contender]:
    system = shutil.which("mpirun.openmpi") or "mpirun"
    known = [
        ("Open MPI 4", "openmpi", open_mpi, system),
        ("Open MPI 5", "openmpi5", open_mpi, str(setup.installed("openmpi5") / "bin/mpirun")),
    ]
    # These do not yield, so with too few cores each of their steps takes a time slice.
    if not place.oversubscribed:
        known += [
            ("MPICH", "mpich", mpich, setup.mpich),
            ("Intel MPI", "impi", intel_mpi, str(setup.installed("impi") / "bin/mpiexec.hydra")),
        ]
    found = []
    for name, program, describe, launcher in known:
        if shutil.which(launcher) and setup.program(program).exists():
            start, settings = describe(launcher, place)
            command = [*start, "-n", str(place.ranks), str(setup.program(program))]
            found.append(Contender(name, command, settings))
    return found


def find_contenders(setup: Setup, place: Placement) -> list[Contender]:
    """Stock Gloo's ranks are never pinned to a core, since its threads would then stall."""
    found = [setup.launch(place.ranks, place.link, place.pinned)]
    if place.link == "tcp":
        run = [str(setup.build / "tools" / "run" / "convene-run"), "-n", str(place.ranks)]
        found.append(Contender("Gloo", [*run, str(setup.program("gloo"))]))
    return found + find_mpis(setup, place)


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


def run_round(contenders: list[Contender], arguments: list[str], in_place: bool = False) -> Round:
    times: Round = {}
    column, options = ("in_place", []) if in_place else ("out_of_place", ["--out-of-place"])
    for contender in contenders:
        if output := run_once(contender, [*arguments, *options, "--json"]):
            rows = json.loads(output)["results"]
            times[contender.name] = {row["bytes"]: row[column]["time_us"] for row in rows}
    return times


def run_rounds(
    setup: Setup, contenders: list[Contender], operation: str, sizes: str, seconds: float = 0.02
) -> list[Round]:
    """`operation` may be followed by options, as in "all_reduce --requests 8"."""
    arguments = [*operation.split(), "--sizes", sizes, "--time", str(seconds)]
    return [run_round(contenders, arguments) for _ in range(setup.rounds)]


def ratio(rounds: list[Round], rivals: list[str], size: int) -> float:
    """Against the rival that is fastest at this size."""
    return max(
        statistics.median(times["convene"][size] / times[rival][size] for times in rounds)
        for rival in rivals
    )
