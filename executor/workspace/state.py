"""The private folder that holds what is remembered about one workspace."""

import hashlib
import os

from executor.model.errors import WorkspaceError
from executor.util.paths import state_home


def workspace_state(workspace: str, *, create: bool = True) -> str:
    key = hashlib.sha256(os.fsencode(os.path.realpath(workspace))).hexdigest()[:24]
    home = state_home()
    folder = os.path.join(home, "workspaces", key)
    if create:
        try:
            # makedirs gives its mode to the last folder only.
            for level in (home, os.path.dirname(folder), folder):
                os.makedirs(level, 0o700, exist_ok=True)
        except OSError as error:
            raise WorkspaceError(
                f"cannot create the state folder {folder}: {error.strerror}. EXECUTOR_HOME chooses another."
            ) from error
    return folder
