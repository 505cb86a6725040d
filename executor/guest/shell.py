"""One bash for one command, started ahead of time.

A waiting shell has run nothing that a command wrote, so while no job lives no sandboxed code runs.
"""

from __future__ import annotations

import _socket as socket
import os
import signal

from executor.guest import files, lockdown, processes
from executor.guest.protocol import RUN_FOLDER
from executor.guest.state import SAVE_FUNCTION, ShellState, quote

CONTROL_FD, _TEXT_FD, _STDIN_FD = 60, 61, 62
_STATUS_PATH = f"{RUN_FOLDER}/status"
_JOB_STATUS_PATH = f"{RUN_FOLDER}/job-status"

# So that bash loads its locale while it waits, and looks up no account.
_ENVIRONMENT = {"LANG": "C.UTF-8", "SHELL": "/bin/bash"}
_SAVE = r"[[ ${__executor_saved+set} ]] || __executor_save"
# Taking a process apart is half of a short command's time. So a shell with nothing left to do leaves its status
# and stops, and is killed once the host has its answer. Stopped, it reaps no job, so the guest gets their statuses.
# If it has reaped its last job already, it is continued, and tells that one's.
_PARK = (
    r"[[ ! ${__executor_ended+set} ]] || "
    rf'! \builtin echo "$$ $__executor_ended ${{!-}}" >|{_STATUS_PATH} || {{ \builtin kill -STOP "$$"; '
    rf'[[ ! ${{!-}} || -e /proc/$! ]] || {{ \builtin wait $!; \builtin echo "$! $?" >|{_JOB_STATUS_PATH}; }}; }}'
)
_PROGRAM = "; ".join(
    [
        SAVE_FUNCTION,
        # Out of memory, the kernel must pick a command and not the guest.
        "{ echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null",
        'eval "$1"; shift',
        f'echo "$BASHOPTS" >&{CONTROL_FD}',
        f"trap '{{ {_SAVE}; {_PARK}; }} >/dev/null 2>&1' EXIT",
        f"read -u {CONTROL_FD} __executor_go || {{ trap - EXIT; exit; }}",
        f"IFS= read -r -d '' -u {_TEXT_FD} __executor_setup",
        f"IFS= read -r -d '' -u {_TEXT_FD} __executor_load",
        f"IFS= read -r -d '' -u {_TEXT_FD} __executor_command",
        'eval "$__executor_setup"',
        'eval "$__executor_load" >/dev/null 2>&1 && :',
        r'\builtin eval -- "$__executor_command"',
        # A command's own EXIT trap replaces ours, so an ordinary end saves here.
        rf'{{ __executor_ended=$?; {_SAVE}; }} >/dev/null 2>&1; \builtin exit "$__executor_ended"',
    ]
)
_CHAINING_TRAP = (
    r"""
__executor_functions+=(trap)
trap() {
    builtin trap "$@" || return
    [[ $BASHPID == "$$" ]] || return 0
    eval "set -- $(builtin trap -p EXIT)"
    [[ ${3-} == *__executor_save* ]] || builtin trap -- "${3-}"$'\n''{ @SAVE@; } >/dev/null 2>&1' EXIT
}
"""
).replace("@SAVE@", _SAVE)


def exit_trap_guard(command: bytes) -> bytes:
    """Shell text that keeps our EXIT trap after a command's own. A function would change what the others mean."""
    sets_exit_trap = b"trap" in command and b"EXIT" in command
    others = any(name in command for name in (b"RETURN", b"DEBUG", b"ERR"))
    return _CHAINING_TRAP.encode() if sets_exit_trap and not others else b""


def take_late_job_status() -> bytes:
    """The process id and status of a last job that ended after its shell had listed it as running."""
    told = files.read_or_empty(_JOB_STATUS_PATH, 32).strip()
    if told:
        files.remove(_JOB_STATUS_PATH)
    return told


