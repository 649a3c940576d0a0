#!/usr/bin/env python3
"""Runs convene, stock Gloo and the installed MPIs in turn, and prints ratios of their times.

A machine's speed drifts, so each round runs every contender once, and a ratio is the median over
the rounds of that round's ratio. Below 1, convene is faster.
"""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

UNSUPPORTED = 3
MPIS = ("Open MPI", "MPICH")

Times = dict[int, float]  # microseconds by size in bytes
Round = dict[str, Times]  # by contender


@dataclass(frozen=True)
class Contender:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def find_contenders(build: Path, link: str, ranks: int, mpich: str) -> list[Contender]:
    """Every rank is pinned to a core, except stock Gloo's, whose threads would then stall."""
    programs = build / "tools" / "bench"
    run = [str(build / "tools" / "run" / "convene-run"), "-n", str(ranks)]
    crowded = ranks > len(os.sched_getaffinity(0))
    found = [
        Contender(
            "convene", [*run, "--pin", str(programs / "convene-bench")], {"CONVENE_LINK": link}
        )
    ]
    if link == "tcp":
        found.append(Contender("Gloo", [*run, str(programs / "gloo-bench")]))

    open_mpi = shutil.which("mpirun.openmpi") or shutil.which("mpirun")
    if open_mpi and (programs / "openmpi-bench").exists():
        binding = "core:overload-allowed" if crowded else "core"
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
    if shutil.which(mpich) and (programs / "mpich-bench").exists() and not crowded:
        flags = ["-iface", "lo", "-bind-to", "core", "-n", str(ranks)]
        settings = {
            "MPIR_CVAR_NOLOCAL": str(int(link == "tcp")),
            "UCX_TLS": "self,tcp" if link == "tcp" else "self,sm,tcp",
            "UCX_NET_DEVICES": "lo",
            "FI_PROVIDER": "tcp",
            "FI_TCP_IFACE": "lo",
        }
        found.append(Contender("MPICH", [mpich, *flags, str(programs / "mpich-bench")], settings))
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


def ratio(rounds: list[Round], rivals: list[str], size: int) -> float:
    """Against the rival that is fastest at this size."""
    return max(
        statistics.median(times["convene"][size] / times[rival][size] for times in rounds)
        for rival in rivals
    )


def size_name(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size > 0 and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def print_row(label: str, cells: list[str]) -> None:
    print(f"| {label:<22}" + "".join(f" | {cell:>9}" for cell in cells) + " |")


def print_table(rounds: list[Round]) -> None:
    names = list(rounds[0])
    sizes = list(rounds[0]["convene"])
    print_row("", [*map(size_name, sizes), "geo. mean"])
    print_row("---", ["--:"] * (len(sizes) + 1))
    for name in names:
        medians = [statistics.median(times[name][size] for times in rounds) for size in sizes]
        print_row(f"{name}, µs", [*(f"{t:,.{2 if t < 100 else 0}f}" for t in medians), ""])
    for label, group in (("fastest MPI", MPIS), ("Gloo", ("Gloo",))):
        if rivals := [name for name in names if name in group]:
            ratios = [ratio(rounds, rivals, size) for size in sizes]
            cells = [f"{r:.2f}" for r in (*ratios, statistics.geometric_mean(ratios))]
            print_row(f"convene / {label}", cells)


def compare_sync(build: Path, rounds: int) -> None:
    ours = Contender("convene", [str(build / "tools" / "bench" / "convene-bench")])
    rival = f"asyncio.Barrier, Python {platform.python_version()}"
    theirs = Contender(rival, [sys.executable, str(Path(__file__).with_name("asyncio_barrier.py"))])
    runs: list[dict[str, float]] = [
        {
            **json.loads(run_once(ours, ["--sync", "--json"]) or ""),
            rival: float(run_once(theirs, []) or ""),
        }
        for _ in range(rounds)
    ]
    print("\nA round of two parties on one thread\n")
    for name in runs[0]:
        line = f"{name:<40}{statistics.median(times[name] for times in runs):>8.2f} µs"
        if name.startswith("barrier"):
            gains = [times[rival] / times[name] for times in runs]
            line += f", {statistics.median(gains):.1f} times as fast as asyncio"
            line += f" ({min(gains):.1f} to {max(gains):.1f})"
        print(line)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    parser.add_argument("operations", nargs="*", help="as for convene-bench (default: all_reduce)")
    parser.add_argument("--link", choices=["shm", "tcp"], help="only this one")
    parser.add_argument("--ranks", type=int, default=2, help="default: 2")
    parser.add_argument("--rounds", type=int, default=15, help="default: 15")
    parser.add_argument("--sizes", default="8,1K,64K,1M,16M", help="default: %(default)s")
    parser.add_argument("--sync", action="store_true", help="only the barriers, beside asyncio's")
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--mpich", default="mpiexec.mpich", help="MPICH's mpiexec")
    options = parser.parse_args()
    if options.rounds < 1 or options.ranks < 1:
        parser.error("--rounds and --ranks must be at least 1")
    return options


def main() -> None:
    options = parse_arguments()
    if options.sync:
        compare_sync(options.build, options.rounds)
        return
    for link in [options.link] if options.link else ["shm", "tcp"]:
        contenders = find_contenders(options.build, link, options.ranks, options.mpich)
        for operation in options.operations or ["all_reduce"]:
            print(f"\n{operation}, float32, {options.ranks} ranks, {link}\n", flush=True)
            arguments = [operation, "--sizes", options.sizes, "--time", "0.02"]
            print_table([run_round(contenders, arguments) for _ in range(options.rounds)])
        if not options.operations:
            print(f"\n{run_once(contenders[0], ['--responsiveness'])}", end="")
            alone = replace(contenders[0], command=contenders[0].command[-1:])
            print(f"\n{run_once(alone, ['--failures'])}", end="")
    if not options.operations:
        compare_sync(options.build, options.rounds)


if __name__ == "__main__":
    main()
