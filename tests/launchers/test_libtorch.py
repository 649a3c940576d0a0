"""convene and libtorch in one process, each running its own Gloo."""

import itertools

from package.installation import CXX, InstallationTest, run
from support.processes import ROOT
from support.pytorch import PYTHON, require_torch

# It runs both libraries' all-reduces, having loaded either first.
BOTH = """
import ctypes, os, sys
library, first = sys.argv[1:]
if first == "convene":
    ctypes.CDLL(library, os.RTLD_GLOBAL)
import torch, torch.distributed as dist
ctypes.CDLL(torch.__path__[0] + "/lib/libtorch_cpu.so", os.RTLD_GLOBAL)
dist.init_process_group("gloo")
data = torch.ones(1 << 20)
dist.all_reduce(data)
assert ctypes.CDLL(library, os.RTLD_GLOBAL).main() == 0
dist.all_reduce(data)
assert bool((data == 4).all())
dist.destroy_process_group()
"""


class LibtorchTest(InstallationTest):
    @classmethod
    def setUpClass(cls):
        cls.libtorch = (require_torch() / "lib/libtorch_cpu.so").resolve()
        super().setUpClass()
        cls.hello = cls.folder / "hello.o"
        run(*CXX, "-c", "-fPIC", ROOT / "examples/hello.cpp", *cls.cflags, "-o", cls.hello)

    def says_hello(self, *command):
        settings = {"CONVENE_LINK": "tcp", "CONVENE_ALGORITHM": "gloo", "GLOO_SOCKET_IFNAME": "lo"}
        output = run(self.installed.launcher, "-n", 2, *command, **settings)
        expected = [f"rank {r} of 2: the average is 0.5" for r in range(2)]
        self.assertEqual(sorted(output.splitlines()), expected)

    def test_a_program_is_linked_to_both_in_either_order(self):
        torch = [self.libtorch, f"-Wl,-rpath,{self.libtorch.parent}", "-Wl,--allow-shlib-undefined"]
        for package, torch_first in itertools.product(("convene", "convene-static"), (False, True)):
            with self.subTest(package=package, torch_first=torch_first):
                ours, program = self.installed.flags("--libs", package), self.folder / "hello"
                libraries = torch + ours if torch_first else ours + torch
                run(*CXX, self.hello, "-Wl,--no-as-needed", *libraries, "-o", program)
                self.assertIn("libtorch_cpu", run("readelf", "--dynamic", program))
                self.says_hello(program)

    def test_pytorchs_own_gloo_keeps_working(self):
        library = self.folder / "libhello.so"
        # PyTorch may have brought a newer C++ runtime, which must then be the one that is loaded.
        flags = [*self.installed.flags("--libs", "convene"), f"-Wl,-rpath,{self.libtorch.parent}"]
        run(*CXX, "-shared", self.hello, *flags, "-o", library)
        for first in ("convene", "torch"):
            with self.subTest(first=first):
                self.says_hello(PYTHON, "-c", BOTH, library, first)
