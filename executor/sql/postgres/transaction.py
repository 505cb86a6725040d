"""A write: counted by the server, captured for undo, and proven restorable where there is doubt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from executor.model.errors import UndoConflict
from executor.model.rows import TableCount
from executor.sql.engine import NotCaptured, Query, Rows, StatementFailed
from executor.sql.ledger import EntryWriter, OverQuota, Section
from executor.sql.postgres.capture import RowVersions, TransactionIds
from executor.sql.postgres.definition import require_plain, statements_of
from executor.sql.postgres.reach import ReachedTable
from executor.sql.postgres.relations import (
    EXACT_TEXT,
    PLAN_ONCE,
    TableShape,
    Written,
    fingerprint,
    shapes,
    written,
)
from executor.sql.postgres.restore import restore, updates_in_place
from executor.sql.postgres.session import Command, PostgresSession, Prepared, array
from executor.sql.script import in_batches

# Below this, scanning a table costs less than avoiding the scan.
LARGE_TABLE_PAGES = 500
_FIRST_USER_OID = 16384
_KINDS = {"r": "TABLE", "i": "INDEX", "v": "VIEW"}
_START = Prepared("""
SELECT pg_current_xact_id()::text, pg_snapshot_xmax(pg_current_snapshot())::text, current_setting('search_path'),
  (SELECT oid FROM pg_database WHERE datname = current_database()), current_setting('track_counts')::bool,
  set_config('synchronize_seqscans', 'off', true), set_config('cursor_tuple_fraction', '1', true)
""")
# A relation's file, and whether it is only a part of another: a table's own index, sequence or TOAST.
_RELATIONS = """
SELECT oid, relkind::text, relfilenode, coalesce((SELECT indrelid FROM pg_index WHERE indexrelid = c.oid), 0)
FROM pg_class c WHERE oid >= 16384 AND relpersistence <> 't' AND relkind NOT IN ('t', 'S')
  AND relnamespace <> 'pg_toast'::regnamespace
