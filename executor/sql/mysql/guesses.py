"""Where a statement's own rows may be: guesses from the cheapest on, and how to tell that all are found."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from executor.sql.engine import Contended, StatementFailed
from executor.sql.mysql.finder import ChangeFinder, batches, referring
from executor.sql.mysql.session import MysqlSession, Written
from executor.sql.mysql.spool import REMOVED, Tally
from executor.sql.mysql.tables import INTEGERS, Column, Table, any_of
from executor.sql.mysql.values import literal, quote
from executor.sql.mysql.words import Span, Words
from executor.sql.mysql.writes import Insert, Modify, Source

MOST_ROWS = 1_000_000
_MOST_PREDICTED = 10_000
_ROWS_IN_A_CONDITION = 200
# Evaluating one of these again would change something, or take as long again.
_ACTIVE = frozenset({":=", "nextval", "next", "setval", "sleep", "benchmark", "lock", "share"})
# These may give another value the next time, or on another connection.
_VOLATILE = frozenset(
    """rand uuid uuid_short uuid_v4 uuid_v7 sys_guid random_bytes now sysdate curdate curtime current_date
    current_time current_timestamp localtime localtimestamp unix_timestamp utc_date utc_time utc_timestamp
    connection_id row_count found_rows rownum lastval previous default""".split()  # noqa: SIM905
)
_OF_THE_SESSION = frozenset({"@", "last_insert_id"})


class Guesses(Protocol):
    """`targets` are the tables that the statement itself writes, and `events` the triggers that it sets off."""

    targets: list[Table]
    events: tuple[str, ...]

    def before(self) -> None:
        """Take the candidates that only our own connection can see, while it still can."""

    def after(self, written: Written) -> Iterator[bool]:
        """Take more candidates at each step. True says that no row can be missing from them."""

    def may_cascade(self, table: Table, positions: Sequence[int]) -> bool:
        """Whether it can delete a target's rows, or change these columns."""

    def rows(self, tally: Tally) -> int | None:
        """The count that the server gives for these changes. None if they cannot be all."""


def _is_active(words: Words, span: Span) -> bool:
    sets_id = any(words[at] == "last_insert_id" and words[at + 2] != ")" for at in range(*span))
    return sets_id or not _ACTIVE.isdisjoint(words.within(span))


class _Guessing:
    def __init__(self, finder: ChangeFinder, may_repeat: bool) -> None:
        self._finder, self._may_repeat = finder, may_repeat
        self._has_failed = False

    @contextmanager
    def _guess(self) -> Iterator[None]:
        """A piece of a statement may mean nothing as a query."""
        try:
            yield
        except Contended:
            raise
        except StatementFailed:
            if not self._finder.session.in_transaction():
                raise
            self._has_failed = True

    def _look_for(
        self, table: Table, reader: MysqlSession, columns: Sequence[Column], values: Sequence[Sequence[str]]
    ) -> None:
        for batch in batches(values, _ROWS_IN_A_CONDITION):
            with self._guess():
                query = f"SELECT {table.read(table.key)} FROM {table.sql} WHERE {any_of(columns, batch)}"
                self._finder.add(table, reader.each(query))

    def _evaluate(self, query: str) -> list[list[str]]:
        """The rows of a query as literals, or none if there are many."""
        with self._guess():
            rows = self._finder.session.rows(f"SELECT * FROM ({query}) found LIMIT {_MOST_PREDICTED + 1}")
            return [list(map(literal, row)) for row in rows] if len(rows) <= _MOST_PREDICTED else []
        return []


