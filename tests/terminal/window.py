"""A person's terminal window, with `executor shell` in it."""

import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios
import time

import executor
from tests import support

PROMPT = r"\(sandbox\) \S+ [$#] "
_KEPT_VARIABLES = ("PATH", "EXECUTOR_", "DOCKER_", "XDG_RUNTIME_DIR", "COVERAGE_")
_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|[ -/]*[0-~])|[\r\x0f]")
# The terminal must be the controlling one of a new session.
_LOGIN = "import os, sys; os.login_tty(0); os.execv(sys.executable, sys.orig_argv[:1] + sys.argv[1:])"


def environment(home, variables):
    """Nothing of this machine's agents or keys."""
    kept = {name: value for name, value in os.environ.items() if name.startswith(_KEPT_VARIABLES)}
    return {**kept, "HOME": str(home), "TERM": "xterm-256color", "LANG": "C.UTF-8", **variables}


def history(project):
    """Oldest first."""
    return executor.History(project).log()[::-1]


def records():
    return list(executor.Evidence().records())


class Window:
    def __init__(self, project, home, arguments, variables):
        self.fd, self.device = os.openpty()
        os.set_blocking(self.fd, False)
        self.resize(40, 200)
        self.settings = termios.tcgetattr(self.device)
        self.raw = b""
        self._seen = 0
        self.process = subprocess.Popen(
            [sys.executable, "-c", _LOGIN, "-P", "-m", "executor", "shell", *arguments],
            stdin=self.device,
            cwd=project,
            env=environment(home, variables),
        )

    @property
    def text(self):
        return _SEQUENCE.sub("", self.raw.decode(errors="replace"))

    def resize(self, rows, columns):
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def _read(self, seconds, writing=False):
        readable, writable, _ = select.select([self.fd], [self.fd] if writing else [], [], seconds)
        if readable:
            self.raw += os.read(self.fd, 1 << 16)
        return writable if writing else readable

    def type(self, keys):
        rest = keys.encode()
        while rest:
            if self._read(1, writing=True):
                rest = rest[os.write(self.fd, rest[:1024]) :]

    def until(self, condition):
        deadline = time.monotonic() + 60 * support.SLOWNESS
        while not (found := condition()):
            assert time.monotonic() < deadline, re.sub(" +", " ", self.text)[-3000:]
            self._read(0.05)
        return found

    def expect(self, pattern):
        """Waits for the pattern in what has not been expected yet, and gives the text before it."""
        start = self._seen
        found = self.until(lambda: re.compile(pattern).search(self.text, start))
        self._seen = found.end()
        return found.string[start : found.start()]

    def settle(self):
        """Until a program has stopped drawing, or has had ample time to."""
        deadline = time.monotonic() + 5
        while self._read(1.5) and time.monotonic() < deadline:
            pass

    def await_prompt(self):
        return self.expect(PROMPT)

    def run(self, line):
        """Gives what the line and the executor wrote."""
        self.type(f"{line}\r")
        return self.await_prompt().partition("\n")[2]

    def answer(self, question, word):
        before = self.expect(question)
        self.type(f"{word}\r")
        return before

    def wait(self):
        """The exit status. The terminal must be as it was found."""
        self.until(lambda: self.process.poll() is not None)
        while self._read(0):
            pass
        assert termios.tcgetattr(self.device) == self.settings
        return self.process.returncode

    def close(self):
        self.process.terminate()
        try:
            self.until(lambda: self.process.poll() is not None)
        finally:
            self.process.kill()
            self.process.wait()
            for fd in (self.fd, self.device):
                if fd >= 0:
                    os.close(fd)


def save_at_once(path, content):
    """For a file at the top of the workspace. A draft beside it could be seen, and cause a restart of its own."""
    draft = path.parent.with_name("draft")
    draft.write_text(content)
    draft.replace(path)
