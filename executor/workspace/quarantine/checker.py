"""Whether the sandbox's change to a watched file may stand. What is not known to be harmless may not."""

import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import NamedTuple

from executor.git.config import (
    GitConfig,
    MalformedConfig,
    Setting,
    parsed_or_empty,
    with_settings,
)
from executor.git.repository import gitdir_in, path_in
from executor.secrets.redaction import Redactor
from executor.workspace.committed import Committed
from executor.workspace.quarantine.branches import TrustedBranches
from executor.workspace.quarantine.files import FileSnapshot, FileVersion, snapshot_of
from executor.workspace.quarantine.rules import (
    RESTRICTIONS,
    FileKind,
    is_harmless,
    names_only_versions,
    only_adds_patterns,
)
from executor.workspace.quarantine.store import ABSENT, QuarantineStore, TrustedFile, Watch
from executor.workspace.quarantine.watchlist import location_of, tree_path
from executor.workspace.tree import ROOT, Tree, parent_of

_RUN_IF_EXECUTABLE = frozenset({FileKind.HOOK, FileKind.SEVERAL})
# Their meaning depends on their place.
_POINTERS = frozenset({FileKind.GIT_FILE, FileKind.COMMON_DIR, FileKind.ROUTE})
_PLAIN_STEP = re.compile(
    rb"\s*(#.*|(pick|reword|edit|squash|fixup|break|drop|label|reset|merge|update-ref|revert|noop|[presfbdltmu])"
    rb"(\s.*)?)?"
)
_STRATEGY = re.compile(rb"[\w-]*\s*")
# The parts of workspace.xml that an open IDE rewrites all the time, and that name no program.
_IDE_BOOKKEEPING = frozenset(
    {"ChangeListManager", "TaskManager", "ProjectId", "ProjectViewState", "VcsManagerConfiguration"}
    | {"Vcs.Log.Tabs.Properties", "ProjectColorInfo", "RecentsManager", "SharedIndexes"}
)
_KEYS_NAMED = 5
_LONGEST_PATH = 4096


class Violation(NamedTuple):
    """Why a change may not stand."""

    reason: str
    # The file less its bad parts. None: all of it goes, and the trusted version comes back.
    mended: FileSnapshot | None = None
    # The settings that were taken out of a git configuration.
    removed: FileSnapshot | None = None


def same_file(one: FileVersion, other: FileVersion, kind: FileKind) -> bool:
    bits = 0o111 if kind in _RUN_IF_EXECUTABLE else 0
    return (
        one.digest == other.digest
        and stat.S_IFMT(one.mode) == stat.S_IFMT(other.mode)
        and bool(one.mode & bits) == bool(other.mode & bits)
    )


