"""Connecting where a launcher's variables name the job: without an address, or at a shared one."""

import os
import signal
import socket
import time

from support.processes import ACTOR, TIMEOUT, ProcessTest, eventually
from support.protocol import FakeRank


def marker_name(port):
    """The abstract name that tells convene's store at `port` from a stranger's listener."""
    return f"\0convene-store-{port}"


def marker_socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


class JobTest(ProcessTest):
    def slurm(self, rank, size, *flags, step=0, **variables):
        own = {
            "SLURM_PROCID": rank,
            "SLURM_STEP_NUM_TASKS": size,
            "SLURM_STEP_NUM_NODES": 1,
            "SLURM_JOB_ID": self.port,
            "SLURM_STEP_ID": step,
        }
        return self.start(ACTOR, *flags, **{**own, **variables})

    def test_the_steps_of_one_job_do_not_mix(self):
        steps = [[self.slurm(r, size, step=size) for r in reversed(range(size))] for size in (2, 3)]
        for ranks in steps:
            self.all_succeed(ranks)

    def test_ranks_that_are_alone_in_their_jobs_never_form_a_group(self):
        ranks = [self.slurm(r, 2, "--timeout", 300, step=r) for r in range(2)]
        for rank, absent in zip(ranks, (1, 0), strict=True):
            self.all_fail([rank], f"rank {absent} never came")

    def test_a_script_may_copy_the_launchers_variables(self):
        self.all_succeed([self.slurm(r, 2, RANK=r, WORLD_SIZE=2) for r in range(2)])

    def test_a_secret_still_counts(self):
        rank_0 = self.slurm(0, 2, CONVENE_SECRET="ours")
        self.all_fail([self.slurm(1, 2, CONVENE_SECRET="theirs")], "secret")
        self.all_succeed([rank_0, self.slurm(1, 2, CONVENE_SECRET="ours")])

    def test_another_user_cannot_join_or_host(self):
        if os.geteuid() != 0:
            self.skipTest("changing the user needs root")
        for stranger in range(2):
            flags = [("--user", 65534) if r == stranger else () for r in range(2)]
            ranks = [self.slurm(r, 2, "--timeout", 1000, *flags[r]) for r in range(2)]
            self.all_fail(ranks, "never came|another user")

    def test_without_a_job_on_one_host_the_error_says_what_to_set(self):
        advice = "need a place to meet: set MASTER_ADDR .* and MASTER_PORT"
        spread = f"2 ranks on several hosts {advice}.*as in: "
        self.all_fail([self.slurm(0, 2, SLURM_STEP_NUM_NODES=2)], spread + "export .*scontrol")
        for names, example in (
            (("OMPI_COMM_WORLD_" + n for n in ("RANK", "SIZE", "LOCAL_SIZE")), "mpirun -x"),
            (("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"), "mpiexec -genv"),
        ):
            rank = self.start(ACTOR, **dict(zip(names, (0, 2, 1), strict=True)))
            self.all_fail([rank], spread + example)
        self.all_fail([self.start(ACTOR, RANK=0, WORLD_SIZE=2)], f"2 ranks {advice}")


class SharedPortTest(ProcessTest):
    def test_two_jobs_at_one_port_each_find_their_own_ranks(self):
        for names in (
            ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID"),
            ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"),
            ("PMIX_RANK", "WORLD_SIZE", "PMIX_NAMESPACE"),
            ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
            ("RANK", "WORLD_SIZE", "CONVENE_JOB"),
        ):

            def start(rank, job, names=names):
                own = dict(zip(names, (rank, 2, job), strict=True))
                return self.start(ACTOR, MASTER_PORT=self.port, CONVENE_SECRET="one", **own)

            with self.subTest(names):
                first, stranger = start(0, 111), start(1, 222)
                self.all_succeed([start(0, 222), stranger])
                self.assertIsNone(first.poll())
                self.all_succeed([first, start(1, 111)])

    def test_a_script_or_a_launcher_on_each_node_keeps_the_identity(self):
        for outer, identity in (
            ({"PMIX_RANK": 0}, "PMIX_NAMESPACE"),
            ({"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1, "GROUP_WORLD_SIZE": 1}, "SLURM_JOB_ID"),
        ):
            ranks = [self.rank(r, 2, "--timeout", 500, **outer, **{identity: r}) for r in range(2)]
            self.all_fail(ranks, "never came")

    def test_a_store_whose_rank_computes_is_not_taken_for_a_strangers(self):
        rank_0 = self.rank(0, 2, "--name", "holds the store")
        self.connect()
        rank_0.send_signal(signal.SIGSTOP)
        ranks = [self.rank(r, 2) for r in range(2)]
        time.sleep(5.5)
        rank_0.send_signal(signal.SIGCONT)
        self.all_succeed(ranks)

    def test_a_store_is_marked_from_the_moment_that_it_listens(self):
        for _ in range(10):
            rank_0 = self.rank(0, 2)
            deadline = time.monotonic() + TIMEOUT
            with socket.socket() as client, marker_socket() as probe:
                # A pause between the tries would hide a short gap.
                while client.connect_ex(("127.0.0.1", self.port)) != 0:
                    self.assertLess(time.monotonic(), deadline)
                self.assertEqual(probe.connect_ex(marker_name(self.port)), 0)
            rank_0.kill()
            rank_0.wait()

    def test_a_store_is_marked_once_another_rank_0_lets_go_of_the_marker(self):
        with marker_socket() as rival:
            rival.bind(marker_name(self.port))
            self.rank(0, 2)
            FakeRank(self)
        with marker_socket() as probe:
            eventually(lambda: probe.connect_ex(marker_name(self.port)) == 0)

    def test_a_job_that_waits_at_another_jobs_store_outlives_it(self):
        rank_0 = self.rank(0, 2, CONVENE_JOB="first")
        self.connect()
        second = self.rank(0, 2, CONVENE_JOB="second", CONVENE_LOG="info")
        self.assertTrue(any("rank 0 has answered" in line for line in second.stderr))
        self.all_succeed([rank_0, self.rank(1, 2, CONVENE_JOB="first")])
        self.all_succeed([second, self.rank(1, 2, CONVENE_JOB="second")])

    def test_without_identities_a_second_rank_0_fails_even_if_the_first_is_silent(self):
        self.rank(0, 2, "--name", "holds the store")
        self.connect()
        first = self.rank(0, 2)
        FakeRank(self)
        first.send_signal(signal.SIGSTOP)
        self.all_fail([self.rank(0, 2)], "both claim to be rank 0; if another job uses this")
