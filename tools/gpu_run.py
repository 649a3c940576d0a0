#!/usr/bin/env python3
"""Runs convene's contract suite, an example and benchmarks on this host's GPUs.

CUDA's runtime and NCCL are the files in CONVENE_CUDART and CONVENE_NCCL, else those of this
Python's wheels, of the loader's path, or of CUDA_HOME. Without them, a driver or a GPU, it says so
and exits with 0, or with 1 after --require-gpu.

After a scenario that fails or hangs, new processes go on with the next. A log of all output and a
table of results are written as it goes. It exits with 1 if anything failed.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from pathlib import Path

sys.dont_write_bytecode = True  # A pack is replaced only if it holds nothing new.

from gpu_cases import (  # noqa: E402
    PLAIN_SCENARIOS,
    STEPS,
    Launcher,
    Limits,
    Result,
    Step,
    check_runnable,
    list_scenarios,
)
from gpu_host import PACK, Environment, Skip, ask_driver, find_gpus, prepare, say  # noqa: E402

QUICK_STEPS = ["overhead", "contract-2"]
QUICK_BENCH = ["--rounds", "2", "--time", "0"]
LONGEST_SERIES = 24  # Results are written when a series of scenarios ends.
OUTCOMES = ("passed", "FAILED", "skipped", "not run")


class Results:
    """The log and the table, which any thread may add to."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.log = folder / "gpu.log"
        self.table = folder / "gpu.tsv"
        self.log.write_bytes(b"")
        self.table.write_text("step\tcase\toutcome\tseconds\treason\n", encoding="utf-8")
        self.counts: dict[str, Counter[str]] = {}
        self.failures: list[str] = []
        self.lock = threading.Lock()

    def add(self, step: str, result: Result) -> None:
        case, outcome, reason, seconds, output = astuple(result)
        line = f"{step} {case}".strip() + f": {outcome} ({seconds:.1f} s) {reason}".rstrip()
        with self.lock:
            self.counts.setdefault(step, Counter())[outcome] += 1
            with self.log.open("ab") as log:
                log.write(f"--- {line}\n".encode() + output)
            with self.table.open("a", encoding="utf-8") as table:
                table.write(f"{step}\t{case}\t{outcome}\t{seconds:.1f}\t{reason}\n")
            if outcome == "FAILED":
                self.failures.append(line)
            if outcome == "FAILED" or STEPS[step].program != "contract":
                print(output[-4000:].decode(errors="replace"), end="")
            if outcome != "not run":
                say(line)

    def summarise(self) -> None:
        say("--- summary")
        for line in self.failures:
            say(line)
        for step, counts in [*self.counts.items(), ("all", sum(self.counts.values(), Counter()))]:
            say(f"{step:20} " + ", ".join(f"{counts[o]} {o.lower()}" for o in OUTCOMES))
        say(f"see {self.log} and {self.table}")


class Run:
    def __init__(self, gpus: int, environment: Environment, options: argparse.Namespace) -> None:
        self.gpus = gpus
        self.environment = environment
        self.options = options
        self.deadline = time.monotonic() + options.budget
        self.results = Results(options.out or Path(tempfile.mkdtemp(prefix="convene-gpu-")))

    def scenarios_of(self, step: Step) -> list[str]:
        chosen = step.scenarios or self.options.scenario or (self.options.quick and PLAIN_SCENARIOS)
        return list(chosen or list_scenarios(self.environment))

    def step(self, name: str) -> None:
        step = STEPS[name]
        try:
            check_runnable(step, self.gpus)
        except Skip as reason:
            self.results.add(name, Result("", "skipped", str(reason)))
            return
        launcher = Launcher(step, self.gpus, self.environment)
        if step.program == "contract":
            self.contract(name, launcher)
            return
        if step.group == "bench" and step.ranks > self.gpus:
            say(f"{name}: the ranks share a GPU, in turns and by sockets, so timings mean little")
        arguments = QUICK_BENCH if step.group == "bench" and self.options.quick else []
        limits = Limits(self.options.timeout * 3, self.deadline)
        self.results.add(name, launcher.run_case("", arguments, limits))

    def contract(self, name: str, launcher: Launcher) -> None:
        scenarios = self.scenarios_of(launcher.step)
        jobs = self.options.jobs
        with ThreadPoolExecutor(jobs) as pool:
            try:
                shares = [scenarios[job::jobs] for job in range(jobs)]
                list(pool.map(lambda share: self.scenarios(name, launcher, share), shares))
            except BaseException:
                self.deadline = 0
                raise

    def scenarios(self, name: str, launcher: Launcher, left: list[str]) -> None:
        # An operation's own timeout says whom it was waiting for, so that should come first.
        options = ["--timeout", str(max(1, int(self.options.timeout * 2 / 3)))]
        while left:
            limits = Limits(self.options.timeout, self.deadline)
            if launcher.step.dying or time.monotonic() > self.deadline:
                results = [launcher.run_case(left[0], [left[0], *options], limits)]
            else:
                results = launcher.run_series(left[:LONGEST_SERIES], options, limits)
            for result in results:
                self.results.add(name, result)
            left = left[len(results) :]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help='only "tests", "bench", or steps from --list')
    add("--list", action="store_true", help="print the steps, and run nothing")
    add("--quick", action="store_true", help="only two scenarios and a tiny benchmark")
    add("--scenario", action="append", metavar="NAME", help="only this contract scenario")
    add("--budget", type=float, default=540, metavar="SECONDS", help="in all (default: 540)")
    add(
        "--timeout",
        type=float,
        default=30,
        metavar="SECONDS",
        help="for each scenario (default: 30); any other case gets three times that",
    )
    jobs = max(1, min(4, len(os.sched_getaffinity(0)) // 4))
    add("--jobs", type=int, default=jobs, metavar="N", help=f"scenarios at once (here: {jobs})")
    add("--out", type=Path, metavar="FOLDER", help="for the log and the table (default: a new one)")
    add("--require-gpu", action="store_true", help="fail instead of skipping without a GPU")
    add("--ask-driver", action="store_true", help="only exit with 1 unless the driver has a GPU")
    options = parser.parse_intermixed_args()

    if min(options.budget, options.timeout, options.jobs) <= 0:
        parser.error("--budget, --timeout and --jobs must be positive")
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
        say(f"{'FAILED' if options.require_gpu else 'skipped'}: {reason}")
        sys.exit(int(options.require_gpu))
    # As an exception, it starts no more cases, and waits for those that are running.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory() as links:
        run = Run(gpus, prepare(Path(links), cudart_soname, cudart, nccl), options)
        try:
            for name in options.steps:
                run.step(name)
        finally:
            run.results.summarise()
    sys.exit(1 if run.results.failures else 0)


if __name__ == "__main__":
    main()
