"""A child process on the far end of a channel: bubblewrap, or a worker where no sandbox can hold one."""

import os
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence

from executor.runtimes.channel import Channel
from executor.util.forks import drop_on_fork, no_fork


class ChildProcess(Channel):
    def __init__(
        self, argv: list[str], environment: Mapping[str, str] = {}, pass_fds: Sequence[int] = ()
    ) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed by stop
        with no_fork:
            ours, theirs = socket.socketpair()
            super().__init__(ours)
            drop_on_fork(theirs)
        # Room for the whole guest, so that the host can get on with other work while the child starts.
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 19)
        # Popen reads a pipe to its end, which a forked child's copy would put off.
        with no_fork, theirs:
            self.process = subprocess.Popen(
                argv,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._errors,
                cwd="/",
                env=environment,
                pass_fds=pass_fds,
                start_new_session=True,
            )

    def error_output(self) -> str:
        return (
            "" if self._errors.closed else os.pread(self._errors.fileno(), 8192, 0).decode(errors="replace")
        )

    def kill(self) -> None:
        self.process.kill()

    def stop(self) -> None:
        self.hang_up()
        if self.inherited:
            return
        if self.process.poll() is None:
            self.kill()
        self.process.wait()
        self._errors.close()
