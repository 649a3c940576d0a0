"""The speed targets: convene's time over the fastest MPI's, for each operation and size."""

import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from contenders import MPIS, SIZES, Setup, find_contenders, ratio, run_rounds
from tables import print_heading, print_row, size_name

OTHERS = ("all_gather", "reduce_scatter", "broadcast", "all_to_all", "barrier", "ping_pong")
COLUMNS = (8, 1 << 10, 64 << 10, 1 << 20, 16 << 20)

Ratios = dict[str, dict[int, float]]  # by operation, and by size


@dataclass(frozen=True)
class Target:
    name: str
    operations: tuple[str, ...]
    mean: float
    worst: float
    link: str = "shm"
    ranks: int = 2
    allocate: bool = False


TARGETS = (
    Target("Shared memory, all-reduce", ("all_reduce",), 0.8, 1.05),
    Target("Shared memory, the others", OTHERS, 1.0, 1.3),
    Target("From allocate", ("all_reduce", "all_gather", "broadcast"), 0.55, 0.85, allocate=True),
    Target("TCP", ("all_reduce", *OTHERS), 0.95, 1.25, link="tcp"),
    Target("4 ranks", ("all_reduce",), 1.0, 1.3, ranks=4),
)


def measure(setup: Setup, target: Target) -> Ratios:
    ours, *others = find_contenders(setup, target.link, target.ranks)
    mpis = [other for other in others if other.name in MPIS]
    if not mpis:
        sys.exit("there is no MPI to compare with")
    contenders = [ours.with_arguments("--allocate") if target.allocate else ours, *mpis]
    ratios: Ratios = {}
    print_heading(target.name, [size_name(size) for size in COLUMNS])
    for operation in target.operations:
        rounds = run_rounds(
            setup, contenders, operation, "64K,1M,16M" if target.allocate else SIZES
        )
        # A barrier has no size, and is shown with the smallest.
        row = ratios[operation] = {
            max(size, COLUMNS[0]): ratio(rounds, [mpi.name for mpi in mpis], size)
            for size in rounds[0]["convene"]
        }
        print_row(operation, [f"{row[size]:.2f}" if size in row else "" for size in COLUMNS])
    return ratios


def plot(results: dict[Target, Ratios], path: Path) -> None:
    ticks = ", ".join(f"'{size_name(size)}' {at}" for at, size in enumerate(COLUMNS))
    script = [
        "set terminal svg size 960,620 font 'sans,12' background 'white' noenhanced",
        "set multiplot layout 2,2 title 'Time of convene over the fastest MPI: lower is better'",
        f"set xtics ({ticks}); set xrange [-0.3:4.3]; set yrange [0:1.5<*]; set ytics 0.25",
        "set grid ytics; set key bottom left maxrows 3 samplen 1 font ',10'",
        "set arrow from graph 0, first 1 to graph 1, first 1 nohead",
    ]
    shared, others, *rest = results.items()
    panels = {"Shared memory": shared[1] | others[1]} | {t.name: ratios for t, ratios in rest}
    for name, ratios in panels.items():
        styles = {operation: ("all_reduce", *OTHERS).index(operation) + 1 for operation in ratios}
        lines = (
            f"'-' with linespoints lc {n} lw 2 pt 7 ps 0.6 title '{op}'" for op, n in styles.items()
        )
        script += [f"set title '{name}'", "plot " + ", ".join(lines)]
        for row in ratios.values():
            script += [*(f"{COLUMNS.index(size)} {value:.2f}" for size, value in row.items()), "e"]
    script.append("unset multiplot")
    with path.open("wb") as svg:
        subprocess.run(["gnuplot"], input="\n".join(script).encode(), stdout=svg, check=True)


def check_targets(setup: Setup, picture: Path | None) -> None:
    results = {target: measure(setup, target) for target in TARGETS}
    print_heading("Against the targets", ["geo. mean", "target", "worst", "target", ""])
    for target, ratios in results.items():
        cells = [value for row in ratios.values() for value in row.values()]
        mean, worst = statistics.geometric_mean(cells), max(cells)
        verdict = "met" if mean <= target.mean and worst <= target.worst else "missed"
        figures = (mean, target.mean, worst, target.worst)
        print_row(target.name, [*(f"{figure:.2f}" for figure in figures), verdict])
    if picture:
        plot(results, picture)
