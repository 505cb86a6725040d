"""Which files the host would run, given the workspace as it is.

Only trusted links and trusted settings lead to more files. So the sandbox cannot widen the list, and a
sweep that comes to trust something makes it again.
"""

import os
import re
from collections.abc import Callable, Iterable

from executor.git.config import GitConfig, parsed_or_empty
from executor.git.repository import Repository, gitdir_in, path_in
from executor.secrets.detection import DEPENDENCY_FOLDERS
from executor.workspace.quarantine.files import SET_ASIDE
from executor.workspace.quarantine.global_config import INCLUDES, GlobalConfig
from executor.workspace.quarantine.rules import (
    HOOK_LISTS,
    RESTRICTIONS,
    FileKind,
    fold,
    loaded_by_envrc,
    rules_for,
)
from executor.workspace.quarantine.store import Watch
from executor.workspace.tree import ROOT, Tree, parent_of

_DEPENDENCIES = frozenset(map(os.fsencode, DEPENDENCY_FOLDERS))
_MOST_LINKS = 40
_ANY_NAME = re.compile(rb".*", re.S)
# For hooks kept in a project's top folder, where most files are something else.
_HOOK_NAME = re.compile(
    rb"(pre|post|p4)-[\w-]+|[\w-]+-msg|update|reference-transaction|push-to-checkout|proc-receive"
    rb"|sendemail-validate|fsmonitor-watchman"
)
# As `pre-commit install --config` writes it.
_NAMED_HOOK_LIST = re.compile(rb"hook-impl '?--config=([^'\n]*?)'? --hook-type")
_IN_GIT_FOLDER = {
    b"commondir": FileKind.COMMON_DIR,
    b"rebase-merge/git-rebase-todo": FileKind.TODO,
    b"rebase-merge/strategy": FileKind.STRATEGY,
    b"sequencer/todo": FileKind.TODO,
    b"sequencer/opts": FileKind.STRATEGY,
}


def tree_path(tree: Tree, location: bytes) -> bytes | None:
    """The tree's path for an absolute one. None if it is outside."""
    for root, top in tree.roots.items():
        if location == top:
            return root
        if location.startswith(top + b"/"):
            return (root + location[len(top) :]).removeprefix(b"./")
    return None


def location_of(tree: Tree, path: bytes) -> bytes:
    return os.path.normpath(os.path.join(tree.roots[ROOT], path))


def repository_at(tree: Tree, top: bytes) -> Repository:
    return Repository.around(tree.location(top), (tree.root, *tree.extra_roots))


