"""Which paths in the workspace the sandbox must not see: secrets that git lacks, and the host's sockets."""

import errno
import hashlib
import os
import socket
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from executor.git.objects import is_blob_of
from executor.model.errors import PolicyError, WorkspaceError
from executor.secrets.detection import DEPENDENCY_FOLDERS, SECRET_NAME, TEMPLATE_NAME, is_git_config
from executor.secrets.files import (
    PLACEHOLDER,
    Stripped,
    has_secret,
    is_secret_by_name,
    secret_values,
    stripped,
)
from executor.secrets.values import is_default
from executor.util.forks import drop_on_fork
from executor.util.paths import is_within, make_state_folder
from executor.workspace.hidden_record import HiddenFile, HiddenRecord
from executor.workspace.secret_search import LARGEST_SEARCHED, SecretSearch
from executor.workspace.state import workspace_state
from executor.workspace.tree import Entry, Tree, parent_of

MAX_HIDDEN = 1000

# Why a file is hidden. Any other reason is a pattern of the policy's.
_BY_CONTENT, _BY_LINK = "content", "link"
_SMALL_BYTES = 256 << 10


class CoverKind(StrEnum):
    SECRET = "secret"
    GIT_CONFIG = "git config"
    SOCKET = "socket"
    FOLDER = "folder"


class Cover(NamedTuple):
    """What the sandbox sees in a path's place. A folder is covered by an empty one."""

    content: bytes = PLACEHOLDER
    kind: CoverKind = CoverKind.SECRET
    mode: int = 0o644


def matcher(patterns: Collection[str], prefix: str) -> Callable[[str], str | None]:
    """A function that gives the gitignore pattern that takes in `prefix` and a path, if any does."""
    if not patterns:
        return lambda path: None
    from pathspec import GitIgnoreSpec

    # The library passes over blank lines, and its answer is an index.
    listed = [pattern for pattern in patterns if pattern.strip()]
    try:
        spec = GitIgnoreSpec.from_lines(line[1:] if line.startswith("./") else line for line in listed)
    except ValueError as error:
        raise PolicyError(f"workspace.hide and workspace.reveal take gitignore patterns: {error}") from None

    def match(path: str) -> str | None:
        # Its wildcards stop at a line break, which a name may hold.
        result = spec.check_file((prefix + path).replace("\n", " "))
        return listed[result.index] if result.include and result.index is not None else None

    return match


def hidden_paths(workspace: str) -> Collection[str]:
    """Every path that a sandbox on this workspace has been kept from reading as a whole."""
    return HiddenRecord(workspace_state(workspace, create=False)).paths


