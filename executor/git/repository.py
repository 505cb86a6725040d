"""A repository's folders, refs and remotes.

A sandbox can write all of these files. So no read waits, is unbounded, or leaves the folders that it was given.
"""

import os
import re
import stat
from functools import cached_property

from executor.git import reftable
from executor.git.config import parsed_or_empty
from executor.git.index import IndexEntry, index_entries
from executor.util.paths import is_within

_MAX_FILE_BYTES = 16 << 20
_MAX_INDEX_BYTES = 1 << 30
_MAX_SYMBOLIC_DEPTH = 5
OBJECT_NAME = r"[0-9a-f]{64}|[0-9a-f]{40}"
_BRANCHES = "refs/heads/"


def open_regular(path: str) -> int:
    """Not a link, which could lead anywhere, nor a device or FIFO, on which opening alone has an effect."""
    if not stat.S_ISREG(os.lstat(path).st_mode):
        raise OSError(f"{path} is not a regular file")
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)


def read_regular(path: str, limit: int = _MAX_FILE_BYTES) -> bytes:
    """Empty if it cannot be read."""
    try:
        with open(open_regular(path), "rb") as file:
            return file.read(min(limit, os.fstat(file.fileno()).st_size))
    except (OSError, ValueError):
        return b""


def path_in(content: bytes) -> bytes:
    """The path in a git folder's `commondir` or `gitdir` file. Spaces around it are part of it."""
    return content.rstrip(b"\r\n").partition(b"\0")[0]


def gitdir_in(content: bytes) -> bytes | None:
    """The git folder that a `.git` file names. None if git would not take it for such a file."""
    return path_in(content.removeprefix(b"gitdir: ")) if content.startswith(b"gitdir: ") else None


def resolve(folder: str, path: bytes) -> str:
    """Where a path leads that one of git's files gives relative to `folder`."""
    return os.path.realpath(os.path.join(folder, os.fsdecode(path)))


def _is_inside(path: str, roots: tuple[str, ...]) -> bool:
    return any(is_within(path, root) for root in roots)


def _read_inside(path: str, roots: tuple[str, ...]) -> bytes:
    if "\0" in path:
        return b""
    real = os.path.realpath(path)
    return read_regular(real) if _is_inside(real, roots) else b""


def symbolic_target(text: str) -> str:
    return text.removeprefix("ref:").strip() if text.startswith("ref:") else ""


def packed_refs(text: str) -> dict[str, str]:
    """Each ref in a `packed-refs` file, and the object that it names."""
    return {ref: name for name, ref in re.findall(rf"(?m)^({OBJECT_NAME}) (.+)\n", text)}


