"""The PyTorch that the tests use."""

import os
import subprocess
import unittest
from pathlib import Path

PYTHON = os.environ.get("TORCH_PYTHON", "python3")


def require_torch():
    """Returns the package's folder, or skips."""
    question = "import importlib.util as u; print(u.find_spec('torch').origin)"
    answer = subprocess.run([PYTHON, "-c", question], capture_output=True, text=True, check=False)
    if answer.returncode != 0:
        raise unittest.SkipTest(f"{PYTHON} has no PyTorch")
    return Path(answer.stdout.strip()).parent
