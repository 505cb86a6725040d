"""Which paths in the workspace the sandbox must not see: untracked secrets, and the host's sockets."""

import errno
import fnmatch
import hashlib
import json
import os
import re
import socket
import stat
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

from executor.git.index import staged_blobs
from executor.git.objects import is_blob_of
from executor.git.repository import gitdir_in
from executor.guest import files
from executor.model.errors import WorkspaceError
from executor.secrets.detection import (
    DEPENDENCY_FOLDERS,
    HEAD_BYTES,
    SECRET_NAME,
    holds_secret,
    is_git_config,
    without_git_credentials,
)
from executor.util.files import write_atomically
from executor.workspace.state import workspace_state
from executor.workspace.tree import ROOT, Tree, parent_of

PLACEHOLDER = b"# executor hides this file from the sandbox. The policy's workspace.reveal can show it.\n"
MAX_HIDDEN = 1000

_FORMAT_VERSION = 1
_BY_CONTENT, _BY_LINK = "content", "link"
_MAX_CONFIG_BYTES = 16 << 20
_MAX_INDEX_BYTES = 1 << 30


class CoverKind(StrEnum):
    SECRET = "secret"
    GIT_CONFIG = "git config"
    SOCKET = "socket"
    FOLDER = "folder"


class Cover(NamedTuple):
    """What the sandbox sees in a path's place. A folder is covered by an empty one."""

    content: bytes = PLACEHOLDER
    kind: CoverKind = CoverKind.SECRET


def _compiled(pattern: str) -> re.Pattern[str]:
    """As in .gitignore: a pattern with no slash matches a name anywhere, and a folder's takes all inside."""
    body = pattern.removeprefix("./").removeprefix("**/").strip("/")
    is_anchored = "/" in pattern.rstrip("/") and not pattern.startswith("**/")
    starts = [body] if is_anchored else [body, f"*/{body}"]
    return re.compile("|".join(fnmatch.translate(start + end) for start in starts for end in ("", "/*")))


def _matcher(patterns: Iterable[str]) -> Callable[[str], str | None]:
    """A function that gives the first of the patterns that a path matches."""
    compiled = {pattern: _compiled(pattern) for pattern in patterns}
    return lambda path: next((pattern for pattern, form in compiled.items() if form.match(path)), None)


class _HiddenRecord:
    """What was hidden before, so that neither `git add -f` nor renaming its folder brings a secret to light."""

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, "hidden.json")
        self._saved = files.read_or_empty(self._path)
        try:
            stored: dict[str, Any] = json.loads(self._saved) if self._saved else {"version": _FORMAT_VERSION}
            if stored["version"] != _FORMAT_VERSION:
                raise ValueError(f"it has format {stored['version']}, from a newer release")
        except (ValueError, KeyError, TypeError) as error:
            raise WorkspaceError(f"cannot read {self._path}: {error}") from error
        self.paths: dict[str, bool] = stored.get("paths", {})
        # "NAME INODE" -> why. A hidden file keeps its name, since it is a mount point.
        self.files: dict[str, str] = stored.get("files", {})
        # Path -> digest, for secret files that the sandbox wrote itself.
        self.own: dict[str, str] = stored.get("own", {})

    def save(self) -> None:
        state = {"version": _FORMAT_VERSION, "paths": self.paths, "files": self.files, "own": self.own}
        if (self.paths or self.own) and (text := json.dumps(state).encode()) != self._saved:
            write_atomically(self._path, text)
            self._saved = text


def hidden_paths(workspace: str) -> Collection[str]:
    """Every path that a sandbox on this workspace has been kept from reading."""
    return _HiddenRecord(workspace_state(workspace, create=False)).paths


