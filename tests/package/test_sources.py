"""From the sources to the demo: `meson dist`, a git repository of that archive, a project that
has it as a subproject, and its installation. One compilation of the library serves them all,
and also tries the latest fmt, which the other builds do not have.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import tarfile
import tempfile
import unittest
from pathlib import Path

from package.installation import CXX, Installation, introspect, options_of, run, search_path
from support.processes import BUILD, ROOT

LATEST_FMT = os.environ.get("LATEST_FMT_PREFIX")

# Its settings are not convene's, and it asks for Asio itself.
PARENT = """
project('parent', 'cpp', default_options: [
  'cpp_std=c++17', 'warning_level=3', 'werror=true', 'unity=on', 'unity_size=5', 'debug=false'])
convene = dependency('convene', version: '>=0.1')
asio = dependency('asio')
assert(asio.version().version_compare('>=1.34'))
hello = executable('hello', 'hello.cpp', dependencies: [convene, asio])
if get_option('launch')
  test('hello', find_program('convene-run'), args: ['-n', '2', hello])
endif
"""

WRAP = """
[wrap-git]
url = {url}
revision = release

[provide]
dependency_names = convene
program_names = convene-run
"""

OLD_ASIO = """
includedir={folder}
Name: asio
Description: As old as Debian 12's
Version: 1.22.1
Cflags:
"""


def git(*arguments, cwd):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return run("git", *identity, *arguments, cwd=cwd, GIT_CONFIG_GLOBAL="/dev/null")


def commit(tree, repository):
    """Makes a repository of all that is not ignored, without writing to `tree`."""
    git("init", "--bare", "--initial-branch=release", repository, cwd=tree)
    place = [f"--git-dir={repository}", f"--work-tree={tree}"]
    git(*place, "add", "--all", cwd=tree)
    git(*place, "commit", "--message=Everything", cwd=tree)


def folder_with(header):
    """Where the build under test found it."""
    entries = json.loads((BUILD / "compile_commands.json").read_text(encoding="utf-8"))
    words = shlex.split(
        next(e["command"] for e in entries if "libconvene_services.a.p" in e["output"])
    )
    named = [match[1] for word in words if (match := re.fullmatch("(?:-I|-isystem)(.+)", word))]
    folders = [BUILD / name for name in (*named, "/usr/local/include", "/usr/include")]
    return next(folder for folder in folders if (folder / header).exists())


def stand_in_for_download(wrap, archive, includes, names):
    """Points the wrap at an archive of these headers, laid out as the real one is."""
    text = wrap.read_text(encoding="utf-8")
    top = re.search("directory = (.*)", text)[1]
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        for name in names:
            tar.add(folder_with(name) / name, f"{top}/{includes}/{name}")
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    for key, value in (("source_url", archive.as_uri()), ("source_hash", digest)):
        text = re.sub(f"{key} = .*", f"{key} = {value}", text)
    wrap.write_text(text, encoding="utf-8")


class SourcesTest(unittest.TestCase):
    def setUp(self):
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.prefix = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def release(self):
        """Returns the unpacked archive of the working tree."""
        commit(ROOT, self.scratch / "tree.git")
        git("clone", "tree.git", "tree", cwd=self.scratch)
        tree = self.scratch / "tree"
        self.stand_in_for_downloads(tree)
        git("commit", "--all", "--message=Download nothing", cwd=tree)

        run("meson", "setup", "build", "-Dtests=false", "-Dcuda=", cwd=tree)
        options = options_of(tree / "build")
        self.assertEqual((options["tools"], options["examples"]), (True, True))
        run("meson", "dist", "-C", "build", "--no-tests", "--formats=gztar", cwd=tree)
        (archive,) = tree.glob("build/meson-dist/*.tar.gz")
        shutil.unpack_archive(archive, self.scratch)
        return self.scratch / f"convene-{introspect(BUILD, 'projectinfo')['version']}"

    def stand_in_for_downloads(self, tree):
        for name, includes, headers in (
            ("asio", "asio/include", ["asio.hpp", "asio"]),
            ("dlpack", "include", ["dlpack"]),
        ):
            wrap, archive = tree / f"subprojects/{name}.wrap", self.scratch / f"{name}.tar.gz"
            stand_in_for_download(wrap, archive, includes, headers)

    def other_system(self):
        """Returns the variables that make an old Asio the system's, and the latest fmt."""
        folder = self.scratch / "system"
        (folder / "asio").mkdir(parents=True)
        for header in ("asio.hpp", "asio/version.hpp", "asio/any_io_executor.hpp"):
            (folder / header).write_text('#error "This is the system\'s Asio"\n')
        (folder / "asio.pc").write_text(OLD_ASIO.format(folder=folder))
        variables = {"PKG_CONFIG_PATH": search_path(folder), "CPLUS_INCLUDE_PATH": folder}
        if LATEST_FMT:
            variables["PKG_CONFIG_PATH"] = search_path(folder, f"{LATEST_FMT}/lib/pkgconfig")
            variables["LD_LIBRARY_PATH"] = f"{LATEST_FMT}/lib"
        return variables

    def parent_of(self, release):
        commit(release, self.scratch / "release.git")
        parent = self.scratch / "parent"
        (parent / "subprojects").mkdir(parents=True)
        url = (self.scratch / "release.git").as_uri()
        (parent / "subprojects/convene.wrap").write_text(WRAP.format(url=url))
        (parent / "meson.build").write_text(PARENT)
        (parent / "meson_options.txt").write_text("option('launch', type: 'boolean', value: false)")
        shutil.copy(release / "examples/hello.cpp", parent)
        return parent

    def test_an_archive_builds_as_a_subproject_and_its_installation_runs_the_demo(self):
        release = self.release()
        parent, system = self.parent_of(release), self.other_system()
        build = parent / "build"

        log = run("meson", "setup", build, parent, f"--prefix={self.prefix}", **system)
        self.assertNotIn("WARNING", log)
        if LATEST_FMT:
            self.assertRegex(log, r"fmt found: YES 12\.")
        targets = {target["name"] for target in introspect(build, "targets")}
        self.assertEqual({name.split("_")[0] for name in targets}, {"hello", "convene"})

        run("meson", "configure", build, "-Dconvene:tools=true", "-Dlaunch=true", **system)
        self.assertNotIn("warning:", run("ninja", "-C", build, **system))
        output = run("meson", "test", "-C", build, "--verbose", **system)
        self.assertIn("rank 1 of 2: the average is 0.5", output)

        run("meson", "install", "-C", build, **system)
        shutil.rmtree(parent)
        installed, demo = Installation(self.prefix), self.scratch / "train"
        flags = installed.ask("--cflags", "--libs", "convene")
        run(*CXX, release / "examples/train.cpp", *flags, "-o", demo, **system)
        self.assertIn("The losses match", run(installed.launcher, "-n", 4, demo, **system))
