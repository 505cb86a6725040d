"""SQLite, behind the interface that all engines share.

This process never opens the file: closing it would drop the locks of every other connection that the process has.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime
from datetime import time as time_of_day
from decimal import Decimal
from functools import cache
from importlib.resources import files
from itertools import groupby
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
    Deadline,
    NotCaptured,
    Query,
    Rows,
    StatementFailed,
    TimedOut,
)
from executor.sql.ledger import DONE, EntryWriter, LedgerEntry
from executor.sql.script import in_batches
from executor.sql.sqlite.process import WorkerProcess
from executor.sql.sqlite.worker.authorizer import ALONE, READ, WRITE
from executor.sql.sqlite.worker.codec import decode, encode
from executor.sql.sqlite.worker.tables import Obstacle

_PACKAGE = "executor.sql.sqlite.worker"
# In the order of their imports.
_MODULES = ("codec", "authorizer", "tables", "capture", "restore", "main")
_LOADER = """\
import sys
for name, source in {modules!r}:
    module = sys.modules[name] = type(sys)(name)
    exec(compile(source, name, "exec"), vars(module))
handle = module.handle
"""
_STOPPING_SECONDS = 1
_UNDOABLE = ROW_WRITES | {StatementKind.READ, StatementKind.CREATE, StatementKind.DROP}


@cache
def _source() -> str:
    modules = [
        (f"{_PACKAGE}.{name}", (files(_PACKAGE) / f"{name}.py").read_text("utf-8")) for name in _MODULES
    ]
    return _LOADER.format(modules=modules)


def _storable(value: object) -> object:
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
        self._settings = (lock_seconds, writable)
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
            return
        self.close()
        self._worker, self._file = self._start_worker(_source()), (info.st_dev, info.st_ino)
        try:
            self.ask("open", os.path.join(self._worker.folder, os.path.basename(self._path)), *self._settings)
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
        if kind == b"failed":
            if not patient:
                self._deadline.check()
            raise StatementFailed(value.decode(errors="replace"))
        if kind == b"obstacle":
            raise Obstacle(*decode(value))
        return value if kind == b"raw" else decode(value)

    def _worker_seconds(self) -> float:
        """Our deadline comes first. The worker's is for when this process is paused."""
        return self._deadline.seconds_left + _STOPPING_SECONDS

    def _clean_up(self, request: str) -> None:
        try:
            self.ask(request, patient=True)
        except (DatabaseUnavailable, StatementFailed):
            self.close()

    def use(self, settings: Mapping[str, str]) -> None:
        self.ask("use", dict(settings))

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
            if statement.kind not in _UNDOABLE or "VIRTUAL" in statement.command:
                return CatalogueFindings(gap=f"undo does not cover {statement.command}")
        written = {write.table.name.lower() for statement in statements for write in statement.writes}
        for name in self.ask("virtual_tables") if written else ():
            if name.lower() in written:
                return CatalogueFindings(gap=f"{name} is a virtual table")
        return CatalogueFindings()

    def check_syntax(self, text: str) -> None:
        try:
            self.ask("execute", f"EXPLAIN {text}", [], READ, False)
        except StatementFailed as failure:
            if "syntax error" in str(failure):
                raise
        finally:
            self._clean_up("end")

    def execute(self, query: Query, rows: Rows, mode: str, to_the_end: bool = True) -> None:
        values = [_storable(value) for value in query.values]
        kind = query.statement.kind
        is_row_write = kind in ROW_WRITES or kind is StatementKind.READ
        columns, batch = decode(self.ask("execute", query.text, values, mode, is_row_write))
        if columns:
            rows.start(tuple(columns))
        wanted = not columns or rows.add([tuple(row) for row in batch])
        while batch and (wanted or to_the_end):
            _, batch = decode(self.ask("more"))
            wanted = wanted and (not batch or rows.add([tuple(row) for row in batch]))

    def read(self, queries: Sequence[Query], rows: Rows) -> None:
        try:
            self.ask("begin_read", self._worker_seconds())
            for query in queries:
                self.execute(query, rows, READ, to_the_end=query is not queries[-1])
        finally:
            self._clean_up("end")

    @contextmanager
    def write(
        self, queries: Sequence[Query] | None, recorder: EntryWriter | None, isolation: str | None = None
    ) -> Iterator["SqliteTransaction"]:
        try:
            self.ask("begin_write", recorder is not None, self._worker_seconds())
            yield SqliteTransaction(self, recorder)
        finally:
            self._clean_up("end")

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
            self.ask("begin_undo", record.manifest, record.state != DONE)
            for step in ("take_out", "put_back"):
                for table, section in record.manifest["sections"]:
                    for chunk in record.chunks(section):
                        self.ask(step, table, raw=chunk)
            self.ask("finish_undo")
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

    def __init__(self, engine: SqliteEngine, recorder: EntryWriter | None) -> None:
        self._engine, self._recorder = engine, recorder

    def run(self, queries: Sequence[Query], rows: Rows) -> None:
        for batch in in_batches(queries):
            if len(batch) == 1:
                self._run_one(batch[0], rows)
            else:
                self._run_together(batch)

    def read(self, queries: Sequence[Query], rows: Rows) -> None:
        self._engine.ask("expire_in", self._engine._worker_seconds())
        for query in queries:
            self._engine.execute(query, rows, READ)

    def savepoint(self) -> int:
        return int(self._engine.ask("savepoint", self._engine._worker_seconds()))

    def roll_back_to(self, savepoint: int) -> None:
        self._engine.ask("roll_back_to", savepoint, patient=True)

    def release(self, savepoint: int) -> None:
        self._engine.ask("release", savepoint, patient=True)

    def idle(self, seconds: float) -> None:
        self._engine.ask("expire_in", seconds, patient=True)

    def finish(self) -> None:
        pass

    def _run_one(self, query: Query, rows: Rows) -> None:
        self._engine.execute(query, rows, WRITE)

    def _run_together(self, queries: Sequence[Query]) -> None:
        self._engine.ask(
            "write_rows", [(query.text, list(map(_storable, query.values))) for query in queries]
        )

    def counts(self) -> tuple[TableCount, ...]:
        return tuple(TableCount(*count) for count in self._engine.ask("counts"))

    def size(self, table: str, at_most: int) -> int:
        return int(self._engine.ask("size", table, at_most))

    def capture(self) -> None:
        recorder = self._recorder
        assert recorder
        try:
            manifest = self._engine.ask("manifest")
            manifest["sections"] = []
            for table in manifest["tables"]:
                start, chunk = recorder.size, self._engine.ask("chunks", table["name"])
                while chunk:
                    recorder.add(chunk)
                    chunk = self._engine.ask("more")
                manifest["sections"].append((table["name"], (start, recorder.size)))
        except Obstacle as obstacle:
            raise NotCaptured(" ".join(obstacle.args)) from None
        except StatementFailed as failure:
            # Such a message would quote the row.
            reason = "a row holds text that is not UTF-8" if "UTF-8" in str(failure) else str(failure)
            raise NotCaptured(reason) from None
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
