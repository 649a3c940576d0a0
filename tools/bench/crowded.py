"""An all-reduce beside a computing thread on each core: our mean time over the faster MPI's."""

import statistics
import sys

from contenders import MPIS, Setup, find_contenders, ratio, run_round
from tables import print_heading, print_row, size_name

SIZES = (8, 1 << 10, 64 << 10, 1 << 20)
TARGET = 1.5


def compare_crowded(setup: Setup) -> None:
    arguments = ["all_reduce", "--crowded", "--time", "0.4", "--sizes", ",".join(map(str, SIZES))]
    worst = 0.0
    for link in ("shm", "tcp"):
        for pinned in (True, False):
            found = find_contenders(setup, link, 2, pinned)
            mpis = [c for c in found if c.name in MPIS]
            if not mpis:
                sys.exit("there is no MPI to compare with")
            rounds = [run_round([found[0], *mpis], arguments) for _ in range(setup.rounds)]
            title = f"{link}, {'pinned' if pinned else 'not pinned'} (us)"
            print_heading(title, [size_name(size) for size in SIZES])
            for name in rounds[0]:
                times = (statistics.median(r[name][size] for r in rounds) for size in SIZES)
                print_row(name, [f"{time:.1f}" for time in times])
            ratios = [ratio(rounds, [mpi.name for mpi in mpis], size) for size in SIZES]
            print_row("over the faster", [f"{value:.2f}" for value in ratios])
            worst = max(worst, *ratios)
    verdict = "met" if worst <= TARGET else "missed"
    print(f"\nThe worst is {worst:.2f}, and the target {TARGET}: {verdict}")
