"""Finding the credentials that installers leave inside toolchains and caches, and masking them.

What is mounted is allow-listed, so a tool's own credentials file never comes this far. But installers also note the
URL that each package came from, login included. Each toolchain and cache names the files that may hold one.
"""

import hashlib
import json
import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase, translate
from functools import cache
from typing import NamedTuple

from executor.guest import files
from executor.model.spec import Mount
from executor.secrets.files import has_secret, stripped
from executor.util.files import write_atomically
from executor.util.paths import make_state_folder, state_home
from executor.workspace.scratch import Scratch
from executor.workspace.tools.places import entries

# In each, the group is the secret. They work on binary files too. Java escapes the colons in a URL.
_CREDENTIALS = [
    re.compile(pattern)
    for pattern in (
        rb"//(?<=[ps]://)(?!git@)([\w.~%!$&*+,;=:-]{1,2048})@[\w\[]",
        rb"//(?<=[ps]\\://)([\w.~%!$&*+,;=:\\-]{1,2048})@[\w\[]",
        rb"//(?<=ssh://)[\w.-]+:([\w.~%!$&*+,;=:-]{1,2048})@",
        rb"/t/([a-zA-Z0-9-]{16,200})/",
        rb"(?:fury\.io|dl\.cloudsmith\.io|packagecloud\.io/priv)/([\w-]{16,200})/",
        rb"[?&](?i:[\w-]{0,32}(?:token|key|password|signature|credential)|sig)=([\w.~%+/-]{16,2048})",
        rb"(?:Bearer|Basic) ((?=[\w.~+/-]*[0-9=])[\w.~+/=-]{12,4096})",
    )
]
# A script's variable, which is part of its code.
_REFERENCE = re.compile(rb"(?:[^:]*:)?(?:\$[A-Z_]+|\$[a-z_]+|%s)")
_LARGEST_BYTES = 32 << 20
_LARGEST_TEXT_BYTES = 1 << 20
# A search that looks at more names than this is not made again for a while.
_MANY_NAMES = 3000
_LASTS_SECONDS = 600
_MOST_COVERS = 64
_VERSION = 1


class Suspects(NamedTuple):
    """Glob patterns of the files in a folder that may hold a credential. `**` stands for any number of folders."""

    # Written by an installer: searched for logins in URLs and headers.
    records: tuple[str, ...] = ()
    # Written by a person: searched like a file of the workspace too.
    settings: tuple[str, ...] = ()

    def under(self, folder: str) -> "Suspects":
        return Suspects(*(tuple(f"{folder}/{pattern}" for pattern in patterns) for patterns in self))

    def inside(self, name: str) -> "Suspects":
        """Those for one entry of the folder. The empty pattern is the entry itself."""
        parts = ([pattern.partition("/") for pattern in patterns] for patterns in self)
        return Suspects(
            *(tuple(rest for first, _, rest in each if fnmatchcase(name, first)) for each in parts)
        )


def _crossed_out(found: re.Match[bytes]) -> bytes:
    if _REFERENCE.fullmatch(found[1]):
        return found[0]
    start, end = (at - found.start() for at in found.span(1))
    return found[0][:start] + b"x" * (end - start) + found[0][end:]


def without_logins(content: bytes) -> bytes:
    """Of the same length, so that a binary record stays valid."""
    for pattern in _CREDENTIALS:
        content = pattern.sub(_crossed_out, content)
    return content


def _masked(path: str, is_settings: bool) -> bytes | None:
    """None if the file holds no credential."""
    head = files.read_or_empty(path, 4)
    if is_settings and head == b"\x7fELF":
        return None
    content = files.read_or_empty(path, _LARGEST_BYTES)
    clean, name = content, os.path.basename(path)
    if is_settings and len(content) <= _LARGEST_TEXT_BYTES:
        name = ".npmrc" if name == "npmrc" else name
        clean = stripped(name, content).content if has_secret(name, content) else content
    clean = without_logins(clean)
    return None if clean == content else clean


class _Step(NamedTuple):
    """What some patterns ask of the entries of one folder."""

    # The only names that can match, or None if the folder must be listed.
    names: tuple[str, ...] | None
    tests: tuple[tuple[Callable[[str], object], frozenset[str]], ...]
    # The patterns that go on in every subfolder.
    deep: frozenset[str]


@cache
def _step(patterns: frozenset[str]) -> _Step:
    deep = frozenset(pattern for pattern in patterns if pattern.startswith("**/"))
    rests: dict[str, set[str]] = {}
    for pattern in filter(None, patterns):
        first, _, rest = pattern.removeprefix("**/").partition("/")
        rests.setdefault(first, set()).add(rest)
    is_literal = not deep and not any("*" in first for first in rests)
    tests = tuple(
        (re.compile(translate(first)).match if "*" in first else first.__eq__, frozenset(rest))
        for first, rest in rests.items()
    )
    return _Step(tuple(rests) if is_literal else None, tests, deep)


