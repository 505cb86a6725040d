"""Exceptions are for bad configuration and broken infrastructure. Held, denied and failed actions are values."""

# A remote sandbox runs this module too, on Python 3.8.
from __future__ import annotations


class ExecutorError(Exception):
    """The base of every exception that this package raises on purpose."""


class InputError(ExecutorError, ValueError):
    """An argument is malformed, or past a limit."""


class PolicyError(ExecutorError):
    """A policy or rule file cannot be used."""


class WorkspaceError(ExecutorError):
    """The folder cannot serve as a workspace."""


class RuntimeUnavailable(ExecutorError):
    """No sandbox could be started."""


class ImageError(RuntimeUnavailable):
    """An image is missing, unusable, or could not be built."""


class SandboxLost(ExecutorError):
    """The sandbox died or broke the protocol."""


class JournalError(ExecutorError):
    """The journal cannot record or restore."""


class EvidenceError(ExecutorError):
    """The evidence cannot be written or read. While it cannot be written, nothing runs."""


class UndoConflict(JournalError):
    """Undoing would overwrite later work. Nothing was changed. `paths` names the files or tables in the way."""

    def __init__(self, message: str, paths: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.paths = paths


class DatabaseUnavailable(ExecutorError):
    """The database cannot be opened, or contact with it was lost."""


def way_forward(error: OSError) -> str:
    """What follows the system's error in a message, where the error names a path."""
    if not error.filename:
        return ""
    return ". If that is in the executor's state folder, restore its permissions or move it away."


class explained:
    """Turns the system's error, such as a full disk, into one of ours that says what was being done."""

    def __init__(self, doing: str) -> None:
        self._doing = doing

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # A closed pipe is the caller's own, met while passing output on.
        if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
            raise WorkspaceError(f"cannot {self._doing}: {error}{way_forward(error)}") from error
