"""A restart of the sandbox takes nobody by surprise."""

import os
import signal
import time

import psutil
import pytest

from tests.support import eventually, marker, repository, sleepers
from tests.terminal.window import records, save_at_once

pytestmark = pytest.mark.local
on_one_runtime = pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)
SECRET = "API_KEY=f81d4fae7dec11d0a76500a0c91e6bf6\n"
PAUSED = r"Go on without a restart\? \[y/n\] "


def open_editor(window):
    window.type("vim -u NONE --cmd 'set nocompatible' notes.txt\r")
    window.expect(r"\[New")
    window.type("iunsaved work\x1b")
    window.expect("unsaved work")


def test_an_idle_shell_restarts_with_its_state_and_the_keys_typed(open_window, project):
    (project / "sub").mkdir()
    window = open_window()
    window.run("cd sub; kept='a b'; alias hi='echo hello'; f() { echo in f; }")
    window.type("cat ../.env; hi $kept")
    window.expect(r"hi \$kept")
    save_at_once(project / ".env", SECRET)
    window.expect("The sandbox restarts, because .env had to be hidden")
    window.await_prompt()
    assert "executor-placeholder\nhello a b\nin f\n" in window.run("; f")


@on_one_runtime
def test_a_line_that_races_with_a_new_secret_runs_once_and_hidden(window, project):
    for number in range(3):
        save_at_once(project / f".env.{number}", SECRET)
        window.type(f"cat .env.{number} >> seen; echo done$?\r")
        window.expect("done0")
        window.await_prompt()
    assert (project / "seen").read_text().count("executor-placeholder") == 3


@on_one_runtime
def test_an_editor_is_paused_and_can_save_first(window, project):
    open_editor(window)
    save_at_once(project / ".env", SECRET)
    assert "vim -u NONE" in window.answer(PAUSED, "some words that were meant for the editor")
    window.answer(PAUSED, "y")
    window.expect("unsaved work")
    window.type(":wq\r")
    window.expect("The sandbox restarts")
    window.await_prompt()
    assert (project / "notes.txt").read_text() == "unsaved work\n"
    assert "executor-placeholder" in window.run("cat .env")
    assert [record["text"] for record in records() if record["kind"] == "approval"] == [
        "go on without a restart, though .env had to be hidden from it"
    ]


@on_one_runtime
def test_an_editor_that_is_hung_up_keeps_its_work(window, project):
    duration = marker()
    window.run(f"nohup sleep {duration} >/dev/null 2>&1 &")
    open_editor(window)
    save_at_once(project / ".env", SECRET)
    window.expect(PAUSED)
    assert sleepers(duration)[0].status() == psutil.STATUS_STOPPED
    window.type("n\r")
    window.await_prompt()
    assert not sleepers(duration)
    assert b"unsaved work" in (project / ".notes.txt.swp").read_bytes()


@on_one_runtime
def test_a_suspended_editor_can_be_brought_back_while_a_restart_waits(window, project):
    open_editor(window)
    window.type("\x1a")
    window.await_prompt()
    save_at_once(project / ".env", SECRET)
    window.answer(PAUSED, "y")
    window.type("cat .env\r")
    window.answer(r"Restart it, and run the line\? \[y/n\] ", "n")
    window.await_prompt()
    window.type("fg\r")
    window.expect("unsaved work")
    window.type(":wq\r")
    window.expect("The sandbox restarts")
    assert (project / "notes.txt").read_text() == "unsaved work\n"
    assert "f81d4fae" not in window.text


@on_one_runtime
def test_an_approved_line_gets_its_mounts_and_the_next_does_not(open_window, project):
    repository(project, {"a": ""})
    (project / "large").write_bytes(bytes(5000))
    window = open_window(settings="[limits]\njournal_file_bytes = 4500")
    overwrite = "echo 'TOUCH LARGE' | tr A-Z a-z | sh"
    assert "Read-only file system" in window.run(overwrite)
    window.type("echo more >> large; read -p wait$?\r")
    window.answer(r"Run it\? .*: ", "y")
    window.expect("wait0")
    window.type("\x03")
    window.await_prompt()
    assert (project / "large").stat().st_size == 5005
    assert "Read-only file system" in window.run(overwrite)


@on_one_runtime
def test_a_sandbox_that_dies_is_replaced_and_said_so(window):
    duration = marker()
    window.run("kept=yes")
    window.type(f"sleep {duration}\r")
    guest = eventually(lambda: sleepers(duration))[0].parent().parent()
    os.kill(guest.pid, signal.SIGKILL)
    assert "lost" in window.await_prompt()
    assert window.run("echo $kept") == "yes\n"


@on_one_runtime
def test_a_program_that_is_hung_up_ends_with_the_cause(open_window, project):
    window = open_window("sh", "-c", "echo ready; read line")
    window.expect("ready")
    save_at_once(project / ".env", SECRET)
    window.answer(PAUSED, "n")
    assert window.wait() == 125
    assert "stopped, because .env had to be hidden" in window.text


@on_one_runtime
def test_a_hidden_files_new_keys_show_and_a_paste_that_is_cut_short_is_named(open_window, project):
    (project / ".env").write_text(SECRET)
    window = open_window()
    with open(project / ".env", "a") as file:
        file.write("PORT=4000\n")
    window.type("\x1b[200~cat .env\rtouch later\x1b[201~\r")
    assert "PORT=4000" in window.expect("pasted after this one did not run")
    window.await_prompt()
    assert not (project / "later").exists()


WAKES_ITSELF = """
import ctypes, signal, struct
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
signal.signal(signal.SIGCONT, lambda *_: None)
libc.timer_create(1, struct.pack("Pii48x", 0, signal.SIGCONT, 0), ctypes.byref(timer))
libc.timer_settime(timer, 0, struct.pack("4l", 0, 10**7, 0, 10**7), None)
open("/tmp/armed", "w").close()
while True:
    signal.pause()
"""


@on_one_runtime
def test_a_process_that_will_not_stay_paused_is_killed(window, project):
    duration = marker()
    (project / "wake.py").write_text(WAKES_ITSELF)
    window.run(f"python3 wake.py & sleep {duration} & until [ -e /tmp/armed ]; do sleep .05; done")
    eventually(lambda: sleepers(duration))
    save_at_once(project / ".env", SECRET)
    eventually(lambda: not sleepers(duration))


@on_one_runtime
def test_a_signal_just_before_a_question_ends_the_shell(window, project):
    def type_on():
        # The question waits until the keyboard is quiet.
        for _ in range(30):
            window.type(" ")
            time.sleep(0.01)

    duration = marker()
    window.type(f"sleep {duration}\r")
    (sleeper,) = eventually(lambda: sleepers(duration))
    save_at_once(project / ".env", SECRET)
    eventually(lambda: type_on() or sleeper.status() == psutil.STATUS_STOPPED)
    type_on()
    window.process.terminate()
    type_on()
    assert window.wait() == 128 + signal.SIGTERM


@on_one_runtime
def test_a_file_that_is_planted_again_pauses_the_terminal(window, project):
    window.type("for i in 1 2; do echo $i > .envrc; while [ -e .envrc ]; do sleep .05; done; done; read\r")
    assert "kept rewriting .envrc" in window.answer(PAUSED, "y")
    window.type("\r")
    assert "quarantine" in window.await_prompt()
    assert not (project / ".envrc").exists()
