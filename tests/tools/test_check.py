"""convene-run --check."""

import re

from support.processes import ACTOR, ROOT, RUN, ProcessTest


class CheckTest(ProcessTest):
    def check(self, *prefix, status=0, **variables):
        """Each row's verdict and text, by its name."""
        output, _ = self.finish(self.start(*prefix, RUN, "--check", **variables), status)
        rows = re.findall(r"(?m)^(\S.{14})(ok|no|BAD) +(.*(?:\n .*)*)", output)
        return {name.strip(): (verdict, " ".join(text.split())) for name, verdict, text in rows}

    def test_it_reports_links_gpus_and_limits(self):
        rows = self.check("prlimit", "--nofile=777")
        for name in ("shared memory", "pidfd", "TCP over IPv4", "settings", "spelling"):
            self.assertEqual(rows[name][0], "ok", rows)
        self.assertIn("777", rows["descriptors"][1])
        self.assertLessEqual({"single copy", "io_uring", "CUDA driver", "NCCL"}, set(rows))

    def test_what_a_sandbox_refuses_or_kills_for_is_lacking_and_has_advice(self):
        calls = {
            "shared memory": "memfd_create",
            "io_uring": "io_uring_setup",
            "single copy": "process_vm_readv",
            "pidfd": "pidfd_open SO_PEERPIDFD",
        }
        for how in ("--refuse", "--forbid"):
            rows = self.check(ACTOR, how, " ".join(calls.values()), "--")
            for name in calls:
                self.assertEqual(rows[name][0], "no", rows[name])
                self.assertIn("->", rows[name][1])
            self.assertEqual(rows["TCP over IPv4"][0], "ok")

    def test_every_bad_setting_is_named(self):
        rows = self.check(status=1, CONVENE_LINK="ib", CONVENE_LOG="loud", CONVENE_TRCAE="t")
        self.assertEqual(rows["settings"][0], "BAD")
        self.assertRegex(rows["settings"][1], 'CONVENE_LINK is "ib".*CONVENE_LOG is "loud"')
        self.assertIn("unknown: CONVENE_TRCAE", rows["spelling"][1])

    def test_it_never_shows_the_secret(self):
        rows = self.check(CONVENE_SECRET="hush", CONVENE_LINK="tcp")
        self.assertEqual(rows["settings"], ("ok", "CONVENE_LINK=tcp CONVENE_SECRET is set"))

    def test_it_reports_the_security_in_force(self):
        for variables, finding in (
            ({}, "encrypt, with no secret: only this user's processes on this host can join"),
            ({"CONVENE_SECRET": "hush"}, "encrypt: .* in CONVENE_SECRET can join, .* by TLS 1.3"),
            ({"CONVENE_SECRET_FILE": __file__}, f"encrypt: .* secret in {__file__}"),
            ({"CONVENE_SECRET": "hush", "CONVENE_SECURITY": "authenticate"}, "in the clear"),
            ({"CONVENE_SECRET": "hush", "CONVENE_SECURITY": "none"}, "none: anybody"),
        ):
            verdict, text = self.check(**variables)["security"]
            self.assertRegex(f"{verdict} {text}", f"^ok .*{finding}")
            self.assertNotIn("hush", text)
        rows = self.check(status=1, CONVENE_SECRET="hush", CONVENE_SECRET_FILE=__file__)
        self.assertEqual(rows["security"][0], "BAD")

    def test_it_knows_the_variables_that_the_library_reads(self):
        sources = "".join(path.read_text("utf-8") for path in (ROOT / "lib").rglob("*.cpp"))
        known = self.check(CONVENE_OTHER=1)["spelling"][1].partition(" known: ")[2]
        read = re.findall(r'"(CONVENE_\w+)"', sources)
        self.assertEqual(set(re.findall(r"CONVENE_\w+", known)), set(read))

    def test_it_runs_nothing(self):
        self.assertIn("takes no program", self.finish(self.start(RUN, "--check", "true"), 2)[1])