"""


@dataclass(slots=True)
class WriteScope:
    """What a script may write. `emptied` holds the tables of TRUNCATE and DROP, which are copied whole."""

    watched: dict[int, ReachedTable] = field(default_factory=dict)
    emptied: dict[int, str] = field(default_factory=dict)
    dropped: set[int] = field(default_factory=set)
    defines: bool = False
    hints: dict[int, list[bytes]] = field(default_factory=dict)


def _undo_may_fail(shape: TableShape, inserted: int, updated: int, deleted: int) -> bool:
    """Whether something besides later changes could stop the undo."""
    if shape.irregular or (shape.triggers and not shape.owned):
        return True
    fixed = any(identity == "a" and name not in shape.key for name, _, _, identity in shape.columns)
    tangled = shape.referenced and (shape.other_unique or not updates_in_place(shape))
    return bool(updated or (inserted and deleted)) and (fixed or tangled)


class PostgresTransaction:
    def __init__(
        self, session: PostgresSession, scope: WriteScope, recorder: EntryWriter | None, begin: list[Command]
    ) -> None:
        self._session, self._scope, self._recorder = session, scope, recorder
        self._gap = ""
        # The locks come before the snapshot, so that a copy misses no row.
        locks = [f"LOCK TABLE ONLY {name}" for name in scope.emptied.values()]
        (start,) = session.load(session.send(*begin, *locks, _START)[-1])
        self.token, horizon, self._search_path, self._database, self._counting, *_ = start
        self._ids = TransactionIds(int(self.token), int(horizon))
        self._relations = self._list_relations()
        self._emptied = shapes(session, scope.emptied) if scope.emptied else {}
        self._sizes = {oid: self._count_rows(shape) for oid, shape in self._emptied.items()}
        self._copies: dict[int, Section] = {}
        self._definitions: dict[int, list[list[Any]]] = {}
        self._versions: dict[int, RowVersions] = {}
        cursors: list[Command] = []
        if recorder:
            try:
                self._copy_emptied()
            except (NotCaptured, OverQuota) as reason:
                self._gap = str(reason)
            for oid, table in scope.watched.items():
                if table.readable and oid not in scope.emptied:
                    self._versions[oid] = self._versions_of(oid, table.name)
                    cursors += self._versions[oid].watch()
        self._before = written(session, *cursors)
        self._written: Written = {}
        self._shapes: dict[int, TableShape] = {}
        self._created: dict[int, str] = {}
        self._gone: set[int] = set()

    def _list_relations(self) -> dict[int, tuple[Any, ...]]:
        return {row[0]: row[1:] for row in self._session.rows(_RELATIONS)} if self._scope.defines else {}

    def _count_rows(self, shape: TableShape, at_most: int | None = None) -> int:
        if not shape.readable:
            return 0
        rows = f"SELECT FROM ONLY {shape.name} LIMIT {at_most or 'ALL'}"
        return int(self._session.value(f"SELECT count(*) FROM ({rows}) t"))

    def _versions_of(self, oid: int, name: str) -> RowVersions:
        assert self._recorder
        return RowVersions(self._session, self._recorder, oid, name, self._ids, self._scope.hints.get(oid))

    def _copy_emptied(self) -> None:
        if not self._emptied:
            return
        # The agent's statements must not run under the settings of the copy.
        self._session.send("SAVEPOINT executor_copy", EXACT_TEXT)
        try:
            for oid, shape in self._emptied.items():
                if not (shape.readable and shape.restorable):
                    raise NotCaptured(_lacks_rights(shape))
                if oid in self._scope.dropped:
                    require_plain(self._session, oid, shape.label, array(self._scope.dropped))
                    self._definitions[oid] = statements_of(self._session, oid)
                self._copies[oid], _ = self._versions_of(oid, shape.name).copy()
        finally:
            if self._session.open:
                self._session.send("ROLLBACK TO executor_copy", "RELEASE executor_copy")

    def run(self, queries: Sequence[Query], rows: Rows) -> None:
        for batch in in_batches(queries):
            if len(batch) == 1:
                self._run_one(batch[0], rows)
            else:
                self._run_together(batch)

    def finish(self) -> None:
        pass

    def _run_one(self, query: Query, rows: Rows) -> None:
        self._session.send(self._session.streamed(query, rows, to_the_end=True))

    def _run_together(self, queries: Sequence[Query]) -> None:
        self._session.send(*(self._session.streamed(query, Rows(0), to_the_end=True) for query in queries))

    def _compare_relations(self) -> None:
        before, now = self._relations, self._list_relations()
        self._gone = {oid for oid in before.keys() - now.keys() if before[oid][0] != "i"}
        fresh = now.keys() - before.keys()
        self._created = {oid: now[oid][0] for oid in sorted(fresh) if now[oid][2] not in fresh}
        rewritten = {oid for oid in now.keys() - fresh if now[oid][0] == "r" and now[oid] != before[oid]}
        if not self._gone <= self._definitions.keys() or not rewritten <= self._copies.keys():
            self._gap = self._gap or "a table was emptied or dropped of which no copy was kept"
        if not set(self._created.values()) <= _KINDS.keys():
            self._gap = self._gap or "undo removes only plain tables, indexes and views"

    def counts(self) -> tuple[TableCount, ...]:
        self._written = written(self._session, "SET CONSTRAINTS ALL IMMEDIATE", PLAN_ONCE, since=self._before)
        if self._scope.defines:
            self._compare_relations()
        elif any(oid < _FIRST_USER_OID for oid in self._written):
            self._gap = "the system catalogue was changed"
        oids = {oid for oid in self._written if oid >= _FIRST_USER_OID} | {*self._created, *self._emptied}
        self._shapes = self._emptied | shapes(self._session, oids)
        counts = []
        for oid, shape in self._shapes.items():
            if oid in self._emptied:
                remaining = 0 if oid in self._gone else self._count_rows(shape)
                counts.append(TableCount(shape.label, remaining, 0, self._sizes[oid]))
            else:
                counts.append(TableCount(shape.label, *self._written.get(oid, ())))
        return tuple(sorted(counts, key=lambda count: count.table))

    def size(self, table: str, at_most: int) -> int:
        shape = next(shape for shape in self._shapes.values() if shape.label == table)
        return 0 if shape.oid in self._gone else self._count_rows(shape, at_most)

    def _capture_created(self, shape: TableShape) -> dict[str, Any]:
        kind = _KINDS[self._created[shape.oid]]
        entry: dict[str, Any] = {"name": shape.name, "label": shape.label, "kind": kind}
        if kind == "TABLE":
            if not shape.restorable:
                raise NotCaptured(_lacks_rights(shape))
            entry["new"], _ = self._versions_of(shape.oid, shape.name).copy()
        return entry | {"fingerprint": fingerprint(self._session, shape.name)}

    def _capture_rows(self, shape: TableShape) -> dict[str, Any]:
        if not (shape.readable and shape.restorable):
            raise NotCaptured(_lacks_rights(shape))
        versions = self._versions.get(shape.oid) or self._versions_of(shape.oid, shape.name)
        if shape.oid in self._copies:
            old, new = self._copies[shape.oid], (0, 0) if shape.oid in self._gone else versions.copy()[0]
        else:
            inserted, updated, deleted = self._written[shape.oid]
            # New rows mostly go to the end of a table.
            tail = max(0, shape.pages - (inserted + updated) // 8 - 64)
            old, new = versions.changes(shape.label, inserted, updated, deleted, tail)
        columns = [column[:2] for column in shape.columns]
        return {"name": shape.name, "label": shape.label, "columns": columns, "old": old, "new": new}

    def capture(self) -> None:
        assert self._recorder
        if self._gap or not self._counting:
            raise NotCaptured(self._gap or "the server keeps no counts of rows (track_counts is off)")
        # A failure here, such as a type that has no text form, must leave the write itself standing.
        self._session.send("SAVEPOINT executor_capture", EXACT_TEXT)
        try:
            self._recorder.manifest = self._manifest()
            changed = [shape for oid, shape in self._shapes.items() if oid not in self._created]
            if not (self._scope.defines or any(_undo_may_fail(s, *self._written[s.oid]) for s in changed)):
                return
            self._session.send("CLOSE ALL")
            restore(self._session, self._recorder.manifest, self._recorder.chunks)
        except (UndoConflict, StatementFailed) as reason:
            self._session.send("ROLLBACK TO executor_capture")
            # The server's further lines may quote a row.
            raise NotCaptured(f"a trial of the undo failed: {str(reason).splitlines()[0]}") from None
        self._session.send("ROLLBACK TO executor_capture")

    def _manifest(self) -> dict[str, Any]:
        found = self._shapes
        return {
            "database": self._database,
            "search_path": self._search_path,
            "created": [self._capture_created(found[oid]) for oid in self._created],
            "tables": [self._capture_rows(shape) for oid, shape in found.items() if oid not in self._created],
            "dropped": [
                {"name": found[oid].name, "label": found[oid].label, "statements": self._definitions[oid]}
                for oid in self._gone
            ],
        }

    def commit(self) -> None:
        self._session.commit()


def _lacks_rights(shape: TableShape) -> str:
    return (
        f"undo needs SELECT, INSERT, UPDATE and DELETE on all of {shape.label}, with no row security, "
        "and TEMPORARY on the database"
    )
