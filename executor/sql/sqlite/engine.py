"""SQLite, behind the interface that all engines share.

This process never opens the file: closing it would drop the locks of every other connection that the process has.
"""

import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime
from datetime import time as time_of_day
from decimal import Decimal
from functools import cache
from importlib.resources import files
from itertools import accumulate, groupby
from typing import Any
from uuid import UUID

from executor.model.errors import DatabaseUnavailable, InputError, SandboxLost, UndoConflict
from executor.model.rows import Column, ForeignKey, Schema, TableCount, TableSchema
from executor.model.sql import Statement, StatementKind
from executor.model.verification import Verification
from executor.sql.address import Address
from executor.sql.engine import (
    ROW_WRITES,
    Cancelled,
    CatalogueFindings,
    Contended,
    Deadline,
    NotCaptured,
    Query,
    StatementFailed,
    TimedOut,
)
from executor.sql.ledger import DONE, EntryWriter, LedgerEntry
from executor.sql.rows import Rows
from executor.sql.script import in_batches
from executor.sql.sqlite.process import WorkerProcess
from executor.sql.sqlite.worker.authorizer import ALONE, READ, WRITE
from executor.sql.sqlite.worker.codec import decode, encode, is_raw_text
from executor.sql.sqlite.worker.tables import Obstacle

_PACKAGE = "executor.sql.sqlite.worker"
# A module is compiled when it is first imported, so a session that only reads starts sooner.
_LOADER = """\
import sys
from importlib.machinery import ModuleSpec

class Sources(dict):
    def find_spec(self, name, *_):
        return ModuleSpec(name, self) if name in self else None
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        exec(compile(self[module.__name__], module.__name__, "exec"), vars(module))

for name in {packages!r}:
    sys.modules.setdefault(name, type(sys)(name)).__path__ = []
sys.meta_path.insert(0, Sources({modules!r}))
from executor.sql.sqlite.worker.main import handle
"""
_STOPPING_SECONDS = 1
_DEFINITIONS = {StatementKind.CREATE, StatementKind.ALTER, StatementKind.DROP}
_UNDOABLE = ROW_WRITES | _DEFINITIONS | {StatementKind.READ}
_SETS_HEADER = re.compile(r"pragma\s+(main\.)?(user_version|application_id)\b", re.IGNORECASE)


@cache
def _source() -> str:
    sources = (file for file in files(_PACKAGE).iterdir() if file.name.endswith(".py"))
    modules = {f"{_PACKAGE}.{file.name.removesuffix('.py')}": file.read_text("utf-8") for file in sources}
    packages = list(accumulate(_PACKAGE.split("."), "{}.{}".format))
    return _LOADER.format(packages=packages, modules=modules)


def _storable(value: object) -> object:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise InputError("SQLite cannot store an integer parameter of more than 64 bits. Pass it as text.")
    if isinstance(value, float) and math.isnan(value):
        raise InputError("SQLite cannot store NaN, and would make the parameter NULL. Pass None for that.")
    if isinstance(value, str) and is_raw_text(str(value)):
        try:
            value.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            raise InputError("a parameter has a lone surrogate that stands for no byte.") from None
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, date | datetime | time_of_day | Decimal | UUID):
        return str(value)
    raise InputError(f"SQLite cannot store a parameter of type {type(value).__name__}.")


