"""The benchmark, the examples, the layer check and an installation."""

import json
import os
import re
import shlex
import signal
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

    def test_the_barriers_are_compared_with_asyncio(self):
        compare = (ROOT / "tools/bench/compare.py", "--build", BUILD, "--sync", "--rounds", 1)
        output, _ = self.finish(self.start(*compare))
        times = dict(re.findall(r"^(\w.*?) +([\d.]+) µs", output, re.MULTILINE))
        (rival,) = (name for name in times if name.startswith("asyncio.Barrier"))
        gain = float(re.search(r"^barrier .* ([\d.]+) times", output, re.MULTILINE)[1])
        self.assertAlmostEqual(
            gain, float(times[rival]) / float(times["barrier"]), delta=0.05 + gain / 20
        )

    def test_mistakes_are_explained(self):
        for arguments, word in ((["allreduce"], "all_reduce"), (["-b", "2M", "-e", "1M"], "--min")):
            self.assertIn(word, self.finish(self.start(BENCH, *arguments), 2)[1])


class ExampleTest(ProcessTest):
    def test_the_demo_learns_and_matches_one_rank(self):
        output, _ = self.finish(self.start(RUN, "-n", 4, BUILD / "examples/train"))
        rows = re.findall(r"^ *\d+ +([\d.]+) +([\d.]+)", output, re.MULTILINE)
        self.assertLess(float(rows[-1][0]), float(rows[0][0]) / 20)
        self.assertEqual([row[0] for row in rows], [row[1] for row in rows])

    def test_requests_fail_alone_and_the_group_outlives_a_rank(self):
        job = self.start(RUN, "-n", 3, "--keep-going", BUILD / "examples/requests")
        lines = sorted(self.finish(job, 128 + signal.SIGKILL)[0].splitlines())
        expected = (
            "rank 2 was lost",
            "request 1: 3, from 3 ranks",
            "request 2 failed: .* timed out after 100 ms",
            "request 3 failed: .* of 8 int32, but rank 2 .* of 7 int32",
            "request 4: 12, from 3 ranks",
            "request 5: 10, from 2 ranks",
        )
        for line, pattern in zip(lines, expected, strict=True):
            self.assertRegex(line, pattern)

    def test_the_custom_backend_is_short_and_moves_what_it_supports(self):
        source = (ROOT / "examples/custom_backend.cpp").read_text(encoding="utf-8")
        self.assertLess(len(source.splitlines()), 100)
        moved, refused = self.finish(self.start(BUILD / "examples/custom_backend"))[0].splitlines()
        self.assertEqual(moved, "rank 2 got 42 by copying")
        self.assertRegex(refused, 'all_reduce: .* the backend "copying" does not support')

    def test_the_readme_shows_the_first_example(self):
        example = (ROOT / "examples/hello.cpp").read_text(encoding="utf-8")
        shown = re.search(r"```cpp\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
        self.assertIn(shown[1], example)

    def test_an_installation_is_all_that_a_program_needs(self):
        stage = Path(self.enterContext(tempfile.TemporaryDirectory()))
        install = ["meson", "install", "--no-rebuild", "--skip-subprojects", "--destdir", stage]
        self.finish(self.start(*install, cwd=BUILD))
        (description,) = stage.rglob("convene.pc")
        (launcher,) = stage.rglob("convene-run")
        prefix = f"--define-variable=prefix={launcher.parents[1]}"
        query = ["pkg-config", prefix, "--cflags", "--libs", "convene"]
        flags, _ = self.finish(self.start(*query, PKG_CONFIG_PATH=description.parent))
        self.assertNotIn(str(ROOT), flags)

        compiler = shlex.split(os.environ["BUILD_COMPILER"])
        source = ROOT / "examples/hello.cpp"
        self.finish(self.start(*compiler, source, *shlex.split(flags), "-o", stage / "hello"))
        output, _ = self.finish(self.start(launcher, "-n", 4, stage / "hello"))
        expected = [f"rank {r} of 4: the average is 1.5" for r in range(4)]
        self.assertEqual(sorted(output.splitlines()), expected)


class LayerCheckTest(ProcessTest):
    def test_it_finds_each_kind_of_wrong_include(self):
        for name, line, complaint in (
            ("lib/mesh/a.cpp", '#include "link/b.hpp"', None),
            ("lib/link/a.cpp", '#include "mesh/b.hpp"', "mesh is not below link"),
            ("lib/link/a.cpp", '#include "rendezvous/b.hpp"', "rendezvous is not below link"),
            ("lib/link/a.cpp", '#include "link/../mesh/b.hpp"', "in no layer"),
            ("lib/cpu/a.cpp", "#include <convene/config.hpp>", "comm is not below cpu"),
            ("lib/mesh/a.cpp", "#include <asio/post.hpp>", "mesh does no I/O"),
            ("lib/new/a.cpp", "", "in no layer"),
            ("include/convene/config.hpp", '#include "core/log.hpp"', "a private one"),
        ):
            root = Path(self.enterContext(tempfile.TemporaryDirectory()))
            (root / name).parent.mkdir(parents=True)
            (root / name).write_text(line)
            check = self.start(ROOT / "tools/check_layers.py", root)
            self.assertIn(complaint or "point down", self.finish(check, 1 if complaint else 0)[0])
