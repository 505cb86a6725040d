"""Git around each command: put back a worktree that it pruned unseen, and say where it differs from the host's."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing

from executor.git.objects import ObjectReader, object_store_of, with_alternates
from executor.git.repository import Repository
from executor.git.sandbox_config import SIGNS_COMMITS, SIGNS_TAGS, is_on
from executor.model.changes import Change, ChangeKind
from executor.model.errors import JournalError
from executor.model.result import Action
from executor.shell.execution import Execution
from executor.shell.missing_folders import last_words
from executor.shell.notices import listed
from executor.shell.tracking import ReadOnlyWorkspace
from executor.util.paths import is_within
from executor.workspace.git_folder import enclosing_git
from executor.workspace.sandbox_git import SandboxGit
from executor.workspace.staged_copy import MOST_BYTES, MOST_FILES
from executor.workspace.tree import Tree
from executor.workspace.worktrees import unseen_worktrees

_MOST_OBJECTS_READ = 1000
_UNKNOWN_EXTENSION = re.compile(rb"unknown repository extensions? found:\s+(\w+)")
# A repository's extension -> what it is called, and the first git that has it.
_EXTENSIONS = {
    b"refstorage": ("reftable", "2.45"),
    b"relativeworktrees": ("relative paths to worktrees", "2.48"),
    b"objectformat": ("SHA-256", "2.29"),
}
_NO_LFS = re.compile(rb"git-lfs: (?:command )?not found|'git-lfs' was not found|'lfs' is not a git command")
_LAZY_FETCH = re.compile(rb"could not fetch \w+ from promisor remote")


class GitWatch:
    """The caller holds the workspace's lock."""

    def __init__(self, git: SandboxGit, tree: Tree, workspace: ReadOnlyWorkspace) -> None:
        self._git = git
        self._tree = tree
        self._workspace = workspace
        self._worktrees: dict[bytes, str] = {}
        self._told: set[str] = set()
        self.catch_up()

    def catch_up(self) -> None:
        self._git.refresh()
        self._git.restaged.clear()
        self._worktrees = unseen_worktrees(self._tree)

    def after(self, action: Action, execution: Execution, changes: Sequence[Change]) -> list[str]:
        """Gives the notices."""
        told = list(self._about_failure(last_words(execution)))
        if not changes:
            return told
        if self._worktrees:
            told += self._keep_worktrees(action, changes)
        self._git.refresh()
        if (outside := self._git.restaged) and any(change.path.endswith("/index") for change in changes):
            told.append(
                f"Git now has other versions of files outside the workspace, which the sandbox cannot write: "
                f"{listed(outside)}. Their real files are as they were, so `git status` on the host shows them as "
                "changed. `executor undo` takes this back, or `git restore` on the host brings them up to date."
            )
        created = [change.path for change in changes if change.kind is ChangeKind.CREATED]
        if objects := [self._tree.location(os.fsencode(path)) for path in created if _is_loose_object(path)]:
            for repository in self._git.repositories():
                told += self._about_commits(repository, objects)
        return told

    def _keep_worktrees(self, action: Action, changes: Sequence[Change]) -> list[str]:
        """No mount protects one on a copy, or one that was added while a job ran."""
        deleted = {change.path for change in changes if change.kind is ChangeKind.DELETED}
        pruned = {
            path: os.path.dirname(dot_git)
            for entry, dot_git in self._worktrees.items()
            if (path := os.fsdecode(entry)) in deleted
            and os.path.lexists(dot_git)
            and os.path.lexists(self._tree.location(entry + b"/../../HEAD"))
        }
        if not pruned:
            return []
        named = listed(pruned.values())
        try:
            self._workspace.undo(action.id, False, False, list(pruned))
        except JournalError as error:
            return [
                f"Git pruned worktrees that the host still has: {named}. Putting them back failed: {error}"
            ]
        return [
            f"Git pruned worktrees that it cannot see and the host still has, so they were put back: {named}."
        ]

    def _once(self, topic: str) -> bool:
        is_first = topic not in self._told
        self._told.add(topic)
        return is_first

    def _about_commits(self, repository: Repository, objects: list[str]) -> Iterator[str]:
        store = f"{repository.common_folder}/objects/"
        new = {path[len(store) :].replace("/", "") for path in objects if path.startswith(store)}
        head, own = repository.tip("HEAD"), self._git.own_settings
        if head in new and (hooks := self._hooks_out_of_sight(repository)) and self._once("hooks"):
            yield (
                f"The hooks in {hooks} (core.hooksPath) did not run, because the sandbox lacks that folder. "
                f'To run them, add to the policy: [sandbox] read = ["{hooks}"]'
            )
        signs_commits, signs_tags = (is_on(keys, repository, own) for keys in (SIGNS_COMMITS, SIGNS_TAGS))
        if not (new and (signs_commits or signs_tags)):
            return
        git = "git" if is_within(self._tree.root, repository.top) else f"git -C {shlex.quote(repository.top)}"
        with closing(ObjectReader(with_alternates(store), len(min(new)) // 2)) as reader:
            base = _before_unsigned(reader, head, new) if signs_commits else head
            names = sorted(new)[:_MOST_OBJECTS_READ] if signs_tags else ()
            tags = [tag for name in names if (tag := reader.unsigned_tag(bytes.fromhex(name)))]
        if base != head and self._once("commits"):
            yield (
                "You sign your commits, but the sandbox has no key, so its commits are not signed. To sign them, run "
                f"on the host: {git} rebase --gpg-sign --force-rebase --rebase-merges {base[:12] or '--root'}"
            )
        if tags and self._once("tags"):
            called = shlex.quote(os.fsdecode(tags[0]))
            yield (
                "You sign your tags, but the sandbox has no key, so its tags are not signed. To sign this one, run "
                f"on the host: {git} tag --sign --force -- {called} {called}^{{}}"
            )

    def _hooks_out_of_sight(self, repository: Repository) -> str | None:
        named = repository.setting("core.hookspath")
        folder = os.path.realpath(os.path.join(repository.top, os.path.expanduser(named)))
        return folder if named and os.path.isdir(folder) and not self._git.shows(folder) else None

    def _about_failure(self, output: bytes) -> Iterator[str]:
        if not output:
            return
        if (found := _UNKNOWN_EXTENSION.search(output)) and found[1] in _EXTENSIONS and self._once("old git"):
            feature, version = _EXTENSIONS[found[1]]
            yield (
                f"This repository uses {feature}, which needs git {version} or newer, and the sandbox's git is older. "
                "Put a newer git on your PATH, or name an image that has one in the policy's sandbox.image."
            )
        if b"not a git repository" in output and (why := self._why_no_repository()) and self._once("none"):
            yield why
        if _NO_LFS.search(output) and self._once("lfs"):
            yield (
                "This repository uses Git LFS, and the sandbox has no git-lfs. Install it on the host, or name an "
                "image that has it in the policy's sandbox.image."
            )
        if _LAZY_FETCH.search(output) and self._once("partial"):
            yield (
                "This is a partial clone, and git needs objects that it has not fetched yet. Run the same git command "
                "on the host once, or use a policy that lists the remote's host."
            )

    def _why_no_repository(self) -> str | None:
        workspace = self._tree.root
        found = Repository.around(workspace, ("/",))
        if not found.top or self._git.shows(found.common_folder):
            return None
        if found.top == workspace:
            return (
                f"The sandbox lacks the git folder {found.common_folder}, because nothing in it shows that it belongs "
                f'to this workspace. If it does, add to the policy: [workspace] also = ["{found.common_folder}"]'
            )
        if enclosing_git(workspace):
            return (
                f"The sandbox lacks the repository {found.top}, whose other files are past the limit of {MOST_FILES:,} "
                f"files or {MOST_BYTES >> 30} GiB. To show it the real ones, add to the policy: "
                f'[sandbox] read = ["{found.top}"]'
            )
        return None


def _is_loose_object(path: str) -> bool:
    return (
        "objects/" in path
        and len(os.path.basename(path)) in (38, 62)
        and bool(object_store_of(os.fsencode(path)))
    )


def _before_unsigned(reader: ObjectReader, head: str, new: set[str]) -> str:
    """The commit on which the new and unsigned ones at `head` rest. Empty if they are the first."""
    while head in new and (commit := reader.commit(bytes.fromhex(head))) and not commit.is_signed:
        head = commit.parents[0].hex() if commit.parents else ""
    return head