class Hider:
    """Keeps `covers` in step with the tree. `hide` and `reveal` are the policy's patterns."""

    def __init__(self, tree: Tree, state_folder: str, hide: Collection[str], reveal: Collection[str]) -> None:
        self.tree = tree
        self._cursor = tree.cursor()
        self._cursor.pending.update(tree)
        self._state_folder = state_folder
        self._reasons_in_force = {_BY_LINK, *hide}
        self._hide, self._reveal = _matcher(hide), _matcher(reveal)
        self._has_patterns = bool(hide)
        self._special_names = {key.rpartition(" ")[0] for key in _HiddenRecord(state_folder).files}
        self._candidates: set[bytes] = set()
        self.covers: dict[bytes, Cover] = {}
        # Secrets that git tracks: their content is in the repository, so hiding the file would hide nothing.
        self.tracked: set[bytes] = set()

    def update(
        self, own_sockets: Callable[[list[bytes]], Collection[bytes]], written: Collection[bytes] = ()
    ) -> bool:
        """Take in the tree's changes, and say whether the covers changed.

        `written` are paths that the command which just ran said it would write. A secret that appeared at one
        is the sandbox's own, and stays visible until something else changes it.
        """
        changed = self._cursor.take()
        if not changed:
            return False
        fresh = {path for path in changed if self._is_candidate(path)}
        touched = fresh or not self._candidates.isdisjoint(changed)
        if not touched and not (self._candidates and any(path.endswith(b"/index") for path in changed)):
            return False
        self._candidates = (self._candidates - changed) | fresh
        before = self.covers
        try:
            self._choose_covers(
                own_sockets, {path for path in written if path in changed and path not in before}
            )
        except BaseException:
            self._cursor.pending |= changed
            raise
        return self.covers != before

    def is_unjudged(self, path: bytes, stamp: bytes) -> bool:
        """Whether the file with this stamp could be a secret that the last update did not see."""
        is_new = path in self._cursor.pending or stamp != self.tree.stamp(path)
        return is_new and self._is_candidate(path)

    def _is_candidate(self, path: bytes) -> bool:
        entry = self.tree.get(path)
        if entry is None:
            return False
        if entry.is_folder:
            return path in self.tree.unreadable
        text = os.fsdecode(path)
        name = text.rpartition("/")[2]
        if (
            stat.S_ISSOCK(entry.mode)
            or name in self._special_names
            or (self._has_patterns and self._hide(text))
        ):
            return True
        return bool(SECRET_NAME.fullmatch(name)) and DEPENDENCY_FOLDERS.isdisjoint(text.split("/"))

    def _read(self, path: bytes, limit: int) -> bytes | None:
        try:
            with self.tree.folders() as folders, open(folders.open_file(path), "rb") as file:
                return file.read(min(limit, os.fstat(file.fileno()).st_size))
        except OSError:
            return None

    def _identity(self, path: bytes) -> str:
        entry = self.tree.get(path)
        return f"{os.fsdecode(os.path.basename(path))} {entry and entry.inode}"

    def _why_secret(self, path: bytes, name: str, record: _HiddenRecord) -> str | None:
        remembered = record.files.get(self._identity(path))
        if reason := self._hide(os.fsdecode(path)) or (remembered in self._reasons_in_force and remembered):
            return reason
        head = self._read(path, HEAD_BYTES)
        # A file of the owner's with no permissions is one chmod from being read.
        return _BY_CONTENT if head is None or holds_secret(name, head) else None

    def _find_secrets(self, record: _HiddenRecord) -> dict[bytes, str]:
        secrets = {}
        root = os.fsencode(self.tree.root)
        for path in self._candidates:
            entry, target = self.tree.get(path), path
            if entry and entry.is_symlink:
                target = os.path.relpath(os.path.realpath(os.path.join(root, path)), root)
                entry = self.tree.get(target)
            if not entry or not entry.is_file or any(self._reveal(os.fsdecode(p)) for p in (path, target)):
                continue
            if reason := self._why_secret(target, os.fsdecode(os.path.basename(path)), record):
                secrets[target] = reason if target == path or reason != _BY_CONTENT else _BY_LINK
        return secrets

    def _choose_covers(
        self, own_sockets: Callable[[list[bytes]], Collection[bytes]], written: set[bytes]
    ) -> None:
        record = _HiddenRecord(self._state_folder)
        secrets = self._find_secrets(record)
        blobs = self._staged(secrets)
        covers = dict.fromkeys(self.tree.unreadable, Cover(b"", CoverKind.FOLDER))
        tracked = set()
        for path, reason in secrets.items():
            text, content = os.fsdecode(path), self._read(path, _MAX_CONFIG_BYTES)
            digest = "" if content is None else hashlib.sha256(content).hexdigest()
            was_hidden = text in record.paths or self._identity(path) in record.files
            if path in written and digest and reason == _BY_CONTENT:
                record.own[text] = digest
            if record.own.get(text) == digest and reason == _BY_CONTENT:
                continue
            if path in blobs and (not was_hidden or is_blob_of(blobs[path], content or b"")):
                tracked.add(path)
                continue
            is_config = content and reason == _BY_CONTENT and is_git_config(os.path.basename(text), content)
            covers[path] = (
                Cover(without_git_credentials(content), CoverKind.GIT_CONFIG)
                if content and is_config
                else Cover()
            )
            record.paths[text], record.files[self._identity(path)] = True, reason
            self._special_names.add(os.path.basename(text))
            self._candidates.add(path)
        sockets = list(filter(self._is_live_socket, self._candidates))
        covers |= dict.fromkeys(
            set(sockets).difference(own_sockets(sockets) if sockets else ()), Cover(kind=CoverKind.SOCKET)
        )
        if len(covers) > MAX_HIDDEN:
            raise WorkspaceError(
                f"{len(covers):,} files would have to be hidden, such as {os.fsdecode(min(covers))}; the limit is "
                f"{MAX_HIDDEN:,}. List those that are no secret under the policy's workspace.reveal."
            )
        record.save()
        self.covers, self.tracked = covers, tracked

    def _is_live_socket(self, path: bytes) -> bool:
        """A socket file whose server has gone can never be served again, and must stay deletable."""
        entry = self.tree.get(path)
        if entry is None or not stat.S_ISSOCK(entry.mode):
            return False
        with (
            suppress(OSError),
            self.tree.folders() as folders,
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as ask,
        ):
            # A datagram socket only looks the name up: the server sees nothing. The short path fits any depth.
            short_path = b"/proc/self/fd/%d/%s" % (folders.open(parent_of(path)), os.path.basename(path))
            return ask.connect_ex(short_path) != errno.ECONNREFUSED
        return True

    def repository_of(self, path: bytes) -> bytes | None:
        """The prefix of the nearest repository that holds `path`."""
        while path not in self.tree.roots:
            path = parent_of(path)
            prefix = b"" if path == ROOT else path + b"/"
            if prefix + b".git" in self.tree:
                return prefix
        return None

    def _staged(self, paths: Iterable[bytes]) -> dict[bytes, bytes]:
        by_repository: dict[bytes, set[bytes]] = {}
        for path in paths:
            if (prefix := self.repository_of(path)) is not None:
                by_repository.setdefault(prefix, set()).add(path.removeprefix(prefix))
        blobs: dict[bytes, bytes] = {}
        root = os.fsencode(self.tree.root)
        for prefix, members in by_repository.items():
            git_folder = prefix + b".git"
            if pointer := gitdir_in(self._read(git_folder, 4096) or b""):
                git_folder = os.path.relpath(os.path.realpath(os.path.join(root, prefix, pointer)), root)
            in_reach = git_folder + b"/index" in self.tree
            index = self._read(git_folder + b"/index", _MAX_INDEX_BYTES) if in_reach else None
            blobs |= {prefix + path: blob for path, blob in staged_blobs(index or b"", members).items()}
        return blobs
