"""Named volumes that keep a workspace's copy from one sandbox to the next.

They are a cache: the mirror checks what it finds in one, and losing one costs only time. Each copy has a folder of
notes on the host, which is locked while a sandbox uses the copy.
"""

import hashlib
import os
import secrets
import shutil
import socket
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from typing import Any

import docker
from docker.errors import APIError, DockerException

from executor.guest import files
from executor.model.errors import RuntimeUnavailable
from executor.model.spec import ADDITIONS, HOME
from executor.runtimes import engine
from executor.util.files import write_atomically
from executor.util.locks import LockFile
from executor.util.paths import is_within, make_state_folder, state_home

PREFIX = "executor-copy-"

_NOTES, _WORKSPACE, _MACHINE = (
    f"contained-executor.copy.{name}" for name in ("notes", "workspace", "machine")
)
# Of one workspace. A further sandbox at the same time gets volumes that go with it.
_MOST_AT_ONCE = 4
# On one engine, besides those in use.
_MOST_KEPT = 16
_LONGEST_UNUSED_SECONDS = 30 * 24 * 3600
_ENDED = ("exited", "dead", "removing")


def _digest(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:24]


def _all_notes(workspace: str) -> str:
    return os.path.join(state_home(), "copies", _digest(workspace))


def _token_in(notes: str) -> str:
    return files.read_or_empty(os.path.join(notes, "token"), 64).decode(errors="replace")


class KeptCopy:
    """Holds the lock on `notes` until it is closed."""

    def __init__(self, api: docker.APIClient, workspace: str, notes: str, lock: LockFile) -> None:
        self._api, self._workspace, self._notes, self._lock = api, workspace, notes, lock
        # The mirror's. Where it is missing, the last opening failed, and the volumes are given up.
        self.inventory = os.path.join(notes, "inventory")
        self._token = _token_in(notes) if os.path.exists(self.inventory) else ""
        self._volumes: list[str] = []
        if not self._token.isalnum():
            self._token = secrets.token_hex(8)
            write_atomically(os.path.join(notes, "token"), self._token.encode())
        os.utime(notes)

    @classmethod
    def take(cls, api: docker.APIClient, workspace: str, mounts: list[dict[str, Any]]) -> "KeptCopy | None":
        """Give names to those of a request's `mounts` that are worth keeping."""
        for number in range(_MOST_AT_ONCE):
            make_state_folder(notes := os.path.join(_all_notes(workspace), str(number)))
            with ExitStack() as stack:
                lock = stack.enter_context(LockFile(notes, os.O_RDONLY))
                if not lock.try_acquire():
                    continue
                kept = cls(api, workspace, notes, lock)
                names = kept._name_volumes(mount["Target"] for mount in mounts if mount["Type"] == "volume")
                # A killed owner's sandbox may still be running.
                if kept.users():
                    continue
                tidy(api)
                kept._create_volumes()
                for mount in mounts:
                    if mount["Target"] in names:
                        mount["Source"] = names[mount["Target"]]
                stack.pop_all()
                return kept
        return None

    def _name_of(self, target: str) -> str:
        return f"{PREFIX}{self._token}-{_digest(target)[:8]}"

    def _name_volumes(self, targets: Iterable[str]) -> dict[str, str]:
        wanted = (each for each in targets if each not in ("/tmp", HOME) or is_within(self._workspace, each))
        names = {target: self._name_of(target) for target in wanted}
        self._volumes = list(names.values())
        return names

    def _create_volumes(self) -> None:
        labels = {_NOTES: self._notes, _WORKSPACE: self._workspace, _MACHINE: socket.gethostname()}
        for name in self._volumes:
            try:
                volume = self._api.inspect_volume(name)
            except APIError:
                volume = self._api.create_volume(name, labels=labels)
            if volume.get("Options") or volume.get("Driver") != "local":
                raise RuntimeUnavailable(
                    f"the volume {name} is not a plain one. Remove it: docker volume rm {name}"
                )

    def users(self) -> set[str]:
        """The containers that could write to it."""
        # Every sandbox that has any of the volumes has this one.
        found = self._api.containers(all=True, filters={"volume": self._name_of(ADDITIONS)})
        return {container["Id"] for container in found if container["State"] not in _ENDED}

    def close(self) -> None:
        self._lock.close()


def _last_use(token: str, volume: dict[str, Any]) -> float:
    """0 for a copy that can never be used again."""
    labels = volume.get("Labels") or {}
    notes = labels.get(_NOTES, "")
    with suppress(OSError):
        if notes and _token_in(notes) == token:
            return os.stat(notes).st_mtime if os.path.isdir(labels[_WORKSPACE]) else 0
        if notes and labels.get(_MACHINE) == socket.gethostname():
            with suppress(FileNotFoundError):
                os.listdir(notes)
            return 0
    # Another machine's, or another user's.
    with suppress(KeyError, ValueError):
        return datetime.fromisoformat(volume["CreatedAt"]).timestamp()
    return time.time()


def tidy(api: docker.APIClient) -> None:
    """Remove the copies of deleted workspaces, and those that were used longest ago."""
    copies: dict[str, list[dict[str, Any]]] = {}
    for volume in api.volumes({"name": PREFIX, "dangling": True})["Volumes"] or ():
        if volume["Name"].startswith(PREFIX):
            copies.setdefault(volume["Name"].removeprefix(PREFIX).partition("-")[0], []).append(volume)
    by_use = sorted(
        ((_last_use(token, volumes[0]), token) for token, volumes in copies.items()), reverse=True
    )
    for rank, (used, token) in enumerate(by_use):
        if rank >= _MOST_KEPT or used < time.time() - _LONGEST_UNUSED_SECONDS:
            _remove(api, token, copies[token])


def _remove(api: docker.APIClient, token: str, volumes: list[dict[str, Any]]) -> None:
    notes = (volumes[0].get("Labels") or {}).get(_NOTES, "")
    # The engine refuses to remove a volume that a container has.
    with suppress(APIError, OSError), ExitStack() as stack:
        # A label is the engine's word, so only what lies in our own folder is deleted.
        is_ours = is_within(os.path.normpath(notes), state_home()) and _token_in(notes) == token
        if is_ours and not stack.enter_context(LockFile(notes, os.O_RDONLY)).try_acquire():
            return
        for volume in volumes:
            api.remove_volume(volume["Name"])
        if is_ours:
            os.unlink(os.path.join(notes, "inventory"))


def remove_copies(workspaces: Iterable[str]) -> None:
    """Of deleted workspaces. An engine that does not answer now loses them when a sandbox next gets a copy there."""
    folders = [folder for folder in map(_all_notes, workspaces) if os.path.isdir(folder)]
    if folders:
        with suppress(RuntimeUnavailable, DockerException, OSError), closing(engine.connect()) as api:
            tidy(api)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