class ChangeChecker:
    """Serves one sweep, and goes by what was trusted when that began."""

    def __init__(
        self, tree: Tree, store: QuarantineStore, tips: Mapping[bytes, bool], heads: Mapping[bytes, str]
    ) -> None:
        """`tips` is True for a person's. `heads` has each working tree's commit as of the last sweep."""
        self._tree = tree
        self._store = store
        self._tips = tips
        self._heads = heads
        self._branches: dict[bytes, TrustedBranches] = {}
        self._trusted = dict(store.trusted)
        self._by_role: dict[bytes, list[tuple[bytes, TrustedFile]]] = {}
        for path, trusted in (*store.trusted.items(), *store.displaced):
            self._by_role.setdefault(trusted.watch.role, []).append((path, trusted))

    def violation(self, path: bytes, watch: Watch, found: FileSnapshot) -> Violation | None:
        trusted_versions = self._trusted_versions(path, watch)
        if found.version.is_text:
            if watch.kind is FileKind.GIT_CONFIG:
                return self._config(path, found, trusted_versions)
            if watch.kind is FileKind.TODO:
                return self._todo(found, trusted_versions)
            if self._is_harmless(path, watch, found.content):
                return None
        if any(same_file(found.version, version, watch.kind) for version in trusted_versions):
            return None
        if self._is_from_a_branch(path, watch, found):
            return None
        if found.version.is_link and watch.kind is not FileKind.ROUTE:
            return Violation(f"it is {watch.kind} and is now a symbolic link")
        return Violation(f"it is {watch.kind}")

    def may_be_deleted(self, path: bytes, watch: Watch) -> bool:
        """For a restriction: whether a checkout that brought it is being left, or a person's commit deletes it."""
        with self._branches_of(path) as (branches, _, inside):
            if branches.is_checked_in(inside):
                return False
        came_with_the_sandbox = (path, TrustedFile(ABSENT, watch)) in self._store.displaced
        return came_with_the_sandbox or self._is_from_a_branch(path, watch, None)

    @contextmanager
    def _branches_of(self, path: bytes) -> Iterator[tuple[TrustedBranches, bytes, bytes]]:
        """With the top of the path's working tree, and the path as seen from there."""
        location, inside = Committed(self._tree).place_of(path)
        top = os.fsencode(os.path.relpath(location, self._tree.root)) if location else ROOT
        if top not in self._branches:
            self._branches[top] = TrustedBranches(self._tree, top, self._tips)
        with closing(self._branches[top]) as branches:
            yield branches, top, inside

    def _is_from_a_branch(self, path: bytes, watch: Watch, found: FileSnapshot | None) -> bool:
        with self._branches_of(path) as (branches, top, inside):
            if found and (watch.kind not in RESTRICTIONS or self._is_new_project(path, watch)):
                return branches.contain(inside, found)
            trusted = self._trusted.get(path)
            before = trusted and FileSnapshot(trusted.version, self._store.content(trusted.version) or b"")
            return branches.have_replaced(inside, before, found, self._heads.get(top, ""))

    def _is_new_project(self, path: bytes, watch: Watch) -> bool:
        return path not in self._trusted and watch.project not in self._tree.roots

    def _trusted_versions(self, path: bytes, watch: Watch) -> list[FileVersion]:
        """What was trusted at this path, and for a moved or copied project, in this role anywhere."""
        anywhere = self._is_new_project(path, watch) and watch.kind not in _POINTERS
        return [
            trusted.version
            for place, trusted in self._by_role.get(watch.role, ())
            if trusted.watch.kind is watch.kind and (anywhere or place == path)
        ]

    def _trusted_text(self, path: bytes) -> bytes:
        trusted = self._trusted.get(path)
        return (self._store.content(trusted.version) or b"") if trusted and trusted.version.is_text else b""

    def _texts(self, versions: list[FileVersion]) -> list[bytes]:
        return [self._store.content(version) or b"" for version in set(versions) if version.is_text]

    def _is_harmless(self, path: bytes, watch: Watch, content: bytes) -> bool:
        if watch.kind in _POINTERS and b"\0" in content:
            return False
        match watch.kind:
            case FileKind.GIT_FILE:
                if watch.project in self._tree.roots and path in self._trusted:
                    return False
                pointer = gitdir_in(content)
                return pointer is None or self._leads_to(watch.project, pointer) is not None
            case FileKind.COMMON_DIR:
                common, name = os.path.split(parent_of(parent_of(path)))
                target = self._leads_to(parent_of(path), path_in(content))
                return name == b"worktrees" and (not content or target == (common or ROOT))
            case FileKind.STRATEGY if watch.role == b"sequencer/opts":
                try:
                    return all(map(_STRATEGY.fullmatch, GitConfig(content).values(rb"options\.strategy")))
                except MalformedConfig:
                    return False
            case FileKind.STRATEGY:
                return bool(_STRATEGY.fullmatch(content))
            case FileKind.VERSIONS:
                return names_only_versions(content)
            case FileKind.AGENT_IGNORES:
                before = self._trusted_text(path)
                return bool(before or path not in self._trusted) and only_adds_patterns(before, content)
            case FileKind.IDE_STATE:
                parts = _ide_settings(content)
                return parts is not None and parts == _ide_settings(self._trusted_text(path))
        return False

    def _leads_to(self, folder: bytes, way: bytes) -> bytes | None:
        if len(way) > _LONGEST_PATH:
            return None
        return tree_path(self._tree, os.path.realpath(os.path.join(location_of(self._tree, folder), way)))

    def _config(
        self, path: bytes, found: FileSnapshot, trusted_versions: list[FileVersion]
    ) -> Violation | None:
        before = parsed_or_empty(self._trusted_text(path)).settings
        try:
            config = GitConfig(found.content)
            known = {
                setting
                for text in self._texts(trusted_versions)
                for setting in parsed_or_empty(text).settings
            }
            # The same relative path leads elsewhere from another place.
            known = {setting for setting in known if setting.key != b"core.worktree"}.union(before)
            known.update(setting for setting in set(config.settings) if self._is_allowed(path, setting))
            bad = [setting for setting in config.settings if setting not in known]
            if not bad:
                return None
            kept = config.without(set(bad))
            keys = dict.fromkeys(setting.key for setting in bad)
            left = set(config.settings)
            mended = with_settings(kept, (old for old in before if old.key in keys and old not in left))
            if not known.issuperset(GitConfig(mended).settings):
                raise MalformedConfig("its settings cannot be taken apart")
        except MalformedConfig as problem:
            return Violation(f"it is {FileKind.GIT_CONFIG}, and {problem}")
        named = ", ".join(Redactor().text(os.fsdecode(key))[:80] for key in list(keys)[:_KEYS_NAMED])
        if len(keys) > _KEYS_NAMED:
            named += ", ..."
        return Violation(
            f"git on the host might run a program because of {named}; its other settings stand",
            snapshot_of(found.version.mode, mended),
            snapshot_of(found.version.mode, with_settings(b"", bad)),
        )

    def _is_allowed(self, path: bytes, setting: Setting) -> bool:
        if setting.key == b"core.worktree" and setting.value:
            # As a submodule's is. Anywhere else, the host's git would write the sandbox's files there.
            in_git_folder = parent_of(path) + b"/HEAD" in self._tree and b"/modules/" in path
            target = self._leads_to(parent_of(path), setting.value)
            return in_git_folder and target is not None and b".git" not in target.lower().split(b"/")
        return is_harmless(setting)

    def _todo(self, found: FileSnapshot, trusted_versions: list[FileVersion]) -> Violation | None:
        known = {line for text in self._texts(trusted_versions) for line in text.split(b"\n")}
        lines = found.content.split(b"\n")
        kept = [line for line in lines if line in known or _PLAIN_STEP.fullmatch(line)]
        if len(kept) == len(lines):
            return None
        reason = "`git rebase --continue` on the host would run its exec lines; its other steps stand"
        return Violation(reason, snapshot_of(found.version.mode, b"\n".join(kept)))


def _ide_settings(content: bytes) -> list[bytes] | None:
    from xml.etree import ElementTree

    try:
        project = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError):
        return None
    return [
        ElementTree.tostring(part).strip() for part in project if part.get("name") not in _IDE_BOOKKEEPING
    ]
