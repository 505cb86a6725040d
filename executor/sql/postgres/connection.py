"""One connection, spoken to in libpq's pipeline mode.

That mode sends each statement in a message of its own, so the server refuses a second one in the same text,
and it lets a whole transaction travel in one round trip.
"""

import os
import select
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.pq.abc import PGresult

from executor.model.errors import DatabaseUnavailable
from executor.model.rows import Row
from executor.sql.address import Address
from executor.sql.engine import Contended, Deadline, Query, StatementFailed, TimedOut
from executor.sql.postgres.arguments import Argument, Arguments
from executor.sql.postgres.values import RowLoaders
from executor.sql.rows import Rows
from executor.sql.server import CONNECT_SECONDS, EnoughRows
from executor.util.forks import drop_on_fork, no_fork

_OLDEST_SERVER = 140000
LOCK_NOT_AVAILABLE = "55P03"
# A serialization failure, and a deadlock.
_CONTENDED = ("40001", "40P01")
_CHUNK_ROWS = 500
_HAS_CHUNKS = psycopg.capabilities.has_stream_chunked()
_STATUS = pq.ExecStatus
_FAILED, _SYNC = int(_STATUS.FATAL_ERROR), int(_STATUS.PIPELINE_SYNC)
_COPYING = frozenset(map(int, (_STATUS.COPY_IN, _STATUS.COPY_OUT, _STATUS.COPY_BOTH)))
_WITH_ROWS = frozenset(map(int, (_STATUS.TUPLES_OK, _STATUS.SINGLE_TUPLE, _STATUS.TUPLES_CHUNK)))
_IDLE, _IN_ERROR = int(pq.TransactionStatus.IDLE), int(pq.TransactionStatus.INERROR)
QUERY_CANCELED = "57014"
_ROW_WRITES = (b"INSERT", b"UPDATE", b"DELETE", b"MERGE")
_MISTAKES = ("42", "22", "0A")
_FIRST_USER_OID = 16384
_BASE_TYPE = """
WITH RECURSIVE below(oid, depth) AS (
  SELECT $1::pg_catalog.oid, 0
  UNION ALL SELECT typbasetype, depth + 1 FROM below JOIN pg_catalog.pg_type USING (oid) WHERE typtype = 'd')
SELECT oid FROM below ORDER BY depth DESC LIMIT 1
"""


class Prepared(str):
    """SQL of our own that runs often enough to be planned once for each connection."""

    __slots__ = ()


BEGIN_READ = Prepared("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY")
BEGIN_ASIDE, *END_ASIDE = ("SAVEPOINT executor_aside", "ROLLBACK TO executor_aside", "RELEASE executor_aside")

# Takes each batch of rows as it arrives. False asks for no more.
Receiver = Callable[[PGresult], bool]


@dataclass(slots=True)
class Streamed:
    text: str
    values: Sequence[object]
    receive: Receiver
    arguments: Sequence[Argument] = ()
    # It is told how many rows the statement itself wrote.
    rows: Rows | None = None


@dataclass(slots=True)
class Parsed:
    """Parsed by the server and not run. With a name, it is kept."""

    text: str
    name: bytes = b""
    types: Sequence[int] | None = None


class Described:
    """Asks for the types of the parameters of what was just parsed with no name."""


# Our own SQL, alone or followed by its parameters as text, or a query whose rows are streamed.
Command = str | tuple[str, ...] | Streamed | Parsed | Described


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def array(items: Iterable[object]) -> str:
    escaped = (str(item).replace("\\", "\\\\").replace('"', '\\"') for item in items)
    return "{" + ",".join(f'"{item}"' for item in escaped) + "}"


def _failure(result: PGresult) -> StatementFailed:
    field = pq.DiagnosticField
    parts = (field.MESSAGE_PRIMARY, field.MESSAGE_DETAIL, field.MESSAGE_HINT)
    message = b"\n".join(filter(None, map(result.error_field, parts))) or result.error_message
    code = result.error_field(field.SQLSTATE) or b""
    kind = Contended if code.decode() in _CONTENDED else StatementFailed
    return kind(message.decode(errors="replace"), code.decode())


