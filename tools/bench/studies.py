"""What is measured of convene alone: latency, 16-bit floats, growth, joins, a slow network, TLS."""

import json
import os
import secrets
import statistics
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from contenders import SIZES, Contender, Setup, Times, ratio, run_once, run_round
from tables import print_figures, size_name

Figures = dict[str, float]


def figures_of(contender: Contender, *arguments: str) -> Figures:
    figures: Figures = json.loads(run_once(contender, [*arguments, "--json"]) or "")
    return figures


def medians(runs: list[Figures]) -> Figures:
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def study_latency(setup: Setup) -> None:
    columns = {link: figures_of(setup.launch(2, link), "--latency") for link in ("shm", "tcp")}
    print_figures("One 8 B all_reduce at a time, alone and beside 256 MiB", columns)


def study_halves(setup: Setup) -> None:
    rows: dict[str, Figures] = {}
    arguments = ["all_reduce", "--sizes", "1K,8K,16K,32K,64K,1M,16M", "--time", "0.02"]
    for link in ("shm", "tcp"):
        ours = setup.launch(2, link)
        halves = [replace(ours.with_arguments("-d", t), name=t) for t in ("bfloat16", "float16")]
        rounds = [run_round([ours, *halves], arguments, in_place=True) for _ in range(setup.rounds)]
        for size in rounds[0][ours.name]:
            column = rows.setdefault(size_name(size), {})
            column |= {f"{h.name}, {link}": ratio(rounds, [h.name], size) for h in halves}
    print_figures("Bytes a second in all_reduce in place, as a share of float32's", rows)


def study_growth(setup: Setup) -> None:
    for link in ("shm", "tcp"):
        sizes = (2, 4, 8, 16, 32, 64)
        columns = {str(n): figures_of(setup.launch(n, link), "--growth") for n in sizes}
        print_figures(f"The worst of so many processes, {link}", columns)
    alone = Contender("convene", [setup.bench, "--growth"])
    columns = {n: figures_of(alone, "--local", n) for n in ("16", "64", "256")}
    print_figures("Each of so many ranks in one process", columns)


def study_joining(setup: Setup) -> None:
    columns = {
        f"{n}, {link}": medians(
            [figures_of(setup.launch(n + 1, link, False), "--joining") for _ in range(setup.rounds)]
        )
        for n in (2, 8)
        for link in ("shm", "tcp")
    }
    print_figures("One process joins a group of so many", columns)


@contextmanager
def two_hosts(rate: str | None) -> Iterator[list[str]]:
    """Network namespaces, joined by a cable that carries `rate` each way, or all that it can."""
    hosts = [f"convene-bench-{os.getpid()}-{i}" for i in range(2)]
    with ExitStack() as made:
        for host in hosts:
            subprocess.check_call(["ip", "netns", "add", host])
            made.callback(subprocess.check_call, ["ip", "netns", "delete", host])
        commands = [f"ip -n {hosts[0]} link add cable type veth peer name cable netns {hosts[1]}"]
        for i, host in enumerate(hosts):
            commands += [
                f"ip -n {host} address add 10.77.1.{i + 1}/24 dev cable",
                f"ip -n {host} link set cable up",
                f"ip -n {host} link set lo up",
                # Figures depend on the congestion control, so they are for Linux's usual one.
                f"ip -n {host} route replace 10.77.1.0/24 dev cable congctl cubic",
            ]
            if rate:
                limit = f"tbf rate {rate} burst 256k latency 20ms"
                commands.append(f"tc -n {host} qdisc add dev cable root {limit}")
        for command in commands:
            subprocess.check_call(command.split())
        yield hosts


