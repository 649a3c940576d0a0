import fcntl
import os
import signal
import socket
import sys
from pathlib import Path

from support.processes import ACTOR, RUN, ProcessTest, eventually


def state_of(pid):
    """Its letter in ps, or None if it has ended."""
    try:
        state = Path(f"/proc/{pid}/stat").read_text(encoding="utf-8").rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state in "ZX" else state


class LauncherTest(ProcessTest):
    def launch(self, ranks, script, *options):
        return self.start(RUN, "-n", ranks, *options, "bash", "-c", script)

    def lines(self, process, status=0):
        return sorted(self.finish(process, status)[0].splitlines())

    def test_ranks_form_a_group_also_when_many_jobs_start_at_once(self):
        for job in [self.start(RUN, "-n", 3, ACTOR) for _ in range(8)]:
            self.assertEqual(self.lines(job), ["ok 6"] * 3)

    def test_each_rank_is_told_its_place(self):
        script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR $MASTER_PORT"
        expected = [f"{r} 2 {r} 2 127.0.0.1 {self.port}" for r in range(2)]
        self.assertEqual(self.lines(self.launch(2, script, "--port", self.port)), expected)

    def test_each_job_has_a_secret_of_its_own_unless_one_is_set(self):
        def secrets(**variables):
            return self.lines(self.start(RUN, "-n", 2, "printenv", "CONVENE_SECRET", **variables))

        made = [secrets(), secrets(), secrets(CONVENE_SECRET=" ")]
        for first, second in made:
            self.assertRegex(first, "^[0-9a-f]{64}$")
            self.assertEqual(first, second)
        self.assertEqual(len({first for first, _ in made}), 3)
        self.assertEqual(secrets(CONVENE_SECRET="mine"), ["mine"] * 2)

    def test_the_port_is_held_from_the_start(self):
        port = int(self.launch(1, "echo $MASTER_PORT; read").stdout.readline())
        with socket.socket() as rival, self.assertRaises(OSError):
            rival.bind(("127.0.0.1", port))

    def test_arguments_pass_unchanged(self):
        words = ["-n", "5", "--help", "--", "", "a b", "[x,y]", "$HOME", "++", "--tag=1"]
        for options in (["-n", "1"], ["-n1"], ["--ranks=1", "--grace", "1", "--pin", "--"]):
            output, _ = self.finish(self.start(RUN, *options, "printf", "<%s>", *words))
            self.assertEqual(output, "".join(f"<{word}>" for word in words))

    def test_only_rank_0_gets_the_input(self):
        output, _ = self.finish(self.launch(3, 'echo "$RANK:$(cat)"'), stdin="hello")
        self.assertEqual(sorted(output.split()), ["0:hello", "1:", "2:"])

    def test_tags_go_before_whole_lines_on_both_streams(self):
        script = "printf 'a%%s{}'; sleep 0.05; echo b; echo oops >&2; seq 20000; printf last"
        output, errors = self.finish(self.launch(2, script, "--tag"))
        self.assertEqual(sorted(errors.splitlines()), ["[0] oops", "[1] oops"])
        for tag in ("[0] ", "[1] "):
            own = [line.removeprefix(tag) for line in output.splitlines() if line.startswith(tag)]
            self.assertEqual(own, ["a%s{}b", *map(str, range(1, 20001)), "last"])

    def test_tags_wait_for_a_full_output_that_does_not_block(self):
        unblock = "import os, sys; os.set_blocking(1, False); os.execv(sys.argv[1], sys.argv[1:])"
        job = self.start(sys.executable, "-c", unblock, RUN, "-n", 1, "--tag", "seq", 200000)
        # A pipe that holds one page is full after any write of the launcher's.
        fcntl.fcntl(job.stdout, fcntl.F_SETPIPE_SZ, 4096)
        self.assertEqual(len(self.lines(job)), 200000)

    def test_a_closed_output_ends_tagged_ranks(self):
        job = self.launch(2, "exec yes", "--tag")
        job.stdout.close()
        self.assertEqual(job.wait(60), 128 + signal.SIGPIPE)

    def test_pinning_takes_the_allowed_processors_in_turn(self):
        allowed = sorted(os.sched_getaffinity(0))
        script = "echo $RANK $(grep Cpus_allowed_list /proc/self/status | cut -f2)"
        expected = [f"{r} {allowed[r % len(allowed)]}" for r in range(3)]
        self.assertEqual(self.lines(self.launch(3, script, "--pin")), expected)

    def test_the_first_failure_stops_the_rest_and_gives_the_status(self):
        for ending, status, report in (
            ("exit 7", 7, "rank 1 exited with status 7"),
            ("kill -KILL $$", 137, "rank 1 was killed by signal 9"),
        ):
            job = self.launch(3, f"if [ $RANK = 1 ]; then {ending}; fi; sleep 600")
            self.assertIn(report, self.finish(job, status)[1])

    def test_a_rank_that_ignores_sigterm_is_killed(self):
        script = "trap '' TERM; echo; if [ $RANK = 0 ]; then read; exit 3; fi; sleep 600"
        job = self.launch(2, script, "--grace", 0.1)
        self.assertEqual([job.stdout.readline() for _ in range(2)], ["\n"] * 2)
        self.assertIn("killing", self.finish(job, 3, stdin="\n")[1])

    def test_durations_have_units(self):
        self.finish(self.launch(1, "true", "--grace", "30s", "--join-timeout", "2min"))

    def test_the_soft_limit_on_descriptors_is_raised(self):
        job = self.start("prlimit", "--nofile=64:4000", RUN, "-n", 1, "sh", "-c", "ulimit -n")
        self.assertEqual(self.lines(job), ["4000"])

    def test_its_standard_descriptors_may_be_closed(self):
        for options in ("", "--tag"):
            self.finish(self.start("sh", "-c", f"exec {RUN} -n 3 {options} {ACTOR} <&- >&- 2>&-"))

    def test_keep_going(self):
        job = self.launch(3, "[ $RANK = 0 ] && exit 4; sleep 1; echo done", "--keep-going")
        self.assertEqual(self.lines(job, 4), ["done", "done"])

    def test_signals_reach_every_rank_once(self):
        # They reach a rank's children too, so the loop must not depend on one.
        script = """trap 'echo USR1' USR1; trap 'echo TERM; exit 5' TERM; echo ready
                    for ((i = 0; i < 6000; i++)); do sleep 0.01; done 2>/dev/null"""
        job = self.launch(2, script)
        for number, line in ((None, "ready"), (signal.SIGUSR1, "USR1"), (signal.SIGTERM, "TERM")):
            if number:
                job.send_signal(number)
            self.assertEqual([job.stdout.readline() for _ in range(2)], [f"{line}\n"] * 2)
        self.assertEqual(self.lines(job, 5), [])

    def test_suspending_and_resuming(self):
        job = self.launch(1, "echo $$; read")
        pids = (job.pid, int(job.stdout.readline()))
        job.send_signal(signal.SIGTSTP)
        eventually(lambda: all(state_of(pid) == "T" for pid in pids))
        job.send_signal(signal.SIGCONT)
        self.finish(job, stdin="\n")

    def test_nothing_is_left_running_however_it_ends(self):
        # Each rank leaves a child, and a daemon in a session of its own.
        script = """sleep 600 & echo $!; (setsid sleep 600 & echo $!); echo $$
                    [ $RANK = 0 ] && read; sleep 0.1"""
        for ending in (None, signal.SIGTERM, signal.SIGKILL):
            job = self.launch(2, script)
            pids = [int(job.stdout.readline()) for _ in range(6)]
            if ending:
                job.send_signal(ending)
            else:
                job.stdin.close()
            job.wait(60)
            eventually(lambda pids=pids: not any(map(state_of, pids)))

    def test_mistakes_are_explained(self):
        for arguments, status, message in (
            (["-n", 2, "/no/such/program"], 127, "cannot run /no/such/program: No such file"),
            (["-n", 2, "/etc/passwd"], 126, "cannot run /etc/passwd: Permission denied"),
            (["-n", 0, "true"], 2, "--ranks: Value 0 not in range 1 to 1024"),
            (["-n", "two", "true"], 2, "--ranks"),
            (["true"], 2, "--ranks is required"),
            (["-n", 2], 2, "program is required"),
            (["-n", 2, "--tga", "true"], 2, "--tga"),
            (["-n", 2, "--grace", "soon", "true"], 2, '--grace: "soon" is not a duration'),
            (["-n", 2, "--host", "node0:29500", "true"], 2, "which is no name or address"),
        ):
            self.assertIn(message, self.finish(self.start(RUN, *arguments), status)[1])

    def test_help(self):
        output, _ = self.finish(self.start(RUN, "--help"))
        for word in ("--ranks", "--tag", "--pin", "--keep-going", "exit status"):
            self.assertIn(word, output)
