#!/usr/bin/env python3
"""Runs convene, stock Gloo and the installed MPIs in turn, and prints ratios of their times.

A machine's speed drifts, so each round runs every contender once, and a ratio is the median over
the rounds of that round's ratio. Below 1, convene is faster.
"""

import argparse
import json
import platform
import statistics
import sys
from dataclasses import replace
from pathlib import Path

from contenders import (
    MPIS,
    SIZES,
    Contender,
    Placement,
    Round,
    Setup,
    find_contenders,
    ratio,
    run_once,
    run_rounds,
)
from studies import STUDIES
from tables import number, print_heading, print_row, size_name
from targets import TARGETS, check_targets


def print_table(title: str, rounds: list[Round]) -> None:
    names = list(rounds[0])
    sizes = list(rounds[0]["convene"])
    print_heading(title, [*map(size_name, sizes), "geo. mean"])
    for name in names:
        medians = [statistics.median(times[name][size] for times in rounds) for size in sizes]
        print_row(f"{name}, µs", [*map(number, medians), ""])
    for label, group in (("fastest MPI", MPIS), ("Gloo", ("Gloo",))):
        if rivals := [name for name in names if name in group]:
            ratios = [ratio(rounds, rivals, size) for size in sizes]
            cells = [f"{r:.2f}" for r in (*ratios, statistics.geometric_mean(ratios))]
            print_row(f"convene / {label}", cells)


def compare_sync(setup: Setup) -> None:
    ours = Contender("convene", [setup.bench])
    rival = f"asyncio.Barrier, Python {platform.python_version()}"
    theirs = Contender(rival, [sys.executable, str(Path(__file__).with_name("asyncio_barrier.py"))])
    runs: list[dict[str, float]] = [
        {
            **json.loads(run_once(ours, ["--sync", "--json"]) or ""),
            rival: float(run_once(theirs, []) or ""),
        }
        for _ in range(setup.rounds)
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
    parser.add_argument("--sizes", default=SIZES, help="default: %(default)s")
    parser.add_argument("--allocate", action="store_true", help="convene's buffers come from that")
    parser.add_argument(
        "--rewrite", action="store_true", help="all write their input before a call"
    )
    parser.add_argument("--requests", type=int, help="so many all_reduces at once, as in a server")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--sync", action="store_true", help="only the barriers, beside asyncio's")
    instead.add_argument(
        "--targets", choices=TARGETS, nargs="*", help="only these cases that have a target, or all"
    )
    instead.add_argument("--study", choices=STUDIES, action="append", help="only this, of convene")
    parser.add_argument("--plot", type=Path, metavar="SVG", help="with --targets: draw the ratios")
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--mpich", default="mpiexec.mpich", help="MPICH's mpiexec")
    options = parser.parse_args()
    if options.rounds < 1 or options.ranks < 1:
        parser.error("--rounds and --ranks must be at least 1")
    if options.plot and not (options.targets is not None and options.plot.parent.is_dir()):
        parser.error("--plot needs --targets, and a file in a folder that exists")
    return options


def compare(setup: Setup, options: argparse.Namespace) -> None:
    for link in [options.link] if options.link else ["shm", "tcp"]:
        ours, *others = find_contenders(setup, Placement(link, options.ranks))
        contenders = [ours.with_arguments("--allocate") if options.allocate else ours, *others]
        if options.rewrite:
            contenders = [contender.with_arguments("--rewrite") for contender in contenders]
        if options.requests:
            contenders = [
                contender.with_arguments("--requests", str(options.requests))
                for contender in contenders
                if contender.name != "Gloo"
            ]
        for operation in options.operations or ["all_reduce"]:
            title = f"{operation}, float32, {options.ranks} ranks, {link}"
            print_table(title, run_rounds(setup, contenders, operation, options.sizes))
        if not options.operations:
            print(f"\n{run_once(ours, ['--responsiveness'])}", end="")
            print(f"\n{run_once(replace(ours, command=[setup.bench]), ['--failures'])}", end="")
    if not options.operations:
        compare_sync(setup)


def main() -> None:
    options = parse_arguments()
    setup = Setup(options.build, options.mpich, options.rounds)
    if options.sync:
        compare_sync(setup)
    elif options.targets is not None:
        check_targets(setup, options.targets or list(TARGETS), options.plot)
    elif options.study:
        for name in options.study:
            STUDIES[name](setup)
    else:
        compare(setup, options)


if __name__ == "__main__":
    main()