class SqliteEngine:
    """`start_worker` takes the source to run, and gives a worker that has the database's folder."""

    placeholder = "?{}"

    def __init__(
        self,
        address: Address,
        lock_seconds: float,
        writable: bool,
        start_worker: Callable[[str], WorkerProcess],
    ) -> None:
        self.place = address.url
        self._path = address.database
        self._options = (lock_seconds, writable)
        self._settings: dict[str, str] = {}
        self._in_transaction = False
        self._start_worker = start_worker
        self._worker: WorkerProcess | None = None
        self._file: tuple[int, int] | None = None
        self.refresh(Deadline(lock_seconds + 600))

    def refresh(self, deadline: Deadline) -> None:
        self._deadline = deadline
        try:
            info = os.stat(self._path)
        except OSError as error:
            raise DatabaseUnavailable(f"cannot open {self._path}: {error.strerror}.") from error
        # A file that was replaced is another database: writes to the old one would be lost.
        if self._worker and self._file == (info.st_dev, info.st_ino):
            if self._in_transaction:
                self.ask("expire_in", self._worker_seconds(), patient=True)
            return
        self.close()
        self._worker, self._file = self._start_worker(_source()), (info.st_dev, info.st_ino)
        try:
            self.ask("open", os.path.join(self._worker.folder, os.path.basename(self._path)), *self._options)
            if self._settings:
                self.ask("use", self._settings)
        except StatementFailed as error:
            self.close()
            raise DatabaseUnavailable(f"cannot open {self._path}: {error}.") from None
        except BaseException:
            self.close()
            raise

    def _request(self, *fields: bytes) -> list[bytes]:
        if self._worker is None:
            raise DatabaseUnavailable("SQLite's worker has stopped")
        try:
            return self._worker.request(*fields)
        except BaseException as error:
            self.close()
            if isinstance(error, SandboxLost):
                raise DatabaseUnavailable(f"SQLite's worker was lost: {error}") from error
            raise

    def _stop(self) -> None:
        deadline = time.monotonic() + _STOPPING_SECONDS
        while self._request(b"stop")[0] == b"busy":
            if time.monotonic() > deadline:
                return self.close()
        return None

    def ask(self, name: str, *arguments: object, raw: bytes | None = None, patient: bool = False) -> Any:
        if not patient:
            self._deadline.check()
        reply = self._request(name.encode(), encode(arguments), *([] if raw is None else [raw]))
        while reply[0] == b"busy":
            try:
                if not patient:
                    self._deadline.check()
            except (TimedOut, Cancelled):
                self._stop()
                raise
            reply = self._request(b"wait")
        kind, value = reply
        if kind in (b"raw", b"done"):
            return value if kind == b"raw" else decode(value)
        if kind == b"obstacle":
            raise Obstacle(*decode(value))
        if not patient:
            self._deadline.check()
        # Any other kind is the name of an exception's class.
        if kind == b"StaleRead":
            raise Contended(value.decode(), "OperationalError")
        raise StatementFailed(value.decode(errors="replace"), kind.decode())

    def _worker_seconds(self) -> float:
        """Our deadline comes first. The worker's is for when this process is paused."""
        return self._deadline.seconds_left + _STOPPING_SECONDS

    def _clean_up(self, request: str) -> None:
        try:
            self.ask(request, patient=True)
        except (DatabaseUnavailable, StatementFailed):
            self.close()

    def use(self, settings: Mapping[str, str]) -> None:
        if settings != self._settings:
            self._settings = dict(settings)
            self.ask("use", self._settings, patient=True)

    def verify(self) -> Verification:
        assert self._worker
        try:
            verification = self._worker.verify()
        except BaseException:
            self.close()
            raise
        if not verification.passed:
            self.close()
        return verification

    @property
    def confined(self) -> bool:
        return self._worker is not None and self._worker.sandboxed

    def survey(self, statements: Sequence[Statement]) -> CatalogueFindings:
        for statement in statements:
            if statement.kind not in _UNDOABLE and not _SETS_HEADER.match(statement.text):
                return CatalogueFindings(gap=f"undo does not cover {statement.command}")
        return CatalogueFindings()

    def check_syntax(self, text: str) -> None:
        try:
            self.ask("check_syntax", text)
        except StatementFailed as failure:
            if "syntax error" in str(failure):
                raise

    def execute(self, query: Query, rows: Rows, mode: str, to_the_end: bool = True) -> None:
        batch = self.ask("execute", query.text, [_storable(value) for value in query.values], mode)
        is_first = wanted = True
        while isinstance(batch, bytes):
            if wanted:
                columns, found = decode(batch)
                if is_first:
                    rows.start(tuple(columns))
                is_first, wanted = False, rows.add([tuple(row) for row in found])
            batch = self.ask("more") if wanted or to_the_end else None
        if batch:
            rows.count_write(*batch)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            self._in_transaction = True
            self.ask("begin", self._worker_seconds())
            yield
        finally:
            self._in_transaction = False
            self._clean_up("end")

    def execute_reads(self, queries: Sequence[Query], rows: Rows) -> None:
        for query in queries:
            self.execute(query, rows, READ, to_the_end=query is not queries[-1])

    def read(self, queries: Sequence[Query], rows: Rows) -> None:
        with self._transaction():
            self.execute_reads(queries, rows)

    @contextmanager
    def write(
        self, queries: Sequence[Query] | None, recorder: EntryWriter | None, isolation: str | None = None
    ) -> Iterator["SqliteTransaction"]:
        """Every transaction is serializable."""
        with self._transaction():
            yield SqliteTransaction(self, recorder, spans_calls=queries is None)

    def commit(self) -> None:
        self.ask("commit", patient=True)

    def run_alone(self, query: Query, rows: Rows) -> None:
        # The read-only connection would keep the journal mode from changing.
        self.ask("reset")
        try:
            self.ask("expire_in", self._worker_seconds())
            self.execute(query, rows, ALONE)
        finally:
            self._clean_up("end")

    def reset(self) -> None:
        self._clean_up("reset")

    def committed(self, token: str) -> bool | None:
        return None

    def undo(self, record: LedgerEntry) -> None:
        """Where the commit is in doubt, the rows decide: an undo of what never happened is a conflict."""
        try:
            self.ask("reset")
            self.ask("begin_undo", record.manifest, record.version)
            for number, (_, section) in enumerate(record.manifest["sections"]):
                for chunk in record.chunks(section):
                    self.ask("add_chunk", number, raw=chunk)
            self.ask("undo", record.state != DONE, self._worker_seconds())
            record.begin_undo(SqliteTransaction.token)
            self.commit()
        except Obstacle as obstacle:
            raise UndoConflict(" ".join(obstacle.args), obstacle.args[:1]) from None
        finally:
            self._clean_up("end")
            self.reset()

    def schema(self) -> Schema:
        return Schema(_table_schema(*table) for table in self.ask("schema"))

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            with suppress(SandboxLost):
                worker.close()


