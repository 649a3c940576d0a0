"""The stand-in catches bugs: the suite fails on a copy of the library with one fault turned on."""

from support.processes import BUILD, RUN, ProcessTest
from support.stand_in import ON_STAND_IN

FAULTY = BUILD / "tests/nccl/faulty_contract"
FAILED, VIOLATION = 1, 70


class FaultTest(ProcessTest):
    def catches(self, fault, scenario, status, complaint, ranks=1):
        command = [FAULTY, "--local", 1] if ranks == 1 else [RUN, "-n", ranks, FAULTY]
        self.finish(self.start(*command, scenario, FAULT="none", **ON_STAND_IN))
        faulty = self.start(*command, "--timeout", 5, scenario, FAULT=fault, **ON_STAND_IN)
        self.assertRegex(self.finish(faulty, status)[1], complaint)


class OperationTest(FaultTest):
    def test_an_event_recorded_before_the_launch(self):
        self.catches("early_event", "a_slow_launch_is_waited_for", VIOLATION, "before the launch")

    def test_a_missing_wait_on_the_producer(self):
        scenario = "input_follows_the_stream_as_it_stood"
        self.catches("no_producer_wait", scenario, FAILED, "after the producer")

    def test_a_blocking_call_on_the_loop(self):
        scenario = "every_count_and_placement"
        self.catches("blocking_on_loop", scenario, VIOLATION, "cudaStreamSynchronize.* on the loop")

    def test_a_success_after_an_abort(self):
        scenario = "an_abort_gives_no_rank_a_success"
        self.catches("success_after_abort", scenario, FAILED, 'after an abort, but got ""')

    def test_a_destroy_out_of_order(self):
        scenario = "a_destroy_takes_a_place_in_the_order"
        self.catches("destroy_beside_kernel", scenario, FAILED, "beside a kernel")
        self.catches("launch_beside_destroy", scenario, FAILED, "beside a destroy")


class TurnTest(FaultTest):
    def test_a_queue_that_is_not_warmed_up(self):
        self.catches("no_warm_up", "every_call_of_a_turn", VIOLATION, "has to connect", ranks=2)

    def test_a_turn_that_begins_too_soon(self):
        scenario = "a_turn_waits_for_the_kernels_ahead_of_it"
        self.catches("early_turn", scenario, FAILED, "behind a kernel")

    def test_a_launch_during_a_turn(self):
        scenario = "nothing_else_is_launched_until_a_turn_has_run"
        self.catches("launch_during_turn", scenario, FAILED, "during a turn")

    def test_a_finish_that_does_not_wait_for_the_stream(self):
        scenario = "a_turn_runs_in_the_order_of_its_stream"
        self.catches("turn_without_event", scenario, FAILED, "while a rank's stream is stalled")

    def test_a_success_over_a_failed_launch(self):
        scenario = "a_failed_launch_is_reported_by_finish"
        self.catches("failed_turn_succeeds", scenario, FAILED, 'after an abort, but got ""')

    def test_a_success_over_a_mismatch(self):
        scenario = "a_mismatch_names_the_first_call_that_differs"
        self.catches("no_comparison", scenario, FAILED, "errc::mismatch", ranks=2)

    def test_a_graph_that_is_left_out_of_the_comparison(self):
        scenario = "a_graph_replays_its_calls"
        self.catches("unlogged_graph", scenario, FAILED, "errc::mismatch", ranks=2)
