"""A program whose Asio is not the library's does not link."""

import itertools
import re

from package.installation import CLANG, CXX, InstallationTest, in_parallel, run
from support.processes import ROOT

HINT = "convene_library_must_be_built_with_this_programs_asio_"
GUARD = "#include <convene/detail/asio_guard.hpp>\n"
MAIN = "int main() {}\n"

ENDINGS = {
    "-DASIO_HAS_IO_URING -DASIO_DISABLE_EPOLL": "io_uring",
    "-DASIO_HAS_IO_URING": "epoll_and_io_uring",
    "-DASIO_DISABLE_EPOLL": "select",
    "-DASIO_DISABLE_EVENTFD": "epoll_no_eventfd",
    "-DASIO_DISABLE_THREADS": "epoll_no_threads",
    "-DASIO_DISABLE_THREAD_KEYWORD_EXTENSION": "epoll_no_thread_keyword",
    "-DASIO_ENABLE_HANDLER_TRACKING": "epoll_handler_tracking",
    "-DASIO_CUSTOM_HANDLER_TRACKING=<mine.hpp>": "epoll_custom_handler_tracking",
    "-DASIO_ENABLE_BUFFER_DEBUGGING": "epoll_buffer_debugging",
    "-D_GLIBCXX_DEBUG": "epoll_buffer_debugging",
    "-DASIO_SEPARATE_COMPILATION": "epoll_separate_compilation",
    "-DASIO_DYN_LINK": "epoll_separate_compilation",
    "-DASIO_DISABLE_VISIBILITY": "epoll_no_visibility",
    "-DASIO_NO_EXCEPTIONS": "epoll_no_exceptions",
    "-DASIO_NO_TYPEID": "epoll_no_typeid",
    "-DASIO_USE_TS_EXECUTOR_AS_DEFAULT": "epoll_ts_executor",
    "-DASIO_DISABLE_STD_ALIGNED_ALLOC": "epoll_no_aligned_alloc",
    "-DASIO_DISABLE_SMALL_BLOCK_RECYCLING": "epoll_no_block_recycling",
    "-DASIO_DISABLE_AWAITABLE_FRAME_RECYCLING": "epoll_no_frame_recycling",
    "-DASIO_RECYCLING_ALLOCATOR_CACHE_SIZE=8": "epoll_cache_size_8",
}

# Of the headers that convene includes, those that Asio 1.22 does not have.
LATER_HEADERS = {
    "asio/any_completion_handler.hpp",
    "asio/append.hpp",
    "asio/deferred.hpp",
    "asio/disposition.hpp",
}


class AsioGuardTest(InstallationTest):
    def link(self, *arguments, compiler=CXX, package="convene", fails=False):
        libraries = self.installed.flags("--libs", package)
        output = ["-o", self.folder / "program"]
        return run(*compiler, *arguments, *self.cflags, *libraries, *output, fails=fails)

    def test_each_macro_is_named(self):
        source = self.write("main.cpp", GUARD + MAIN)
        for macros, ending in ENDINGS.items():
            with self.subTest(macros):
                errors = self.link(*macros.split(), source, fails=True)
                self.assertRegex(errors, rf"undefined .*{HINT}\d+_{ending}\b")

    def test_harmless_macros_are_let_through(self):
        source = self.write("main.cpp", GUARD + MAIN)
        self.link("-DASIO_NO_DEPRECATED", "-DASIO_RECYCLING_ALLOCATOR_CACHE_SIZE=2", source)

    def test_another_version_is_named(self):
        source = self.write("main.cpp", "#include <convene/error.hpp>\n" + MAIN)
        self.write("later/asio/version.hpp", "#define ASIO_VERSION 199900\n")
        errors = self.link("-I", self.folder / "later", source, fails=True)
        self.assertRegex(errors, rf"undefined .*{HINT}199900_epoll\b")

    def one_odd_file_is_refused_however_it_is_optimised(self, compiler):
        main = self.write("main.cpp", GUARD + MAIN)
        same = self.write("same.cpp", GUARD)
        odd = self.write("odd.cpp", "#define ASIO_DISABLE_EPOLL\n" + GUARD)
        pruning = ["-O2", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]
        for package, lto in itertools.product(["convene", "convene-static"], ["-fno-lto", "-flto"]):
            with self.subTest(package=package, lto=lto):
                how = {"compiler": [*compiler, *pruning, lto], "package": package}
                self.link(main, same, **how)
                errors = self.link(main, odd, fails=True, **how)
                self.assertRegex(errors, rf"undefined .*{HINT}\d+_select\b")

    def test_it_survives_optimisation(self):
        self.one_odd_file_is_refused_however_it_is_optimised(CXX)

    def test_it_survives_optimisation_by_clang(self):
        if not CLANG:
            self.skipTest("there is no clang")
        self.one_odd_file_is_refused_however_it_is_optimised([CLANG])

    def test_an_old_asio_is_the_first_error(self):
        texts = (path.read_text("utf-8") for path in (ROOT / "include").rglob("*.hpp"))
        for header in set(re.findall(r"#include <(asio.*)>", "".join(texts))):
            self.write(f"old/{header}", "#include <missing>\n" if header in LATER_HEADERS else "")
        self.write("old/asio/version.hpp", "#define ASIO_VERSION 102201\n")

        def check(name):
            source = self.write(f"{name}.cpp", f"#include <convene/{name}.hpp>\n")
            errors = run(*CXX, "-I", self.folder / "old", *self.cflags, "-E", source, fails=True)
            self.assertIn("needs Asio 1.34 or later", re.search(r"error: .*", errors)[0], name)

        in_parallel(check, ["convene", "connect", "backend", "barrier", "condition", "graph"])

    def test_an_old_standard_is_named(self):
        source = self.write("main.cpp", GUARD + MAIN)
        self.assertIn(
            "needs C++20", run(*CXX, *self.cflags, "-std=c++17", "-E", source, fails=True)
        )