def _is_named(path: str) -> bool:
    return bool(SECRET_NAME.fullmatch(path.rpartition("/")[2])) and DEPENDENCY_FOLDERS.isdisjoint(
        path.split("/")
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class _SecretFile:
    """`judged_as` is the path that makes it a secret: its own, a former one, or that of a link to it."""

    def __init__(self, judged_as: str, reason: str, content: bytes | None, entry: Entry) -> None:
        self.judged_as, self.reason, self.entry = judged_as, reason, entry
        # None if it cannot be read, or is too large.
        self.content = content
        self.digest = "" if content is None else _digest(content)
        self.is_listed = reason not in (_BY_CONTENT, _BY_LINK)
        # Whether it is a secret for more than some values in it.
        self.is_wholly_secret = content is None or self.is_listed or is_secret_by_name(judged_as, content)

    @cached_property
    def sure_values(self) -> set[str]:
        return secret_values(self.judged_as, self.content or b"")

    @cached_property
    def without_secrets(self) -> Stripped:
        if self.content is None or self.is_listed:
            return Stripped(PLACEHOLDER, frozenset([(self.content or b"").decode(errors="replace").strip()]))
        return stripped(self.judged_as, self.content)

    def cover(self, content: bytes) -> Cover:
        if (
            self.content
            and not self.is_listed
            and is_git_config(os.path.basename(self.judged_as), self.content)
        ):
            return Cover(content, CoverKind.GIT_CONFIG)
        is_script = self.entry.mode & stat.S_IXUSR and content != PLACEHOLDER
        return Cover(content, mode=0o755 if is_script else 0o644)


class Hider:
    """Keeps `covers` in step with the tree. `hide` and `reveal` are the policy's patterns.

    For the tree of a read-only folder, `prefix` leads to it from the workspace, and `visible` are the other folders.
    """

    def __init__(
        self,
        tree: Tree,
        state_folder: str,
        hide: Collection[str],
        reveal: Collection[str],
        prefix: str = "",
        visible: Collection[str] = (),
    ) -> None:
        self.tree = tree
        self.prefix = os.fsencode(prefix)
        self._policy = hide, reveal
        self._hide, self._reveal = matcher(hide, prefix), matcher(reveal, prefix)
        self._cursor = tree.cursor()
        self._cursor.pending.update(tree)
        self._state_folder = state_folder
        self._patterns = frozenset(hide)
        self._search = SecretSearch(tree, state_folder, visible)
        self._hidden_inodes = set(HiddenRecord(state_folder).origins)
        self._candidates: set[bytes] = set()
        # (file, the name that leads to it) -> the verdict, until the file changes.
        self._verdicts: dict[tuple[bytes, bytes], _SecretFile | None] = {}
        # What this sandbox has been kept from: values that tell by themselves, and each file's values together.
        self._hidden_values: set[str] = set()
        self._hidden_sets: set[frozenset[str]] = set()
        self._cover_digests = {_digest(PLACEHOLDER)}
        self._last_searched = (b"", b"", False)
        self._own_covers: dict[bytes, Cover] = {}
        # One for each read-only folder. `covers` has theirs too.
        self.read_only: list[Hider] = []
        self.covers: dict[bytes, Cover] = {}
        # Secrets that git tracks: their content is in the repository, so hiding the file would hide nothing.
        self.tracked: set[bytes] = set()

    def add_read_only(self, folder: str, visible: Collection[str] = ()) -> None:
        """Hide the secrets in a folder outside the tree too. `visible` are others that are mounted, perhaps in it."""
        state = os.path.join(self._state_folder, f"read-{_digest(os.fsencode(folder))[:16]}")
        make_state_folder(state)
        nested = [os.path.relpath(other, folder) for other in visible if is_within(other, folder)]
        tree = Tree(folder, skipped=[os.fsencode(path) for path in nested if path != "."])
        drop_on_fork(tree)
        prefix = os.path.relpath(folder, self.tree.root) + "/"
        self.read_only.append(Hider(tree, state, *self._policy, prefix, visible))

    def close(self) -> None:
        """Closes the trees that it opened itself."""
        for hider in self.read_only:
            hider.tree.close()

    @property
    def trees(self) -> list[Tree]:
        return [self.tree, *(hider.tree for hider in self.read_only)]

    def update_read_only(self) -> None:
        """Refresh the read-only folders' trees, and take in their changes. None of those is the sandbox's."""
        for hider in self.read_only:
            hider.tree.refresh()
            if hider.update(lambda sockets: ()):
                self._gather_covers()

    def _gather_covers(self) -> None:
        self.covers = self._own_covers | {
            hider.prefix + path: cover for hider in self.read_only for path, cover in hider.covers.items()
        }

    def update(
        self, own_sockets: Callable[[list[bytes]], Collection[bytes]], written: Collection[bytes] = ()
    ) -> bool:
        """Take in the tree's changes, and say whether the covers changed.

        `written` are files that the sandbox claims to have written since the last update. What it wrote is no
        secret from it. But a claim can be false, so none brings to light what is or was hidden.
        """
        before = self.covers
        self.update_read_only()
        changed = self._cursor.take()
        if not changed:
            return self.covers is not before
        try:
            fresh = self._candidates_among(changed)
            self._verdicts = {
                key: verdict for key, verdict in self._verdicts.items() if key[0] not in changed
            }
            touched = fresh or not self._candidates.isdisjoint(changed)
            if touched or (self._candidates and any(path.endswith(b"/index") for path in changed)):
                self._candidates = (self._candidates - changed) | fresh
                self._choose_covers(own_sockets, changed.intersection(written))
        except BaseException:
            self._cursor.pending |= changed
            raise
        return self.covers != before

    def is_unjudged(self, path: bytes, stamp: bytes) -> bool:
        """Whether the file with this stamp could be a secret that the last update did not see."""
        entry = self.tree.get(path)
        if entry is None or (path not in self._cursor.pending and stamp == self.tree.stamp(path)):
            return False
        if self._is_suspect(path, entry):
            return True
        if self._last_searched[:2] != (path, stamp):
            self._last_searched = (
                path,
                stamp,
                self._search.searches(path) and bool(self._search.search([path])),
            )
        return self._last_searched[2]

    def in_repository(self, path: bytes) -> bytes:
        """One of the covers' paths, from the top of the nearest repository that holds it."""
        for hider in () if path in self._own_covers else self.read_only:
            if path.removeprefix(hider.prefix) in hider.covers:
                return hider.in_repository(path.removeprefix(hider.prefix))
        return self._search.committed.place_of(path)[1]

    def _candidates_among(self, paths: set[bytes]) -> set[bytes]:
        suspects, others = set(), []
        for path in paths:
            entry = self.tree.get(path)
            if entry is None:
                continue
            if self._is_suspect(path, entry):
                suspects.add(path)
            elif entry.size and self._search.searches(path) and entry.is_file:
                others.append(path)
        return suspects | self._search.find(others)

    def _is_suspect(self, path: bytes, entry: Entry) -> bool:
        """Whether it needs a closer look, whatever its content."""
        if entry.is_folder:
            return path in self.tree.unreadable
        text = os.fsdecode(path)
        if (
            stat.S_ISSOCK(entry.mode)
            or entry.inode in self._hidden_inodes
            or path in self.covers
            or self._hide(text)
        ):
            return True
        return _is_named(text)

    def _judge(self, path: bytes, entry: Entry, named: bytes, record: HiddenRecord) -> _SecretFile | None:
        """`named` is `path`, or a symbolic link to it."""
        text = os.fsdecode(path)
        origin = record.origin_of(text, entry)
        pattern = self._hide(text) or self._hide(os.fsdecode(named))
        if origin and origin.reason in self._patterns:
            pattern = pattern or origin.reason
        if pattern:
            small = self._search.read(path, _SMALL_BYTES) if entry.size <= _SMALL_BYTES else None
            return _SecretFile(text, pattern, small, entry)
        if not (origin or _is_named(os.fsdecode(named)) or self._search.searches(path)):
            return None
        content = self._search.read(path, LARGEST_SEARCHED)
        whole = content if entry.size <= LARGEST_SEARCHED else None
        if origin and origin.reason == _BY_LINK and origin.size < 0:
            # Version 1 of the record does not say what the link was called.
            return _SecretFile(".env", _BY_LINK, whole, entry)
        if content is None:
            # A file of the owner's with no permissions is one chmod from being read. Others' stay closed.
            is_closed = (
                path == named
                and entry.uid != os.geteuid()
                and not SECRET_NAME.fullmatch(os.path.basename(text))
            )
            is_gone = not os.path.lexists(os.path.join(self.tree.root, text))
            return None if is_closed or is_gone else _SecretFile(text, _BY_CONTENT, None, entry)
        names = dict.fromkeys([os.fsdecode(named), *([origin.path] if origin else [])])
        for name in sorted(names, key=lambda name: not is_secret_by_name(name, content)):
            if has_secret(name, content):
                return _SecretFile(name, _BY_CONTENT if path == named else _BY_LINK, whole, entry)
        return None

    def _find_secrets(self, record: HiddenRecord) -> dict[bytes, _SecretFile]:
        secrets: dict[bytes, _SecretFile] = {}
        root = os.fsencode(self.tree.root)
        for path in sorted(self._candidates):
            entry, target = self.tree.get(path), path
            if entry and entry.is_symlink:
                target = os.path.relpath(os.path.realpath(os.path.join(root, path)), root)
                entry = self.tree.get(target)
            if not entry or not entry.is_file or any(self._reveal(os.fsdecode(p)) for p in (path, target)):
                continue
            if (target, path) not in self._verdicts:
                self._verdicts[target, path] = self._judge(target, entry, path, record)
            if secret := self._verdicts[target, path]:
                for name in {target, *self.tree.names_of(entry)}:
                    is_stricter = (
                        name not in secrets or secret.is_wholly_secret > secrets[name].is_wholly_secret
                    )
                    if is_stricter and not self._reveal(os.fsdecode(name)):
                        secrets[name] = secret
        return secrets

    def _templates(self, secrets: Collection[bytes]) -> Iterator[bytes]:
        """The content of files such as `.env.example`, which the sandbox can read."""
        for path in self._candidates:
            if path not in secrets and TEMPLATE_NAME.search(os.fsdecode(os.path.basename(path)).lower()):
                yield self._search.read(path, _SMALL_BYTES) or b""

    def _repeats_hidden(self, secret: _SecretFile, templates: list[bytes]) -> bool:
        """Whether it holds what the sandbox cannot know, and so is a person's copy of a hidden file."""

        def unknown(values: Collection[str]) -> list[str]:
            encoded = ((value, value.encode(errors="replace")) for value in values if not is_default(value))
            return [value for value, raw in encoded if not any(raw in template for template in templates)]

        values = secret.without_secrets.values | secret.sure_values
        if unknown(values & self._hidden_values):
            return True
        return any(unknown(hidden) for hidden in self._hidden_sets if hidden <= values)

    def _note_hidden(self, secret: _SecretFile) -> None:
        if not secret.is_listed:
            self._hidden_values |= secret.sure_values
        self._hidden_sets.add(secret.without_secrets.values)

    def _without_own(
        self, secrets: dict[bytes, _SecretFile], written: set[bytes], record: HiddenRecord
    ) -> dict[bytes, _SecretFile]:
        """Less those whose content the sandbox knows: it wrote them, or they copy a cover or a template."""
        new = {}
        for path, secret in secrets.items():
            if secret.digest in record.own:
                continue
            if record.was_hidden(os.fsdecode(path), secret.entry):
                self._note_hidden(secret)
            elif secret.digest:
                new[path] = secret
        templates = list(self._templates(secrets)) if new else []
        for path, secret in new.items():
            is_copy = secret.digest in self._cover_digests or (secret.content and secret.content in templates)
            # What the policy lists is hidden whoever wrote it.
            is_claimed = path in written and not secret.is_listed
            if is_copy or (is_claimed and not self._repeats_hidden(secret, templates)):
                record.own[secret.digest] = None
        return {
            path: secret
            for path, secret in secrets.items()
            if secret.digest not in record.own
            or (secret.is_listed and secret.digest not in self._cover_digests)
        }

    def _beyond_git(
        self, path: bytes, secret: _SecretFile, staged: bytes, was_hidden: bool
    ) -> Stripped | None:
        """A tracked file without the secrets that its local changes add. None if they add none."""
        if secret.content is None:
            is_public = not was_hidden and (secret.is_listed or self._search.committed.unmodified([path]))
            return None if is_public else secret.without_secrets
        if is_blob_of(staged, secret.content) or (secret.is_listed and not was_hidden):
            return None
        committed, in_index = self._search.committed.versions(path, staged)
        # Forcing a hidden file into the index does not make it a tracked one.
        if secret.is_listed or (was_hidden and committed is None):
            return secret.without_secrets
        versions = {version for version in (committed, in_index) if version}
        public = {value for version in versions for value in stripped(secret.judged_as, version).values}
        if not (secret.without_secrets.values if secret.is_wholly_secret else secret.sure_values) - public:
            return None
        return stripped(secret.judged_as, secret.content, public)

    def _choose_covers(
        self, own_sockets: Callable[[list[bytes]], Collection[bytes]], written: set[bytes]
    ) -> None:
        record = HiddenRecord(self._state_folder)
        secrets = self._without_own(self._find_secrets(record), written, record)
        blobs = self._search.committed.staged(secrets)
        covers = dict.fromkeys(self.tree.unreadable, Cover(b"", CoverKind.FOLDER))
        tracked, hidden = set(), {}
        for path, secret in secrets.items():
            was_hidden = record.was_hidden(os.fsdecode(path), secret.entry)
            shown = (
                self._beyond_git(path, secret, blobs[path], was_hidden)
                if path in blobs
                else secret.without_secrets
            )
            if shown:
                covers[path], hidden[path] = secret.cover(shown.content), secret
            elif secret.is_wholly_secret:
                tracked.add(path)
            else:
                self._candidates.discard(path)
        sockets = list(filter(self._is_live_socket, self._candidates))
        covers |= dict.fromkeys(
            set(sockets).difference(own_sockets(sockets) if sockets else ()), Cover(kind=CoverKind.SOCKET)
        )
        if len(covers) > MAX_HIDDEN:
            raise WorkspaceError(
                f"{len(covers):,} files would have to be hidden, such as {os.fsdecode(min(covers))}; the limit is "
                f"{MAX_HIDDEN:,}. List those that are no secret under the policy's workspace.reveal."
            )
        self._remember(hidden, record)
        self._cover_digests.update(_digest(covers[path].content) for path in hidden)
        self._own_covers, self.tracked = covers, tracked
        self._gather_covers()

    def _remember(self, hidden: dict[bytes, _SecretFile], record: HiddenRecord) -> None:
        record.current = {os.fsdecode(path): secret.entry.inode for path, secret in hidden.items()}
        for path, secret in hidden.items():
            entry = secret.entry
            record.origins[entry.inode] = HiddenFile(
                secret.judged_as, secret.reason, entry.size, entry.mtime_ns
            )
            if secret.is_wholly_secret:
                record.paths.add(os.fsdecode(path))
            self._note_hidden(secret)
            self._hidden_inodes.add(entry.inode)
            self._candidates.add(path)
        record.save()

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
