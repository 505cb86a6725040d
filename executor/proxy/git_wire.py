"""Git over HTTP: a remote's URL, what a push asks for, and how to refuse it so that git shows the reason."""

import mmap
import re
from collections.abc import Iterable
from contextlib import closing
from typing import NamedTuple

from executor.git.objects import ObjectReader
from executor.git.repository import Repository
from executor.model.network import Origin, RefAction, RefChange, split_url
from executor.secrets.patterns import without_login

FETCH_SERVICE, PUSH_SERVICE = "git-upload-pack", "git-receive-pack"
# Sent before a large push, to learn whether a login is needed.
PROBE = b"0000"

_MAX_LINES = 100_000
_COMMAND = re.compile(rb"([0-9a-f]{40}|[0-9a-f]{64}) ([0-9a-f]{40}|[0-9a-f]{64}) (refs/[^\0- \x7f]+)")
_SHALLOW = re.compile(rb"shallow [0-9a-f]+")
_SIDEBAND_BYTES = 995
_OVER_SSH = re.compile(r"ssh://(?:[^@/]+@)?([\w.-]+)(?::\d+)?/(.*)|(?:[^@/:]+@)?([\w.-]+):(?!//)/?(.*)")


def repository_url(origin: Origin, path: str) -> str:
    """One spelling for each repository."""
    return f"{origin}{path.rstrip('/').removesuffix('.git').rstrip('/')}"


def _web_url(url: str) -> str | None:
    """A remote's URL without its login. One for ssh is given as https, which the sandbox's git is told to use."""
    if ssh := _OVER_SSH.fullmatch(url):
        url = f"https://{ssh[1] or ssh[3]}/{ssh[2] or ssh[4] or ''}"
    place = split_url(without_login(url))
    return repository_url(*place) if place and place[0].scheme != "tcp" and "?" not in place[1] else None


def remote_urls(repository: Repository, remote: str, pushing: bool) -> list[str]:
    """Where a remote's name, or a URL, leads through the proxy.

    The sandbox can write the repository, so this only ever words a question. The wire decides what is covered.
    """
    return [url for text in repository.urls(remote, pushing) if (url := _web_url(text))]


class Push(NamedTuple):
    refs: tuple[RefChange, ...]
    options: tuple[str, ...]
    capabilities: list[bytes]


def _lines(data: bytes | mmap.mmap, at: int) -> tuple[list[bytes], int]:
    """The packet lines up to a flush, and where that ends."""
    lines: list[bytes] = []
    while len(lines) < _MAX_LINES and re.fullmatch(rb"[0-9a-f]{4}", data[at : at + 4]):
        size = int(data[at : at + 4], 16)
        if size == 0:
            return lines, at + 4
        if size <= 4:
            break
        lines.append(data[at + 4 : at + size].removesuffix(b"\n"))
        at += size
    raise ValueError("not packet lines")


def _change(old: str, new: str, ref: str, commits: ObjectReader) -> RefChange:
    """The server makes the change only if the ref is still at `old`, so that much is true."""
    if not new.strip("0"):
        return RefChange(ref, RefAction.DELETE)
    advances = not old.strip("0") or (
        not ref.startswith("refs/tags/") and commits.descends(bytes.fromhex(new), bytes.fromhex(old))
    )
    return RefChange(ref, RefAction.ADVANCE if advances else RefAction.OVERWRITE, new)


def read_push(data: bytes | mmap.mmap, object_folders: Iterable[str]) -> Push | None:
    """None for anything but a plain list of commands, such as a signed push."""
    try:
        lines, at = _lines(data, 0)
        lines = [line for line in lines if not _SHALLOW.fullmatch(line)]
        lines[0], _, offered = lines[0].partition(b"\0")
        options: list[bytes] = []
        if data[at : at + 4] not in (b"PACK", b""):
            options, at = _lines(data, at)
        commands = [
            [part.decode() for part in m.groups()] for line in lines if (m := _COMMAND.fullmatch(line))
        ]
        texts = tuple(sorted(option.decode() for option in options))
    except (ValueError, IndexError):
        return None
    widths = {len(name) for command in commands for name in command[:2]}
    if len(commands) != len(lines) or len(widths) != 1 or data[at : at + 4] not in (b"PACK", b""):
        return None
    with closing(ObjectReader(object_folders, widths.pop() // 2)) as commits:
        commits.add_commits(data, at)
        return Push(
            tuple(_change(old, new, ref, commits) for old, new, ref in commands), texts, offered.split()
        )


def _packet(data: bytes) -> bytes:
    return b"%04x%s" % (len(data) + 4, data)


def rejection(push: Push, reason: str) -> bytes | None:
    """A report that every ref was turned down. None if the client asked for no report."""
    if not {b"report-status", b"report-status-v2"} & set(push.capabilities):
        return None
    verdicts = (f"ng {change.ref} executor: {reason}\n".encode() for change in push.refs)
    report = b"".join(map(_packet, [b"unpack ok\n", *verdicts])) + b"0000"
    if not {b"side-band-64k", b"side-band"} & set(push.capabilities):
        return report
    pieces = (report[at : at + _SIDEBAND_BYTES] for at in range(0, len(report), _SIDEBAND_BYTES))
    return b"".join(_packet(b"\1" + piece) for piece in pieces) + b"0000"