class PostgresConnection:
    def __init__(self, address: Address) -> None:
        options: dict[str, Any] = {"connect_timeout": CONNECT_SECONDS, "application_name": "executor"}
        options = {name: value for name, value in options.items() if name not in address.options}
        options |= address.secrets
        try:
            with no_fork:
                self._connection = psycopg.connect(
                    address.url, autocommit=True, client_encoding="UTF8", **options
                )
                drop_on_fork(self._connection)
        except psycopg.Error as error:
            message = address.scrub(str(error).strip())
            raise DatabaseUnavailable(f"cannot connect to {address.url}: {message}") from None
        self._owner = os.getpid()
        self._wire = self._connection.pgconn
        info = self._connection.info
        self.place = f"postgres {info.host} {info.port} {info.dbname}"
        if info.server_version < _OLDEST_SERVER:
            self.close()
            raise DatabaseUnavailable(f"{address.url} is older than PostgreSQL 14.")
        self._wire.enter_pipeline_mode()
        self._socket = self._wire.socket
        self._adapter = Transformer(self._connection)
        self._arguments = Arguments(self._connection, self._parameter_types)
        self._loaders = RowLoaders(self._connection)
        self._prepared: dict[str, bytes] = {}
        self.deadline = Deadline(CONNECT_SECONDS)
        self.open = True
        self._waiting: list[Command] = []
        # A pool makes up the process id that it tells a client. Behind one, only a transaction is ours.
        self.pooled = True
        self.pooled = self.value("SELECT pg_backend_pid()") != info.backend_pid

    def close(self) -> None:
        self.open = False
        self._connection.close()

    def _abandon(self) -> None:
        # The server would notice a closed socket only when it next writes to it.
        if os.getpid() == self._owner:
            with suppress(psycopg.Error):
                self._connection.cancel_safe(timeout=CONNECT_SECONDS)
        self.close()

    @property
    def in_transaction(self) -> bool:
        return self.open and self._wire.transaction_status != _IDLE

    @property
    def has_failed(self) -> bool:
        """The server refuses all but a rollback."""
        return self.open and self._wire.transaction_status == _IN_ERROR

    def send_later(self, *commands: Command) -> None:
        """With the next that are sent, to save a round trip. None of them may begin or end a transaction."""
        self._waiting += commands

    def tidy(self, *commands: Command) -> None:
        """Send what must be sent even when the action's time is up."""
        of_the_action, self.deadline = self.deadline, Deadline(CONNECT_SECONDS)
        try:
            with suppress(DatabaseUnavailable, TimedOut):
                self.send(*commands)
        finally:
            self.deadline = of_the_action

    @contextmanager
    def aside(self, *first: Command) -> Iterator[None]:
        """Nothing that is done inside lasts, nor does a failure. With no transaction open, it can only read."""
        begin, end = (BEGIN_ASIDE, END_ASIDE) if self.in_transaction else (BEGIN_READ, ["ROLLBACK"])
        try:
            self.send(begin, *first)
            yield
        finally:
            if self.in_transaction:
                self.tidy(*end)

    def _queue(self, command: Command) -> None:
        if isinstance(command, Streamed):
            # The oldest psycopg takes only lists.
            values, types, formats = [*map(list, zip(*command.arguments, strict=True))] or (None, None, None)
            self._wire.send_query_params(command.text.encode(), values, types, formats)
            return
        if isinstance(command, Described):
            self._wire.send_describe_prepared(b"")
            return
        if isinstance(command, Parsed):
            self._wire.send_prepare(command.name, command.text.encode(), command.types)
            return
        if isinstance(command, str):
            text, texts = command, None
        else:
            text, texts = command[0], [value.encode() for value in command[1:]]
        if name := self._prepared.get(text):
            self._wire.send_query_prepared(name, texts)
        else:
            self._wire.send_query_params(text.encode(), texts)

    def _flush(self) -> None:
        self._wire.pipeline_sync()
        while self._wire.flush():
            self.deadline.wait(self._socket, select.POLLIN | select.POLLOUT)
            self._wire.consume_input()

    def _next(self) -> PGresult | None:
        wire = self._wire
        while wire.is_busy():
            self.deadline.wait(self._socket)
            wire.consume_input()
        return wire.get_result()

    def _collect(self, commands: Sequence[Command]) -> tuple[list[PGresult], StatementFailed | None]:
        results, failure = [], None
        for command in commands:
            receive, rows = (command.receive, command.rows) if isinstance(command, Streamed) else (None, None)
            if receive and not failure:
                if _HAS_CHUNKS:
                    self._wire.set_chunked_rows_mode(_CHUNK_ROWS)
                else:
                    self._wire.set_single_row_mode()
            last = None
            while (result := self._next()) is not None:
                last, status = result, result.status
                if rows and (result.command_status or b"").startswith(_ROW_WRITES):
                    rows.count_write(result.command_tuples or 0)
                if status == _FAILED:
                    failure = failure or _failure(result)
                elif status in _COPYING:
                    raise StatementFailed("COPY to or from the client is not supported: use SELECT or INSERT")
                elif receive and status in _WITH_ROWS and not receive(result):
                    raise EnoughRows
            if last is None:
                raise psycopg.OperationalError(str(failure or "the server did not answer"))
            results.append(last)
        if (end := self._next()) is None or end.status != _SYNC:
            raise psycopg.OperationalError(str(failure or "the server did not answer"))
        return results, failure

    def send(self, *commands: Command) -> list[PGresult]:
        """Each command's last result. After an error none of the rest runs.

        If a receiver has had enough, the connection is closed, and there are no results.
        """
        results: list[PGresult] = []
        for at, command in enumerate(commands):
            if isinstance(command, Streamed) and command.values:
                # What comes before it may make its tables, or choose its search path.
                if at > len(results) and self._arguments.must_ask(command.text, command.values):
                    results += self._send(commands[len(results) : at])
                    if not self.open:
                        return []
                command.arguments = self._arguments.dump(command.text, command.values)
        rest = self._send(commands[len(results) :])
        return rest and results + rest

    def _send(self, commands: Sequence[Command]) -> list[PGresult]:
        if not self.open:
            raise DatabaseUnavailable("the connection to PostgreSQL is closed")
        waited, commands, self._waiting = len(self._waiting), [*self._waiting, *commands], []
        for command in commands:
            text = command[0] if isinstance(command, tuple) else command
            if isinstance(text, Prepared) and text not in self._prepared and not self.pooled:
                name = b"executor_%d" % len(self._prepared)
                self.send(Parsed(text, name))
                self._prepared[text] = name
        try:
            for command in commands:
                self._queue(command)
            self._flush()
            results, failure = self._collect(commands)
        except EnoughRows:
            self._abandon()
            return []
        except psycopg.OperationalError as error:
            self.close()
            raise DatabaseUnavailable(f"contact with PostgreSQL was lost: {str(error).strip()}") from None
        except BaseException:
            self._abandon()
            raise
        if failure:
            if failure.code == QUERY_CANCELED:
                self.deadline.check()
            self._arguments.forget()
            raise failure
        return results[waited:]

    def _parameter_types(self, text: str, known: Sequence[int]) -> Sequence[int]:
        """What the server takes each parameter for. Nothing, if it cannot tell without the values' own types."""
        try:
            with self.aside():
                described = self.send(Parsed(text, types=known), Described())[1]
        except StatementFailed as failure:
            if not failure.code.startswith(_MISTAKES):
                raise
            return ()
        types = [described.param_type(at) for at in range(described.nparams)]
        return [int(self.value(_BASE_TYPE, str(oid))) if oid >= _FIRST_USER_OID else oid for oid in types]

    def load(self, result: PGresult) -> list[Row]:
        self._adapter.set_pgresult(result)
        return self._adapter.load_rows(0, result.ntuples, tuple)

    def rows(self, text: str, *values: str) -> list[Row]:
        return self.load(self.send((text, *values))[0])

    def value(self, text: str, *values: str) -> Any:
        return self.rows(text, *values)[0][0]

    def streamed(self, query: Query, rows: Rows, *, to_the_end: bool, hidden_columns: int = 0) -> Streamed:
        """An agent's statement, with its rows going to `rows`, less the last columns if we added them."""
        started, wanted = False, True

        def receive(result: PGresult) -> bool:
            nonlocal started, wanted
            width = result.nfields - hidden_columns
            if not started:
                names = tuple([(result.fname(at) or b"").decode() for at in range(width)])
                rows.start(names, tuple(map(result.ftype, range(width))))
            if wanted and (result.ntuples or not started):
                loaded = self._loaders.current().load(result)
                wanted = rows.add([row[:width] for row in loaded] if hidden_columns else loaded)
            started = True
            return wanted or to_the_end

        return Streamed(query.text, query.values, receive, rows=rows)
