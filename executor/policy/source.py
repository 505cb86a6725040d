"""The policy of a live session: where it came from, and what a person has changed in it since."""

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress

from executor.model.errors import PolicyError
from executor.policy.load import is_auto, read_policy, read_with_files
from executor.policy.network import POLICY_FILE
from executor.policy.schema import Policy
from executor.policy.trust import latest_copy

# What a running sandbox can take over. The rest is in its mounts, limits and records.
_LIVE = {"name": True, "gate": True, "profiles": True, "sandbox": {"publish"}}


def _stamps(files: Iterable[str]) -> dict[str, object]:
    stamps: dict[str, object] = dict.fromkeys(files)
    for path in stamps:
        with suppress(OSError):
            status = os.stat(path)
            stamps[path] = status.st_ino, status.st_size, status.st_ctime_ns
    return stamps


def differs_in_more_than_network(one: Policy, other: Policy) -> bool:
    return one.model_dump(exclude=_LIVE) != other.model_dump(exclude=_LIVE)  # type: ignore[arg-type]


class PolicySource:
    """Invariant: of a file that the sandbox can write, a reload takes only the copy that a person trusted last."""

    def __init__(self, name: str | os.PathLike[str], workspace: str) -> None:
        self._workspace = workspace
        self._own_file = os.path.join(workspace, POLICY_FILE) if is_auto(name) else None
        self._stamps = self._look([self._own_file] if self._own_file else [])
        self.policy, self._files = read_with_files(name, workspace)
        # Its path from now on, whatever becomes of the working folder.
        self._name = name if self._own_file else self.policy.name
        self._stamps = self._look(self._files) | self._stamps
        self.warning = self._warning(self._files)

    @staticmethod
    def _look(files: Iterable[str]) -> dict[str, object]:
        return _stamps(each for path in files for each in (path, latest_copy(path)))

    def reload(self) -> bool:
        """Whether `policy` is another now. After a PolicyError it is the same, until a file changes again."""
        if not self._stamps or (stamps := _stamps(self._stamps)) == self._stamps:
            return False
        known, self._stamps, earlier = self._stamps, stamps, self.policy
        self._files = {
            path: content
            for path, content in self._files.items()
            if stamps[latest_copy(path)] in (None, known[latest_copy(path)])
        }
        self.policy, self._files = read_with_files(self._name, self._workspace, self._files)
        self._stamps = self._look(self._files) | stamps
        self.warning = self._warning(self._files)
        return self.policy != earlier

    def _warning(self, files: dict[str, bytes]) -> str:
        """About a file that is not in force as it reads now."""
        if self._own_file and self._own_file not in files and os.path.lexists(self._own_file):
            return self._about(self._own_file, "is not trusted, so the default policy applies")
        for path, content in files.items():
            with suppress(PolicyError):
                if read_policy(path) == content:
                    continue
            return self._about(path, "has changed since it was trusted, so the trusted version applies")
        return ""

    def _about(self, path: str, state: str) -> str:
        name = os.path.relpath(path, self._workspace)
        return f"{name} {state}. To use it, the user reads it, then runs: executor policy trust {shlex.quote(path)}"
