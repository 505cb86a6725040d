"""Whether a file is as one of the repository's branches had it before any sandbox ran.

Git only unpacks objects here, in an empty repository of our own, so no setting of the workspace's applies.
The sandbox can write those objects, so each must match its name, from the remembered commit down.
"""

import hashlib
import os
import re
import stat
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import suppress

from executor.util.programs import host_program
from executor.workspace.quarantine.files import Files, Found
from executor.workspace.tree import Tree

_MOST_BRANCHES = 500
_MOST_BYTES = 64 * 1024 * 1024
_SECONDS = 5
_OBJECT_NAME = rb"[0-9a-f]{64}|[0-9a-f]{40}"
_HEADER = re.compile(rb"([0-9a-f]+) (?:missing|(\w+) (\d+))\n")


def git_folder_of(tree: Tree) -> bytes:
    return next((root for root in tree.roots if root.startswith(b"../")), b".git")


def branch_tips(tree: Tree, files: Files) -> list[str]:
    def text(path: bytes) -> bytes:
        found = files.read(path) if path in tree else None
        return found.content if found else b""

    git_folder = git_folder_of(tree)
    tips, pending = [], [git_folder + b"/refs/heads"]
    while pending:
        path = pending.pop()
        pending += tree.children(path)
        tips += re.findall(rb"\A(%s)" % _OBJECT_NAME, text(path))
    tips += re.findall(rb"(?m)^(%s) refs/heads/" % _OBJECT_NAME, text(git_folder + b"/packed-refs"))
    return [tip.decode() for tip in dict.fromkeys(tips)][:_MOST_BRANCHES]


class Branches:
    def __init__(self, tree: Tree, tips: list[str]) -> None:
        self._tree = tree
        self._tips = tips
        self._algorithm = "sha256" if tips and len(tips[0]) == 64 else "sha1"
        self._objects: dict[str, bytes] = {}
        self._broken = False

    def hold(self, path: bytes, found: Found) -> bool:
        """`path` is relative to the top of the repository."""
        if not (self._tips and found.version.copied):
            return False
        entries = {(b"40000", commit[5:].partition(b"\n")[0].decode()) for commit in self._read(self._tips)}
        name_bytes = len(self._tips[0]) // 2
        for name in path.split(b"/"):
            trees = self._read([object_name for mode, object_name in entries if mode == b"40000"])
            entries = {
                (mode, object_name.hex())
                for listing in trees
                for mode, child, object_name in re.findall(
                    rb"(?s)(\d+) ([^\0]+)\0(.{%d})" % name_bytes, listing
                )
                if child == name
            }
        mode = b"100755" if found.version.mode & stat.S_IXUSR else b"100644"
        return (
            b"120000" if found.version.is_link else mode,
            self._name_of(b"blob", found.content),
        ) in entries

    def _name_of(self, kind: bytes, content: bytes) -> str:
        return hashlib.new(self._algorithm, b"%s %d\0%s" % (kind, len(content), content)).hexdigest()

    def _read(self, names: list[str]) -> list[bytes]:
        if (wanted := set(names).difference(self._objects)) and not self._broken:
            self._objects |= dict.fromkeys(wanted, b"")
            output, at = self._unpack(wanted), 0
            while header := _HEADER.match(output, at):
                at = header.end()
                if header[2]:
                    content = output[at : at + int(header[3])]
                    self._objects[self._name_of(header[2], content)] = content
                    at += len(content) + 1
        return [self._objects[name] for name in names if self._objects.get(name)]

    def _unpack(self, names: Iterable[str]) -> bytes:
        if git := host_program("git", self._tree.root):
            with (
                suppress(OSError, subprocess.TimeoutExpired),
                tempfile.TemporaryDirectory() as empty,
                tempfile.TemporaryFile() as output,
            ):
                self._make_repository(empty)
                objects = os.path.join(self._tree.root, os.fsdecode(git_folder_of(self._tree)), "objects")
                subprocess.run(
                    [git, "cat-file", "--batch"],
                    input="".join(f"{name}\n" for name in names).encode(),
                    stdout=output,
                    stderr=subprocess.DEVNULL,
                    cwd=empty,
                    env={"GIT_DIR": empty, "GIT_OBJECT_DIRECTORY": objects, "GIT_CONFIG_NOSYSTEM": "1"},
                    timeout=_SECONDS,
                    check=False,
                )
                output.seek(0)
                return output.read(_MOST_BYTES)
        self._broken = True
        return b""

    def _make_repository(self, folder: str) -> None:
        os.mkdir(os.path.join(folder, "refs"))
        config = f"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = {self._algorithm}\n"
        for name, content in (("HEAD", "ref: refs/heads/main\n"), ("config", config)):
            with open(os.path.join(folder, name), "w") as file:
                file.write(content)