class Watchlist:
    def __init__(
        self,
        tree: Tree,
        anchors: Iterable[bytes],
        policies: Iterable[bytes],
        trusted_content: Callable[[bytes], bytes | None],
        global_config: GlobalConfig,
    ) -> None:
        """`trusted_content` gives a file's content or a link's target, unless it differs from the trusted."""
        self._tree = tree
        self._trusted_content = trusted_content
        self._global_config = global_config
        self.watched: dict[bytes, Watch] = {}
        self.git_folders: set[bytes] = set()
        self.working_trees: set[bytes] = set()
        self._wanted: dict[bytes, set[bytes | re.Pattern[bytes]]] = {}
        self._names: dict[bytes, dict[bytes, list[bytes]]] = {}
        self._visited: set[tuple[object, ...]] = set()
        for path in sorted(anchors):
            self._start_at(path)
        for root in tree.roots if tree.extra_roots else ():
            self._repository_around(root)
        for location in global_config.inside:
            self._config(ROOT, location, Watch(FileKind.GIT_CONFIG, ROOT, b"global"), ROOT, None)
        for path in policies:
            self._watch(ROOT, path, Watch(FileKind.POLICY, ROOT, path))

    def depends_on(self, folder: bytes, folded_name: bytes) -> bool:
        """Whether a change to this name could change the list, or a watched file."""
        wanted = self._wanted.get(folder, ())
        return folded_name in wanted or any(
            isinstance(pattern, re.Pattern) and pattern.fullmatch(folded_name) for pattern in wanted
        )

    def _start_at(self, anchor: bytes) -> None:
        folder, name = parent_of(anchor), os.path.basename(anchor)
        folded = fold(name)
        if folded == b".git":
            self._repository(folder, name)
        elif folded == b"head":
            has = [bool(self._named(folder, part)) for part in (b"commondir", b"objects", b"refs")]
            if has[0] or all(has[1:]):
                self._git_folder(folder, None)
        # Packages ship their authors' settings, and nobody opens an editor or a shell in there.
        elif _DEPENDENCIES.isdisjoint(folder.split(b"/")):
            for kind, pattern in rules_for(folded):
                self._watch(folder, name, Watch(kind, folder, folded), pattern)
            if folded.startswith(b".envrc"):
                self._envrc(folder, name)

    def _envrc(self, folder: bytes, way: bytes) -> None:
        """direnv asks again when `.envrc` changes, and not when a file does that it loads."""
        for path in self._follow(folder, way, Watch(FileKind.SHELL, folder, fold(way))):
            if not self._is_folder(path) and self._first_visit("envrc", path):
                self._add(path, Watch(FileKind.SHELL, folder, fold(way)))
                for loaded in loaded_by_envrc(self._trusted_content(path) or b""):
                    self._envrc(folder, loaded)

    def _repository(self, top: bytes, name: bytes) -> None:
        for path in self._follow(top, name, Watch(FileKind.GIT_FILE, top, b".git")):
            if self._is_folder(path):
                self._git_folder(path, top)
                continue
            self._add(path, Watch(FileKind.GIT_FILE, top, b".git"))
            if (pointer := gitdir_in(self._trusted_content(path) or b"")) is not None:
                for folder in self._folders_at(top, pointer):
                    if self._named(folder, b"head"):
                        self._git_folder(folder, top)

    def _repository_around(self, root: bytes) -> None:
        """Its hooks run at a top that is out of sight, from where a relative path can lead back in."""
        repository = repository_at(self._tree, root + b"/..")
        folder = tree_path(self._tree, os.fsencode(repository.git_folder))
        if folder and repository.top != repository.git_folder:
            self._git_folder(folder, os.fsencode(os.path.relpath(repository.top, self._tree.root)))

    def _git_folder(self, folder: bytes, top: bytes | None) -> None:
        """Hooks run in the working tree `top`, or in the git folder itself."""
        if not self._first_visit("git", folder, top):
            return
        project = self._project_of(folder)
        if top:
            self.working_trees.add(top)
        for role, kind in _IN_GIT_FOLDER.items():
            self._watch(folder, role, Watch(kind, project, role))
        commons = [folder]
        for pointer in self._follow(folder, b"commondir", Watch(FileKind.COMMON_DIR, project, b"commondir")):
            if content := self._trusted_content(pointer):
                commons += self._folders_at(folder, path_in(content))
        for common in commons:
            watch = Watch(FileKind.GIT_CONFIG, self._project_of(common), b"config")
            self._hooks(common, b"hooks", top, watch.project)
            for name in (b"config", b"config.worktree"):
                self._config(common, name, watch, folder, top)
        self.git_folders.update(commons)
        for config in self._global_config.outside:
            self._programs(config, project, folder, top)
        for location in self._global_config.inside:
            self._config(ROOT, location, Watch(FileKind.GIT_CONFIG, ROOT, b"global"), folder, top)

    def _config(self, start: bytes, way: bytes, watch: Watch, git_folder: bytes, top: bytes | None) -> None:
        for path in self._follow(start, way, watch):
            if self._is_folder(path) or not self._first_visit("config", path, git_folder, top):
                continue
            self._add(path, watch)
            config = parsed_or_empty(self._trusted_content(path) or b"")
            for included in config.values(INCLUDES):
                # Relative to the name that git opened, which may be a link to `path`.
                for base in self._folders_at(start, os.path.dirname(way)):
                    self._config(base, os.path.expanduser(included), watch, git_folder, top)
            self._programs(config, watch.project, git_folder, top)
            for working_tree in config.values(rb"core\.worktree"):
                for folder in self._folders_at(git_folder, working_tree):
                    self._git_folder(git_folder, folder)

    def _programs(self, config: GitConfig, project: bytes, git_folder: bytes, top: bytes | None) -> None:
        for hooks in config.values(rb"core\.hookspath"):
            self._hooks(top or git_folder, os.path.expanduser(hooks), top, project)
        for monitor in config.values(rb"core\.fsmonitor"):
            self._watch(top or git_folder, monitor, Watch(FileKind.HOOK, project, b"fsmonitor"))

    def _hooks(self, start: bytes, way: bytes, top: bytes | None, project: bytes) -> None:
        watch = Watch(FileKind.HOOK, project, b"hooks")
        for folder in self._follow(start, way, watch):
            self._watch(folder, b"", watch, _HOOK_NAME if folder in (top, ROOT, start) else None)
            for hook in self._matching(folder, _HOOK_NAME):
                for script in self._follow(folder, os.path.basename(hook), _below(watch, hook)):
                    content = self._trusted_content(script) or b""
                    for mention, names in HOOK_LISTS.items():
                        if top and mention in content:
                            self._watch(top, b"", Watch(FileKind.HOOK_LIST, top, b""), re.compile(names))
                    for named in _NAMED_HOOK_LIST.findall(content) if top else ():
                        self._watch(
                            top or ROOT, named, Watch(FileKind.HOOK_LIST, top or ROOT, b"/" + fold(named))
                        )

    def _watch(self, start: bytes, way: bytes, watch: Watch, names: re.Pattern[bytes] | None = None) -> None:
        """The file at the end of `way`, or all below it. With `names`, only those in that folder."""
        pending = [(path, watch, names) for path in self._follow(start, way, watch)]
        while pending:
            path, watch, names = pending.pop()
            if not self._is_folder(path):
                if names is None:
                    self._add(path, watch)
            elif self._first_visit("folder", path, watch.kind, names):
                for child in self._matching(path, names or _ANY_NAME):
                    if not child.endswith((b".sample", SET_ASIDE)):
                        below = _below(watch, child)
                        ends = self._follow(path, os.path.basename(child), below)
                        pending += [(end, below, None) for end in ends]

    def _folders_at(self, start: bytes, way: bytes) -> list[bytes]:
        return list(filter(self._is_folder, self._follow(start, way, Watch(FileKind.ROUTE, ROOT, b""))))

    def _follow(self, start: bytes, way: bytes, watch: Watch) -> list[bytes]:
        """Where `way` may lead from the folder `start`. Watches each link that it meets."""
        ends, seen = [], set()
        pending = [(b"/" if way.startswith(b"/") else location_of(self._tree, start), way, 0)]
        while pending:
            location, way, links = step = pending.pop()
            if step in seen:
                continue
            seen.add(step)
            name, _, rest = way.partition(b"/")
            folder = tree_path(self._tree, location)
            if not way or b"\0" in way:
                ends += [folder] if folder and not way else []
            elif name in (b"", b".", b".."):
                pending.append((os.path.dirname(location) if name == b".." else location, rest, links))
            elif folder is None:
                pending.append((os.path.realpath(os.path.join(location, name)), rest, links))
            else:
                for path in self._named(folder, fold(name)):
                    entry = self._tree.get(path)
                    if not (entry and entry.is_symlink):
                        pending.append((location + b"/" + os.path.basename(path), rest, links))
                        continue
                    self._add(path, watch)
                    if (target := self._trusted_content(path)) and links < _MOST_LINKS:
                        origin = b"/" if target.startswith(b"/") else location
                        pending.append((origin, target + b"/" + rest, links + 1))
        return ends

    def _add(self, path: bytes, watch: Watch) -> None:
        # A link outside the workspace leads here without a look at any name.
        self._wanted.setdefault(parent_of(path), set()).add(fold(os.path.basename(path)))
        known = self.watched.setdefault(path, watch)
        # What is harmless in one role may run in another, so such a file is judged as a whole.
        if known.kind != watch.kind and known.kind not in RESTRICTIONS:
            self.watched[path] = (
                watch if watch.kind in RESTRICTIONS else known._replace(kind=FileKind.SEVERAL)
            )

    def _named(self, folder: bytes, folded: bytes) -> list[bytes]:
        self._wanted.setdefault(folder, set()).add(folded)
        return self._listing(folder).get(folded, [])

    def _matching(self, folder: bytes, names: re.Pattern[bytes]) -> list[bytes]:
        self._wanted.setdefault(folder, set()).add(names)
        return [
            path for name, paths in self._listing(folder).items() if names.fullmatch(name) for path in paths
        ]

    def _listing(self, folder: bytes) -> dict[bytes, list[bytes]]:
        if folder not in self._names:
            names = self._names[folder] = {}
            for path in self._tree.children(folder):
                names.setdefault(fold(path.rpartition(b"/")[2]), []).append(path)
        return self._names[folder]

    def _is_folder(self, path: bytes) -> bool:
        entry = self._tree.get(path)
        return entry is not None and entry.is_folder

    def _project_of(self, git_folder: bytes) -> bytes:
        root = self._tree.root_of(git_folder) or ROOT
        if root != ROOT and root + b"/HEAD" in self._tree:
            return ROOT
        return parent_of(git_folder) if fold(os.path.basename(git_folder)) == b".git" else git_folder

    def _first_visit(self, *key: object) -> bool:
        first = key not in self._visited
        self._visited.add(key)
        return first


def _below(watch: Watch, child: bytes) -> Watch:
    return watch._replace(role=watch.role + b"/" + fold(os.path.basename(child)))
