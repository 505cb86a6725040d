"""A shell that has finished stops, and is killed after the answer. Nothing but the speed may show that."""

from tests.support import ok


def test_a_shell_that_stops_in_mid_command_has_not_finished(box):
    result = box.run("echo before; kill -STOP $$; echo after", timeout=0.5)
    assert (result.outcome, result.stdout) == ("timed_out", "before\n")
    assert ok(box, "(sleep 0.1; kill -CONT $$) & kill -STOP $$; echo after") == "after\n"


def test_nothing_runs_after_a_shell_has_claimed_to_be_finished(box, project):
    claim = 'echo "$$ 3" > /run/executor/status; kill -STOP $$; touch late'
    for waker in ("", "(while sleep 0.3; do kill -CONT $$ || break; done) &"):
        assert box.run(f"{waker} {claim}").exit_code == 3
        ok(box, "wait; sleep 0.4")
        assert not (project / "late").exists()


def test_the_next_command_finds_neither_the_shell_nor_its_locks(box):
    for status in (0, 5):
        first = box.run(f"echo $$; exec 9>/tmp/lock; flock 9; (exit {status})")
        assert first.exit_code == status
        assert ok(box, f"echo $?; test ! -e /proc/{first.stdout.strip()} && flock -n /tmp/lock true") == (
            f"{status}\n"
        )
