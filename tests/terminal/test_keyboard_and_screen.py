"""The shell behaves as one on the person's own terminal would."""

import hashlib
import os
import signal
import subprocess
import sys

import pytest

from tests.support import eventually, marker, sleepers
from tests.terminal.window import environment, history, records

on_one_runtime = pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)


def test_it_is_a_terminal_of_its_own_with_colours_size_and_status(window, project):
    assert (
        window.run("[ -t 0 -a -t 1 -a -t 2 ] && echo $TERM $PWD $(stty size)")
        == f"xterm-256color {project} 40 200\n"
    )
    window.run(r"printf '\e[31mred\e[0m\n'")
    assert b"\x1b[31mred\x1b[0m" in window.raw
    # The person's device is on another file system.
    assert int(window.run("stat -L -c %d /proc/self/fd/0")) != os.fstat(window.device).st_dev

    window.type("bash -c 'trap \"stty size; exit\" WINCH; echo wait$?; while sleep .1; do :; done'\r")
    window.expect("wait0")
    window.resize(31, 177)
    assert "31 177" in window.await_prompt()

    window.run("false last")
    assert window.run("echo $? $_") == "1 last\n"
    window.type("exit 7\r")
    assert window.wait() == 7


def test_ctrl_c_and_job_control(window):
    duration = marker()
    window.type(f"sleep {duration}\r")
    eventually(lambda: sleepers(duration))
    window.type("\x1a")
    assert "Stopped" in window.await_prompt()
    window.run("bg")
    assert "Running" in window.run("jobs")
    window.type("fg\r")
    window.expect(f"sleep {duration}\n")
    window.until(lambda: is_in_foreground(sleepers(duration)[0].pid))
    window.type("\x03")
    window.await_prompt()
    assert window.run("echo $?") == "130\n"
    assert not sleepers(duration)

    window.type("yes flood\r")
    window.expect("flood\nflood\n")
    window.type("\x03")
    window.await_prompt()
    window.type("\x04")
    assert window.wait() == 130


def is_in_foreground(pid):
    with open(f"/proc/{pid}/stat") as file:
        fields = file.read().rpartition(") ")[2].split()
    return fields[2] == fields[5]


def test_a_large_paste_arrives_whole(window):
    text = "".join(f"line {number} äöü {'x' * (number % 70)}\n" for number in range(12000))
    window.type("stty -echo; echo go$?; sha256sum; stty echo\r")
    window.expect("go0")
    window.type(text + "\x04")
    assert hashlib.sha256(text.encode()).hexdigest() in window.await_prompt()


@on_one_runtime
def test_vim_and_less(window, project):
    window.type("vim -u NONE notes.txt\r")
    window.expect(r"\[New")
    window.type("ifirst\rsecond\x1b:wq\r")
    window.await_prompt()
    assert (project / "notes.txt").read_text() == "first\nsecond\n"
    assert [(entry.text, [change.path for change in entry.changes]) for entry in history(project)] == [
        ("vim -u NONE notes.txt", ["notes.txt"])
    ]
    window.type("seq 1000 | less\r")
    window.expect("39\n")
    window.type("G")
    window.expect(r"1000\n\(END\)")
    window.type("q")
    window.await_prompt()


@on_one_runtime
def test_lines_typed_ahead_and_pasted_are_each_an_entry(window, project):
    window.type("touch a\rtouch b\r\x1b[200~touch c\rcat >d <<END\r text\rEND\r\x1b[201~\recho done$?\r")
    window.expect("done0")
    assert [entry.text for entry in history(project)] == [
        "touch a",
        "touch b",
        "touch c",
        "cat >d <<END\n text\nEND\n",
    ]


@on_one_runtime
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_puts_the_terminal_back_and_keeps_the_history(window, project, number):
    duration = marker()
    window.type(rf"printf '\e[?1049h\e[?25l\e[?1000h'; touch made; sleep {duration}" + "\r")
    eventually(lambda: sleepers(duration))
    window.expect("\n")
    window.until(lambda: b"\x1b[?1000h" in window.raw)
    window.process.send_signal(number)
    assert window.wait() == 128 + number
    ending = window.raw.rpartition(b"\x1b[?1000h")[2]
    assert all(undoing in ending for undoing in (b"\x1b[?1049l", b"\x1b[?25h", b"\x1b[?1000l"))
    assert not sleepers(duration)
    assert [change.path for change in history(project)[0].changes] == ["made"]
    assert records()[-1]["exit_code"] == 128 + number


@on_one_runtime
def test_closing_the_window_ends_the_sandbox(window, project):
    duration = marker()
    window.type(f"touch made; nohup sleep {duration} >/dev/null\r")
    eventually(lambda: sleepers(duration))
    os.close(window.fd)
    window.fd = os.open(os.devnull, os.O_RDONLY)
    assert window.process.wait(60) == 129
    assert not sleepers(duration)
    assert [change.path for change in history(project)[0].changes] == ["made"]


@on_one_runtime
def test_the_sandbox_cannot_use_the_clipboard(window):
    window.run(r"printf '\e]52;c;?\a\e]0;title\a'")
    assert b"\x1b]52" not in window.raw
    assert b"\x1b]0;title\x07" in window.raw


def without_a_terminal(project, runtime, *words, stdin=b""):
    command = [sys.executable, "-P", "-m", "executor", "shell", "--runtime", runtime, *words]
    return subprocess.run(
        command, input=stdin, capture_output=True, cwd=project, env=environment(project.parent, {})
    )


@on_one_runtime
def test_a_shell_with_no_terminal_says_what_to_use(project, runtime):
    done = without_a_terminal(project, runtime, stdin=b"touch made\n")
    assert done.returncode == 125
    assert b"standard input is not a terminal" in done.stderr
    assert b"executor run" in done.stderr
    assert not (project / "made").exists()


def test_a_program_with_no_terminal_gets_pipes(project, runtime):
    data = bytes(range(256)) * 8192
    done = without_a_terminal(
        project, runtime, "--", "sh", "-c", 'tee "$0"; echo oops >&2; exit 3', "a b", stdin=data
    )
    assert (done.returncode, done.stdout == data) == (3, True)
    assert done.stderr.startswith(b"oops\n")
    assert (project / "a b").read_bytes() == data
    assert history(project)[0].text.endswith("exit 3' 'a b'")


@on_one_runtime
def test_a_program_that_is_not_there(open_window):
    window = open_window("no-such-program")
    assert window.wait() == 127
    assert "no-such-program is not in the sandbox" in window.text