class _Walk:
    """Follows no link: in the sandbox, one leads only to what is shown anyway."""

    def __init__(self, folders: bool = False) -> None:
        self._folders = folders
        self.names = 0

    def matches(self, top: str, patterns: tuple[str, ...]) -> Iterator[tuple[str, os.stat_result]]:
        pending = [(top, frozenset(patterns))] if patterns else []
        while pending:
            path, wanted = pending.pop()
            try:
                status = os.lstat(path)
            except OSError:
                continue
            if "" in wanted and (self._folders or stat.S_ISREG(status.st_mode)):
                yield path, status
            if stat.S_ISDIR(status.st_mode):
                pending += self._below(path, _step(wanted))

    def _below(self, folder: str, step: _Step) -> Iterator[tuple[str, frozenset[str]]]:
        if step.names is None:
            listed = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries(folder)]
        else:
            listed = [(name, False) for name in step.names]
        self.names += len(listed)
        for name, is_folder in listed:
            following = step.deep if is_folder else frozenset()
            for test, rest in step.tests:
                if test(name):
                    following |= rest
            if following:
                yield f"{folder}/{name}", following


def matches(top: str, patterns: tuple[str, ...], folders: bool = False) -> list[str]:
    return [path for path, _ in _Walk(folders).matches(top, patterns)]


class _Search(NamedTuple):
    """The last one of a folder."""

    time: float = 0
    names: int = 0
    # Inode and ctime of each file that held nothing.
    clean: list[str] = []  # noqa: RUF012
    # Path -> whether it is a file of settings.
    found: dict[str, bool] = {}  # noqa: RUF012


def find(top: str, suspects: Suspects) -> dict[str, bytes]:
    """The files at or under `top` that hold a credential, each with its masked content."""
    if not any(suspects):
        return {}
    key = hashlib.sha256(repr((top, suspects)).encode(errors="replace")).hexdigest()[:24]
    note, last = os.path.join(state_home(), "searched-tools", f"v{_VERSION}-{key}.json"), _Search()
    with suppress(ValueError, TypeError):
        seconds, names, clean, found = json.loads(files.read_or_empty(note))
        last = _Search(float(seconds), int(names), list(map(str, clean)), dict(found))
    if last.names > _MANY_NAMES and 0 <= time.time() - last.time < _LASTS_SECONDS:
        return {path: mask for path, kind in last.found.items() if (mask := _masked(path, kind)) is not None}
    started, walk, known = time.time(), _Walk(), set(last.clean)
    masks, clean, found = {}, [], {}
    for is_settings, patterns in ((False, suspects.records), (True, suspects.settings)):
        for path, status in walk.matches(top, patterns):
            stamp = f"{status.st_ino:x}.{status.st_ctime_ns:x}.{status.st_size:x}.{is_settings:d}"
            if stamp in known or (mask := _masked(path, is_settings)) is None:
                clean.append(stamp)
            else:
                masks[path], found[path] = mask, is_settings
    if walk.names > _MANY_NAMES or set(clean) != known:
        with suppress(OSError):
            make_state_folder(os.path.dirname(note))
            write_atomically(note, json.dumps(_Search(started, walk.names, clean, found)).encode())
    return masks


def _stand_in(scratch: Scratch, path: str, content: bytes) -> str:
    is_program = os.access(path, os.X_OK)
    scratch.folder("masks")
    source = scratch.file(f"masks/{hashlib.sha256(content).hexdigest()[:24]}-{is_program:d}", content)
    os.chmod(source, 0o755 if is_program else 0o644)
    return source


def blank(scratch: Scratch, path: str) -> Mount:
    """An empty file or folder over `path`."""
    return Mount(path, scratch.folder("empty") if os.path.isdir(path) else _stand_in(scratch, "", b""))


def covers(scratch: Scratch, top: str, masks: Mapping[str, bytes]) -> list[Mount]:
    """The mounts that put `masks` in place. Past a few dozen, whole folders of `top` are shown empty instead."""
    if len(masks) <= _MOST_COVERS:
        return [Mount(path, _stand_in(scratch, path, content)) for path, content in masks.items()]
    places = set(masks)
    while len(places) > _MOST_COVERS and (depth := max(path.count("/") for path in places)) > top.count("/"):
        places = {os.path.dirname(path) if path.count("/") == depth else path for path in places}
    return [
        Mount(path, _stand_in(scratch, path, masks[path])) if path in masks else blank(scratch, path)
        for path in sorted(places)
        if not any(path.startswith(f"{other}/") for other in places)
    ]
