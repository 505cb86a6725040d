"""The private record of what is trusted and what is held. A version is on disk before anything names it."""

import json
import os
import zlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from executor.model.errors import WorkspaceError
from executor.util.files import Sync, write_atomically
from executor.util.paths import is_within
from executor.workspace.quarantine.files import FileSnapshot, FileVersion, snapshot_of
from executor.workspace.quarantine.rules import FileKind

FORMAT = 1
ID_LENGTH = 8
# Among the displaced versions: there was no file, until the sandbox checked one out.
ABSENT = FileVersion(0, "", copied=False)
# A copy may hold a secret, which a search of the state folder must not print. Copies of old have no ending.
_PACKED = ".z"


class Watch(NamedTuple):
    """Why a file is watched."""

    kind: FileKind
    # The folder that the file configures, and the file's path as seen from there.
    project: bytes
    role: bytes


class TrustedFile(NamedTuple):
    version: FileVersion
    watch: Watch


@dataclass(frozen=True, slots=True)
class Quarantined:
    """One change that is held for review. `reason` says why, and `path` is relative to the workspace."""

    id: str
    path: str
    reason: str
    time: float
    # None if the change was a deletion.
    version: FileVersion | None
    # What was left at the path.
    put_back: FileVersion | None
    # Only some settings were taken out, and `version` holds just those.
    partial: bool = False
    # Where it waits in the workspace, if it could not be copied.
    aside: str | None = None

    @property
    def notice(self) -> str:
        return (
            f"The change to {self.path} was quarantined: {self.reason}. "
            f"It may be a person's own edit. They can review it with: executor quarantine show {self.id}, "
            f"and put it back with: executor quarantine release {self.id}"
        )


