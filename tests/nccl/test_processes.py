"""Whole processes that ask for a GPU: what they are told when something is missing, and deaths."""

import os
import signal
import unittest
from pathlib import Path

from support.processes import BUILD, CONTRACT, LINKS, RUN, ProcessTest
from support.stand_in import FOLDER, ON_STAND_IN

ANY_SCENARIO = "a_float_average_is_close"


class GpuTest(ProcessTest):
    def ranks(self, scenario, variables):
        place = {"WORLD_SIZE": len(variables), "MASTER_PORT": self.port}
        return [
            self.start(CONTRACT, scenario, RANK=r, **place, **{**ON_STAND_IN, **own})
            for r, own in enumerate(variables)
        ]


class ConnectTest(GpuTest):
    def all_report(self, pattern, *variables):
        for rank in self.ranks(ANY_SCENARIO, variables):
            self.assertRegex(self.finish(rank, 1)[1], "connect: .*" + pattern)

    def test_every_rank_reports_what_one_lacks(self):
        for lack, pattern in [
            ({"STAND_IN_DRIVER_ERROR": 35}, "cannot use cuda:0: the NVIDIA driver is missing"),
            ({"STAND_IN_DRIVER_ERROR": 34}, "libcuda.so.1 is only a stub"),
            ({"STAND_IN_DRIVER_ERROR": 100}, "cannot use cuda:0: CUDA says: "),
            ({"STAND_IN_CUDART_VERSION": 12040}, "has version 12.4, but 12.5 or later is needed"),
            ({"STAND_IN_NCCL_VERSION": 22605}, "has version 2.26, but 2.27 or later is needed"),
            ({"CONVENE_NCCL": " /no/nccl.so "}, r"cannot load NCCL \(/no/nccl.so: .*CONVENE_NCCL"),
            ({"CONVENE_CUDART": "/no/such.so"}, "cannot load the CUDA runtime .*CONVENE_CUDART"),
            ({"CONVENE_NCCL": "libm.so.6"}, "should be NCCL, but has no ncclGetVersion"),
        ]:
            with self.subTest(lack):
                self.all_report("on rank 1, .*" + pattern, {}, lack)

    @unittest.skipUnless(os.environ["REAL_CUDART"], "CUDA is not installed")
    @unittest.skipIf(Path("/proc/driver/nvidia").exists(), "this host has a driver")
    def test_the_real_runtime_without_a_driver(self):
        real = {
            "CONVENE_CUDART": os.environ["REAL_CUDART"],
            "CONVENE_NCCL": os.environ["REAL_NCCL"],
        }
        self.all_report("the NVIDIA driver is missing", real)

    def test_a_rank_without_a_gpu_hears_what_one_with_a_gpu_lacks(self):
        place = {"WORLD_SIZE": 2, "MASTER_PORT": self.port}
        lacking = {**ON_STAND_IN, "CONVENE_NCCL": "/no/nccl.so"}
        with_gpu = self.start(CONTRACT, ANY_SCENARIO, RANK=0, **place, **lacking)
        self.all_fail([self.rank(1, 2)], "on rank 0, cannot load NCCL")
        self.finish(with_gpu, 1)

    def test_two_ranks_on_one_gpu_need_host_ids(self):
        shared = {"STAND_IN_DEVICES": 1}
        self.all_report("ncclCommInitRankConfig: invalid usage", shared, shared)
        for rank in self.ranks(ANY_SCENARIO, [{**shared, "NCCL_HOSTID": r} for r in range(2)]):
            self.finish(rank)

    def test_the_libraries_are_found_by_their_sonames(self):
        found = {"CONVENE_CUDART": "", "CONVENE_NCCL": "", "LD_LIBRARY_PATH": FOLDER}
        for rank in self.ranks(ANY_SCENARIO, [found, found]):
            self.finish(rank)


class DeathTest(GpuTest):
    def test_in_a_kernel_silently_or_not(self):
        for link, silent in zip(LINKS, (1, 0, 1), strict=True):
            with self.subTest(link=link, silent=silent):
                own = {**link, "STAND_IN_SILENT_DEATH": silent}
                *survivors, victim = self.ranks("a_rank_dies_in_a_kernel", [own] * 3)
                for rank in survivors:
                    self.assertIn("survived", self.finish(rank)[0])
                self.finish(victim, -signal.SIGKILL)

    def test_in_a_turn_silently_or_not(self):
        for silent in (0, 1):
            with self.subTest(silent=silent):
                own = {"STAND_IN_SILENT_DEATH": silent}
                *survivors, victim = self.ranks("a_rank_dies_in_a_turn", [own] * 3)
                for rank in survivors:
                    self.assertIn("survived", self.finish(rank)[0])
                self.finish(victim, -signal.SIGKILL)

    def test_between_operations(self):
        *victims, survivor = self.ranks("survivors_shrink_and_go_on", [{}] * 3)
        self.assertIn("survived", self.finish(survivor)[0])
        for rank in victims:
            self.finish(rank, -signal.SIGKILL)


class TurnTest(GpuTest):
    def test_a_revoked_queue_is_not_freed_before_its_graph(self):
        (rank,) = self.ranks("a_revoked_queue_is_not_freed_before_its_graph", [{}])
        self.finish(rank)

    def test_turns_work_if_every_communicator_is_made_non_blocking(self):
        for scenario in ("every_call_of_a_turn", "a_graph_replays_its_calls"):
            for rank in self.ranks(scenario, [{"NCCL_COMM_BLOCKING": 0}] * 2):
                self.finish(rank)


class ExampleTest(ProcessTest):
    def test_decode(self):
        run = self.start(RUN, "-n", 3, BUILD / "tests/nccl/decode", **ON_STAND_IN)
        self.assertEqual(self.finish(run)[0].count("the tokens are right"), 3)

    def test_overlap(self):
        run = self.start(RUN, "-n", 3, BUILD / "tests/nccl/overlap", **ON_STAND_IN)
        self.assertEqual(self.finish(run)[0].count("the weights are right"), 3)
