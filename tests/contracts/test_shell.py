"""The persistent shell behaves the same on every runtime."""

import hashlib
import os
import subprocess
import sys
import threading

import pytest

import executor
from tests import support
from tests.support import eventually, instance_of, marker, ok, sleepers, told

SET_UP = """
mkdir -p 'sub dir' && cd 'sub dir'
plain='two  spaces'; export SHARED=$'line one\\nline two'; list=(a 'b c'); declare -A table=([k]=v); declare -i n=4
greet() { case $1 in @(a|b)) echo "hello $1";; esac; }
alias ll='echo listed'
unset USER; umask 027; set -o pipefail; shopt -s nullglob
"""
SHOW = """pwd; echo "$plain" "${list[1]}" "${table[k]}" $((n + 1)) "${USER-gone}"; printenv SHARED; greet a; ll
umask; shopt -qo pipefail && shopt -q nullglob && echo options"""


def expected_state(project):
    return (
        f"{project}/sub dir\ntwo  spaces b c v 5 gone\nline one\nline two\nhello a\nlisted\n0027\noptions\n"
    )


def test_state_persists_however_a_command_ends(box, project):
    ok(box, "shopt -s extglob")
    ok(box, SET_UP)
    assert ok(box, SHOW) == expected_state(project)
    endings = [
        ("exit 3", 3),
        ("echo 'unterminated", 2),
        ("if true; then", 2),
        ("no-such-program", 127),
        ("kill $$", 143),
        ("echo ${nope?}", 127),
        ("trap 'echo bye' EXIT", 0),
        ("trap 'echo bye' EXIT; exit 4", 4),
        ("trap - EXIT; exit 5", 5),
        ("trap 'echo step' DEBUG; true", 0),
        ("exec 1>&- 2>&-", 0),
        ("sleep 30", None),
        ("trap '' TERM INT; while :; do :; done", None),
    ]
    for number, (ending, exit_code) in enumerate(endings):
        result = box.run(f"step={number}\n{ending}", timeout=0.4 if exit_code is None else 30)
        assert result.exit_code == exit_code, ending
        assert ok(box, f"echo $step; {SHOW}") == f"{number}\n{expected_state(project)}", ending


def test_state_that_could_not_be_saved_is_reported_and_the_old_state_stays(box):
    ok(box, "kept=1")
    for command in (
        "kept=2; exec true",
        "kept=2; kill -9 $$",
        "f() { local kept=2; exit; }; f",
        "set -n; kept=2",
    ):
        assert "before it could save" in told(box.run(command)), command
        assert ok(box, "echo $kept") == "1\n"


def test_shell_details_that_agents_rely_on(box, project):
    box.run("(exit 7)")
    assert ok(box, "echo $?") == "7\n"
    ok(box, "mkdir a b; cd a; pushd ../b")
    assert ok(box, "popd >/dev/null; pwd; cd - ") == f"{project}/a\n{project}/b\n"
    assert box.run("true\nnope").stderr == "bash: line 2: nope: command not found\n"
    ok(box, "set -eu")
    assert (box.run("false; echo reached").stdout, ok(box, "set +eu; false; echo reached")) == (
        "",
        "reached\n",
    )
    ok(box, "set -x")
    assert "executor" not in box.run("echo traced").stderr
    assert "+ echo traced" in box.run("echo traced; set +x").stderr
    assert ok(box, "ls /proc/self/fd").split() == ["0", "1", "2", "3"]
    assert ok(box, "yes | head -n1; echo ${PIPESTATUS[0]}") == "y\n141\n"


def test_an_activated_venv_stays_active(box, project):
    ok(box, "python3 -m venv --without-pip tools && source tools/bin/activate")
    box.run("sleep 30", timeout=0.2)
    assert ok(box, "python -c 'import sys; print(sys.prefix)'") == f"{project}/tools\n"
    ok(box, "deactivate")
    assert f"{project}/tools" not in ok(box, "command -v python")


def test_bytes_and_exit_codes_are_exact(box, project):
    data = bytes(range(256)) * 1000
    (project / "data").write_bytes(data)
    result = box.run("cat data; printf 'a\\0b' >&2; exit 200")
    assert (result.stdout_bytes, result.stderr_bytes, result.exit_code) == (data, b"a\0b", 200)
    assert not result.truncated
    assert ok(box, "printf abc") == "abc"
    assert ok(box, "cat <<'EOF'\n\ta\t$b \\\n\r\nEOF") == "\ta\t$b \\\n\r\n"
    assert ok(box, "printf %s 'é✓\x01\x7f'") == "é✓\x01\x7f"
    assert box.run("printf %s '\udcff'").stdout_bytes == b"\xff"
    assert ok(box, "") == ""
    body = "x" * 99 + "\n"
    assert ok(box, f"wc -c <<'EOF'\n{body * 30_000}EOF") == "3000000\n"


