"""When a transaction begins and ends. Each engine's subclass says how its usual driver differs.

Invariant: `commit` returns only if every write since the last `commit` or `rollback` is in the database.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count, repeat
from types import ModuleType
from typing import Any, ClassVar, Self

from executor.dbapi import errors
from executor.dbapi.batches import Batch, in_batches
from executor.dbapi.cursor import Cursor, Executed, ResultSet, RowFactory
from executor.dbapi.errors import also_native, as_driver_errors, stopped_by
from executor.dbapi.types import Column, TypeCode
from executor.model.changes import LogEntry
from executor.model.plan import Decision
from executor.model.result import Outcome
from executor.model.rows import Row, SqlResult, TransactionState
from executor.model.sql import StatementKind
from executor.sql.database import Database
from executor.sql.parameters import Parameters
from executor.sql.script import COMMIT, RunnableScript, read_script

CommitListener = Callable[[SqlResult], object]
_PING = "SELECT 1"
_USE_AUTOCOMMIT = "To do so, set the connection's autocommit, or SQLAlchemy's isolation_level to AUTOCOMMIT."
_COMMIT_FAILED = (
    "the last commit failed, and its transaction has ended. Run its statements again, or roll back."
)


def only_sets(script: RunnableScript) -> bool:
    """Whether it changes nothing but settings of the session."""
    return bool(script.statements) and all(
        statement.settings and all(setting.lasts for setting in statement.settings)
        for statement in script.statements
    )


def looks_like_a_read(script: RunnableScript) -> bool:
    return all(each.kind is StatementKind.READ and not each.locks for each in script.statements)


class Connection(ABC):
    """PEP 249's connection. `executor.dbapi.connect` makes one."""

    Warning, Error, InterfaceError = errors.Warning, errors.Error, errors.InterfaceError
    DatabaseError, DataError, IntegrityError = errors.DatabaseError, errors.DataError, errors.IntegrityError
    OperationalError, InternalError = errors.OperationalError, errors.InternalError
    ProgrammingError, NotSupportedError = errors.ProgrammingError, errors.NotSupportedError

    isolation_level: Any

    _DRIVER: ModuleType
    _TYPES: ClassVar[Mapping[int, TypeCode]] = {}
    # A failed statement leaves the transaction usable, and a rollback leaves the settings.
    _IS_LENIENT = True
    _FETCH_NEEDS_ROWS: ClassVar[bool] = False
    _COUNTS_READS = True

    def __init__(self, database: Database, on_commit: CommitListener | None) -> None:
        self.database = database
        """For `log()`, `plan()`, `schema()` and `undo(id)`. Send statements through the connection."""
        self.last_commit: SqlResult | None = None
        """The result of the last write that this connection committed."""
        self.row_factory: RowFactory | None = None
        self.closed = False
        self._on_commit = on_commit
        self._lock = threading.RLock()
        self._autocommit = False
        self._commit_failed = False
        # The database keeps a held transaction for a second COMMIT, and runs other statements outside it.
        self._is_held = False
        self._is_interrupted = False
        self._settings_to_keep: list[str] = []
        self._savepoints = count(1)

    @abstractmethod
    def _needs_transaction(self, script: RunnableScript, call: Batch) -> bool:
        """Whether this begins one, where none is open and autocommit is off."""

    @abstractmethod
    def _translate(self, sql: str, parameters: Parameters) -> Batch:
        """With placeholders and values that `Database` takes. Each value's `str()` is all of it, and stays so."""

    @abstractmethod
    def _engine_error(self, code: str, message: str) -> errors.Error: ...

    @abstractmethod
    def _begin_again(self, script: RunnableScript) -> bool:
        """A BEGIN has come inside a transaction. Whether to send it."""

    def _block_is_nested(self) -> bool:
        return self.in_transaction

    def _before(self, script: RunnableScript) -> None:  # noqa: B027
        """It may end the open transaction."""

    def _after(self, script: RunnableScript, result: SqlResult) -> None:  # noqa: B027
        """Called only if it went well."""

    def _convert(self, rows: list[Row], types: Sequence[int]) -> list[Row]:
        return rows

    def _text(self, sql: object) -> str:
        if not isinstance(sql, str):
            raise errors.ProgrammingError(f"the SQL must be a str, not {type(sql).__name__}.")
        return sql

    def _cursor_for(self, factory: RowFactory, cursor: Cursor) -> object:
        return cursor

    def __repr__(self) -> str:
        return f"Connection({self.database.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.commit()
        elif not self.closed:
            self.rollback()

    @property
    def in_transaction(self) -> bool:
        """Whether a transaction is open. Most reads begin none."""
        return self.database.transaction_id is not None and not self._is_held

    @property
    def undo_id(self) -> str | None:
        """What `executor undo` takes for the last write committed here. None if it cannot be undone."""
        return self.last_commit.id if self.last_commit and self.last_commit.undoable else None

    @property
    def autocommit(self) -> Any:
        """Whether each statement is an action of its own, unless it follows a BEGIN."""
        return self._autocommit

    @autocommit.setter
    def autocommit(self, value: bool) -> None:
        self._set_autocommit(bool(value))

    def _set_autocommit(self, value: bool) -> None:
        with self._using():
            if value and not self._autocommit and self.in_transaction:
                self.commit()
            self._autocommit = value

    def cursor(self, factory: RowFactory | None = None, *, row_factory: RowFactory | None = None) -> Cursor:
        """A new cursor. Either argument may be psycopg's `dict_row` or PyMySQL's `DictCursor`."""
        with self._using():
            return Cursor(self, factory or row_factory or self.row_factory)

    def execute(self, sql: str, parameters: Parameters | None = None) -> Cursor:
        """`Cursor.execute` on a new cursor."""
        return self.cursor().execute(sql, parameters)

    def executemany(self, sql: str, parameters: Iterable[Parameters]) -> Cursor:
        """`Cursor.executemany` on a new cursor."""
        return self.cursor().executemany(sql, parameters)

    def executescript(self, sql: str) -> Cursor:
        """`Cursor.executescript` on a new cursor."""
        return self.cursor().executescript(sql)

    def commit(self) -> None:
        """Gate the transaction on its true counts, and commit it. If this raises, its locks are free.

        After `Held`, call it again once that is approved. Any other statement gives the held transaction up.
        """
        with self._using():
            if self._commit_failed and not self._is_held:
                raise errors.OperationalError(_COMMIT_FAILED)
            if self.database.transaction_id:
                self._commit_failed, self._is_held = True, False
                self._run(Batch(COMMIT, ()))
            self._commit_failed = False

    def rollback(self) -> None:
        """End the transaction, and keep none of its writes."""
        with self._using():
            self._commit_failed = False
            if self.database.transaction_id:
                # One whose connection is lost has been rolled back by the engine.
                with suppress(errors.ConnectionLost):
                    self._run(Batch("ROLLBACK", ()))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """A block that commits at its end, or rolls back on an exception. Inside a transaction, a savepoint."""
        begin, end, abandon = ["BEGIN"], [COMMIT], ["ROLLBACK"]
        if self._block_is_nested():
            name = f"SAVEPOINT executor_block_{next(self._savepoints)}"
            begin, end, abandon = [name], [f"RELEASE {name}"], [f"ROLLBACK TO {name}", f"RELEASE {name}"]
        self._send(begin)
        try:
            yield
        except BaseException:
            # If this fails the transaction cannot commit, and the first error says why.
            with suppress(errors.Error):
                self._send(abandon)
            raise
        self._send(end)

    def undo(self, id: str | None = None) -> LogEntry:
        """Take back this action, or the last write that this connection committed. Raises UndoConflict."""
        with self._lock:
            with self._using():
                if id is None:
                    if self.last_commit is None:
                        raise errors.ProgrammingError("this connection has committed no write. Give an id.")
                    id = self.last_commit.id
                self._require_no_transaction("undo")
            return self.database.undo(id)

    def ping(self, reconnect: bool = True) -> None:
        """Raise unless the database answers. The next statement connects again in any case."""
        with self._using():
            self._before(read_script(_PING, self.database.dialect))
            result = self.database.run(_PING, savepoint=self._IS_LENIENT)
            if result.status:
                raise self._error(result)

    def interrupt(self) -> None:
        """From another thread: stop the running statement."""
        self._is_interrupted = True
        self.database.interrupt()

    cancel = interrupt

    def close(self) -> None:
        """Roll back what is not committed, and disconnect. What undo needs is kept."""
        self.closed = True
        self.database.close()

    def _require_no_transaction(self, doing: str) -> None:
        if self.in_transaction:
            raise errors.ProgrammingError(f"cannot {doing} inside a transaction. Commit or roll back first.")

    @contextmanager
    def _using(self) -> Iterator[None]:
        with self._lock, as_driver_errors():
            if self.closed:
                raise errors.InterfaceError("the connection is closed.")
            yield

    def _send(self, statements: Iterable[str]) -> None:
        for sql in statements:
            self._execute(sql, None)

    def _call_for(self, sql: object, parameters: Parameters | None) -> Batch:
        if parameters is None:
            return Batch(self._text(sql), ())
        return self._translate(self._text(sql), self._checked(parameters))

    def _checked(self, parameters: Any) -> Parameters:
        if isinstance(parameters, Mapping):
            return parameters
        if isinstance(parameters, str | bytes) or not hasattr(parameters, "__getitem__"):
            raise errors.ProgrammingError(
                f"the parameters must be a list or a dict, not {type(parameters).__name__}."
            )
        return tuple(parameters)

    def _execute(self, sql: str, parameters: Parameters | None) -> Executed:
        with self._using():
            return self._in_its_place(self._call_for(sql, parameters))

    def _execute_many(self, sql: str, parameters: Iterable[Parameters]) -> Executed:
        sets: list[ResultSet] = []
        total, last_row_id = 0, None
        with self._using(), self._as_one_action():
            calls = (self._call_for(sql, each) for each in parameters)
            for batch in in_batches(calls, self.database.dialect):
                executed = self._in_its_place(batch)
                sets += executed.sets
                total = -1 if -1 in (total, executed.row_count) else total + executed.row_count
                last_row_id = executed.last_row_id
        return Executed(sets, total, last_row_id)

    @contextmanager
    def _as_one_action(self) -> Iterator[None]:
        """Else each batch would be gated by itself, and a large write would pass as many small ones."""
        if self._autocommit and not self.in_transaction:
            with self.transaction():
                yield
        else:
            yield

    def _execute_script(self, sql: str) -> None:
        with self._using():
            self._move_on()
            self.commit()
            self._run(Batch(self._text(sql), ()))

    def _move_on(self) -> None:
        """The caller has seen that its commit failed, and starts on other work."""
        if self._commit_failed or self._is_held:
            self.rollback()

    def _in_its_place(self, call: Batch) -> Executed:
        script = read_script(call.sql, self.database.dialect)
        is_bare = not script.forbidden and all(each.command == "BEGIN" for each in script.statements)
        if is_bare and script.ends_with and not script.has_begin:
            self.commit() if script.ends_with == COMMIT else self.rollback()
            return Executed()
        self._move_on()
        self._before(script)
        if script.has_begin:
            if self.in_transaction and is_bare and not self._begin_again(script):
                return Executed()
        elif not (self.in_transaction or self._autocommit or only_sets(script)) and (
            script.ends_with or self._needs_transaction(script, call)
        ):
            self._run(Batch("BEGIN", ()))
        return self._run(call)

    def _run(self, call: Batch) -> Executed:
        found: list[tuple[tuple[str, ...], list[Row]]] = []

        def collect(columns: tuple[str, ...], rows: Sequence[Row]) -> None:
            if rows:
                found[-1][1].extend(rows)
            else:
                found.append((columns, []))

        script = read_script(call.sql, self.database.dialect)
        # A listener costs a thread.
        may_have_rows = any(each.kind is not StatementKind.TRANSACTION for each in script.statements)
        self._is_interrupted = False
        result = self.database.run(
            call.sql, call.parameters, savepoint=self._IS_LENIENT, on_rows=collect if may_have_rows else None
        )
        is_held = result.outcome is Outcome.HELD
        self._is_held = is_held and self.database.transaction_id is not None and script.ends_with == COMMIT
        self._keep_settings(script, call, result)
        if result.state is TransactionState.COMMITTED:
            self.last_commit, self._commit_failed = result, False
            if self._on_commit:
                self._on_commit(result)
        elif result.status:
            self._commit_failed |= script.ends_with == COMMIT and not self.in_transaction
            raise self._error(result)
        self._after(script, result)
        if self._is_interrupted and (found or result.columns):
            raise errors.OperationalError("interrupted after the statement had run. Its rows were dropped.")
        # The engine gives the types of only the last.
        sets = [self._result_set(*each, result.column_types if each is found[-1] else ()) for each in found]
        row_count = result.row_count
        if row_count is None and sets and self._COUNTS_READS:
            row_count = len(sets[0].rows)
        return Executed(sets, -1 if row_count is None else row_count, result.last_row_id)

    def _keep_settings(self, script: RunnableScript, call: Batch, result: SqlResult) -> None:
        if self.database.transaction_id:
            if self._IS_LENIENT and only_sets(script) and not result.status:
                self._settings_to_keep.append(call.sql)
            return
        to_keep, self._settings_to_keep = self._settings_to_keep, []
        if result.state is not TransactionState.COMMITTED:
            for sql in to_keep:
                self._run(Batch(sql, ()))

    def _result_set(self, columns: tuple[str, ...], rows: list[Row], types: Sequence[int]) -> ResultSet:
        codes = [self._TYPES.get(code, code) for code in types] if types else repeat(None)
        return ResultSet(tuple(map(Column, columns, codes)), self._convert(rows, types))

    def _error(self, result: SqlResult) -> errors.Error:
        if result.error_code:
            error = self._engine_error(result.error_code, result.stderr.strip())
        else:
            kind, text = stopped_by(result)
            # Only inside a transaction is something denied that the policy would merely ask about.
            could_ask = result.outcome is Outcome.DENIED and result.plan.decision is Decision.ASK
            if could_ask and self.in_transaction and not self._autocommit:
                text += f" {_USE_AUTOCOMMIT}"
            is_programming = issubclass(kind, errors.ProgrammingError)
            native = self._DRIVER.ProgrammingError if is_programming else self._DRIVER.OperationalError
            error = also_native(native, kind)(text)
        error.result = result
        return error
