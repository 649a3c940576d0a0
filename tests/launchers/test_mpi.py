"""Unchanged programs under Open MPI's mpirun and MPICH's mpiexec."""

import os
import shutil
import tempfile

from support.processes import ACTOR, TIMEOUT, ProcessTest


def ended(job):
    """Waits for the launcher with its input open, which `communicate` would close at once.

    MPICH's mpiexec dies of SIGPIPE if its input ends just after its ranks have.
    """
    job.wait(timeout=TIMEOUT)
    return job


class MpiLauncher:
    """What holds for both."""

    def setUp(self):
        super().setUp()
        if not shutil.which(self.launcher[0]):
            self.skipTest(f"{self.launcher[0]} is not installed")

    def launch(self, ranks, *words):
        # Open MPI's jobs share a folder in TMPDIR. One that ends may remove it as another starts.
        scratch = self.enterContext(tempfile.TemporaryDirectory())
        return self.start(*self.launcher, "-n", ranks, *words, TMPDIR=scratch)

    def test_jobs_on_one_host_need_no_address_and_do_not_mix(self):
        jobs = {ranks: self.launch(ranks, ACTOR) for ranks in (2, 3, 4)}
        for ranks, job in jobs.items():
            output, _ = self.finish(ended(job))
            self.assertEqual(output, f"ok {ranks * (ranks + 1) // 2}\n" * ranks)

    def test_a_script_may_stand_between(self):
        job = self.launch(2, "bash", "-c", f"{ACTOR}; true")
        self.assertEqual(self.finish(ended(job))[0], "ok 3\n" * 2)

    def test_a_leftover_size_of_one_is_refused(self):
        job = self.start(*self.launcher, "-n", 2, ACTOR, RANK=0, WORLD_SIZE=1)
        output, _ = ended(job).communicate()
        self.assertIn("WORLD_SIZE is 1, but", output)
        self.assertNotIn("ok 1", output)

    def test_an_address_is_passed_as_the_error_advises(self):
        address = [*self.export("MASTER_ADDR", "::1"), *self.export("MASTER_PORT", self.port)]
        settings = [*self.export("CONVENE_LINK", "tcp"), *self.export("CONVENE_LOG", "info")]
        output, log = self.finish(ended(self.launch(2, *address, *settings, ACTOR)))
        self.assertEqual(output, "ok 3\n" * 2)
        self.assertIn("::1", log)


class OpenMpiTest(MpiLauncher, ProcessTest):
    launcher = ("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none")

    def export(self, name, value):
        return "-x", f"{name}={value}"


class MpichTest(MpiLauncher, ProcessTest):
    launcher = (os.environ.get("MPICH_LAUNCHER", "mpiexec.mpich"),)

    def export(self, name, value):
        return "-genv", name, value

    def test_a_mode_that_does_not_tell_the_size_is_refused(self):
        job = self.start(*self.launcher, "-pmi-port", "-n", 2, ACTOR)
        output, errors = ended(job).communicate()
        self.assertNotEqual(job.returncode, 0)
        self.assertIn("PMI_ID is set, but PMI_SIZE is not", output + errors)