def test_stdin_is_at_its_end_unless_given(box, project):
    (project / "a.txt").write_text("needle\n")
    assert ok(box, "cat; read line; echo $?; grep -c needle a.txt") == "1\n1\n"
    data = os.urandom(3 << 20)
    assert ok(box, "sha256sum", stdin=data).split()[0] == hashlib.sha256(data).hexdigest()
    assert ok(box, "true", stdin="never read") == ""
    assert ok(box, "cat") == ""


def test_output_streams_live_and_can_be_merged_in_order(box):
    seen, duration = [], marker()

    def release(stream, data):
        seen.append((stream, data))
        if stream == "stdout":
            eventually(lambda: sleepers(duration))[0].kill()

    ok(
        box,
        f"echo first; {{ sleep {duration}; }} 2>/dev/null; echo second >&2",
        on_output=release,
        timeout=60,
    )
    assert seen == [("stdout", b"first\n"), ("stderr", b"second\n")]
    merged = ok(box, "for i in $(seq 500); do echo o$i; echo e$i >&2; done", merge_stderr=True)
    assert merged == "".join(f"o{i}\ne{i}\n" for i in range(1, 501))


def test_a_listener_that_fails_stops_the_command_and_not_the_sandbox(box):
    with pytest.raises(ZeroDivisionError):
        box.run("yes", on_output=lambda stream, data: 1 / 0)
    assert ok(box, "echo fine") == "fine\n"


def test_200_mb_of_output_costs_under_50_mb(project, runtime):
    program = f"""
import executor, psutil, re
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
with executor.Sandbox({str(project)!r}, runtime={runtime!r}) as box:
    box.run("true")
    before, sizes = psutil.Process().memory_info().rss, [0]
    def count(stream, data): sizes[0] += len(data)
    r = box.run("echo first; head -c 200000000 /dev/zero; echo last", on_output=count)
    assert r.truncated and r.stdout_size == sizes[0] == 200_000_011 and len(r.stdout_bytes) == 1 << 20
    assert r.stdout.startswith("first") and r.stdout.endswith("last\\n") and "bytes omitted" in r.stdout
    print(peak() - before)
"""
    growth = subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE).stdout
    assert int(growth) < 50_000_000


def test_a_timeout_kills_all_that_the_command_started_and_nothing_else(box):
    earlier, own = marker(), marker()
    ok(box, f"sleep {earlier} & (setsid sleep {earlier} &)")
    command = (
        f"echo partial; sleep {own} & (setsid nohup sleep {own} >/dev/null 2>&1 &); sleep {own}; touch after"
    )
    result = box.run(command, timeout=0.7)
    assert (result.outcome, result.exit_code, result.stdout, result.stderr) == (
        "timed_out",
        None,
        "partial\n",
        "",
    )
    assert result.contained
    assert (len(sleepers(own)), len(sleepers(earlier))) == (0, 2)
    assert ok(box, "ls") == ""


def test_interrupt_from_another_thread(box):
    earlier, own = marker(), marker()
    ok(box, f"sleep {earlier} &")
    interrupter = threading.Thread(target=lambda: eventually(lambda: sleepers(own)) and box.interrupt())
    interrupter.start()
    result = box.run(f"x=1; echo partial; sleep {own}")
    interrupter.join()
    assert (result.interrupted, result.exit_code, result.stdout) == (True, 130, "partial\n")
    assert (len(sleepers(own)), len(sleepers(earlier))) == (0, 1)
    box.interrupt()
    assert ok(box, "sleep 0.05; echo $x") == "1\n"


def test_ctrl_c_kills_the_command_and_gives_its_partial_output(project, runtime):
    duration = marker()
    program = f"""
import executor, os, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
with executor.Sandbox({str(project)!r}, runtime={runtime!r}) as box:
    try:
        box.run("touch made; echo partial; sleep {duration}", on_output=lambda *_: os.kill(os.getpid(), 2))
    except KeyboardInterrupt as stop:
        print(stop.result.stdout, [c.path for c in stop.result.changes], box.run("pgrep -c sleep").stdout)
"""
    done = subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE, text=True)
    assert done.stdout.split() == ["partial", "['made']", "0"]


def test_jobs_live_on_and_can_be_listed_read_and_killed(box, project):
    duration = marker()
    ok(box, f"(until [ -e go ]; do sleep 0.01; done; echo later; sleep {duration}) &")
    ok(box, f"(setsid sleep {duration} &)")
    first, daemon = box.jobs()
    assert (first.running, daemon.running) == (True, True)
    assert duration in first.command
    (project / "go").touch()
    assert eventually(lambda: box.read_job(first.id)) == "later\n"
    assert box.read_job(first.id) == ""
    assert "Running" in ok(box, "jobs")
    eventually(lambda: len(sleepers(duration)) == 2)
    box.kill_job(first.id)
    assert len(sleepers(duration)) == 1
    assert [(job.running, job.exit_code) for job in box.jobs()] == [(False, 137), (True, None)]
    with pytest.raises(executor.InputError, match="no job 99"):
        box.read_job(99)


