"""Keeping a file that names this machine's paths out of a project's commits."""

import os
import re
import stat
from typing import NamedTuple

from executor.git.index import index_entries
from executor.git.repository import gitdir_in, path_in, read_regular, resolve
from executor.model.errors import explained
from executor.util.files import write_atomically

_MAX_INDEX_BYTES = 1 << 30
_REMARK = b"# Added by `executor hook install`\n"


class FileInRepository(NamedTuple):
    git_folder: str
    # From the top of the working tree.
    name: bytes

    @classmethod
    def of(cls, path: str) -> "FileInRepository | None":
        top = path
        while top != "/":
            top = os.path.dirname(top)
            git_folder = resolve(top, gitdir_in(read_regular(f"{top}/.git")) or b".git")
            if os.path.isfile(f"{git_folder}/HEAD"):
                return cls(git_folder, os.fsencode(os.path.relpath(path, top)))
        return None

    @property
    def is_tracked(self) -> bool:
        def read(name: bytes) -> bytes:
            return read_regular(os.path.join(self.git_folder, os.fsdecode(name)), _MAX_INDEX_BYTES)

        return any(entry.path == self.name for entry in index_entries(read(b"index"), read))

    def set_excluded(self, excluded: bool) -> None:
        """In `info/exclude`, which is the clone's own. Only a line that was added here is taken out."""
        common = resolve(self.git_folder, path_in(read_regular(f"{self.git_folder}/commondir")))
        path = os.path.join(common, "info", "exclude")
        lines = _REMARK + b"/" + re.sub(rb"[*?\[\\]", rb"\\\g<0>", self.name).replace(b"\n", b"?") + b"\n"
        with explained(f"write {path}"):
            if os.path.realpath(path) != path:
                raise OSError("it is reached through a link")
            content = read_regular(path)
            if (lines in content) == excluded:
                return
            ending = b"\n" if content and not content.endswith(b"\n") else b""
            os.makedirs(os.path.dirname(path), exist_ok=True)
            mode = stat.S_IMODE(os.stat(path).st_mode) if content else None
            write_atomically(
                path, content + ending + lines if excluded else content.replace(lines, b""), mode=mode
            )
