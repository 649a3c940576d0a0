"""The speed targets: convene's time over the fastest MPI's, in each case and at each size."""

import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from contenders import Placement, Round, Setup, find_mpis, ratio, run_rounds
from tables import number, print_heading, print_row, size_name

K, M = 1 << 10, 1 << 20

Ratios = dict[str, dict[int, float]]  # by row, and by size


@dataclass(frozen=True)
class Row:
    label: str
    operation: str  # with its options, for every library
    place: Placement


@dataclass(frozen=True)
class Target:
    title: str
    rows: list[Row]
    mean: float
    worst: float
    sizes: tuple[int, ...] = (8, K, 64 * K, M, 16 * M)
    seconds: float = 0.02
    ours: list[str] = field(default_factory=list)  # options for convene alone


def requests(link: str) -> list[Row]:
    place = Placement(link, 2)
    return [Row(f"{n} at once", f"all_reduce --requests {n}", place) for n in (1, 8, 64)]


def calls(link: str, operations: str, ranks: int = 2) -> list[Row]:
    return [Row(name, name, Placement(link, ranks)) for name in operations.split()]


SEVEN = "all_reduce all_gather reduce_scatter broadcast all_to_all barrier ping_pong"
CROWDED = [
    Row(f"{link}, {how}", "all_reduce --crowded", Placement(link, 2, pinned=how == "pinned"))
    for link in ("shm", "tcp")
    for how in ("pinned", "not pinned")
]
TARGETS = {
    "requests-shm": Target(
        "Requests, shared memory", requests("shm"), 0.55, 0.9, (8, 4 * K, 64 * K)
    ),
    "requests-tcp": Target("Requests, TCP", requests("tcp"), 0.5, 0.9, (8, 4 * K, 64 * K)),
    "crowded": Target("Beside computing threads", CROWDED, 0.8, 1.0, (8, 64 * K, M), seconds=0.3),
    "shm": Target("One call, shared memory", calls("shm", SEVEN), 0.85, 1.25),
    "tcp": Target("One call, TCP", calls("tcp", SEVEN), 0.85, 1.25),
    "allocate": Target(
        "From allocate",
        calls("shm", "all_reduce all_gather broadcast"),
        0.6,
        0.9,
        (64 * K, M, 16 * M),
        ours=["--allocate"],
    ),
    "four": Target("4 ranks", calls("shm", "all_reduce", ranks=4), 0.75, 1.05),
}


def describe_cell(rounds: list[Round], size: int) -> str:
    """convene's median time, the fastest MPI's, and that MPI's name."""
    ours, *mpis = ((statistics.median(r[name][size] for r in rounds), name) for name in rounds[0])
    return f"{number(ours[0])} / {number(min(mpis)[0])} {min(mpis)[1]}"


def measure(setup: Setup, target: Target) -> Ratios:
    ratios: Ratios = {}
    print_heading(
        f"{target.title}: the ratio (convene's µs / the fastest MPI's)",
        [size_name(size) for size in target.sizes],
    )
    for row in target.rows:
        mpis = find_mpis(setup, row.place)
        if not mpis:
            sys.exit("there is no MPI to compare with")
        ours = setup.launch(row.place.ranks, row.place.link, row.place.pinned)
        contenders = [ours.with_arguments(*target.ours), *mpis]
        sizes = ",".join(map(str, target.sizes))
        rounds = run_rounds(setup, contenders, row.operation, sizes, target.seconds)
        found = {s: ratio(rounds, [mpi.name for mpi in mpis], s) for s in rounds[0]["convene"]}
        print_row(row.label, [f"{r:.2f} ({describe_cell(rounds, s)})" for s, r in found.items()])
        # A barrier has no size, and is shown with the smallest.
        ratios[row.label] = {max(size, target.sizes[0]): r for size, r in found.items()}
    return ratios


def plot(results: dict[str, Ratios], path: Path) -> None:
    rows = (len(results) + 1) // 2
    script = [
        f"set terminal svg size 960,{300 * rows} font 'sans,12' background 'white' noenhanced",
        f"set multiplot layout {rows},2 title 'Time over the fastest MPI: lower is better'",
        "set yrange [0:1.5<*]; set ytics 0.25; set offsets 0.3, 0.3, 0, 0",
        "set grid ytics; set key bottom left maxrows 3 samplen 1 font ',10'",
        "set arrow from graph 0, first 1 to graph 1, first 1 nohead",
    ]
    for name, ratios in results.items():
        sizes = TARGETS[name].sizes
        ticks = ", ".join(f"'{size_name(size)}' {at}" for at, size in enumerate(sizes))
        lines = (f"'-' with linespoints lw 2 pt 7 ps 0.6 title '{label}'" for label in ratios)
        script += [f"set title '{TARGETS[name].title}'; set xtics ({ticks})"]
        script += ["plot " + ", ".join(lines)]
        for row in ratios.values():
            script += [*(f"{sizes.index(size)} {value:.2f}" for size, value in row.items()), "e"]
    script.append("unset multiplot")
    with path.open("wb") as svg:
        subprocess.run(["gnuplot"], input="\n".join(script).encode(), stdout=svg, check=True)


def check_targets(setup: Setup, names: list[str], picture: Path | None) -> None:
    results = {name: measure(setup, TARGETS[name]) for name in names}
    print_heading("Against the targets", ["geo. mean", "target", "worst", "target", ""])
    for name, ratios in results.items():
        target = TARGETS[name]
        cells = [value for row in ratios.values() for value in row.values()]
        mean, worst = statistics.geometric_mean(cells), max(cells)
        verdict = "met" if mean <= target.mean and worst <= target.worst else "missed"
        figures = (mean, target.mean, worst, target.worst)
        print_row(target.title, [*(f"{figure:.2f}" for figure in figures), verdict])
    if picture:
        plot(results, picture)
