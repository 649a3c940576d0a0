#!/usr/bin/env python3
"""Loads the example server with wrk on loopback, while other clients hang up at random moments.

Every answer is compared with a one-rank server's. It prints the throughput, the latency and each
rank's memory, and fails if an answer is wrong or missing. Arguments after -- go to the server.
"""

import argparse
import json
import random
import re
import shutil
import socket
import string
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
TIMEOUT = 60
TEXTS = 64
QUITTERS = 4
HANG_UPS_IN_A_ROW = 8


@contextmanager
def serving(build: Path, ranks: int, arguments: list[str]) -> Iterator[int]:
    """Yields the port."""
    launcher = [str(build / "tools/run/convene-run"), "-n", str(ranks)]
    command = [*launcher, str(build / "examples/server/server"), "--port", "0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout
            if not (found := re.search(r":(\d+)$", job.stdout.readline())):
                sys.exit("the server did not start")
            yield int(found[1])
        finally:
            job.terminate()
    if job.returncode != 0:
        sys.exit(f"the server ended with status {job.returncode}")


def ask(port: int, path: str, body: str | None = None) -> str:
    with closing(HTTPConnection(HOST, port, timeout=TIMEOUT)) as connection:
        connection.request("GET" if body is None else "POST", path, body)
        response = connection.getresponse()
        answer = response.read().decode()
    if response.status != 200:
        sys.exit(f"{path} gave {response.status}: {answer}")
    return answer


def random_body(chance: random.Random, tokens: int) -> str:
    """Its text has that many tokens on average."""
    length = chance.randint(1, 2 * tokens - 1)
    return json.dumps({"text": "".join(chance.choices(string.ascii_letters, k=length))})


def run_wrk(port: int, answers: dict[str, str], connections: int, seconds: int) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as cases:
        cases.writelines(f"{body}\n{answer}" for body, answer in answers.items())
        cases.flush()
        command = ["wrk", f"-t{connections}", f"-c{connections}", f"-d{seconds}s"]
        command += [f"--timeout={TIMEOUT}s", f"--script={Path(__file__).with_suffix('.lua')}"]
        command += [f"http://{HOST}:{port}/embed", "--", cases.name]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return dict(json.loads(output.splitlines()[-1]))


def hang_up_until(
    stop: threading.Event, port: int, answers: dict[str, str], tokens: int, seed: int
) -> int:
    """Leaves during a request or after it, with a close or a reset. Returns how often.

    Now and then it waits for an answer. Otherwise abandoned requests would pile up in a slow
    server, until it refused wrk's.
    """
    chance = random.Random(seed)
    count = 0
    while not stop.is_set():
        body = random_body(chance, tokens)
        head = f"POST /embed HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}\r\n\r\n"
        request = (head + body).encode()
        with socket.create_connection((HOST, port), TIMEOUT) as client:
            whole = chance.random() < 0.8
            client.sendall(request if whole else request[: chance.randrange(len(request))])
            stop.wait(10 ** chance.uniform(-4, -1))
            if chance.random() < 0.5:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        count += 1
        if count % HANG_UPS_IN_A_ROW == 0:
            body = chance.choice(list(answers))
            if ask(port, "/embed", body) != answers[body]:
                sys.exit(f"the answer to {body} is wrong")
    return count


def resident_kib(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text(encoding="utf-8")
    return int(status.partition("VmRSS:")[2].split()[0])


def sample_until(stop: threading.Event, pids: list[int]) -> list[list[int]]:
    samples = [[resident_kib(pid) for pid in pids]]
    while not stop.wait(0.1):
        samples.append([resident_kib(pid) for pid in pids])
    return samples


def settled_counters(port: int) -> list[dict[str, int]]:
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        ranks = list(json.loads(ask(port, "/stats"))["ranks"])
        if not any(rank["running"] for rank in ranks):
            return ranks
        time.sleep(0.05)
    sys.exit("requests are still running, though their clients have gone")


def measure(port: int, answers: dict[str, str], options: argparse.Namespace) -> dict[str, Any]:
    pids = [rank["pid"] for rank in settled_counters(port)]
    stop = threading.Event()
    with ThreadPoolExecutor(QUITTERS + 1) as pool:
        memory = pool.submit(sample_until, stop, pids)
        quitters = [
            pool.submit(hang_up_until, stop, port, answers, options.tokens, seed)
            for seed in range(QUITTERS)
        ]
        try:
            report = run_wrk(port, answers, options.connections, options.seconds)
        finally:
            stop.set()
    report["hang_ups"] = sum(quitter.result() for quitter in quitters)
    report["ranks"] = settled_counters(port)
    for rank, series in zip(report["ranks"], zip(*memory.result(), strict=True), strict=True):
        rank["rss_kib"] = [series[(len(series) - 1) * quarter // 4] for quarter in range(5)]
    return report


def print_report(report: dict[str, Any]) -> None:
    print(f"{report['right'] / report['seconds']:.0f} requests/s", end=", ")
    print(f"p50 {report['p50_ms']:.1f} ms, p99 {report['p99_ms']:.1f} ms")
    print("{right} right answers, {wrong} wrong, {errors} errors".format(**report), end="; ")
    print(f"{report['hang_ups']} other clients hung up")
    print("rank  cancelled  failed  MiB resident at the start, and after each quarter")
    for index, rank in enumerate(report["ranks"]):
        memory = "".join(f"{kib / 1024:8.1f}" for kib in rank["rss_kib"])
        print(f"{index:4}  {rank['cancelled']:9}  {rank['failed']:6}{memory}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    build = Path(__file__).resolve().parents[2] / "build/release"
    parser.add_argument("--build", type=Path, default=build, help="default: build/release")
    for name, default, meaning in (
        ("--ranks", 2, "of the server"),
        ("--connections", 64, "of wrk"),
        ("--seconds", 60, "of load"),
        ("--tokens", 16, "in a request, on average"),
    ):
        parser.add_argument(name, type=positive, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--json", action="store_true", help="print JSON instead")
    parser.add_argument("server_arguments", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not shutil.which("wrk"):
        sys.exit("wrk is not installed")
    if not (options.build / "examples/server/server").exists():
        sys.exit(f"examples/server/server is not built in {options.build}")

    chance = random.Random(QUITTERS)
    bodies = [random_body(chance, options.tokens) for _ in range(TEXTS)]
    with serving(options.build, 1, options.server_arguments) as port:
        answers = {body: ask(port, "/embed", body) for body in bodies}
    with serving(options.build, options.ranks, options.server_arguments) as port:
        report = measure(port, answers, options)

    if options.json:
        print(json.dumps(report))
    else:
        print_report(report)
    failed = any(rank["failed"] for rank in report["ranks"])
    sys.exit(1 if failed or report["wrong"] or report["errors"] or not report["right"] else 0)


if __name__ == "__main__":
    main()