class Repository:
    """`git_folder` holds HEAD. `common_folder` holds the rest, and is another only for a linked worktree."""

    def __init__(self, git_folder: str, common_folder: str, roots: tuple[str, ...], top: str = "") -> None:
        self.top = top
        self.git_folder = git_folder
        self.common_folder = common_folder
        self._roots = roots

    @classmethod
    def around(cls, folder: str, roots: tuple[str, ...]) -> "Repository":
        """The repository that `folder` is in. It is empty unless the git folder is within `roots`."""
        folder = os.path.realpath(folder)
        while folder != "/":
            # The top of a working tree may lie above the roots, where no sandbox can write.
            pointer = gitdir_in(_read_inside(f"{folder}/.git", (*roots, folder)))
            for place in (resolve(folder, pointer or b".git"), folder):
                if _read_inside(f"{place}/HEAD", roots):
                    common = resolve(place, path_in(_read_inside(f"{place}/commondir", roots)))
                    return cls(place, common, roots, folder)
            folder = os.path.dirname(folder)
        return cls("", "", ())

    def _folder_of(self, ref: str) -> str:
        return self.git_folder if ref == "HEAD" else self.common_folder

    def _text(self, name: str) -> str:
        """A file of refs, or what the file of a ref in a reftable would hold."""
        if self.uses_reftable:
            ref = self._stacks[self._folder_of(name)].get(name.encode(errors="replace"), reftable.Ref(0))
            return f"ref: {ref.target.decode(errors='replace')}" if ref.target else ref.name.hex()
        return _read_inside(f"{self._folder_of(name)}/{name}", self._roots).decode(errors="replace")

    @property
    def uses_reftable(self) -> bool:
        return self.setting("extensions.refstorage") == "reftable"

    @cached_property
    def _stacks(self) -> dict[str, dict[bytes, reftable.Ref]]:
        def read(folder: str, name: bytes) -> bytes:
            return _read_inside(f"{folder}/reftable/{os.fsdecode(name)}", self._roots)

        return {
            folder: reftable.merged_refs(
                read(folder, name) for name in reftable.table_names(read(folder, reftable.LIST))
            )
            for folder in {self.git_folder, self.common_folder}
        }

    def read_beside_index(self, name: bytes) -> bytes:
        return read_regular(f"{self.git_folder}/{os.fsdecode(name)}", _MAX_INDEX_BYTES) if self.top else b""

    def read_index(self) -> tuple[bytes, int]:
        """With a time no later than that at which it was written."""
        try:
            written_ns = os.lstat(f"{self.git_folder}/index").st_mtime_ns
        except OSError:
            return b"", 0
        return self.read_beside_index(b"index"), written_ns

    def index(self) -> list[IndexEntry]:
        return index_entries(self.read_index()[0], self.read_beside_index)

    @cached_property
    def _settings(self) -> dict[str, list[str]]:
        settings: dict[str, list[str]] = {}
        for path in (f"{self.common_folder}/config", f"{self.git_folder}/config.worktree"):
            for key, value in parsed_or_empty(_read_inside(path, self._roots)).settings:
                text = "true" if value is None else value.decode(errors="replace")
                settings.setdefault(key.decode(errors="replace"), []).append(text)
        return settings

    def setting(self, key: str) -> str:
        """The last value, or empty. The first and last parts of `key` are in lower case."""
        return self._settings.get(key, [""])[-1]

    def _subsections(self, section: str, name: str) -> dict[str, list[str]]:
        """The values of each `section.SUBSECTION.name`, by subsection."""
        return {
            found[1]: values
            for key, values in self._settings.items()
            if (found := re.fullmatch(rf"{section}\.(.*)\.{name}", key))
        }

    @property
    def remotes(self) -> list[str]:
        return list(self._subsections("remote", "url"))

    def default_remote(self, pushing: bool) -> str:
        keys = [f"branch.{self.branch}.remote"]
        if pushing:
            keys = [f"branch.{self.branch}.pushremote", "remote.pushdefault", *keys]
        return next(filter(None, map(self.setting, keys)), "origin")

    def urls(self, remote: str, pushing: bool) -> list[str]:
        """Where a remote's name, or a URL, leads."""
        urls = self._settings.get(f"remote.{remote}.url", [remote])
        if not pushing:
            urls = urls[:1]
        elif push_urls := self._settings.get(f"remote.{remote}.pushurl"):
            urls = push_urls
        elif rewritten := [new for url in urls if (new := self._rewritten(url, "pushinsteadof"))]:
            return rewritten
        return [self._rewritten(url, "insteadof") or url for url in urls]

    def _rewritten(self, url: str, rule: str) -> str | None:
        matches = [
            (start, base)
            for base, starts in self._subsections("url", rule).items()
            for start in starts
            if url.startswith(start)
        ]
        if not matches:
            return None
        start, base = max(matches, key=lambda match: len(match[0]))
        return base + url.removeprefix(start)

    @property
    def branch(self) -> str:
        """Empty if HEAD is detached."""
        target = symbolic_target(self._text("HEAD"))
        return target.removeprefix(_BRANCHES) if target.startswith(_BRANCHES) else ""

    @cached_property
    def _packed_refs(self) -> dict[str, str]:
        return packed_refs(self._text("packed-refs"))

    def tip(self, ref: str) -> str:
        """The object that a full ref, or HEAD, names. Empty if there is none. A loose ref hides a packed one."""
        for _ in range(_MAX_SYMBOLIC_DEPTH):
            text = self._text(ref)
            if not text:
                return self._packed_refs.get(ref, "")
            if name := re.match(rf"(?:{OBJECT_NAME})(?!\S)", text):
                return name[0]
            ref = symbolic_target(text)
        return ""

    def refs_under(self, prefix: str) -> list[str]:
        """The loose ones come first. `prefix` ends in a slash."""
        if self.uses_reftable:
            refs = (ref.decode(errors="replace") for ref in self._stacks[self.common_folder])
            return sorted(ref for ref in refs if ref.startswith(prefix))
        top = os.path.realpath(f"{self.common_folder}/{prefix}")
        loose = sorted(
            prefix + os.path.relpath(os.path.join(folder, name), top)
            for folder, _, names in (os.walk(top) if _is_inside(top, self._roots) else ())
            for name in names
            if not name.startswith(".") and not name.endswith(".lock")
        )
        return list(dict.fromkeys([*loose, *(ref for ref in self._packed_refs if ref.startswith(prefix))]))
