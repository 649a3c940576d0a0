"""The benchmark and the layer check."""

import json
import re
import tempfile
from pathlib import Path

from support.processes import BUILD, ROOT, RUN, ProcessTest

BENCH = BUILD / "tools/bench/convene-bench"
OPERATIONS = """all_reduce reduce reduce_scatter broadcast barrier all_gather all_gather_v gather
                scatter all_to_all all_to_all_v ping_pong""".split()


class BenchTest(ProcessTest):
    def bench(self, *arguments):
        return self.finish(self.start(RUN, "-n", 3, BENCH, "-t", 0, *arguments))[0]

    def test_every_operation_gives_right_results(self):
        for operation in OPERATIONS:
            report = json.loads(self.bench(operation, "--sizes", "0,24,96K", "--json"))
            self.assertEqual(report["operation"], operation)
            sizes = [0] if operation == "barrier" else [0, 24, 96 << 10]
            self.assertEqual([row["bytes"] for row in report["results"]], sizes)
            for row in report["results"]:
                self.assertEqual(row["out_of_place"]["wrong"], 0)
                self.assertGreater(row["out_of_place"]["time_us"], 0)

    def test_other_dtypes_and_reductions(self):
        for dtype, op in (("bfloat16", "average"), ("FLOAT16", "product"), ("int8", "max")):
            report = json.loads(self.bench("-d", dtype, "-o", op, "--sizes", "1K", "--json"))
            self.assertEqual(report["results"][0]["in_place"]["wrong"], 0)

    def test_the_table_has_the_columns_of_nccl_tests(self):
        lines = self.bench("-b", "64k", "-e", "1MiB", "-f", 4).splitlines()
        columns = "# size count type redop root" + " time algbw busbw #wrong" * 2
        self.assertEqual(lines[2].split(), columns.split())
        rows = [line.split() for line in lines[4:]]
        self.assertEqual([int(row[0]) for row in rows], [64 << 10, 256 << 10, 1 << 20])
        time, algbw, busbw = map(float, rows[-1][5:8])
        self.assertAlmostEqual(algbw, (1 << 20) / time / 1000, delta=0.011)
        self.assertAlmostEqual(busbw, algbw * 4 / 3, delta=0.02)

    def test_buffers_may_come_from_allocate(self):
        for operation in ("all_reduce", "all_gather", "broadcast"):
            report = json.loads(
                self.bench(operation, "--allocate", "--rewrite", "--sizes", "18M", "--json")
            )
            self.assertEqual(report["results"][0]["out_of_place"]["wrong"], 0)

    def test_latency_and_overlap_are_measured(self):
        times = json.loads(self.bench("--latency", "--json"))
        self.assertLess(0, times["Alone, median, µs"])
        self.assertLessEqual(times["Beside a send, median, µs"], times["Beside a send, p99, µs"])
        self.assertRegex(self.bench("--overlap", "-e", "64K"), r"Both at once, ms +\d+\.\d\d\n")

    def test_joins_are_measured(self):
        times = json.loads(self.bench("--joining", "--json"))
        self.assertLess(0, times["A join, median ms"])
        self.assertLess(0, times["An all_reduce during a join, p99 ms"])

    def test_small_collectives_take_logarithmically_many_messages(self):
        figures = json.loads(self.finish(self.start(BENCH, "--growth", "--local", 17, "--json"))[0])
        counts = [count for name, count in figures.items() if name.startswith("Messages")]
        self.assertEqual((len(counts), max(counts)), (9, 5))
        # For each peer a socket, a doorbell and a pidfd, and a few besides.
        self.assertIn(json.loads(self.bench("--growth", "--json"))["Descriptors"], range(6, 14))

    def test_results_are_right_beside_computing_threads(self):
        (row,) = json.loads(self.bench("all_reduce", "--crowded", "--sizes", "8", "--json"))[
            "results"
        ]
        self.assertEqual(row["out_of_place"]["wrong"], 0)
        self.assertGreaterEqual(row["out_of_place"]["time_us"], 5)  # A rank is 10 us late.

    def test_results_are_right_with_many_requests_at_once(self):
        output = self.bench("--requests", 64, "--sizes", "8,4K,64K", "--json")
        rows = json.loads(output)["results"]
        wrong = [row[place]["wrong"] for row in rows for place in ("out_of_place", "in_place")]
        self.assertEqual(wrong, [0] * 6)

    def test_the_barriers_are_compared_with_asyncio(self):
        compare = (ROOT / "tools/bench/compare.py", "--build", BUILD, "--sync", "--rounds", 1)
        output, _ = self.finish(self.start(*compare))
        times = dict(re.findall(r"^(\w.*?) +([\d.]+) µs", output, re.MULTILINE))
        (rival,) = (name for name in times if name.startswith("asyncio.Barrier"))
        gain = float(re.search(r"^barrier .* ([\d.]+) times", output, re.MULTILINE)[1])
        self.assertAlmostEqual(
            gain, float(times[rival]) / float(times["barrier"]), delta=0.05 + gain / 20
        )

    def test_transfers_are_compared_with_plain_sends(self):
        command = (RUN, "-n", 2, BENCH, "--transfers", "-t", 0)
        report = json.loads(self.finish(self.start(*command, "--json", CONVENE_LINK="tcp"))[0])
        self.assertEqual((report["link"], report["wrong"]), ("tcp", 0))
        self.assertEqual((len(report["comparisons"]), len(report["lateness"])), (19, 3))
        for row in report["comparisons"].values():
            self.assertAlmostEqual(row["ratio"], row["time_us"] / row["plain_us"])

        table, _ = self.finish(self.start(*command, CONVENE_LINK="shm"))
        self.assertRegex(table, "Over shm, .* 0 wrong elements")
        for label in report["comparisons"]:
            self.assertRegex(table, label + r"( +[\d.]+){5}")
        self.assertIn("needs two ranks", self.finish(self.start(BENCH, "--transfers"), 1)[1])

    def test_views_and_resharding_are_compared_with_contiguous_sends(self):
        for flag, ranks, rows in (("--views", 2, 6), ("--reshard", 5, 1)):
            command = (RUN, "-n", ranks, BENCH, flag, "-t", 0)
            report = json.loads(self.finish(self.start(*command, "--json", CONVENE_LINK="tcp"))[0])
            self.assertEqual((report["wrong"], len(report["comparisons"])), (0, rows))
            table, _ = self.finish(self.start(*command, CONVENE_LINK="shm"))
            self.assertRegex(table, "Over shm, .* 0 wrong elements")
            for label in report["comparisons"]:
                self.assertRegex(table, label + r"( +[\d.]+){5}")
            self.assertIn(f"{flag} needs", self.finish(self.start(BENCH, flag), 1)[1])

    def test_graphs_are_timed_and_weighed(self):
        command = (RUN, "-n", 2, BENCH, "--graphs", "-t", 0)
        report = json.loads(self.finish(self.start(*command, "--json", CONVENE_LINK="tcp"))[0])
        self.assertEqual((report["link"], report["wrong"]), ("tcp", 0))
        comparisons = report["round_trips"] | report["pipelines"]
        self.assertEqual(len(comparisons), 9)
        for row in comparisons.values():
            self.assertAlmostEqual(row["ratio"], row["time_us"] / row["plain_us"])
        self.assertEqual([len(row["growth_kib"]) for row in report["memory"].values()], [2, 2])

        table, _ = self.finish(self.start(*command, CONVENE_LINK="shm"))
        self.assertRegex(table, "Over shm, with 0 wrong results")
        for label in comparisons:
            self.assertRegex(table, label + r"( +[\d.]+){5}")
        for label in report["memory"]:
            self.assertRegex(table, label + r"( +-?[\d.]+){4}")
        self.assertIn("needs two ranks", self.finish(self.start(BENCH, "--graphs"), 1)[1])

    def test_mistakes_are_explained(self):
        for arguments, word in ((["allreduce"], "all_reduce"), (["-b", "2M", "-e", "1M"], "--min")):
            self.assertIn(word, self.finish(self.start(BENCH, *arguments), 2)[1])


