"""Programs built against an installation, with pkg-config and with CMake."""

import re

from package.installation import CLANG, CXX, InstallationTest, options_of, run
from support.processes import BUILD, ROOT

HELLO = ROOT / "examples/hello.cpp"

CMAKE_PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(user CXX)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

foreach(version {refused})
  find_package(convene ${{version}} QUIET)
  if(convene_FOUND)
    message(FATAL_ERROR "It claims to be ${{version}}")
  endif()
endforeach()
find_package(convene QUIET COMPONENTS unheard_of)
if(convene_FOUND)
  message(FATAL_ERROR "It claims to have any component")
endif()

find_package(convene {version} REQUIRED)
add_library(hello OBJECT "{source}")
target_link_libraries(hello PRIVATE convene::convene)
add_executable(with_shared $<TARGET_OBJECTS:hello>)
target_link_libraries(with_shared PRIVATE convene::convene)

find_package(convene REQUIRED COMPONENTS static)
add_executable(with_static $<TARGET_OBJECTS:hello>)
target_link_libraries(with_static PRIVATE convene::static)
"""

# These match mangled names, which begin with their scope.
SCOPE = r"_Z(?:T[ISV]|Thn\d+_|GV)?Z?NK?[RO]?"
LAYERS = (
    "async backends bootstrap comm core cpu cuda elastic graphs kernels link mesh nccl net "
    "observe queue sync transfer"
)
INTERNAL = re.compile(SCOPE + f"7convene(?:{'|'.join(f'{len(n)}{n}' for n in LAYERS.split())})")
OURS = re.compile(SCOPE + "7convene|convene_")
ASIO = re.compile(r"_Z(?:T[IS]|GV)?Z?NK?4asio")


def symbols(file, table="--syms"):
    """Returns the type and the binding of each name that it defines."""
    row = r"^ *\d+: \w+ +\w+ (\w+) +(\w+) +\w+ +\d+ (\S+)"
    rows = re.findall(row, run("readelf", "--wide", table, file), re.MULTILINE)
    return {name: (kind, binding) for kind, binding, name in rows}


def exports(file):
    return set(symbols(file, "--dyn-syms"))


def asio_statics(file):
    """Leaves out constants of namespace scope and tags, whose addresses do not matter."""
    return {
        name
        for name, (kind, _) in symbols(file).items()
        if kind in ("OBJECT", "TLS") and ASIO.match(name) and not re.search(r"L\d|\.", name)
    }


def dynamic_section(file):
    return run("readelf", "--dynamic", file)


class ProgramsTest(InstallationTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        # The loader would search /usr by itself, so an installation for it has no rpath.
        for_usr = options_of(BUILD)["prefix"] == "/usr"
        cls.loader = {"LD_LIBRARY_PATH": cls.installed.shared.parent} if for_usr else {}

    def says_hello(self, program, shared):
        self.assertEqual("libconvene.so" in dynamic_section(program), shared)
        output = run(self.installed.launcher, "-n", 4, program, **self.loader)
        expected = [f"rank {r} of 4: the average is 1.5" for r in range(4)]
        self.assertEqual(sorted(output.splitlines()), expected)

    def shares_asios_statics(self, program):
        """The loader makes one of two definitions if both sides export it."""
        common = asio_statics(program) & asio_statics(self.installed.archive)
        for part in ("call_stack", "keyword_tss_ptr", "system_category", "9schedulerEE2id", "_ZTI"):
            self.assertTrue(any(part in name for name in common), part)
        self.assertEqual(common - exports(program), set())
        self.assertEqual(common - exports(self.installed.shared), set())

    def test_pkg_config_gives_either_library(self):
        compiled = self.folder / "hello.o"
        run(*CXX, "-c", HELLO, *self.cflags, "-o", compiled)
        self.assertLessEqual(
            set(self.cflags), {*self.installed.flags("--cflags", "convene-static")}
        )
        for package in ("convene", "convene-static"):
            flags = self.installed.flags("--cflags", "--libs", package)
            run(*CXX, compiled, *flags, "-o", self.folder / package)
            self.says_hello(self.folder / package, shared=package == "convene")

    def test_pkg_config_needs_no_other_package_for_the_shared_library(self):
        only_ours = {"PKG_CONFIG_LIBDIR": self.installed.archive.parent / "pkgconfig"}
        flags = run("pkg-config", "--cflags", "--libs", "convene", PKG_CONFIG_PATH="", **only_ours)
        self.assertIn("-lconvene", flags)

    def test_neither_library_needs_or_offers_a_name_of_gloos(self):
        (copy,) = self.installed.archive.parent.glob("libglpN.*")
        for file in (self.installed.archive, self.installed.shared, copy):
            names = run("readelf", "--wide", "--syms", file)
            self.assertEqual(re.findall(r"\S*NK?4gloo\S*", names), [])

    def test_cmake_gives_either_library(self):
        major, minor, _ = map(int, self.version.split("."))
        refused = f"{major}.{minor + 1} {major + 1}.0"
        project = CMAKE_PROJECT.format(refused=refused, version="0.0", source=HELLO)
        source, build = self.write("cmake/CMakeLists.txt", project).parent, self.folder / "built"
        run(
            "cmake", "-GNinja", f"-S{source}", f"-B{build}", CMAKE_PREFIX_PATH=self.installed.prefix
        )
        run("cmake", "--build", build)
        self.says_hello(build / "with_shared", shared=True)
        self.says_hello(build / "with_static", shared=False)
        self.shares_asios_statics(build / "with_shared")

    def test_a_program_from_clang_may_hide_its_names_and_derive_from_ours(self):
        if not CLANG:
            self.skipTest("there is no clang")
        source, program = ROOT / "examples/custom_backend.cpp", self.folder / "custom_backend"
        flags = self.installed.flags("--cflags", "--libs", "convene")
        run(CLANG, "-fvisibility=hidden", source, *flags, "-o", program)
        self.assertIn("rank 2 got 42 by copying", run(program, **self.loader))
        self.shares_asios_statics(program)

    def test_the_shared_library_is_versioned_and_complete(self):
        major, minor, _ = self.version.split(".")
        soname = "libconvene.so." + (f"0.{minor}" if major == "0" else major)
        self.assertIn(f"soname: [{soname}]", dynamic_section(self.installed.shared))
        self.assertEqual(self.installed.shared.resolve().name, f"libconvene.so.{self.version}")
        self.assertNotRegex(run("ldd", "-r", self.installed.shared), "undefined symbol|not found")

    def test_the_shared_library_exports_what_programs_need_and_no_more(self):
        exported = exports(self.installed.shared)
        defined = symbols(self.installed.archive)
        public = {
            name
            for name, (_, binding) in defined.items()
            if binding == "GLOBAL" and OURS.match(name) and not INTERNAL.match(name)
        }
        self.assertGreater(len(public), 100)
        self.assertEqual(public - exported, set(), "add them to packaging/exports.map")
        statics = {n for n in asio_statics(self.installed.archive) if defined[n][1] != "LOCAL"}
        self.assertEqual(statics - exported, set())
        self.assertEqual({name for name in exported if INTERNAL.match(name)}, set())
        self.assertEqual({n for n in exported if not OURS.match(n) and not ASIO.match(n)}, set())

    def test_nothing_refers_to_the_checkout_or_the_build(self):
        files = [path for path in self.installed.prefix.rglob("*") if path.is_file()]
        self.assertIn("convene-bench", [path.name for path in files])
        prefix = options_of(BUILD)["prefix"]
        for path in set(files) - {self.installed.archive}:
            content = path.read_bytes()
            text = dynamic_section(path) if content.startswith(b"\x7fELF") else content.decode()
            for tree in (ROOT, BUILD):
                self.assertFalse(f"{tree}/" in text.replace(prefix, ""), f"{path} names {tree}")
