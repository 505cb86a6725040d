"""Running a command for a framework that expects a process of its own, and all of its output."""

import shlex
from collections.abc import Mapping


def in_subshell(folder: str, variables: Mapping[str, str], words: list[str]) -> str:
    """A command that runs `words` in `folder`, and leaves the shell's own state as it was."""
    steps = [["cd", "--", folder]]
    if variables:
        steps.append(["export", "--", *(f"{name}={value}" for name, value in variables.items())])
    steps.append(words)
    return f"( {' && '.join(map(shlex.join, steps))} )"


class OutputCollector:
    """An `on_output` listener, for output that a program will parse. It keeps `limit` bytes of each stream."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._kept = {"stdout": bytearray(), "stderr": bytearray()}
        self.overflowed = False

    def __call__(self, stream: str, chunk: bytes) -> None:
        room = self._limit - len(self._kept[stream])
        self._kept[stream] += chunk[:room]
        self.overflowed |= len(chunk) > room

    def text(self, stream: str) -> str:
        """What was kept of "stdout" or "stderr"."""
        return self._kept[stream].decode(errors="replace")
