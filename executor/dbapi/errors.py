"""PEP 249's exceptions. An engine's error is also of the class that its usual driver would raise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from executor.model.errors import DatabaseUnavailable, ExecutorError, InputError
from executor.model.result import Outcome
from executor.model.rows import SqlResult


class Warning(Exception):
    """PEP 249 asks for this class. Nothing raises it."""


class Error(ExecutorError):
    """The base of the driver's errors. `result` is that of the action which failed, if it got so far."""

    result: SqlResult | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A class that `also_native` made cannot be found by its name.
        return next(kind for kind in type(self).__mro__ if kind in _OWN), self.args


class InterfaceError(Error):
    """The connection or the cursor is closed."""


class DatabaseError(Error):
    """The base of the errors that concern the database."""


class DataError(DatabaseError):
    """A value is wrong for its place, such as a number out of range."""


class OperationalError(DatabaseError):
    """The work could not be done now, as after a timeout or a deadlock."""


class IntegrityError(DatabaseError):
    """A constraint would be broken."""


class InternalError(DatabaseError):
    """The transaction is in no state for this."""


class ProgrammingError(DatabaseError):
    """The SQL or its parameters are wrong."""


class NotSupportedError(DatabaseError):
    """The engine or this driver lacks the feature."""


class ConnectionLost(OperationalError):
    """The database cannot be reached. An open transaction is gone."""


class Held(OperationalError):
    """It waits for a person, and nothing was changed. Once it is approved, the same work passes."""

    @property
    def approval_id(self) -> str | None:
        """What `executor approve` and `Approvals.approve` take."""
        return self.result.approval_id if self.result else None


class Denied(ProgrammingError):
    """The policy or the approver refused it, and nothing was changed."""


_STANDARD: dict[str, type[Error]] = {kind.__name__: kind for kind in DatabaseError.__subclasses__()}
_OWN = {Error, InterfaceError, DatabaseError, ConnectionLost, Held, Denied, *_STANDARD.values()}
_RETRY = "Once it is approved, run the same statements again with the same values."


_made: dict[tuple[type, type | None], type[Error]] = {}


def also_native(native: type[Exception], own: type[Error] | None = None) -> type[Error]:
    """So that `except sqlite3.IntegrityError` still catches. `own` is by default the class of the same name."""
    if (native, own) not in _made:
        namesakes = (_STANDARD[kind.__name__] for kind in native.__mro__ if kind.__name__ in _STANDARD)
        bases = (own or next(namesakes, DatabaseError), native)
        _made[native, own] = type((own or native).__name__, bases, {"__module__": "executor.dbapi"})
    return _made[native, own]


def stopped_by(result: SqlResult) -> tuple[type[Error], str]:
    """The class and the text for an action that ended with no error from the engine."""
    if result.outcome is Outcome.HELD:
        return Held, f"{result.reason}\n{_RETRY}"
    if result.outcome is Outcome.DENIED:
        return Denied, result.reason
    if result.outcome is Outcome.LOST:
        return ConnectionLost, result.reason
    if result.plan.classification.syntax_error:
        return ProgrammingError, result.stderr.strip() or result.reason
    return OperationalError, result.stderr.strip() or result.reason


@contextmanager
def as_driver_errors() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except InputError as error:
        raise ProgrammingError(str(error)) from error
    except DatabaseUnavailable as error:
        raise ConnectionLost(str(error)) from error
    except ExecutorError as error:
        raise OperationalError(str(error)) from error
