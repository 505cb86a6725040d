"""Turning the database's and the system's errors into ones that say what to do."""

import sqlite3

from executor.model.errors import JournalError


class explained:
    """A context manager. A class, since it stands on every command's path and a generator costs more."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not isinstance(error, sqlite3.Error | OSError):
            return
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise JournalError(
                f"the journal in {self._folder} is damaged ({error}). Move that folder away to start a new "
                "history; the workspace is not affected."
            ) from error
        raise JournalError(
            f"the journal in {self._folder} failed: {error}. If its disk is full, free some space, or run "
            "`executor log prune`."
        ) from error
