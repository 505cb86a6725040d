"""Saying a standing notice once to someone whose commands each have a sandbox of their own, or come and go."""

import hashlib
import os
import time
from contextlib import suppress
from dataclasses import replace

from executor.model.result import Result
from executor.shell.notices import StandingNotice
from executor.workspace.state import workspace_state

# After this long, a reminder is worth its line.
_REMEMBERED_SECONDS = 24 * 3600


def without_repeats(result: Result, workspace: str, listener: str) -> Result:
    """`listener` tells apart those who have not heard each other's notices, such as two agents."""
    if not any(isinstance(notice, StandingNotice) for notice in result.notices):
        return result
    folder = os.path.join(workspace_state(workspace, create=False), "told")
    with suppress(OSError):
        os.makedirs(folder, 0o700, exist_ok=True)
        for entry in list(os.scandir(folder)):
            if not 0 <= time.time() - entry.stat().st_mtime < _REMEMBERED_SECONDS:
                os.unlink(entry.path)

    def is_news(notice: str) -> bool:
        if not isinstance(notice, StandingNotice):
            return True
        name = hashlib.sha256(ascii((listener, str(notice))).encode()).hexdigest()[:32]
        try:
            os.close(os.open(os.path.join(folder, name), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except FileExistsError:
            # It may be why the command failed.
            return notice.is_urgent and result.status != 0
        except OSError:
            pass
        return True

    return replace(result, notices=tuple(filter(is_news, result.notices)))
