"""The installed headers."""

from package.installation import CXX, InstallationTest, in_parallel, run
from support.processes import ROOT

WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


class HeadersTest(InstallationTest):
    def check(self, name, text):
        """Returns the files that it includes."""
        source = self.write(f"{name}.cpp", text)
        included = source.with_suffix(".d")
        run(*CXX, *self.cflags, *WARNINGS, "-fsyntax-only", "-MD", "-MF", included, source)
        return included.read_text(encoding="utf-8")

    def test_each_compiles_alone_and_has_the_guard_if_it_has_asio(self):
        def check(name):
            included = self.check(name, f"#include <convene/{name}.hpp>\n")
            if "/asio/" in included:
                self.assertTrue("asio_guard.hpp" in included, f"{name}.hpp lacks the guard")

        names = sorted(path.stem for path in (ROOT / "include/convene").glob("*.hpp"))
        self.assertIn("convene", names)
        in_parallel(check, names)

    def test_the_version_is_the_same_everywhere(self):
        self.assertEqual(self.installed.ask("--modversion", "convene"), [self.version])
        parts = "CONVENE_VERSION_MAJOR CONVENE_VERSION_MINOR CONVENE_VERSION_PATCH"
        text = f"#include <convene/version.hpp>\n{parts} CONVENE_VERSION_STRING\n"
        expanded = run(*CXX, *self.cflags, "-E", "-P", self.write("macros.cpp", text))
        self.assertEqual(expanded.split(), [*self.version.split("."), f'"{self.version}"'])