class InsertGuesses(_Guessing):
    def __init__(self, finder: ChangeFinder, may_repeat: bool, insert: Insert, table: Table) -> None:
        super().__init__(finder, may_repeat)
        self._insert, self._table = insert, table
        self.targets = [table]
        self.events: tuple[str, ...] = ("INSERT",)
        self._overwrites = insert.replaces or bool(insert.updates)
        if self._overwrites:
            self.events += ("DELETE",) if insert.replaces else ("UPDATE",)
        finder.replaces, finder.only_adds = insert.replaces, not self._overwrites
        if set(table.positions(insert.updates)) & set(table.key):
            finder.moved[table.sql] = set(table.positions(insert.updates))
        names = insert.columns
        if names is None:
            names = [column.name for column in table.declared if "invisible" not in column.extra]
        # Where each of the table's columns is among the values.
        self._places = {p: place for place, name in enumerate(names) for p in table.positions([name])}
        self._width = len(names)
        self._spans = [row for row in insert.rows if len(row) == len(names)]
        self._selected: list[list[str]] = []
        self._uniques = [table.positions(index.columns) for index in table.indexes if index.unique]

    def _value(self, span: Span) -> str | None:
        words = self._insert.words
        is_constant = span[1] - span[0] == 1
        if not _VOLATILE.isdisjoint(words.within(span)) or _is_active(words, span):
            return None
        return f"({words.sql(*span).strip()})" if is_constant or self._may_repeat else None

    def _by(self, positions: Sequence[int], reader: MysqlSession) -> None:
        if not positions or not self._places.keys() >= set(positions):
            return
        places = [self._places[position] for position in positions]
        given = [[self._value(row[place]) for place in places] for row in self._spans]
        values = [[value or "" for value in row] for row in given if all(row)]
        values += [[row[place] for place in places] for row in self._selected]
        self._look_for(self._table, reader, [self._table.columns[p] for p in positions], values)

    def before(self) -> None:
        table, words, query = self._table, self._insert.words, self._insert.query
        is_numbered = not self._places.keys() >= set(table.having("auto_increment"))
        if (
            query
            and (self._overwrites or not is_numbered)
            and self._may_repeat
            and not _is_active(words, query)
        ):
            names = ", ".join(f"c{place}" for place in range(self._width))
            wanted = {*table.indexed, *table.filters()}
            places = {place for position, place in self._places.items() if position in wanted}
            values = ", ".join(f"{f'c{p}' if p in places else 'NULL'} AS v{p}" for p in range(self._width))
            self._selected = self._evaluate(
                f"WITH executor_rows ({names}) AS ({words.sql(*query)}) SELECT {values} FROM executor_rows"
            )
        if self._overwrites and self._finder.spool.has_written(table):
            for unique in self._uniques:
                self._by(unique, self._finder.session)

    def after(self, written: Written) -> Iterator[bool]:
        table, finder = self._table, self._finder
        for unique in self._uniques:
            self._by(unique, finder.session)
            if self._overwrites:
                self._by(unique, finder.observer.committed())
            else:
                yield False
        for position in table.having("auto_increment"):
            name, first = quote(table.columns[position].name), written.first_id or "last_insert_id()"
            finder.search(table, finder.session, f"{name} >= {first} ORDER BY {name} LIMIT {written.rows}")
        yield self._overwrites and self._names_every_key()
        words = self._insert.words
        constants = [
            position
            for position in table.filters()
            if position in self._places
            and all(self._value(row[self._places[position]]) for row in self._spans)
            and not any(
                words.sql(*row[self._places[position]]).strip().upper() == "NULL" for row in self._spans
            )
            and not any(row[self._places[position]] == "NULL" for row in self._selected)
        ]
        # A value may be rounded as it is stored, so fewer columns may find more.
        for positions in (constants, constants[:1]):
            self._by(positions, finder.session)
            yield False
        if self._overwrites:
            self._rivals()
            yield False

    def _rivals(self) -> None:
        """The rows that were in the way of those that came, by a value that the text does not show."""
        table, finder = self._table, self._finder
        for batch in batches(finder.spool.changes(table), table.batch_rows):
            for unique in filter(None, self._uniques):
                if values := referring((change.after for change in batch), unique):
                    finder.search(table, finder.observer.committed(), table.matching(unique, values))

    def _is_stored_as_given(self, column: Column, span: Span) -> bool:
        words = self._insert.words
        if span[1] - span[0] != 1:
            return False
        text = words.sql(*span).strip()
        value = words.values.get(span[0], int(text) if text.isascii() and text.isdigit() else None)
        if column.type in INTEGERS:
            return type(value) is int and not (value == 0 and "auto_increment" in column.extra)
        if span[0] not in words.values and text.startswith("'"):
            value = text[1:-1]
        return (
            column.type in ("char", "varchar")
            and isinstance(value, str)
            and len(value) <= (column.length or 0)
        )

    def _names_every_key(self) -> bool:
        """The count cannot vouch for a row that was replaced by its like, or was written twice."""
        table = self._table
        if self._has_failed or not self._spans or not table.key_index:
            return False
        if any(trigger.timing == "BEFORE" for trigger in table.triggers):
            return False
        if self._insert.updates and set(table.positions(self._insert.updates)) & set(table.indexed):
            return False
        indexes = [index for index in table.indexes if index.unique]
        positions = {position for unique in self._uniques for position in unique}
        if len(indexes) > 1:
            positions -= set(table.having("auto_increment")) - self._places.keys()
        return all(index.plain for index in indexes) and all(
            position in self._places
            and position in table.writable
            and all(
                self._is_stored_as_given(table.columns[position], row[self._places[position]])
                for row in self._spans
            )
            for position in positions
        )

    def may_cascade(self, table: Table, positions: Sequence[int]) -> bool:
        changing = {*table.positions(self._insert.updates), *table.self_changing}
        return self._insert.replaces or bool(table.triggers) or not changing.isdisjoint(positions)

    def rows(self, tally: Tally) -> int | None:
        if self._overwrites and self._insert.returns:
            # In place of its count, the server sent the rows.
            return None
        return tally.added + 2 * tally.altered + tally.removed


