"""The short examples, and that no example is left out."""

import re
import signal

from support.processes import BUILD, LINKS, ROOT, RUN, ProcessTest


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

    def test_paged_caches_are_handed_over_and_cancelled_requests_free_their_blocks(self):
        for link in LINKS:
            job = self.start(RUN, "-n", 2, BUILD / "examples/paged_cache", **link)
            self.assertEqual(
                sorted(self.finish(job)[0].splitlines()),
                [
                    "decode: 256 of 256 blocks are free",
                    "prefill: 256 of 256 blocks are free",
                    "request 1: 40 blocks, handed over",
                    "request 2: 25 blocks, cancelled",
                    "request 3: 60 blocks, handed over",
                    "request 4: 10 blocks, cancelled",
                    "request 5: 33 blocks, handed over",
                ],
            )

    def test_replicas_are_killed_replaced_and_added_and_all_get_the_current_weights(self):
        for link in LINKS:
            output = self.finish(self.start(BUILD / "examples/replicas", **link))[0]
            self.assertRegex(output, "gave up on replica unlucky: .*rank 1 was lost")
            first = dict(re.findall(r"replica (\w+): joined at version (\d+)", output))
            self.assertLess(int(first["unlucky"]) + 8, int(first["replacement"]))
            self.assertLess(int(first["replacement"]) + 8, int(first["slow"]))
            last = dict(re.findall(r"replica (\w+): served .* with version (\d+)", output))
            self.assertEqual(set(last), {"steady", "replacement", "slow"})
            self.assertEqual(len(set(last.values())), 1, output)

    def test_a_replica_outlives_its_trainer_and_joins_the_next(self):
        program = BUILD / "examples/replicas"
        replica = self.start(program, "replica", "early", MASTER_PORT=self.port)
        for ending, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 0)):
            trainer = self.start(program, "trainer", MASTER_PORT=self.port)
            self.assertIn("replica early: joined at version", replica.stdout.readline())
            trainer.send_signal(ending)
            self.finish(trainer, status)
        self.assertIn("replica early: served", self.finish(replica)[0])

    def test_the_mlp_matches_one_process_and_a_bad_batch_fails_alone(self):
        command = (RUN, "-n", 4, BUILD / "examples/mlp")
        for link in LINKS:
            output, _ = self.finish(self.start(*command, **link))
            self.assertIn("all_reduce sum of %1, among ranks 0, 1", output)
            self.assertEqual(re.findall(r"batch (\d): \d+ \+ \d+ rows", output), list("01245"))
            self.assertRegex(output, r'batch 3 failed: .*"mlp1a".* cannot multiply \[4, 15\]')
            self.assertLess(float(re.search(r"from one process is (.*)", output)[1]), 1e-4)

        picture, _ = self.finish(self.start(*command, "--graphviz"))
        self.assertRegex(picture, r"(?s)\Adigraph \{.*mlp2b.*\}\n\Z")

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

    def test_hello_averages_the_ranks(self):
        output, _ = self.finish(self.start(RUN, "-n", 4, BUILD / "examples/hello"))
        expected = [f"rank {r} of 4: the average is 1.5" for r in range(4)]
        self.assertEqual(sorted(output.splitlines()), expected)

    def test_buckets_give_the_same_gradient_and_report_the_difference_in_time(self):
        output, _ = self.finish(self.start(RUN, "-n", 2, BUILD / "examples/buckets"))
        before, after, saved = map(float, re.findall(r": (-?[\d.]+) ms", output))
        self.assertAlmostEqual(saved, before - after, delta=0.016)
        self.assertIn("The gradients match.", output)

    def test_the_poll_loops_stop_together_when_the_quota_is_spent(self):
        output, _ = self.finish(self.start(RUN, "-n", 3, BUILD / "examples/poll_loop"))
        rows = re.findall(r"rank (\d) served (\d+); .* total of (\d+), for a quota of 300", output)
        ranks, served, totals = ([int(n) for n in column] for column in zip(*rows, strict=True))
        self.assertEqual(sorted(ranks), [0, 1, 2])
        self.assertEqual(len(set(totals)), 1)
        self.assertIn(totals[0], range(300, sum(served) + 1))

    def test_every_example_is_run_by_a_test_and_listed(self):
        folder = ROOT / "examples"
        programs = {
            source.relative_to(folder).parts[0].removesuffix(".cpp")
            for source in folder.rglob("*.cpp")
            if re.search(r"^int main\(", source.read_text("utf-8"), re.MULTILINE)
        }
        scripts = [
            *(ROOT / "tests/examples").glob("test_*.py"),
            ROOT / "tests/nccl/test_processes.py",
        ]
        tests = "".join(script.read_text("utf-8") for script in scripts)
        # The nccl suite links a copy of its own, whose kernels run on the CPU.
        run = re.findall(r'BUILD / "(?:examples|tests/nccl)/(\w+)', tests)
        self.assertIn("hello", programs)
        self.assertEqual(programs.difference(run), set())
        page = (ROOT / "docs/examples.md").read_text("utf-8")
        self.assertEqual(
            programs.difference(re.findall(r"^\| \[`(\w+)", page, re.MULTILINE)), set()
        )
