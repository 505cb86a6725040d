"""Exceptions are for bad configuration and broken infrastructure. Held, denied and failed actions are values."""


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


class UndoConflict(JournalError):
    """Undoing would overwrite later work. Nothing was changed."""

    def __init__(self, message: str, paths: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.paths = paths
