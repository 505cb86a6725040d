"""Putting captured rows back, inside a transaction that the caller ends.

Each row is locked and compared, column by column, with what the action left. Then every table is restored by one
statement, because foreign keys are checked only when a statement ends: so no order of tables is needed, and a cascade
finds nothing left to follow. The outcome is checked twice, by the text of the rows written and by the server's counts.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import compress
from typing import Any

from executor.model.errors import UndoConflict
from executor.sql.engine import StatementFailed
from executor.sql.postgres.relations import FIRST_USER_OID, TableShape, Written, shapes, written
from executor.sql.postgres.session import PostgresSession, array
from executor.sql.postgres.staging import (
    FEW_BYTES,
    Chunks,
    Parameters,
    Reshaping,
    Staged,
    altered,
    stage,
    temporary,
)
from executor.sql.postgres.triggers import (
    DELETE,
    INSERT,
    UPDATE,
    Trigger,
    disabled,
    silenced,
    stamps,
    triggers_of,
)

# A unique or exclusion constraint, which is checked row by row and so can trip half way.
_DUPLICATE = ("23505", "23P01")
_EVENTS = {"delete": DELETE, "update": UPDATE, "insert": INSERT}


def _conflict(table: str, what: str) -> UndoConflict:
    return UndoConflict(f"{table} {what}", (table,))


def _text(row: str, columns: Iterable[str]) -> str:
    """Not every type has an equality, and equal values may be written differently."""
    return f"""ROW({", ".join(f"{row}.{name}" for name in columns)})::text COLLATE "C" """


class _TableRestore:
    """Its work is rows of (verb, place, image), where the verb is one of _EVENTS or "conflict"."""

    def __init__(
        self,
        session: PostgresSession,
        entry: dict[str, Any],
        shape: TableShape,
        chunks: Chunks,
        triggers: list[Trigger],
    ) -> None:
        self._session, self._entry, self.shape = session, entry, shape
        reshaping = Reshaping(session, entry, shape)
        self._is_small = sum(end - start for start, end in (*entry["old"], *entry["new"])) <= FEW_BYTES
        self._old, self._new = (
            stage(session, reshaping.batches(chunks, entry[side]), is_small=self._is_small)
            for side in ("old", "new")
        )
        self._stored = [column.name for column in shape.columns if not column.generated]
        self._inserted = [name for name in self._stored if name not in reshaping.defaulted]
        self._settable = [c.name for c in shape.columns if not c.generated and c.identity != "a"]
        stamped = stamps(triggers, entry["assigned"])
        self._judged = [name for name in self._stored if not {name, f'"{name}"'} & stamped]
        self._work = Staged("", {})
        self._assigned: list[str] = []
        self.verbs = Counter[str]()

    def _net(self, parameters: Parameters) -> str:
        old, new = (
            f'SELECT image COLLATE "C" FROM {each.read(parameters)} s' for each in (self._old, self._new)
        )
        typed = f"SELECT image, image::{self.shape.name} AS r"
        return f"""WITH old AS MATERIALIZED ({typed} FROM ({old} EXCEPT ALL {new}) d),
            new AS MATERIALIZED ({typed} FROM ({new} EXCEPT ALL {old}) d)"""

    def _by_key(self, parameters: Parameters, replacing: bool) -> str:
        shape = self.shape

        def same_key(left: str, right: str) -> str:
            return " AND ".join(
                f"{left}.{name} {equals} {right}.{name}" for name, equals in shape.key.items()
            )

        def same(left: str, right: str, *names: str) -> str:
            return f"{_text(f'({left})', names)} = {_text(f'({right})', names)}"

        overwritten = [f"NOT ({same('o.r', 'n.r', c)} OR {same('t.r', 'n.r', c)})" for c in self._judged]
        merged = [
            f"CASE WHEN {same('t.r', 'n.r', c.name)} THEN (o.r).{c.name} ELSE (t.r).{c.name} END"
            for c in shape.columns
        ]
        # Where keys were changed, the old row of a key may be another row than the new, so they cannot be merged.
        is_one_update = self._entry["counts"] == [0, 1, 0]
        whole = "true" if self._entry["rekeyed"] and not is_one_update else "o.image IS NULL"
        pairs = "true" if is_one_update else same_key("(o.r)", "(n.r)")
        fixed = [name for name in self._stored if name not in self._settable]
        in_place = "false" if replacing or not self._settable else same("o.r", "n.r", *fixed)
        return f"""{self._net(parameters)}, judged AS MATERIALIZED (
            SELECT CASE WHEN n.image IS NULL THEN 'insert'
                WHEN t.place IS NULL THEN 'conflict'
                WHEN CASE WHEN t.r::text = n.image THEN false
                  WHEN {whole} THEN NOT {same("t.r", "n.r", *self._judged)}
                  ELSE {" OR ".join(overwritten) or "false"} END THEN 'conflict'
                WHEN o.image IS NULL THEN 'delete' WHEN {in_place} THEN 'update' ELSE 'replace' END AS verb,
              t.place::text,
              CASE WHEN o.image IS NULL OR t.place IS NULL OR t.r::text = n.image THEN o.image
                ELSE ROW({", ".join(merged)})::text END AS image
            FROM old o FULL JOIN new n ON {pairs} LEFT JOIN LATERAL (
              SELECT t.ctid AS place, ROW(t.*)::{shape.name} AS r FROM ONLY {shape.name} t
              WHERE {same_key("t", "(n.r)")} FOR NO KEY UPDATE) t ON true)
            SELECT pg_catalog.unnest(CASE verb WHEN 'replace' THEN ARRAY['delete', 'insert'] ELSE ARRAY[verb] END)
              AS verb, place, image FROM judged"""

    def _by_value(self, parameters: Parameters, places: list[str], replacing: bool) -> str:
        name, stored = self.shape.name, _text("t", self._stored)
        numbered = "row_number() OVER (PARTITION BY image) AS n"
        there = f"t.ctid = ANY({parameters.add(array(places))}::tid[])" if places else "true"
        # With no key, only a single old row and a single new one can be told to belong together.
        is_pair = "(SELECT count(*) FROM old) = 1 AND (SELECT count(*) FROM new) = 1"
        if replacing or not self._settable or not self._settable == self._stored == self._inserted:
            is_pair = "false"
        return f"""{self._net(parameters)},
            wanted AS MATERIALIZED (SELECT {_text("(new.r)", self._stored)} AS image FROM new),
            present AS (SELECT t.ctid AS place, {stored} AS image FROM ONLY {name} t WHERE {there})
            SELECT CASE WHEN t.place IS NULL THEN 'conflict' WHEN {is_pair} THEN 'update' ELSE 'delete' END AS verb,
              t.place::text, (SELECT image FROM old WHERE {is_pair}) AS image
            FROM (SELECT image, {numbered} FROM wanted) w
              LEFT JOIN (SELECT *, {numbered} FROM present
                         WHERE EXISTS (TABLE wanted) AND image IN (TABLE wanted)) p USING (image, n)
              LEFT JOIN LATERAL (SELECT t.ctid AS place FROM ONLY {name} t
                                 WHERE t.ctid = p.place AND {stored} = w.image FOR NO KEY UPDATE) t ON true
            UNION ALL SELECT 'insert', NULL, image FROM old WHERE NOT ({is_pair})"""

    def _keep(self, query: str, parameters: Parameters) -> None:
        session = self._session
        if self._is_small:
            rows = session.rows(query, *parameters)
            columns = (array(row[at] or "" for row in rows) for at in range(3))
            self._work = Staged("", dict(zip(("verb", "place", "image"), columns, strict=True)))
            self.verbs = Counter(row[0] for row in rows)
        else:
            self._work = temporary(session, query, *parameters)
            self.verbs = Counter(
                dict(session.rows(f"SELECT verb, count(*) FROM {self._work.table} GROUP BY 1"))
            )

    def plan(self, replacing: bool) -> None:
        """Lock the rows. A row is updated in place where it can be, so that a write which waits for it finds it."""
        parameters, places = Parameters(), self._entry["places"]
        if self.shape.key:
            self._keep(self._by_key(parameters, replacing and not self.shape.referenced), parameters)
        else:
            self._keep(self._by_value(parameters, places, replacing), parameters)
            if places and self.verbs["conflict"]:
                parameters = Parameters()
                self._keep(self._by_value(parameters, [], replacing), parameters)
        if missing := self.verbs["conflict"]:
            raise _conflict(
                self._entry["label"], f"has rows that were changed or deleted later ({missing:,})"
            )
        if self.verbs["update"]:
            self._assigned = self._changing()
            if not self._assigned:
                del self.verbs["update"]

    def _changing(self) -> list[str]:
        """Only these are set. To name a key's column would take a stronger lock, and fire triggers for nothing."""
        parameters, name = Parameters(), self.shape.name
        tests = ", ".join(f"bool_or({_text('t', [c])} <> {_text('(w.r)', [c])})" for c in self._settable)
        differs = self._session.value(
            f"""SELECT ARRAY[{tests}] FROM ONLY {name} t JOIN (
                SELECT place::tid, image::{name} AS r FROM {self._work.read(parameters)} w
                WHERE verb = 'update' OFFSET 0) w ON t.ctid = w.place""",
            *parameters,
        )
        return list(compress(self._settable, differs))

    def writes(self, number: int, parameters: Parameters) -> list[tuple[str, str]]:
        """Each is a writing CTE, and the test that runs it. A verb with no rows is left out, triggers and all."""
        name, work = self.shape.name, self._work.read(parameters)
        writes = []
        for verb in filter(self.verbs.__getitem__, _EVENTS):
            step, of_verb = f"{verb}_{number}", f"FROM {work} w WHERE verb = '{verb}' OFFSET 0"
            columns = self._inserted if verb == "insert" else self._stored
            returning = f"RETURNING {_text('t', columns)} AS image"
            test = f"""(SELECT count(*) FROM {step}) = {self.verbs[verb]} AND NOT EXISTS (TABLE {step} EXCEPT ALL
                SELECT {_text("(w.r)", columns)} FROM (SELECT image::{name} AS r {of_verb}) w)"""
            if verb == "delete":
                text = f"""DELETE FROM ONLY {name} t USING (SELECT place::tid {of_verb}) w
                    WHERE t.ctid = w.place RETURNING 1"""
                test = f"(SELECT count(*) FROM {step}) = {self.verbs[verb]}"
            elif verb == "update":
                text = f"""UPDATE ONLY {name} t SET {", ".join(f"{c} = (w.r).{c}" for c in self._assigned)}
                    FROM (SELECT place::tid, image::{name} AS r {of_verb}) w WHERE t.ctid = w.place {returning}"""
            else:
                text = f"""INSERT INTO {name} AS t {f"({', '.join(columns)})" if columns else ""}
                    OVERRIDING SYSTEM VALUE SELECT {", ".join(f"(w.r).{c}" for c in columns)}
                    FROM (SELECT image::{name} AS r {of_verb}) w {returning}"""
            writes.append((f"{step} AS ({text})", test))
        return writes

    @property
    def events(self) -> int:
        return sum(_EVENTS[verb] for verb in self.verbs)


