"""Putting captured rows back, inside a transaction that the caller ends.

Every table is restored by one statement, because foreign keys are checked only when a statement ends: so no
order of tables is needed, and a cascade finds nothing left to follow. The outcome is then checked twice, by the
text of the rows written and by the server's own counts.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any

from executor.model.errors import UndoConflict
from executor.sql.engine import StatementFailed
from executor.sql.ledger import Section
from executor.sql.postgres.definition import statements_of
from executor.sql.postgres.relations import EXACT_TEXT, PLAN_ONCE, TableShape, fingerprint, shapes, written
from executor.sql.postgres.session import PostgresSession

_IMAGE = 'ROW(t.*)::text COLLATE "C"'
# A violated constraint, a dependent object, a name that is taken, a concurrent write.
_CONFLICT_CODES = ("23", "2BP01", "42P07", "42710", "40001")


def _conflict(table: str, what: str) -> UndoConflict:
    return UndoConflict(f"{table} {what}", (table,))


def updates_in_place(shape: TableShape) -> bool:
    """Otherwise a changed row is deleted and inserted, which no unique index can trip over half way."""
    return bool(shape.key and _settable(shape)) and (shape.referenced or not shape.other_unique)


def _settable(shape: TableShape) -> list[str]:
    return [name for name, _, generated, identity in shape.columns if not generated and identity != "a"]


class _PostgresRestore:
    def __init__(self, session: PostgresSession, chunks: Callable[[Section], Iterator[bytes]]) -> None:
        self._session = session
        self._chunks = chunks
        self._separator = os.urandom(16).hex()
        self._staged = 0

    def _temporary(self, query: str) -> str:
        self._staged += 1
        name = f"pg_temp.executor_undo_{self._staged}"
        self._session.send(f"CREATE TEMPORARY TABLE {name} ON COMMIT DROP AS {query}")
        return name

    def _stage(self, section: Section) -> str:
        name = self._temporary("""SELECT '' COLLATE "C" AS image WHERE false""")
        for chunk in self._chunks(section):
            images = chunk.decode().replace("\0", self._separator)
            self._session.send(
                (f"INSERT INTO {name} SELECT string_to_table($1, $2)", images, self._separator)
            )
        self._session.send(f"ANALYZE {name}")
        return name

    def _oid(self, name: str) -> int | None:
        oid: int | None = self._session.value("SELECT to_regclass($1)::oid", name)
        return oid

    def remove_created(self, created: list[dict[str, Any]]) -> None:
        for relation in created:
            name = relation["name"]
            if relation["kind"] == "TABLE" and self._oid(name):
                self._session.send(f"LOCK TABLE {name}")
            if fingerprint(self._session, name) != relation["fingerprint"]:
                raise _conflict(
                    relation["label"], "was altered or dropped later, or something now depends on it"
                )
            if relation["kind"] == "TABLE":
                kept, now = f"TABLE {self._stage(relation['new'])}", f"SELECT {_IMAGE} FROM ONLY {name} t"
                if self._session.rows(
                    f"({now} EXCEPT ALL {kept}) UNION ALL ({kept} EXCEPT ALL {now}) LIMIT 1"
                ):
                    raise _conflict(relation["label"], "has rows that were changed later")
        for kind in ("VIEW", "INDEX", "TABLE"):
            if names := [relation["name"] for relation in created if relation["kind"] == kind]:
                self._session.send(f"DROP {kind} {', '.join(names)} RESTRICT")

    def define(self, dropped: list[dict[str, Any]], *stages: int) -> None:
        statements = sorted(s for table in dropped for s in table["statements"] if s[0] in stages)
        if statements:
            self._session.send(*(text for _, _, text in statements))

    def check_definitions(self, dropped: list[dict[str, Any]]) -> None:
        for table in dropped:
            if statements_of(self._session, self._oid(table["name"]) or 0) != table["statements"]:
                raise _conflict(table["label"], "would not get the definition and privileges that it had")

    def _work(self, table: dict[str, Any], shape: TableShape) -> str:
        """A table of (place, image): delete the row at a place, insert an image, or with both, update."""
        old, new = self._stage(table["old"]), self._stage(table["new"])

        def typed(left: str, right: str) -> str:
            return f"(SELECT image, image::{shape.name} AS r FROM (TABLE {left} EXCEPT ALL TABLE {right}) d OFFSET 0)"

        if shape.key:
            same_key = " AND ".join(f"t.{name} = (m.r).{name}" for name in shape.key)
            found = f"""SELECT t.ctid AS place, m.r FROM {typed(new, old)} m
                LEFT JOIN ONLY {shape.name} t ON {same_key} AND {_IMAGE} = m.image"""
        else:
            numbered = "row_number() OVER (PARTITION BY image) AS n"
            found = f"""SELECT place FROM (SELECT image, {numbered} FROM {typed(new, old)} m) m LEFT JOIN (
                SELECT place, image, {numbered}
                FROM (SELECT ctid AS place, {_IMAGE} AS image FROM ONLY {shape.name} t) t
                WHERE image IN (TABLE {new})) t USING (image, n)"""
        pairs = " AND ".join(f"(f.r).{name} = (g.r).{name}" for name in shape.key)
        if updates_in_place(shape):
            joined = f"""SELECT place, image, place IS NULL AND f.present AS missing
                FROM (SELECT *, true AS present FROM ({found}) f) f FULL JOIN {typed(old, new)} g ON {pairs}"""
        else:
            joined = f"""SELECT place, NULL COLLATE "C" AS image, place IS NULL AS missing FROM ({found}) f
                UNION ALL (SELECT NULL, image, false FROM (TABLE {old} EXCEPT ALL TABLE {new}) d)"""
        work = self._temporary(joined)
        self._session.send(f"ANALYZE {work}")
        if missing := self._session.value(f"SELECT count(*) FROM {work} WHERE missing"):
            raise _conflict(table["label"], f"has rows that were changed or deleted later ({missing:,})")
        return work

    @staticmethod
    def _steps(number: int, shape: TableShape, work: str) -> tuple[list[str], str]:
        """The writing CTEs, and the array that runs them in order: three counts, then the rows that differ."""
        images = f"(SELECT place, image::{shape.name} AS r FROM {work} WHERE image IS NOT NULL AND place"
        stored = [name for name, _, generated, _ in shape.columns if not generated]
        column_list = f"({', '.join(stored)})" if stored else ""
        assignments = ", ".join(f"{name} = (w.r).{name}" for name in _settable(shape))
        update = f"""UPDATE ONLY {shape.name} t SET {assignments} FROM {images} IS NOT NULL OFFSET 0) w
            WHERE t.ctid = w.place RETURNING {_IMAGE}"""
        nothing = f"SELECT image FROM {work} WHERE false"
        steps = [
            f"""deleted{number} AS (DELETE FROM ONLY {shape.name} t USING {work} w
                WHERE t.ctid = w.place AND w.image IS NULL RETURNING 1)""",
            f"updated{number} AS ({update if updates_in_place(shape) else nothing})",
            f"""inserted{number} AS (INSERT INTO {shape.name} AS t {column_list}
                OVERRIDING SYSTEM VALUE SELECT {", ".join(f"(w.r).{name}" for name in stored)}
                FROM {images} IS NULL OFFSET 0) w RETURNING {_IMAGE})""",
        ]
        counts = [f"(SELECT count(*) FROM {verb}{number})" for verb in ("deleted", "updated", "inserted")]
        differing = f"""(SELECT count(*) FROM (SELECT image FROM {work} WHERE image IS NOT NULL
            EXCEPT ALL (TABLE updated{number} UNION ALL TABLE inserted{number})) d)"""
        return steps, f"ARRAY[{', '.join(counts)}, {differing}]"

    def _shape(self, table: dict[str, Any]) -> TableShape:
        oid = self._oid(table["name"])
        shape = shapes(self._session, [oid])[oid] if oid else None
        if shape is None or [column[:2] for column in shape.columns] != table["columns"]:
            raise _conflict(table["label"], "was altered or dropped later")
        return shape

    def rows(self, tables: list[dict[str, Any]]) -> None:
        session = self._session
        found = [self._shape(table) for table in tables]
        works = [self._work(table, shape) for table, shape in zip(tables, found, strict=True)]
        # What the triggers did is among the captured rows, so they must not do it again. Only an owner can say so.
        silenced = [(shape.name, *trigger) for shape in found if shape.owned for trigger in shape.triggers]
        before = written(
            session, *(f"ALTER TABLE ONLY {on} DISABLE TRIGGER {name}" for on, name, _ in silenced)
        )
        parts = [self._steps(number, *pair) for number, pair in enumerate(zip(found, works, strict=True))]
        steps = ", ".join(step for own_steps, _ in parts for step in own_steps)
        results = ", ".join(result for _, result in parts)
        (outcomes,) = session.rows(f"WITH {steps} SELECT {results}")
        counted = written(session, "SET CONSTRAINTS ALL IMMEDIATE", since=before)
        for shape, work, (deleted, updated, inserted, differing) in zip(found, works, outcomes, strict=True):
            complete = deleted + updated + inserted == session.value(f"SELECT count(*) FROM {work}")
            if differing or not complete or counted.pop(shape.oid, (0, 0, 0)) != (inserted, updated, deleted):
                raise _conflict(
                    shape.label, "would not get its rows back exactly: a trigger or a cascade interferes"
                )
        for other in shapes(session, counted).values():
            raise _conflict(other.label, "would be changed too, by a cascade or a trigger")
        for on, name, mode in silenced:
            enable = "ENABLE ALWAYS" if mode == "A" else "ENABLE"
            session.send(f"ALTER TABLE ONLY {on} {enable} TRIGGER {name}")


def restore(
    session: PostgresSession, manifest: dict[str, Any], chunks: Callable[[Section], Iterator[bytes]]
) -> None:
    """Raises UndoConflict, or StatementFailed where the role or the server is the obstacle."""
    if (
        session.value("SELECT oid FROM pg_database WHERE datname = current_database()")
        != manifest["database"]
    ):
        raise UndoConflict("the database was dropped and made again since")
    work = _PostgresRestore(session, chunks)
    try:
        session.send(
            EXACT_TEXT, PLAN_ONCE, ("SELECT set_config('search_path', $1, true)", manifest["search_path"])
        )
        work.remove_created(manifest["created"])
        work.define(manifest["dropped"], 1)
        if manifest["tables"]:
            work.rows(manifest["tables"])
        work.define(manifest["dropped"], 2, 3)
        work.check_definitions(manifest["dropped"])
    except StatementFailed as failure:
        if not failure.code.startswith(_CONFLICT_CODES):
            raise
        labels = tuple(table["label"] for table in (*manifest["tables"], *manifest["created"]))
        raise UndoConflict(str(failure).splitlines()[0], labels) from None
