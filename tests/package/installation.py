"""An installation of convene, used from outside the checkout."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.processes import BUILD, ENVIRONMENT

CXX = shlex.split(os.environ["BUILD_COMPILER"])
CLANG = shutil.which("clang++-19") or shutil.which("clang++")

# Meson sets these for tests. The first would hide a missing rpath, and the second slows compilers.
USERS_ENVIRONMENT = {
    **{k: v for k, v in ENVIRONMENT.items() if k not in ("LD_LIBRARY_PATH", "MALLOC_PERTURB_")},
    "CXX": shlex.join(CXX),
    "LC_ALL": "C",
}


def run(*command, fails=False, cwd=None, **variables):
    """Returns its output, or its errors if it is meant to fail."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words,
        env={**USERS_ENVIRONMENT, **{k: str(v) for k, v in variables.items()}},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if (done.returncode != 0) != fails:
        report = f"{shlex.join(words)} returned {done.returncode}\n{done.stdout}{done.stderr}"
        raise AssertionError(report)
    return done.stderr if fails else done.stdout


def in_parallel(function, items):
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(function, items))


def introspect(build, topic):
    return json.loads((build / f"meson-info/intro-{topic}.json").read_text(encoding="utf-8"))


def options_of(build):
    return {option["name"]: option["value"] for option in introspect(build, "buildoptions")}


def search_path(*folders):
    """A PKG_CONFIG_PATH that goes on to the caller's."""
    return ":".join(map(str, [*folders, *filter(None, [os.environ.get("PKG_CONFIG_PATH")])]))


class Installation:
    def __init__(self, folder):
        (self.launcher,) = folder.rglob("convene-run")
        (self.archive,) = folder.rglob("libconvene.a")
        self.shared = self.archive.with_name("libconvene.so")
        self.prefix = self.launcher.parents[1]

    def ask(self, *question):
        path = search_path(self.archive.parent / "pkgconfig")
        return shlex.split(run("pkg-config", *question, PKG_CONFIG_PATH=path))

    def flags(self, *question):
        """As `ask`, of an installation that has been moved."""
        return self.ask(f"--define-variable=prefix={self.prefix}", *question)


class InstallationTest(unittest.TestCase):
    """Installs the build under test somewhere other than its prefix."""

    @classmethod
    def setUpClass(cls):
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        stage = cls.folder / "stage"
        run("meson", "install", "--no-rebuild", "--skip-subprojects", "--destdir", stage, cwd=BUILD)
        cls.installed = Installation(stage)
        cls.cflags = cls.installed.flags("--cflags", "convene")
        cls.version = introspect(BUILD, "projectinfo")["version"]

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path