def run_on(
    setup: Setup, hosts: list[str], arguments: list[str], pin: bool = True, **variables: str
) -> str:
    """Rank r runs on `hosts[r]`. Returns rank 0's output."""
    cores = sorted(os.sched_getaffinity(0))
    place = {"WORLD_SIZE": str(len(hosts)), "MASTER_ADDR": "10.77.1.1", "MASTER_PORT": "29500"}
    place |= {"CONVENE_SECRET": secrets.token_hex(32), "CONVENE_SECRET_FILE": ""}
    ranks = []
    for r, host in enumerate(hosts):
        pinning = ["taskset", "-c", str(cores[r % len(cores)])] if pin else []
        command = ["ip", "netns", "exec", host, *pinning, setup.bench]
        settings = {**place, "RANK": str(r), **variables}
        ranks.append(Contender(f"rank {r}", command, settings))
    with ThreadPoolExecutor(len(ranks)) as pool:
        outputs = list(pool.map(lambda rank: run_once(rank, [*arguments, "--json"]), ranks))
    return outputs[0] or ""


def bytes_sent(host: str) -> int:
    report = subprocess.check_output(["ip", "-n", host, "-json", "-stats", "link", "show", "cable"])
    return int(json.loads(report)[0]["stats64"]["tx"]["bytes"])


def reduce_on(setup: Setup, hosts: list[str], algorithm: str) -> Figures:
    """With no time to fill, every run does the same number of calls."""
    before = bytes_sent(hosts[0])
    arguments = ["--sizes", "16M", "--time", "0", "--out-of-place"]
    output = run_on(setup, hosts, arguments, CONVENE_ALGORITHM=algorithm)
    result = json.loads(output)["results"][0]["out_of_place"]
    return {"time": result["time_us"], "traffic": bytes_sent(hosts[0]) - before}


def study_network(setup: Setup) -> None:
    if os.geteuid() != 0:
        print("\nLeft out: the slow network, since making network namespaces needs root.")
        return
    columns: dict[str, Figures] = {}
    for rate in ("1gbit", "10gbit"):
        with two_hosts(rate) as (a, b):
            column = columns[rate] = json.loads(run_on(setup, [a, b], ["--latency"]))
            for name, pin in (("a core to spare", False), ("one core for each rank", True)):
                overlap = json.loads(run_on(setup, [a, b], ["--overlap"], pin=pin))
                column[f"Hidden with {name}, %"] = overlap["Hidden, % of the shorter"]
            for order, hosts in (("AABB", [a, a, b, b]), ("ABAB", [a, b, a, b])):
                runs = []
                for _ in range(min(setup.rounds, 3)):
                    ours, flat = (reduce_on(setup, hosts, choice) for choice in ("auto", "gloo"))
                    runs.append({f"{order}: {n} over Gloo's ring": ours[n] / flat[n] for n in ours})
                column |= medians(runs)
    print_figures(
        "Two hosts: overlap and latency with 2 ranks, a 16 MiB all_reduce with 4", columns
    )


def time_between(setup: Setup, hosts: list[str], operation: str, security: str) -> Times:
    arguments = [operation, "--sizes", SIZES, "--time", "0.05", "--out-of-place"]
    rows = json.loads(run_on(setup, hosts, arguments, CONVENE_SECURITY=security))["results"]
    return {row["bytes"]: row["out_of_place"]["time_us"] for row in rows}


def study_tls(setup: Setup) -> None:
    if os.geteuid() != 0:
        print("\nLeft out: TLS, since making network namespaces needs root.")
        return
    with two_hosts(None) as hosts:
        for operation in ("all_reduce", "broadcast"):
            rounds = [
                [time_between(setup, hosts, operation, s) for s in ("authenticate", "encrypt")]
                for _ in range(setup.rounds)
            ]
            columns = {
                size_name(size): medians(
                    [
                        {
                            "In the clear, µs": clear[size],
                            "With TLS, µs": tls[size],
                            "Added, µs": tls[size] - clear[size],
                            "Share of the bandwidth, %": 100 * clear[size] / tls[size],
                        }
                        for clear, tls in rounds
                    ]
                )
                for size in rounds[0][0]
            }
            print_figures(f"{operation} between two hosts, with one core each", columns)


STUDIES = {
    "latency": study_latency,
    "halves": study_halves,
    "growth": study_growth,
    "joining": study_joining,
    "network": study_network,
    "tls": study_tls,
}