def find_bash() -> str:
    for folder in os.environ.get("PATH", "").split(":"):
        if os.access(f"{folder}/bash", os.X_OK):
            return f"{folder}/bash"
    raise FileNotFoundError(2, "the image has no bash; `executor image build --from IMAGE` adds it")


class Shell:
    def __init__(self, bash: str, keep_apart: bool, preloaded: bytes) -> None:
        self.preloaded = preloaded
        self.control, theirs = socket.socketpair()
        self.stdout, out = os.pipe()
        self.stderr, err = os.pipe()
        self._text = lockdown.memory_file(b"command")
        self._stdin = lockdown.memory_file(b"stdin")
        wanted = (
            (out, 1),
            (err, 2),
            (theirs.fileno(), CONTROL_FD),
            (self._text, _TEXT_FD),
            (self._stdin, _STDIN_FD),
        )
        try:
            self.pid = os.fork()
            if self.pid == 0:
                self._become_bash(bash, wanted, keep_apart)
        except OSError:
            self.discard()
            raise
        finally:
            theirs.close()
            os.close(out)
            os.close(err)

    def _become_bash(self, bash: str, wanted: tuple[tuple[int, int], ...], keep_apart: bool) -> None:
        try:
            os.setsid()
            if keep_apart:
                lockdown.keep_apart()
            lockdown.adopt_orphans()
            for fd, target in wanted:
                os.dup2(fd, target)
            arguments = ("bash", "--norc", "--noprofile", "-c", _PROGRAM, "bash", self.preloaded)
            os.execve(bash, arguments, _ENVIRONMENT)
        finally:
            os._exit(127)

    def default_shopts(self) -> bytes | None:
        """Wait until bash is ready. None if it died, or a job stopped it."""
        self.control.settimeout(5)
        try:
            return self.control.recv(4096).strip() or None
        except OSError:
            return None

    def start(
        self, load: bytes, state: ShellState, command: bytes, setup: bytes, stdin: bytes, merge: bool
    ) -> None:
        redirections = (b" 2>&1" if merge else b"") + (b" <&%d" % _STDIN_FD if stdin else b"")
        setup += b"\nexec%s %d>&- %d>&-\n" % (redirections, _TEXT_FD, _STDIN_FD)
        # As in a terminal, a deleted folder stays the working one: relative paths must not mean something else.
        void = RUN_FOLDER.encode() + b"/deleted"
        cwd = quote(state.cwd)
        setup += b"cd -- %s 2>/dev/null || { mkdir -p %s; cd %s && rmdir %s || exit; PWD=%s; }" % (
            (cwd, void, void, void, cwd)
        )
        for fd, data in ((self._text, b"\0".join([setup, load, command, b""])), (self._stdin, stdin)):
            if data:
                lockdown.fill_memory_file(fd, data)
        self.control.send(b"\n", socket.MSG_NOSIGNAL)
        os.close(self._text)
        os.close(self._stdin)

    def parting_status(self) -> int | None:
        """Of a shell that has stopped. None if it was in the middle of its command, or has more to tell."""
        words = files.read_or_empty(_STATUS_PATH, 48).split()
        files.remove(_STATUS_PATH)
        if len(words) < 2 or words[0] != b"%d" % self.pid or not words[1].isdigit():
            return None
        if len(words) > 2 and not os.path.exists(b"/proc/" + words[2]):
            processes.send(self.pid, signal.SIGCONT)
            return None
        return int(words[1])

    def discard(self) -> None:
        """Closing the control socket ends a shell that was never started."""
        self.control.close()
        for fd in (self.stdout, self.stderr, self._text, self._stdin):
            os.close(fd)


def reserve_descriptors() -> tuple[int, int]:
    """Move the channel off the standard streams, and keep the shells' descriptor numbers free of ours."""
    channel = os.dup(0), os.dup(1)
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    for fd in (CONTROL_FD, _TEXT_FD, _STDIN_FD):
        os.dup2(null, fd, inheritable=False)
    return channel


def reset_signals() -> None:
    """Commands inherit ignored signals, and can send PID 1 any signal that has a handler."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
