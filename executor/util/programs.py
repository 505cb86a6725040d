"""Finding a program for the host to run."""

import os
import shutil

from executor.util.paths import SYSTEM_PATH, is_within


def host_program(name: str, workspace: str | None) -> str | None:
    """Like `which`, but never a file that the sandbox could have written, such as one in an activated venv."""
    for folder in (*os.environ.get("PATH", "").split(":"), *SYSTEM_PATH.split(":")):
        found = os.path.isabs(folder) and shutil.which(name, path=folder)
        if found and not (
            workspace and any(is_within(os.path.realpath(p), workspace) for p in (folder, found))
        ):
            return found
    return None
