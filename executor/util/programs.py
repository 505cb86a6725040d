"""Finding a program for the host to run."""

import os
import shutil
from collections.abc import Iterable

from executor.util.paths import SYSTEM_PATH, is_within

# Besides its workspace, what any sandbox of this process can write.
_writable: set[str] = set()


def distrust_programs_in(folders: Iterable[str]) -> None:
    _writable.update(folders)


def host_program(name: str, workspace: str | None) -> str | None:
    """Like `which`, but never a file that the sandbox could have written, such as one in an activated venv."""
    writable = [*filter(None, [workspace]), *_writable.copy()]
    for folder in (*os.environ.get("PATH", "").split(":"), *SYSTEM_PATH.split(":")):
        found = os.path.isabs(folder) and shutil.which(name, path=folder)
        if found and not any(
            is_within(os.path.realpath(p), top) for p in (folder, found) for top in writable
        ):
            return found
    return None
