"""Where there is no overlay: a writable folder of links to the files of the user's cache, which stays read-only."""

import io
import os
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase

from executor.workspace.scratch import Scratch
from executor.workspace.tools.caches import Cache
from executor.workspace.tools.downloads import opened
from executor.workspace.tools.places import entries

# Tools write to these in place, which a link to a read-only file would refuse.
_REWRITTEN = re.compile(
    r"(?s)[^/]*|.*(?:lock|\.bin|\.db|\.properties|\.repositories|\.lastUpdated|/maven-metadata.*|/list)"
    r"|index-v\d+/.*|index/.*|.*-a"
)
# Ends the name of a link beside a copied folder, which says that the folder is whole and needs no second look.
_MARK = ".linked"
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW


def _matches(path: str, pattern: str) -> bool:
    if pattern.startswith("**/"):
        return fnmatchcase(os.path.basename(path), pattern[3:])
    return path.count("/") == pattern.count("/") and fnmatchcase(path, pattern)


def _matches_any(path: str, patterns: tuple[str, ...]) -> bool:
    return any(_matches(path, pattern) for pattern in patterns)


class LinkFolder:
    """`source` is the user's cache, which the sandbox sees at `seen_at`. What the sandbox wrote is left as it is."""

    def __init__(
        self,
        cache: Cache,
        source: str,
        seen_at: str,
        hidden: Collection[str],
        masks: Mapping[str, bytes],
        scratch: Scratch,
    ) -> None:
        self._cache = cache
        self._source = source
        self._seen_at = seen_at
        self._hidden = hidden
        self._masks = masks
        self._owner = scratch.owner if os.geteuid() == 0 else None

    def fill(self, folder: str) -> None:
        with suppress(OSError), opened(folder) as top:
            self._fill("", top)

    def _fill(self, relative: str, target: int) -> None:
        present = {entry.name: entry for entry in os.scandir(target)}
        for entry in entries(f"{self._source}/{relative}"):
            name, path = entry.name, relative + entry.name
            there = present.pop(name, None)
            if f"{self._source}/{path}" in self._hidden:
                continue
            with suppress(OSError):
                is_folder = entry.is_dir(follow_symlinks=False)
                if is_folder and _matches_any(path, self._cache.copied):
                    has_mark = present.pop(name + _MARK, None) is not None
                    if there is None or not has_mark:
                        self._fill_folder(path, name, target)
                        os.symlink(f"{self._seen_at}/{path}", name + _MARK, dir_fd=target)
                elif is_folder and not _matches_any(path, self._cache.finished):
                    self._fill_folder(path, name, target)
                elif there is None:
                    self._add(entry, path, target)
        self._drop_pruned(present, target)

    def _drop_pruned(self, left: Mapping[str, os.DirEntry[str]], target: int) -> None:
        """`left` is what the user's folder does not have: the sandbox's own files, and links that lead nowhere."""
        for name, entry in left.items():
            with suppress(OSError, RecursionError):
                if entry.is_symlink() and os.readlink(name, dir_fd=target).startswith(f"{self._seen_at}/"):
                    if name.endswith(_MARK) and (folder := name.removesuffix(_MARK)) in left:
                        shutil.rmtree(folder, dir_fd=target)
                    os.unlink(name, dir_fd=target)

    def _fill_folder(self, path: str, name: str, parent: int) -> None:
        with suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent)
            self._give(name, parent)
        with opened(name, parent) as folder:
            self._fill(f"{path}/", folder)

    def _add(self, entry: os.DirEntry[str], path: str, target: int) -> None:
        mask = self._masks.get(f"{self._source}/{path}")
        if entry.is_symlink():
            os.symlink(os.readlink(entry), entry.name, dir_fd=target)
        elif entry.is_file() and (mask is not None or _REWRITTEN.fullmatch(path)):
            with (
                open(entry, "rb") as original,
                open(os.open(entry.name, _NEW_FILE, 0o644, dir_fd=target), "wb") as copy,
            ):
                shutil.copyfileobj(original if mask is None else io.BytesIO(mask), copy)
        else:
            os.symlink(f"{self._seen_at}/{path}", entry.name, dir_fd=target)
        self._give(entry.name, target)

    def _give(self, name: str, folder: int) -> None:
        if self._owner:
            os.chown(name, *self._owner, dir_fd=folder, follow_symlinks=False)
