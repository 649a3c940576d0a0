"""Unchanged programs under torchrun, and PyTorch's own client at our store."""

from pathlib import Path

from support.processes import ACTOR, ProcessTest
from support.pytorch import PYTHON, require_torch

TORCHRUN = (PYTHON, "-m", "torch.distributed.run", "--no-python", "--monitor-interval=0.1")


def setUpModule():
    require_torch()


class TorchrunTest(ProcessTest):
    def static(self):
        return "--master-addr=127.0.0.1", f"--master-port={self.port}"

    def test_a_restarted_job_meets_again(self):
        # Each rank of the first attempt has met the others, so the store keeps their addresses.
        script = f"n=$TORCHELASTIC_RESTART_COUNT; {ACTOR} | sed s/^/$n:/; exit $((n == 0))"
        standalone = ("--standalone", "--local-addr=127.0.0.1")
        for options, variables in (
            (self.static(), {}),
            (standalone, {}),
            (standalone, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}),
        ):
            with self.subTest(options=options, variables=variables):
                command = (*options, "--nproc-per-node=3", "--max-restarts=1", "bash", "-c", script)
                lines = self.finish(self.start(*TORCHRUN, *command, **variables))[0].splitlines()
                self.assertIn("0:ok 6", lines)
                self.assertEqual([line for line in lines if line[0] == "1"], ["1:ok 6"] * 3)

    def test_two_agents_form_one_group(self):
        options = (*self.static(), "--nnodes=2", "--nproc-per-node=2")
        agents = [self.start(*TORCHRUN, *options, f"--node-rank={k}", ACTOR) for k in range(2)]
        for agent in agents:
            self.assertEqual(self.finish(agent)[0], "ok 10\n" * 2)


class ClientTest(ProcessTest):
    def test_pytorchs_client_uses_our_store(self):
        host = self.rank(0, 2, "--timeout", 300000)
        self.connect()
        self.finish(self.start(PYTHON, Path(__file__).with_name("torch_client.py"), self.port))
        self.all_succeed([host, self.rank(1, 2)])