class ModifyGuesses(_Guessing):
    def __init__(
        self, finder: ChangeFinder, may_repeat: bool, modify: Modify, tables: dict[Source, Table]
    ) -> None:
        words = modify.words
        self._spans = (modify.prefix, modify.tables, modify.clauses)
        super().__init__(finder, may_repeat and not any(_is_active(words, span) for span in self._spans))
        self._modify, self._tables = modify, tables
        self.targets = list(dict.fromkeys(tables.values()))
        self.events: tuple[str, ...] = ("UPDATE",) if modify.assignments else ("DELETE",)
        self._predicted: dict[Source, list[list[str]]] = {}
        for source, table in tables.items():
            assigned = set(self._assigned(source))
            if modify.assignments and (assigned | set(table.having("on update"))) & set(table.key):
                finder.moved.setdefault(table.sql, set()).update(assigned)

    def _assigned(self, source: Source) -> dict[int, Span]:
        own = (one for one in self._modify.assignments if one.owner is None or source.is_called(one.owner))
        return {p: one.value for one in own for p in self._tables[source].positions([one.column])}

    def _pick(self, reader: MysqlSession) -> None:
        for source, table in self._tables.items():
            with self._guess():
                query = self._modify.select(table.read(table.key, source.owner), MOST_ROWS + 1)
                self._finder.add(table, reader.each(query))

    def before(self) -> None:
        if not self._may_repeat:
            return
        words = self._modify.words
        self._pick(self._finder.session)
        for source, table in self._tables.items():
            assigned = {p: span for p, span in self._assigned(source).items() if p in table.key}
            if (
                table.key_index
                and assigned
                and not any(_is_active(words, span) for span in assigned.values())
            ):
                values = (
                    words.sql(*assigned[p]) if p in assigned else source.owner + quote(table.columns[p].name)
                    for p in table.key
                )
                what = ", ".join(f"({value}) AS executor_{n}" for n, value in enumerate(values))
                self._predicted[source] = self._evaluate(self._modify.select(what, _MOST_PREDICTED + 1))

    def after(self, written: Written) -> Iterator[bool]:
        finder = self._finder
        for source, keys in self._predicted.items():
            table = self._tables[source]
            self._look_for(table, finder.session, [table.columns[p] for p in table.key], keys)
        yield False
        self._successors()
        yield False
        if self._may_repeat:
            # The statement picked from newer rows than our snapshot has.
            self._pick(finder.observer.committed())
            yield self._picks_alike()
            self._successors()
            yield False

    def _successors(self) -> None:
        """A row whose key changed is looked for by the columns that did not."""
        finder = self._finder
        for table in self.targets:
            tally = finder.spool.tally(table)
            if table.sql in finder.moved and tally.removed > tally.added:
                unstable = finder.moved[table.sql] | table.self_changing
                for batch in batches(finder.spool.changes(table, REMOVED), table.batch_rows):
                    gone = [change.before for change in batch if change.before]
                    if table.filters(unstable):
                        finder.search(table, finder.session, table.resembling(gone, unstable))

    def _picks_alike(self) -> bool:
        """The count cannot vouch for a row that a cascade may have deleted before the statement came to it."""
        words = {word for span in self._spans for word in self._modify.words.within(span)}
        if self._has_failed or self._modify.assignments or words & (_VOLATILE | _OF_THE_SESSION | {"limit"}):
            return False
        is_alone = len(self._modify.sources) == 1 and not words & {"select", "table"}
        return is_alone or not self._finder.spool.has_written()

    def may_cascade(self, table: Table, positions: Sequence[int]) -> bool:
        changing = {*table.positions(one.column for one in self._modify.assignments), *table.self_changing}
        return not self._modify.assignments or bool(table.triggers) or not changing.isdisjoint(positions)

    def rows(self, tally: Tally) -> int | None:
        if not self._modify.assignments:
            return tally.removed
        return tally.altered + tally.added if tally.added == tally.removed else None


def guesses_for(write: Insert | Modify | None, finder: ChangeFinder, may_repeat: bool) -> Guesses | None:
    """None unless all that it writes are tables that it names. `may_repeat` says that its functions are harmless."""
    catalogue = finder.catalogue

    def table_of(source: Source) -> Table | None:
        return catalogue.table(catalogue.name(source.schema, source.table))

    if write is None:
        return None
    if isinstance(write, Insert):
        table = table_of(write.target)
        return InsertGuesses(finder, may_repeat, write, table) if table else None
    written: list[Source] = []
    if len(write.sources) == 1 and not write.targets and not any(one.owner for one in write.assignments):
        written = write.sources
    named = [(name, "") for name in write.targets] + [(one.owner, one.column) for one in write.assignments]
    for owner, column in () if written else named:
        if owner:
            found = [source for source in write.sources if source.is_called(owner)]
        else:
            found = [source for source in write.sources if (t := table_of(source)) and t.positions([column])]
        if not found:
            return None
        written = written + found
    tables = {source: table for source in written if (table := table_of(source))}
    return (
        ModifyGuesses(finder, may_repeat, write, tables) if tables and tables.keys() == set(written) else None
    )
