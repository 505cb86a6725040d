"""Finding every row that one statement changed, by itself or by cascades and triggers.

The server keeps no such list that a user may read, so candidates are guessed, and each is checked. That none is
missing is proved by the server's counts. Where it cannot be, whole tables are compared.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain

from executor.sql.engine import COUNTS_DIFFER, Contended, NotCaptured, Query, StatementFailed
from executor.sql.mentions import scan
from executor.sql.mysql.catalogue import Catalogue
from executor.sql.mysql.finder import MOST_COMPARED, ChangeFinder, Crowded, batches, referring
from executor.sql.mysql.guesses import MOST_ROWS, Guesses, guesses_for
from executor.sql.mysql.observer import Observer
from executor.sql.mysql.reach import MysqlReach, TableName
from executor.sql.mysql.session import MysqlSession, Written
from executor.sql.mysql.spool import ADDED, ALTERED, REMOVED, Change, Spool, Tally
from executor.sql.mysql.tables import Image, Table, pick
from executor.sql.mysql.values import quote
from executor.sql.mysql.writes import parse_write

_MOST_PAIRED = 10_000
_HANDLERS = ("Handler_write", "Handler_update", "Handler_delete")


def _total(tallies: Iterable[Tally]) -> Tally:
    return Tally(*map(sum, zip(*tallies, strict=True)))


@dataclass(slots=True)
class Step:
    """What one statement did. Its rows can be read until the next statement starts."""

    finder: ChangeFinder
    # Why some rows may be missing.
    gap: NotCaptured | None = None
    # The server's counts, for tables whose rows were not all found.
    told: dict[TableName, Tally] = field(default_factory=dict)

    def tallies(self) -> dict[TableName, Tally]:
        found = {}
        for table in self.finder.tables.values():
            added, altered, removed = self.finder.spool.tally(table)
            moved = min(added, removed) if table.sql in self.finder.moved or not table.key_index else 0
            found[table.name] = Tally(added - moved, altered + moved, removed - moved)
        for name, told in self.told.items():
            found[name] = Tally(*map(max, told, found.get(name, Tally())))
        return {name: tally for name, tally in found.items() if any(tally)}

    def changed(self) -> list[Table]:
        return [table for table in self.finder.tables.values() if any(self.finder.spool.tally(table))]

    def shifts_keys(self, table: Table) -> bool:
        """Whether a key may have passed from one row to another, so that its columns cannot be told apart."""
        tally = self.finder.spool.tally(table)
        return table.sql in self.finder.moved and bool(tally.removed and tally.altered)

    def changes(self, table: Table) -> Iterator[Change]:
        """In the order of their undoing: rows that came, rows that were altered, and rows that went."""
        spool = self.finder.spool
        pairs = self._pairs(table)
        paired = {row for pair in pairs for row in pair[:2]}
        came = (change for change in spool.changes(table, ADDED) if change.after not in paired)
        went = (change for change in spool.changes(table, REMOVED) if change.before not in paired)
        return chain(came, pairs, spool.changes(table, ALTERED), went)

    def _pairs(self, table: Table) -> list[Change]:
        """A row that went and one that came are one row with a new key, if only they agree in all else."""
        spool, moved = self.finder.spool, self.finder.moved.get(table.sql)
        if moved is None or not table.key_index or max(spool.tally(table)) > _MOST_PAIRED:
            return []
        stable = [p for p in table.everything if p not in moved and p not in table.self_changing]
        alike: dict[Image, list[Change]] = defaultdict(list)
        for change in chain(spool.changes(table, REMOVED), spool.changes(table, ADDED)):
            alike[pick(change.before or change.after or (), stable)].append(change)
        twos = (group for group in alike.values() if len(group) == 2)
        return [Change(old.before, new.after) for old, new in twos if old.before and new.after]


class Capture:
    """For one transaction."""

    def __init__(self, session: MysqlSession, observer: Observer, catalogue: Catalogue, spool: Spool) -> None:
        self.session, self.observer, self.catalogue, self.spool = session, observer, catalogue, spool

    def _begin(self) -> Step:
        return Step(ChangeFinder(self.session, self.observer, self.catalogue, self.spool))

    @contextmanager
    def _looking(self, step: Step) -> Iterator[None]:
        """A failure to look is no failure of the statement."""
        try:
            yield
        except NotCaptured as gap:
            step.gap = step.gap or gap
        except Contended:
            raise
        except StatementFailed as failure:
            if not self.session.in_transaction():
                raise
            step.gap = step.gap or NotCaptured(f"its rows could not be read (error {failure.code})")
        finally:
            self.observer.rest()

    def run(self, query: Query, reach: MysqlReach, execute: Callable[[], Written], wants_rows: bool) -> Step:
        """Without `wants_rows`, no row is looked at if the server's count tells all."""
        step, guesses, code, handled = self._begin(), None, [reach], Tally()
        may_stray = False
        with self._looking(step):
            is_harmless = all(
                call.pure or call.name.lower() in reach.custom for call in query.statement.calls
            )
            write = parse_write(query.text, query.values)
            guesses = guesses_for(write, step.finder, is_harmless and not reach.risks)
            if guesses and not reach.custom:
                code = self._triggers(guesses.targets, guesses.events)
            code = [one for one in code if one.verbs or not guesses]
            if guesses and not wants_rows and not code and self._count_tells_all(guesses):
                step.gap = NotCaptured("its rows were not kept")
            elif guesses:
                guesses.before()
            may_stray = bool(guesses and guesses.events != ("INSERT",)) and self.session.counts_cascades
            if code or may_stray:
                handled = self._handled()
        written = execute()
        with self._looking(step):
            if code or may_stray:
                handled = self._handled(since=handled)
            if guesses and not step.gap:
                self._find_own(step, guesses, written)
                if may_stray:
                    ignores = "ignore" in scan(query.statement.text, "mysql").words
                    self._find_strays(step.finder, guesses, handled, ignores)
            if code and not step.gap:
                self._find_indirect(step, code, handled, guesses.targets if guesses else [])
        if guesses and len(guesses.targets) == 1:
            step.told[guesses.targets[0].name] = _told(guesses, written, is_whole=not step.gap)
        with self._looking(step):
            step.finder.remember()
        return step

    def run_own(self, table: Table, event: str, keys: Sequence[Image], execute: Callable[[], object]) -> Step:
        """A write of ours, to the rows with these keys."""
        step, code = self._begin(), [one for one in self._triggers([table], [event]) if one.verbs]
        handled = self._handled() if code else Tally()
        execute()
        with self._looking(step):
            handled = self._handled(since=handled) if code else handled
            step.finder.only_adds = True
            step.finder.add(table, keys)
            step.finder.settle()
            if code:
                self._find_indirect(step, code, handled, [table])
            step.finder.remember()
        return step

    def _triggers(self, tables: Sequence[Table], events: Sequence[str]) -> list[MysqlReach]:
        return [self.catalogue.code(t.name, event) for t in tables if t.triggers for event in events]

    def _handled(self, since: Tally | None = None) -> Tally:
        """How often this connection has tried to write a row."""
        found: dict[str, str] = dict(
            self.session.rows("SHOW SESSION STATUS WHERE variable_name IN %s", _HANDLERS)
        )
        return Tally(
            *(int(found[name]) - start for name, start in zip(_HANDLERS, since or Tally(), strict=True))
        )

    def _count_tells_all(self, guesses: Guesses) -> bool:
        if len(guesses.targets) > 1 or len(guesses.events) > 1:
            return False
        children = [] if guesses.events == ("INSERT",) else self.catalogue.children(guesses.targets[0].name)
        return not any(reference.cascades for reference in children)

    def _find_own(self, step: Step, guesses: Guesses, written: Written) -> None:
        finder, labels = step.finder, ", ".join(table.label for table in guesses.targets)
        for table in guesses.targets:
            if table.engine != "innodb":
                raise NotCaptured(f"{table.label} is no InnoDB table")
        if not written.rows:
            return
        finder.may_shift = written.rows > 1 and "UPDATE" in guesses.events
        if written.rows > MOST_ROWS and self._count_tells_all(guesses):
            raise NotCaptured(f"undo keeps at most {MOST_ROWS:,} rows of one statement")

        def found(with_cascades: bool) -> int | None:
            return guesses.rows(_total(self.spool.tally(table, with_cascades) for table in guesses.targets))

        for is_complete in guesses.after(written):
            finder.settle()
            # The server's count leaves out cascades, so a row that one may have reached proves nothing.
            if found(False) == written.rows or (is_complete and (finder.replaces or found(True))):
                return
        for table in guesses.targets:
            self._compare(finder, table, with_descendants=finder.replaces)
        is_one_for_one = len(guesses.events) == 1 and not finder.moved
        if (found(False) or 0) > written.rows or (is_one_for_one and (found(True) or 0) < written.rows):
            raise Crowded(COUNTS_DIFFER.format(labels))

    def _find_strays(self, finder: ChangeFinder, guesses: Guesses, handled: Tally, ignores: bool) -> None:
        """MySQL 9.6 cascades from a row that IGNORE skips, and under REPLACE to another parent's grandchildren."""
        tallies = [
            (self.spool.tally(table), self.spool.tally(table, False)) for table in finder.tables.values()
        ]
        is_suspect = ignores or len(guesses.events) > 1
        found = _total([Tally(), *(whole for whole, _ in tallies)])
        if handled.altered + handled.removed <= found.altered + found.removed:
            return
        if not is_suspect and all(whole == own for whole, own in tallies):
            return
        children = dict.fromkeys(
            one.child
            for table in guesses.targets
            for one in self.catalogue.children(table.name)
            if one.cascades and guesses.may_cascade(table, table.positions(one.parent_columns))
        )
        # Elsewhere the counts differ for a row that two cascades reached.
        with suppress(*() if is_suspect else [_TooLarge]):
            for child in filter(None, map(self.catalogue.table, children)):
                self._compare(finder, child, with_descendants=True)

    def _compare(self, finder: ChangeFinder, table: Table, with_descendants: bool) -> None:
        """A row that was put back, or whose key another took, leaves no trace but in the tables that it cascades to."""
        tables = [table]
        for parent in tables:
            if parent.engine != "innodb":
                raise NotCaptured(f"{parent.label} is no InnoDB table")
            if not finder.compare(parent):
                raise _TooLarge(parent)
            finder.settle()
            added, _, removed = self.spool.tally(parent)
            with_descendants = with_descendants or bool(added and removed)
            for reference in self.catalogue.children(parent.name) if with_descendants else ():
                child = self.catalogue.table(reference.child)
                if reference.cascades and child and child not in tables:
                    tables.append(child)

    def _find_indirect(self, step: Step, code: list[MysqlReach], handled: Tally, known: list[Table]) -> None:
        """What stored code wrote, or a statement whose tables are not known. No code may write to `known` ones."""
        finder = step.finder
        names = sorted({self.catalogue.name(*name) for reach in code for name in reach.tables})
        tables = [table for name in names if (table := self.catalogue.table(name)) and table not in known]
        verbs = {verb for reach in code for verb in reach.verbs}
        finder.only_adds = finder.replaces = False

        def missing() -> Tally:
            counted = self.session.counts_cascades
            found = _total([Tally(), *(self.spool.tally(table, counted) for table in finder.tables.values())])
            return Tally(*(tried - done for tried, done in zip(handled, found, strict=True)))

        if any(missing()):
            self._guess_indirect(finder, tables, known, missing().added)
        too_large: list[_TooLarge] = []
        for table in tables:
            if not any(missing()):
                return
            try:
                self._compare(finder, table, "replace" in verbs or {"insert", "delete"} <= verbs)
            except _TooLarge as failure:
                too_large.append(failure)
        if too_large and any(missing()):
            table = too_large[0].table
            step.told[table.name] = _total([self.spool.tally(table), Tally(*(max(n, 0) for n in missing()))])
            raise too_large[0]

    def _guess_indirect(
        self, finder: ChangeFinder, tables: list[Table], known: list[Table], added: int
    ) -> None:
        """Triggers mostly add to a log, or keep a total in the parent of their row."""
        for table in tables:
            for position in table.having("auto_increment") if added > 0 else ():
                newest = f"TRUE ORDER BY {quote(table.columns[position].name)} DESC LIMIT {added}"
                finder.search(table, self.session, newest)
        for child in known:
            for reference in self.catalogue.parents(child.name):
                parent = next((table for table in tables if table.name == reference.parent), None)
                for batch in batches(self.spool.changes(child), child.batch_rows) if parent else ():
                    rows = (row for change in batch for row in change[:2])
                    if parent and (values := referring(rows, child.positions(reference.columns))):
                        condition = parent.matching(parent.positions(reference.parent_columns), values)
                        finder.search(parent, self.observer.committed(), condition)
        finder.settle()


class _TooLarge(NotCaptured):
    def __init__(self, table: Table) -> None:
        super().__init__(
            f"the rows that it wrote in {table.label} cannot be told from its text, "
            f"and a table of over {MOST_COMPARED:,} rows is not compared"
        )
        self.table = table


def _told(guesses: Guesses, written: Written, is_whole: bool) -> Tally:
    """The least that a statement did to its one table, by the server's count."""
    if len(guesses.events) > 1:
        return Tally() if is_whole else Tally(altered=(written.rows + 1) // 2)
    return Tally(
        *(written.rows if guesses.events == (event,) else 0 for event in ("INSERT", "UPDATE", "DELETE"))
    )