def _inexact(label: str) -> UndoConflict:
    return _conflict(label, "would not get its rows back exactly: a trigger or a cascade interferes")


def _write(session: PostgresSession, tables: list[_TableRestore]) -> None:
    parameters = Parameters()
    writes = [
        (t, *write) for number, t in enumerate(tables) if t.verbs for write in t.writes(number, parameters)
    ]
    if writes:
        steps, tests = ", ".join(step for _, step, _ in writes), ", ".join(test for *_, test in writes)
        passed = session.value(f"WITH {steps} SELECT ARRAY[{tests}]", *parameters)
        for (table, *_), is_exact in zip(writes, passed, strict=True):
            if not is_exact:
                raise _inexact(table.shape.label)
    session.send("SET CONSTRAINTS ALL IMMEDIATE")


def _check_counts(session: PostgresSession, tables: list[_TableRestore], counted: Written) -> None:
    for table in tables:
        planned = (table.verbs["insert"], table.verbs["update"], table.verbs["delete"])
        if counted.pop(table.shape.oid, (0, 0, 0)) != planned:
            raise _inexact(table.shape.label)
    if others := [oid for oid in counted if oid >= FIRST_USER_OID]:
        label = shapes(session, others)[others[0]].label
        raise _conflict(label, "would be changed too, by a cascade or a trigger")