def test_wait_never_lies(box):
    ok(box, "(sleep 0.3; touch finished) &")
    assert ok(box, "wait; ls") == "finished\n"
    ok(box, "(sleep 0.2; exit 7) & pid=$!")
    assert box.run("wait $pid").exit_code == 7
    assert box.run("wait $pid").exit_code == 7
    ok(box, "(sleep 0.2; exit 8) &")
    assert box.run("wait $!").exit_code == 8
    ok(box, "(exit 9) & pid=$!; sleep 0.1")
    assert box.run("wait $pid").exit_code == 9
    ok(box, "(sleep 0.3; exit 5) &")
    assert box.run("wait -n").exit_code == 5
    ok(box, "sleep 100 | cat &")
    number = box.jobs()[-1].id
    assert box.run("kept=1; wait", timeout=0.2).outcome == "timed_out"
    assert ok(box, "echo $kept; set | grep -c ^__wait; true") == "1\n0\n"
    assert box.run(f"kill %{number}; wait %{number}").exit_code == 143
    assert box.run("(exit 4) & wait $!").exit_code == 4
    assert box.run("wait 99999").exit_code == 127
    assert ok(box, "declare -F | grep -v __executor_save | wc -l") == "0\n"


def test_a_job_that_ends_just_as_its_command_does_keeps_its_status(box):
    for spins in range(0, 400, 4):
        ok(box, f"(for ((n = 0; n < {spins}; n++)); do :; done; exit 5) &")
        assert box.run("wait $!").exit_code == 5, spins


def test_a_chatty_job_does_not_reach_later_commands(box):
    ok(box, "(sleep 0.1; exec yes) &")
    assert [ok(box, "sleep 0.05; echo hi") for _ in range(6)] == ["hi\n"] * 6
    assert len(box.read_job(1)) < (1 << 20) + 100


def test_no_zombies(box):
    ok(box, "for i in $(seq 20); do (sleep 0.01 &); done")
    assert "Z" not in ok(box, "sleep 0.3; ps -eo stat=")


def test_commands_cannot_kill_or_read_the_guest(box):
    box.run("for s in INT TERM HUP KILL STOP PIPE USR1 CHLD; do kill -s $s 1; done; kill -9 -1")
    assert box.run("true </proc/1/mem || true </proc/1/fd/3 || true >/proc/1/fd/4").exit_code != 0
    # gVisor shows any process's variables and links. The guest's hold nothing that a command does not know.
    if not instance_of(box).configuration().gvisor:
        assert box.run("cat /proc/1/environ || ls /proc/1/fd/0/ || readlink /proc/1/fd/3").exit_code != 0
    ok(box, "(sleep 0.1; kill -9 -1) &")
    eventually(lambda: not box.jobs()[0].running)
    assert ok(box, "echo alive") == "alive\n"


def test_a_deleted_folder_is_not_silently_another_one(box, project):
    (project / "keep").touch()
    assert "no longer exists" in told(box.run("mkdir gone && cd gone && rmdir ../gone"))
    assert ok(box, "pwd; mkdir gone; cd gone") == f"{project}\n"
    (project / "gone").rmdir()
    assert "no longer exists" in told(box.run("rm -f keep"))
    assert ok(box, "ls") == "keep\n"


def test_out_of_memory_is_named_and_the_next_command_works(open_box):
    box = open_box(settings='[limits]\nmemory_bytes = "128 MiB"')
    result = box.run("python3 -c \"import time; hog = b'x' * (600 << 20); time.sleep(20)\"")
    assert result.exit_code == 137
    assert "Out of memory" in told(result)
    assert "limits.memory_bytes" in told(result)
    after = box.run("kill -9 $BASHPID")
    assert (after.exit_code, "memory" in told(after)) == (137, False)
    assert ok(box, "ls -d .") == ".\n"


def test_a_full_process_table_is_named_and_the_next_command_works(open_box):
    box = open_box(settings="[limits]\nprocesses = 48")
    filler = "import os, time\nfor _ in range(200):\n    os.fork() or time.sleep(60)"
    result = box.run("python3 -", stdin=filler)
    assert result.exit_code == 1
    assert "limits.processes" in told(result)
    assert ok(box, "ls -d . | cat") == ".\n"
    result = box.run("for i in $(seq 200); do sleep 60 & done", timeout=3 * support.SLOWNESS)
    assert "limits.processes" in told(result)
    assert ok(box, "ls -d . | cat") == ".\n"


def test_bad_input_is_refused_by_name(open_box):
    box = open_box(settings='[limits]\ntext_bytes = "1 KiB"\nseconds = 5')
    for arguments, cause in [
        (("echo " + "x" * 2000,), "limits.text_bytes"),
        (("echo a\0b",), "NUL"),
        ((["ls"],), "must be a str"),
        (("ls", 0), "positive"),
        (("ls", float("nan")), "positive"),
        (("ls", 6), "limits.seconds"),
        (("echo \ud800",), "Unicode"),
    ]:
        with pytest.raises(executor.InputError, match=cause):
            box.run(*arguments)
    box.close()
    with pytest.raises(executor.ExecutorError, match="closed"):
        box.run("ls")