class LayerCheckTest(ProcessTest):
    def test_it_finds_each_kind_of_wrong_include(self):
        for name, line, complaint in (
            ("lib/mesh/a.cpp", '#include "link/b.hpp"', None),
            ("lib/link/a.cpp", '#include "mesh/b.hpp"', "mesh is not below link"),
            ("lib/link/a.cpp", '#include "bootstrap/b.hpp"', "bootstrap is not below link"),
            ("lib/link/a.cpp", '#include "link/../mesh/b.hpp"', "in no layer"),
            ("lib/cpu/a.cpp", "#include <convene/config.hpp>", "comm is not below cpu"),
            ("lib/mesh/a.cpp", "#include <asio/post.hpp>", "mesh does no I/O"),
            ("lib/mesh/a.cpp", '#include "net/socket.hpp"', "mesh does no I/O"),
            ("lib/transfer/a.cpp", '#include "mesh/b.hpp"', "may not reach past comm"),
            ("lib/graph/a.cpp", "op.protocol.sweeps.sweep();", "may not reach past comm"),
            ("lib/transfer/a.cpp", "engine.offloader.dispatcher();", "may not reach past comm"),
            ("lib/new/a.cpp", "", "in no layer"),
            ("include/convene/config.hpp", '#include "core/log.hpp"', "a private one"),
        ):
            root = Path(self.enterContext(tempfile.TemporaryDirectory()))
            (root / name).parent.mkdir(parents=True)
            (root / name).write_text(line)
            check = self.start(ROOT / "tools/check_layers.py", root)
            self.assertIn(complaint or "point down", self.finish(check, 1 if complaint else 0)[0])
