"""What ranks make of their variables, and of their launchers'."""

from support.processes import ACTOR, ProcessTest


class EnvironmentTest(ProcessTest):
    def test_with_no_launcher_it_is_one_rank(self):
        self.all_succeed([self.start(ACTOR)])
        self.all_succeed([self.start(ACTOR, RANK="", WORLD_SIZE=" ", CONVENE_LINK="")])
        self.all_succeed([self.start(ACTOR, SLURM_PROCID=0, SLURM_NTASKS=4)])

    def test_other_launchers_variables_work_and_the_innermost_wins(self):
        outer = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 9, "MASTER_PORT": self.port}
        self.all_succeed(
            [
                self.start(ACTOR, **outer, OMPI_COMM_WORLD_RANK=0, OMPI_COMM_WORLD_SIZE=3),
                self.start(ACTOR, **outer, PMI_RANK=1, PMI_SIZE=3),
                self.start(ACTOR, SLURM_PROCID=2, SLURM_STEP_NUM_TASKS=3, MASTER_PORT=self.port),
            ]
        )

    def test_blanks_and_case_are_ignored(self):
        settings = {"CONVENE_LINK": " TCP\t", "CONVENE_IO": "Epoll\r\n", "CONVENE_LOG": "INFO"}
        logs = self.all_succeed([self.rank(f" {r} ", "2 ", **settings) for r in range(2)])
        self.assertIn("TCP runs on epoll", logs[0])

    def test_a_bad_value_names_its_variable(self):
        for variables, message in (
            ({"RANK": "one"}, 'RANK is "one", but must be a whole number from 0 to 1'),
            ({"RANK": 2}, 'RANK is "2", but must be a whole number from 0 to 1'),
            ({"RANK": ""}, "WORLD_SIZE is set, but RANK is not"),
            ({"WORLD_SIZE": ""}, "RANK is set, but WORLD_SIZE is not"),
            ({"WORLD_SIZE": 0}, 'WORLD_SIZE is "0", but .* from 1 to 1024'),
            ({"MASTER_PORT": "80x"}, 'MASTER_PORT is "80x"'),
            ({"MASTER_PORT": ""}, "2 ranks need a place to meet: set MASTER_ADDR"),
            ({"CONVENE_LINK": "{udp}"}, 'CONVENE_LINK is "{udp}", but .*: auto, shm, tcp'),
            ({"CONVENE_IO": "poll"}, "CONVENE_IO is"),
            ({"CONVENE_SINGLE_COPY": "maybe"}, "CONVENE_SINGLE_COPY is"),
            ({"CONVENE_ALGORITHM": "ring"}, "CONVENE_ALGORITHM is"),
            ({"CONVENE_LOG": "loud"}, "CONVENE_LOG is"),
            ({"CONVENE_ATTEMPT": "-1"}, 'CONVENE_ATTEMPT is "-1"'),
            ({"CONVENE_TIMEOUT": "soon"}, 'CONVENE_TIMEOUT is "soon", but must be a duration'),
            ({"CONVENE_LIVENESS": "0s"}, "CONVENE_LIVENESS is 0, but must be positive"),
            ({"CONVENE_SPIN": "50"}, 'CONVENE_SPIN is "50", but needs a unit'),
            ({"MASTER_ADDR": "node0:29500"}, 'MASTER_ADDR.* "node0:29500".* port in MASTER_PORT'),
            ({"MASTER_ADDR": "tcp://node0"}, "MASTER_ADDR.* it is a URL"),
            ({"MASTER_ADDR": '"node0"'}, "MASTER_ADDR.* leave out the quotes"),
            ({"MASTER_ADDR": "node[0-3]"}, "MASTER_ADDR.* give one host"),
        ):
            self.all_fail([self.rank(0, 2, **variables)], message)

    def test_too_many_ranks_exceed_a_limit(self):
        for size in (1025, 10**30):
            message = f'WORLD_SIZE is "{size}", but .* from 1 to 1024'
            self.all_fail([self.rank(0, size)], message, "a limit was exceeded")

    def test_world_size_goes_with_any_launchers_rank(self):
        for name in ("SLURM_PROCID", "PMIX_RANK", "PALS_RANKID", "OMPI_COMM_WORLD_RANK"):
            common = {"WORLD_SIZE": 2, "MASTER_PORT": self.port}
            self.all_succeed([self.start(ACTOR, **common, **{name: r}) for r in range(2)])

    def test_a_process_that_is_one_of_several_never_takes_itself_for_the_only_one(self):
        alone = {"RANK": 0, "WORLD_SIZE": 1}
        open_mpi = {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 3}
        for variables, message in (
            (alone | open_mpi, "WORLD_SIZE is 1, but OMPI_COMM_WORLD_SIZE is 3"),
            (alone | {"PMI_RANK": 1, "PMI_SIZE": 2}, "WORLD_SIZE is 1, but PMI_SIZE is 2"),
            (alone | {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 2}, "SLURM_STEP_NUM_TASKS is 2"),
            ({"WORLD_SIZE": 2} | open_mpi, "WORLD_SIZE is 2, but OMPI_COMM_WORLD_SIZE is 3"),
            ({"PMIX_RANK": 0, "PMIX_NAMESPACE": "prterun-a@1"}, "PMIX_RANK is set.* WORLD_SIZE"),
            ({"SLURM_PROCID": 1}, "SLURM_PROCID is set.* WORLD_SIZE"),
            (alone | {"PMIX_RANK": 0}, "WORLD_SIZE is 1, but PMIX_RANK is 0"),
            (alone | {"PMI_PORT": "node0:1", "PMI_ID": 2}, "PMI_ID is set"),
            ({"PMI_RANK": 0, "PMI_SIZE": 1, "PMIX_RANK": 0}, "PMI_SIZE is 1, but PMIX_RANK is 0"),
            ({"LOCAL_RANK": 1}, "LOCAL_RANK is set, but RANK and WORLD_SIZE are not"),
        ):
            self.all_fail([self.start(ACTOR, **variables)], message)

    def test_torchrun_may_start_one_rank_inside_another_launchers_job(self):
        outer = {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}
        self.all_succeed([self.rank(0, 1, TORCHELASTIC_RUN_ID="mine", **outer)])

    def test_a_job_of_one_is_one(self):
        for variables in (
            {"WORLD_SIZE": 1, "PMIX_RANK": 0},
            {"RANK": 0, "WORLD_SIZE": 1, "SLURM_PROCID": 0},
            {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 1, "PMIX_RANK": 0},
        ):
            self.all_succeed([self.start(ACTOR, **variables)])

    def test_slurms_plug_ins_may_repeat_its_rank(self):
        common = {"SLURM_STEP_NUM_TASKS": 2, "MASTER_PORT": self.port}
        for name in ("PALS_RANKID", "ALPS_APP_PE"):
            self.all_succeed(
                [self.start(ACTOR, **common, **{name: r, "SLURM_PROCID": r}) for r in range(2)]
            )

    def test_durations_have_variables(self):
        self.all_fail([self.rank(0, 2, CONVENE_CONNECT_TIMEOUT="150 ms")], "after 150 ms")
        settings = {"CONVENE_TIMEOUT": "2s", "CONVENE_LIVENESS": "forever", "CONVENE_SPIN": "off"}
        waiting = self.rank(0, 2, "--then", "barrier", **settings)
        self.rank(1, 2, "--then", "pause", CONVENE_SPIN="20us")
        self.all_fail([waiting], "barrier: rank 0 timed out after 2 s")

    def test_warn_is_a_level(self):
        self.all_succeed([self.start(ACTOR, CONVENE_LOG="WARN")])