class SqliteTransaction:
    # SQLite cannot say afterwards how a transaction ended.
    token = ""

    def __init__(self, engine: SqliteEngine, recorder: EntryWriter | None, spans_calls: bool) -> None:
        self._engine, self._recorder, self._spans_calls = engine, recorder, spans_calls

    def _ask(self, method: str, *arguments: object, patient: bool = False) -> Any:
        return self._engine.ask("transaction", method, *arguments, patient=patient)

    def run(self, queries: Sequence[Query], rows: Rows) -> None:
        for batch in in_batches(queries):
            if len(batch) > 1:
                inserts = [(query.text, list(map(_storable, query.values))) for query in batch]
                rows.count_write(*self._engine.ask("write_rows", inserts))
            elif self._spans_calls and batch[0].statement.kind is StatementKind.READ:
                self.read(batch, rows)
            else:
                self._engine.execute(batch[0], rows, WRITE)

    def read(self, queries: Sequence[Query], rows: Rows) -> None:
        self._engine.execute_reads(queries, rows)

    def savepoint(self) -> int:
        return int(self._ask("savepoint"))

    def roll_back_to(self, savepoint: int) -> None:
        self._ask("roll_back_to", savepoint, patient=True)

    def release(self, savepoint: int) -> None:
        self._ask("release", savepoint, patient=True)

    def idle(self, seconds: float) -> None:
        self._engine.ask("idle", seconds, patient=True)

    def finish(self) -> None:
        self._ask("finish")

    def counts(self) -> tuple[TableCount, ...]:
        return tuple(TableCount(*count) for count in self._ask("counts"))

    def size(self, table: str, at_most: int) -> int:
        return int(self._engine.ask("size", table, at_most))

    def capture(self) -> None:
        recorder = self._recorder
        assert recorder
        try:
            manifest = self._engine.ask("manifest")
            manifest["sections"] = []
            for number, (before, after, *_) in enumerate(manifest["tables"]):
                start, chunk = recorder.size, self._engine.ask("chunks", number)
                while chunk:
                    recorder.add(chunk)
                    chunk = self._engine.ask("more")
                manifest["sections"].append((before or after, (start, recorder.size)))
        except (Obstacle, StatementFailed) as reason:
            raise NotCaptured(" ".join(reason.args)) from None
        recorder.manifest = manifest

    def commit(self) -> None:
        self._engine.commit()


def _table_schema(name: str, kind: str, columns: list[list[Any]], keys: list[list[Any]]) -> TableSchema:
    foreign_keys = []
    for _, group in groupby(keys, key=lambda key: key[0]):
        _, own, tables, theirs, actions = zip(*group, strict=True)
        foreign_keys.append(ForeignKey(own, tables[0], tuple(filter(None, theirs)), actions[0]))
    return TableSchema(
        name,
        kind,
        tuple(Column(name, type, not required, default) for name, type, required, default, _ in columns),
        tuple(column[0] for column in sorted(columns, key=lambda column: column[4]) if column[4]),
        tuple(foreign_keys),
    )
