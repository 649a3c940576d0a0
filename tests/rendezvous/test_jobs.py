"""Meeting without an address, where a launcher's variables name the job."""

import os

from support.processes import ACTOR, ProcessTest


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

    def test_ranks_that_are_alone_in_their_jobs_never_meet(self):
        ranks = [self.slurm(r, 2, "--timeout", 300, step=r) for r in range(2)]
        for rank, absent in zip(ranks, (1, 0), strict=True):
            self.all_fail([rank], f"rank {absent} never came")

    def test_a_script_may_copy_the_launchers_variables(self):
        self.all_succeed([self.slurm(r, 2, RANK=r, WORLD_SIZE=2) for r in range(2)])

    def test_a_secret_still_counts(self):
        host = self.slurm(0, 2, CONVENE_SECRET="ours")
        self.all_fail([self.slurm(1, 2, CONVENE_SECRET="theirs")], "secret")
        self.all_succeed([host, self.slurm(1, 2, CONVENE_SECRET="ours")])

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