def _shapes_of(session: PostgresSession, entries: list[dict[str, Any]]) -> list[TableShape]:
    names = array(entry["name"] for entry in entries)
    oids = [oid for (oid,) in session.look_up("SELECT to_regclass(unnest($1::text[]))::oid", names)]
    for entry, oid in zip(entries, oids, strict=True):
        if oid is None:
            raise altered(entry)
    # Any write takes this lock. It keeps the tables from being altered while they are compared.
    session.send(*(f"LOCK TABLE ONLY {entry['name']} IN ROW EXCLUSIVE MODE" for entry in entries))
    found = shapes(session, oids)
    return [found[oid] for oid in oids]


def restore_rows(
    session: PostgresSession, entries: list[dict[str, Any]], chunks: Chunks, *, may_disable: bool = False
) -> bool:
    """Whether a row may have been deleted and inserted again. Raises UndoConflict or StatementFailed.

    With `may_disable`, a table is locked if nothing else will do.
    """
    found = _shapes_of(session, entries)
    triggers = triggers_of(session, [shape.oid for shape in found if shape.triggered])
    # The plans must know how many rows the parameters hold.
    before = written(session, "SET LOCAL plan_cache_mode = auto")
    tables = [
        _TableRestore(session, entry, shape, chunks, [each for each in triggers if each.written == shape.oid])
        for entry, shape in zip(entries, found, strict=True)
    ]
    # One that was not there to be tried with the action may do anything, so it is not given the chance.
    tried = {label for entry in entries for label in entry["triggers"]}
    replacing = disabling = False
    session.send("SAVEPOINT executor_restore")
    while True:
        for table in tables:
            table.plan(replacing)
        events = {table.shape.oid: table.events for table in tables}
        due = [trigger for trigger in triggers if trigger.fires_on(events[trigger.written])]
        last_resort = [each for each in due if may_disable and each.table_is_ours and not each.replaceable]
        off = [each for each in last_resort if disabling or each.label not in tried]
        try:
            with silenced(session, [each for each in due if each.replaceable]), disabled(session, off):
                _write(session, tables)
            _check_counts(session, tables, written(session, since=before))
            session.send("RELEASE executor_restore")
            return any(table.verbs["delete"] and table.verbs["insert"] for table in tables)
        except (UndoConflict, StatementFailed) as failure:
            code = failure.code if isinstance(failure, StatementFailed) else ""
            if code in _DUPLICATE and not replacing:
                replacing = True
            elif off != last_resort and not code.startswith(("55", "40", "57")):
                disabling = True
            else:
                raise
        before = written(session, "ROLLBACK TO executor_restore")
