"""Putting rows back, column by column, inside an open transaction.

Triggers cannot be silenced, so what they write meanwhile is captured and taken back too. Each row is read back.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from hashlib import sha256
from itertools import groupby

from executor.model.errors import UndoConflict
from executor.sql.engine import Contended, NotCaptured, Risk, StatementFailed
from executor.sql.ledger import EntryWriter, LedgerEntry
from executor.sql.mysql.capture import Capture
from executor.sql.mysql.finder import Crowded, batches, copies, fetch
from executor.sql.mysql.reach import trace
from executor.sql.mysql.record import Part, changes_in
from executor.sql.mysql.references import ReferenceCheck
from executor.sql.mysql.session import EXACT, MysqlSession
from executor.sql.mysql.spool import Change
from executor.sql.mysql.tables import Image, Table, pick
from executor.sql.mysql.values import quote

SETTINGS = {**EXACT, "foreign_key_checks": "0", "unique_checks": "1", "sql_safe_updates": "0"}
LOCK_TIMEOUT = "1205"
_DUPLICATE = ("1062", "1586")
_BROKEN_CHECK = ("3819", "4025")
_DEEPEST_TRIGGERS = 3
_DELETED_SINGLY = 50
# A trial runs at this much later a time, as the undo may, so that a trigger that reads the clock shows.
_LATER_SECONDS = 400 * 86400 + 3661


def conflict(table: Table, what: str) -> UndoConflict:
    return UndoConflict(what.format(table.label), (table.label,))


def _digest(row: Image) -> str:
    parts = ("-" if value is None else sha256(value).hexdigest() for value in row)
    return sha256("".join(parts).encode()).hexdigest()


class Restorer:
    def __init__(
        self, capture: Capture, tables: Iterable[Table], *, in_doubt: bool = False, is_trial: bool = False
    ) -> None:
        """`in_doubt` says that a crash may have kept the write from being committed, or left it undone."""
        self._capture, self._session = capture, capture.session
        self._in_doubt, self._is_trial = in_doubt, is_trial
        self._watches_triggers = any(table.triggers for table in tables)
        self.references = ReferenceCheck(capture.catalogue, capture.spool)
        self._holds_locks = False
        self._depth = 0

    def undo(self, source: EntryWriter | LedgerEntry, parts: Sequence[Part]) -> None:
        for part in reversed(parts):
            table = self._capture.catalogue.table(part.name)
            assert table
            self.take_back(table, changes_in(source, part), part.whole_rows)

    def take_back(self, table: Table, changes: Iterable[Change], whole_rows: bool = False) -> None:
        for (is_new, is_gone), alike in groupby(
            changes, lambda change: (not change.before, not change.after)
        ):
            for batch in batches(alike, table.batch_rows):
                if is_new:
                    self._remove(table, batch)
                elif is_gone:
                    self._put_back(table, batch)
                else:
                    batch = self._alter(table, batch, whole_rows)
                if not self._is_trial and not self._depth:
                    self.references.note(table, batch)
        for rows in self._capture.spool.take_back(f"{table.sql} {self._depth}", table.batch_rows):
            self._insert(table, rows)

    def _lock(self, table: Table, changes: Sequence[Change]) -> Iterator[tuple[Change, Image]]:
        """Each with its row as it is now. Who waits while holding a lock may make another a deadlock's victim."""
        keys = [pick(change.after or (), table.key) for change in changes]
        may_wait = len(keys) == 1 and not self._holds_locks
        self._holds_locks = True
        now = fetch(self._session, table, keys, "FOR UPDATE" if may_wait else "FOR UPDATE NOWAIT")
        for change, key in zip(changes, keys, strict=True):
            if key not in now:
                raise conflict(table, "a row of {} has since been deleted, or given another key")
            yield change, now[key]

    def _remove(self, table: Table, changes: Sequence[Change]) -> None:
        if not table.key_index:
            self._remove_copies(table, changes)
            return
        judged = [position for position in table.writable if position not in table.automatic]
        for change, now in self._lock(table, changes):
            if pick(now, judged) != pick(change.after or (), judged):
                raise conflict(table, "a row of {} has been changed since")
        self._delete(table, [pick(change.after or (), table.key) for change in changes])

    def _delete(self, table: Table, keys: list[Image]) -> None:
        def send(some: list[Image]) -> None:
            self._session.write(f"DELETE FROM {table.sql} WHERE {table.matching(table.key, some)}")

        def delete() -> None:
            # For a list the server may choose a scan, which meets the locks on other rows.
            if len(keys) > _DELETED_SINGLY and not self._is_trial:
                try:
                    send(keys)
                    return
                except StatementFailed as failure:
                    if failure.code != LOCK_TIMEOUT or not self._session.in_transaction():
                        raise
            for key in keys:
                send([key])

        self._write(table, "DELETE", keys, delete)

    def _count_copies(self, table: Table, changes: Sequence[Change]) -> list[int]:
        rows = [change.after or change.before or () for change in changes]
        found = copies(self._session, table, rows)
        for change, row in zip(changes, rows, strict=True):
            is_short = change.after and found[row] < change.times
            if is_short or (self._in_doubt and not self._depth and found[row] != change.remaining):
                raise conflict(table, "a row of {} has been changed since")
        return [found[row] for row in rows]

    def _remove_copies(self, table: Table, changes: Sequence[Change]) -> None:
        counted = list(zip(changes, self._count_copies(table, changes), strict=True))
        groups = [([change], f"LIMIT {change.times}") for change, count in counted if count > change.times]
        if whole := [change for change, count in counted if count == change.times]:
            groups.append((whole, ""))
        # A comparison by the columns' own collations would take other rows too.
        digest = ", ".join(f"ifnull(sha2({column.read()}, 256), '-')" for column in table.columns)

        def delete() -> None:
            for group, limit in groups:
                rows = [change.after or () for change in group]
                digests = ", ".join(f"'{_digest(row)}'" for row in rows)
                condition = f"{table.resembling(rows)} AND sha2(concat({digest}), 256) IN ({digests})"
                deleted = self._session.write(f"DELETE FROM {table.sql} WHERE {condition} {limit}")
                if deleted != sum(change.times for change in group):
                    raise Contended(f"another session is writing the same rows of {table.label}")

        self._write(table, "DELETE", [change.after or () for change in changes], delete)

    def _put_back(self, table: Table, changes: Sequence[Change]) -> None:
        if self._in_doubt and not table.key_index:
            self._count_copies(table, changes)
        rows = (change.before or () for change in changes for _ in range(change.times))
        for batch in batches(rows, table.batch_rows):
            self._insert(table, batch)

    def _insert(self, table: Table, rows: Sequence[Image]) -> None:
        columns = [table.columns[position] for position in table.writable]
        head = f"INSERT INTO {table.sql} ({', '.join(quote(column.name) for column in columns)}) VALUES "
        room = 0 if "INSERT" in table.stamped else min(self._session.packet_bytes // 2, 1 << 20)

        def send(tuples: list[str], last: Image) -> None:
            with self._at_the_time_of(table, "INSERT", last):
                self._session.write(head + ", ".join(tuples))

        def insert() -> None:
            tuples: list[str] = []
            length, last = 0, rows[0]
            for row in rows:
                values = (c.literal(v) for c, v in zip(columns, pick(row, table.writable), strict=True))
                text = f"({', '.join(values)})"
                if tuples and length + len(text) > room:
                    send(tuples, last)
                    tuples, length = [], 0
                tuples.append(text)
                length, last = length + len(text), row
            send(tuples, last)

        is_checked = not table.key_index and (bool(table.triggers) or self._is_trial)
        had = copies(self._session, table, rows) if is_checked else None
        try:
            self._write(table, "INSERT", [pick(row, table.key) for row in rows], insert)
        except StatementFailed as failure:
            if failure.code in _DUPLICATE:
                raise conflict(table, "a later row of {} is in the way") from None
            raise
        if table.key_index:
            self._read_back(table, rows)
        elif had is not None and (copies(self._session, table, rows) - had).total() < len(rows):
            raise conflict(table, "the rows of {} do not come back as they were")

    def _alter(self, table: Table, changes: Sequence[Change], whole_rows: bool) -> list[Change]:
        """Returns what it did, which leaves out the columns that were changed since."""
        done = [Change(_merged(table, c, now, whole_rows), now) for c, now in self._lock(table, changes)]
        rows = [(change.after or (), change.before or ()) for change in done]
        blocked: dict[Image, Image] = {}

        def update() -> None:
            for now, wanted in rows:
                try:
                    self._update(table, now, wanted)
                except StatementFailed as failure:
                    if failure.code not in _DUPLICATE:
                        raise
                    blocked[pick(now, table.key)] = wanted

        self._write(table, "UPDATE", [pick(row, table.key) for pair in rows for row in pair], update)
        if blocked:
            # The row that has its unique value may be yet to move, so it waits outside the table.
            self._delete(table, list(blocked))
            self._capture.spool.set_aside(f"{table.sql} {self._depth}", blocked.values())
        self._read_back(table, [wanted for now, wanted in rows if pick(now, table.key) not in blocked])
        return done

    def _update(self, table: Table, now: Image, wanted: Image) -> None:
        # A column that is set, even to what it is, does not get the time.
        positions = [p for p in table.writable if now[p] != wanted[p] or p in table.automatic]
        if not positions:
            return
        values = ", ".join(
            f"{quote(table.columns[p].name)} = {table.columns[p].literal(wanted[p])}" for p in positions
        )
        where = table.matching(table.key, [pick(now, table.key)])
        with self._at_the_time_of(table, "UPDATE", wanted):
            self._session.write(f"UPDATE {table.source(table.key)} SET {values} WHERE {where}")

    def _at_the_time_of(self, table: Table, event: str, row: Image) -> AbstractContextManager[None]:
        """A trigger that stamps a row with the time is made to stamp the time that it had."""
        position = table.stamped.get(event)
        if position is None or row[position] is None:
            return nullcontext()
        time = f"unix_timestamp({table.columns[position].literal(row[position])}) + 0.0000003"
        return self._session.using({**self._session.chosen, "timestamp": time})

    def _read_back(self, table: Table, rows: Sequence[Image]) -> None:
        # A generated column may rightly differ, where it rests on a column that was changed since.
        judged = table.everything if self._is_trial else table.writable

        def wrong(among: Sequence[Image]) -> list[tuple[Image, Image]]:
            found = fetch(self._session, table, [pick(row, table.key) for row in among])
            pairs = [(found.get(pick(row, table.key), ()), row) for row in among]
            return [(now, row) for now, row in pairs if not now or pick(now, judged) != pick(row, judged)]

        def correct() -> None:
            for now, row in bent:
                self._update(table, now, row)

        if (bent := wrong(rows)) and table.triggers and all(now for now, _ in bent):
            # What one trigger changed, the trigger of an UPDATE may let stand.
            keys = [pick(row, table.key) for _, row in bent]
            self._write(table, "UPDATE", keys, correct)
            bent = wrong([row for _, row in bent])
        if bent:
            raise conflict(table, "the rows of {} do not come back as they were")

    def _write(self, table: Table, event: str, keys: Sequence[Image], execute: Callable[[], object]) -> None:
        self._holds_locks = True
        try:
            if not self._watches_triggers:
                execute()
                return
            step = self._capture.run_own(table, event, keys, execute)
        except StatementFailed as failure:
            if failure.code in _BROKEN_CHECK:
                raise conflict(table, "a row of {} would break a CHECK constraint") from None
            raise
        if isinstance(step.gap, Crowded):
            raise Contended(str(step.gap))
        effects = [(other, list(step.changes(other))) for other in step.changed() if other is not table]
        if step.gap or (effects and self._depth == _DEEPEST_TRIGGERS):
            raise conflict(table, "what the triggers of {} write cannot be taken back")
        self._depth += 1
        for other, changes in effects:
            self.take_back(other, changes)
        self._depth -= 1


def _merged(table: Table, change: Change, now: Image, whole_rows: bool) -> Image:
    """The row as it is now, but for the columns that the write changed."""
    before, after = change.before or (), change.after or ()
    if pick(now, table.writable) == pick(after, table.writable):
        return before
    changed = [position for position in table.writable if before[position] != after[position]]
    restored = [position for position in changed if position not in table.automatic] or changed
    for position in table.writable if whole_rows else restored:
        if now[position] != after[position]:
            label, column = table.label, table.columns[position].name
            raise UndoConflict(f"{label}.{column} has been changed since", (label,))
    taken = {*restored, *table.key}
    return tuple(before[position] if position in taken else now[position] for position in table.everything)


def zone_dependent(table: Table) -> bool:
    """A generated column that rests on a TIMESTAMP depends on the time zone of whoever wrote the row."""
    stamps = [quote(column.name) for column in table.columns if column.type == "timestamp"]
    return any(name in column.expression for column in table.columns for name in stamps)


def require_harmless_triggers(session: MysqlSession, table: Table) -> None:
    if table.triggers:
        reach = trace(session, table.name[0], f"DELETE FROM {table.sql}", writing=True, removing=False)
        if Risk.OPAQUE in reach.risks.values():
            raise NotCaptured(f"{table.label} has a trigger whose work cannot be taken back")


def try_undo(capture: Capture, tables: Sequence[Table], undo: Callable[[Restorer], None]) -> None:
    """Raises NotCaptured unless the undo is exact. The caller rolls it back."""
    session = capture.session
    try:
        with session.using({**SETTINGS, "timestamp": f"unix_timestamp() + {_LATER_SECONDS}"}):
            undo(Restorer(capture, tables, is_trial=True))
    except UndoConflict as failure:
        raise NotCaptured(f"in a trial of the undo, {failure}") from None
    except StatementFailed as failure:
        if not session.in_transaction():
            raise
        raise NotCaptured(f"a trial of the undo failed with error {failure.code}") from None
