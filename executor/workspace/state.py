"""The private folder that holds what is remembered about one workspace."""

import hashlib
import os

from executor.model.errors import WorkspaceError
from executor.util.paths import make_state_folder, state_home


def workspace_state(workspace: str, *, create: bool = True) -> str:
    key = hashlib.sha256(os.fsencode(os.path.realpath(workspace))).hexdigest()[:24]
    folder = os.path.join(state_home(), "workspaces", key)
    if create:
        try:
            make_state_folder(folder)
        except OSError as error:
            raise WorkspaceError(
                f"cannot create the state folder {folder}: {error.strerror}. EXECUTOR_HOME chooses another."
            ) from error
    return folder