class QuarantineStore:
    def __init__(self, state_folder: str) -> None:
        self.folder = folder = os.path.join(state_folder, "quarantine")
        self._state_file = os.path.join(folder, "state.json")
        self._copies = os.path.join(folder, "copies")
        self._held = os.path.join(folder, "held")
        self._saved = ""
        self.trusted: dict[bytes, TrustedFile] = {}
        # Trusted versions that the sandbox moved or replaced, as `git stash` does. It may bring them back.
        self.displaced: list[tuple[bytes, TrustedFile]] = []
        # Tips from before any sandbox could write, from which a lost log of tips starts again.
        self.commits: list[str] = []
        self.policies: set[bytes] = set()
        # The folders besides the workspace that have been watched. Not every sandbox has all of them.
        self.roots: set[str] = set()

    @property
    def is_new(self) -> bool:
        return not self._saved

    @property
    def has_been_used(self) -> bool:
        return not self.is_new or os.path.exists(self._copies) or os.path.exists(self._held)

    def load(self) -> None:
        try:
            with open(self._state_file) as file:
                text = file.read()
            self._decode(json.loads(text))
            self._saved = text
        except (OSError, ValueError, LookupError, TypeError) as error:
            if not self.is_new:
                # This process knows what was in it, and a plant may be waiting for the sweep.
                self._decode(json.loads(self._saved))
                write_atomically(self._state_file, self._saved.encode(), sync=Sync.CONTENT_AND_NAME)
            elif not isinstance(error, FileNotFoundError):
                raise WorkspaceError(
                    f"{self._state_file} is damaged ({error}). Check the workspace's hooks and settings by "
                    "hand, then delete that file to trust them as they are."
                ) from error

    def _decode(self, state: dict[str, Any]) -> None:
        if state["format"] != FORMAT:
            raise WorkspaceError(
                f"the quarantine in {self.folder} has format {state['format']}, and this executor reads "
                f"format {FORMAT}. Use the executor that wrote it."
            )
        self.trusted = dict(map(_decoded, state["trusted"]))
        self.displaced = list(map(_decoded, state["displaced"]))
        self.commits = state["commits"]
        self.policies = set(map(os.fsencode, state["policies"]))
        self.roots = set(state.get("roots", ()))

    def save(self) -> None:
        state = {
            "format": FORMAT,
            "trusted": [_encoded(*item) for item in sorted(self.trusted.items())],
            "displaced": [_encoded(*item) for item in self.displaced],
            "commits": self.commits,
            "policies": sorted(map(os.fsdecode, self.policies)),
        }
        if self.roots:
            state["roots"] = sorted(self.roots)
        text = json.dumps(state)
        if text == self._saved:
            return
        write_atomically(self._state_file, text.encode(), sync=Sync.CONTENT_AND_NAME)
        self._saved = text
        self._delete_unused_copies()

    def roots_besides(self, present: Collection[str]) -> list[str]:
        """The folders that have been watched and are still there, less those within `present`."""
        self.load()
        there = (
            root for root in sorted(self.roots) if os.path.isdir(root) and os.path.realpath(root) == root
        )
        return [root for root in there if not any(is_within(root, top) for top in present)]

    def hold(self, item: Quarantined) -> None:
        os.makedirs(self._held, 0o700, exist_ok=True)
        content = json.dumps(asdict(item)).encode()
        write_atomically(os.path.join(self._held, item.id), content, sync=Sync.CONTENT_AND_NAME)

    def held(self) -> list[Quarantined]:
        """Oldest first."""
        items = []
        for path in Path(self._held).glob("?" * ID_LENGTH):
            try:
                items.append(_quarantined(json.loads(path.read_bytes())))
            except FileNotFoundError:
                continue
            except (OSError, ValueError, KeyError, TypeError) as error:
                raise WorkspaceError(f"{path} is damaged ({error}). Delete it to go on.") from error
        return sorted(items, key=lambda item: item.time)

    def forget(self, items: Iterable[Quarantined]) -> None:
        for item in items:
            Path(self._held, item.id).unlink(missing_ok=True)
        self._delete_unused_copies()

    def keep(self, found: FileSnapshot) -> None:
        if found.version.copied and self.content(found.version) is None:
            os.makedirs(self._copies, 0o700, exist_ok=True)
            path = os.path.join(self._copies, found.version.digest + _PACKED)
            write_atomically(path, zlib.compress(found.content.hex().encode()), sync=Sync.CONTENT)

    def content(self, version: FileVersion | None) -> bytes | None:
        """None if the copy is lost or damaged."""
        if version is None or not version.copied:
            return b""
        for ending in (_PACKED, ""):
            with suppress(OSError, ValueError, zlib.error):
                content = Path(self._copies, version.digest + ending).read_bytes()
                if ending:
                    content = bytes.fromhex(zlib.decompress(content).decode())
                if snapshot_of(version.mode, content).version == version:
                    return content
        return None

    def held_content(self, item: Quarantined) -> bytes:
        content = self.content(item.version)
        if content is None:
            raise WorkspaceError(
                f"the quarantine's copy of {item.path} is damaged or missing. "
                f"To discard it, run: executor quarantine drop {item.id}"
            )
        return content

    def _delete_unused_copies(self) -> None:
        # A damaged record may name any copy, so all stay until it is deleted.
        with suppress(FileNotFoundError, WorkspaceError):
            versions = [
                *(trusted.version for _, trusted in (*self.trusted.items(), *self.displaced)),
                *(version for item in self.held() for version in (item.version, item.put_back)),
            ]
            used = {version.digest for version in versions if version}
            for name in os.listdir(self._copies):
                if name.removesuffix(_PACKED) not in used:
                    os.unlink(os.path.join(self._copies, name))


def _encoded(path: bytes, trusted: TrustedFile) -> list[object]:
    kind, project, role = trusted.watch
    return [os.fsdecode(path), trusted.version, kind.name, os.fsdecode(project), os.fsdecode(role)]


def _decoded(fields: list[Any]) -> tuple[bytes, TrustedFile]:
    path, version, kind, project, role = fields
    watch = Watch(FileKind[kind], os.fsencode(project), os.fsencode(role))
    return os.fsencode(path), TrustedFile(FileVersion(*version), watch)


def _quarantined(fields: dict[str, Any]) -> Quarantined:
    versions = {name: fields[name] and FileVersion(*fields[name]) for name in ("version", "put_back")}
    return Quarantined(**{**fields, **versions})
