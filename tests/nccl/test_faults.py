"""The stand-in catches bugs: the suite fails on copies of the backend that each have one fault."""

from support.processes import BUILD, ProcessTest
from support.stand_in import ON_STAND_IN


class FaultTest(ProcessTest):
    def catches(self, fault, scenario, status, complaint):
        program = BUILD / "tests/nccl" / fault
        _, errors = self.finish(self.start(program, "--local", 1, scenario, **ON_STAND_IN), status)
        self.assertRegex(errors, complaint)

    def test_an_event_recorded_before_the_launch(self):
        self.catches("early_event", "a_slow_launch_is_waited_for", 70, "before the launch")

    def test_a_missing_wait_on_the_producer(self):
        scenario = "input_follows_the_stream_as_it_stood"
        self.catches("no_producer_wait", scenario, 1, "after the producer")

    def test_a_blocking_call_on_the_loop(self):
        scenario = "every_count_and_placement"
        self.catches("blocking_on_loop", scenario, 70, "cudaStreamSynchronize.* on the loop")

    def test_a_success_after_an_abort(self):
        scenario = "an_abort_gives_no_rank_a_success"
        self.catches("success_after_abort", scenario, 1, 'after an abort, but got ""')
