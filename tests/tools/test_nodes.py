"""convene-run on several nodes."""

import signal

from support.hosts import TwoHosts
from support.processes import ACTOR, RUN, ProcessTest

SECRET = {"CONVENE_SECRET": "the nodes' own"}
WAIT = ("bash", "-c", "echo started; exec sleep 600")


class NodeTest(ProcessTest):
    def node(self, node, nodes, ranks, *rest, **variables):
        place = ("--nodes", nodes, "--node-rank", node, "--host", "127.0.0.1", "--port", self.port)
        return self.start(RUN, "-n", ranks, *place, *rest, **{**SECRET, **variables})

    def test_nodes_start_in_any_order_with_their_own_numbers_of_ranks(self):
        nodes = {node: self.node(node, 3, node + 1, ACTOR) for node in (2, 0, 1)}
        for node, process in nodes.items():
            self.assertEqual(self.finish(process)[0], "ok 21\n" * (node + 1))

    def test_each_rank_is_told_its_place_and_nothing_of_an_outer_launcher(self):
        script = (
            "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE"
            " $TORCHELASTIC_USE_AGENT_STORE"
        )
        outer = {"RANK": 7, "WORLD_SIZE": 8, "TORCHELASTIC_USE_AGENT_STORE": True}
        nodes = [self.node(k, 2, k + 1, "bash", "-c", script, **outer) for k in range(2)]
        lines = [sorted(self.finish(node)[0].splitlines()) for node in nodes]
        self.assertEqual(lines, [["0/3 0/1 0/2"], ["1/3 0/2 1/2", "2/3 1/2 1/2"]])

    def test_torchruns_spellings_and_variables_work(self):
        common = (RUN, "--nproc_per_node=2", "--nnodes", "02")
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port}
        options = ("--master_addr=127.0.0.1", "--master-port", self.port)
        nodes = [
            self.start(*common, "--node_rank=0", ACTOR, **address, **SECRET),
            self.start(*common, "--node-rank", "001", *options, ACTOR, **SECRET),
        ]
        for node in nodes:
            self.assertEqual(self.finish(node)[0], "ok 10\n" * 2)

    def test_a_failure_ends_every_node_with_its_status(self):
        failing = self.node(1, 3, 1, "bash", "-c", "read; exit 7")
        others = [self.node(node, 3, 1, *WAIT) for node in (0, 2)]
        self.all_say(others, "started")
        self.finish(failing, 7, "\n")
        for node in others:
            self.assertIn("node 1 failed with status 7", self.finish(node, 7)[1])

    def test_a_node_that_is_done_still_hears_of_a_failure(self):
        done = self.node(0, 2, 1, "echo", "done")
        failing = self.node(1, 2, 1, "bash", "-c", "read; exit 7")
        self.all_say([done], "done")
        self.finish(failing, 7, "\n")
        self.finish(done, 7)

    def test_a_killed_node_ends_the_others(self):
        nodes = [self.node(node, 2, 1, *WAIT) for node in range(2)]
        self.all_say(nodes, "started")
        nodes[0].kill()
        _, errors = nodes[1].communicate(timeout=60)
        self.assertNotEqual(nodes[1].returncode, 0)
        self.assertIn("node 0", errors)

    def test_a_node_that_waits_says_so_and_can_be_interrupted(self):
        node = self.node(1, 2, 1, "echo", "ran")
        self.assertIn("node 1 of 2 is waiting for the others", node.stderr.readline())
        node.terminate()
        self.assertEqual(self.finish(node, 128 + signal.SIGTERM)[0], "")

    def test_nodes_that_cannot_meet_run_nothing(self):
        def refused(process, pattern):
            output, errors = self.finish(process, 125)
            self.assertEqual(output, "")
            self.assertRegex(errors, f"the nodes cannot meet: .*{pattern}")

        refused(self.node(0, 3, 1, "--join-timeout", 0.2, "echo"), "nodes 1, 2 never came")
        for node in [self.node(k, 2, 600, "echo") for k in range(2)]:
            refused(node, "their -n add up to 1200")
        for node in [self.node(k, 2 + k, 1, "echo") for k in range(2)]:
            refused(node, "group size")
        self.node(0, 2, 1, "echo")
        refused(self.node(1, 2, 1, "echo", CONVENE_SECRET="another"), "secret")

    def test_nodes_of_different_jobs_do_not_meet(self):
        def start(node, job, *rest):
            outer = {"SLURM_PROCID": node, "SLURM_STEP_NUM_TASKS": 2, "SLURM_JOB_ID": job}
            return self.node(node, 2, 1, *rest, **outer)

        first = start(0, 111, ACTOR)
        self.assertIn(
            "never came", self.finish(start(1, 222, "--join-timeout", "1s", ACTOR), 125)[1]
        )
        for node in (start(1, 111, ACTOR), first):
            self.assertEqual(self.finish(node)[0], "ok 3\n")

    def test_what_is_missing_is_named(self):
        for options, variables, complaint in (
            ("--nodes 2 --node-rank 2", SECRET, "--node-rank is 2"),
            ("--nodes 2 --host 127.0.0.1", SECRET, "each needs its --node-rank"),
            ("--nodes 2 --node-rank 0", SECRET, "several nodes need --host"),
            ("--nodes 2 --node-rank 0 --host 127.0.0.1 --port 0", SECRET, "the same --port"),
            ("--nodes 2 --node-rank 0 --host 127.0.0.1", {}, "the same CONVENE_SECRET"),
        ):
            process = self.start(RUN, "-n", 1, *options.split(), "true", **variables)
            self.assertIn(complaint, self.finish(process, 2)[1])


class NodesOnHostsTest(TwoHosts):
    def test_ranks_share_memory_within_a_node_and_use_tcp_between_them(self):
        options = ("-n", 2, "--nodes", 2, "--host", "10.77.1.1", "--node-rank")
        nodes = [
            self.start(*self.enter(k), RUN, *options, k, ACTOR, CONVENE_LOG="info", **SECRET)
            for k in range(2)
        ]
        for node in nodes:
            output, log = self.finish(node)
            self.assertEqual(output, "ok 10\n" * 2)
            self.assertEqual((log.count("by shared memory"), log.count("by TCP")), (2, 4), log)

    def test_node_0_may_call_itself_localhost(self):
        options = ("-n", 2, "--nodes", 2, "--node-rank")
        nodes = [
            self.start(*self.enter(k), RUN, *options, k, "--host", host, ACTOR, **SECRET)
            for k, host in enumerate(("localhost", "10.77.1.1"))
        ]
        for node in nodes:
            self.assertEqual(self.finish(node)[0], "ok 10\n" * 2)
