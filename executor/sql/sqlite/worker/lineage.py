"""Which table and columns at the start of a transaction each present one comes from, through renames and rebuilds."""

from __future__ import annotations

import sqlite3
from typing import Any, NamedTuple

from executor.sql.sqlite.worker.foreign_keys import Written
from executor.sql.sqlite.worker.log import Log
from executor.sql.sqlite.worker.tables import Layout, column_names, layout
from executor.sql.sqlite.worker.tokens import Copy

NO_ROWS = (0, 0, 0)


class Table(NamedTuple):
    """A table that the transaction has touched. Only one that was there at the start has its rows logged."""

    log: Log
    # Its name at the start, and its name now.
    origin: str | None
    name: str
    layout: Layout
    # For each column, the table at the start that its values come from, and their place there.
    sources: tuple[tuple[str, int] | None, ...]
    # The virtual table that it is a part of.
    part_of: str | None
    # The table at the start that it has taken the place of.
    replaces: str | None = None
    counts: tuple[int, ...] = NO_ROWS
    # The last entries of its log that were counted, and that were searched for orphans.
    counted_to: int = 0
    searched_to: int = 0
    attached: bool = False
    copied: bool = False
    # More than a name in it has changed.
    altered: bool = False
    # Its counts come from comparing all its rows. That is due now, or due by the end, or done.
    unknown: bool = False
    estimated: bool = False

    @property
    def stands_for(self) -> str | None:
        return self.replaces if self.origin is None else self.origin

    @property
    def is_compared(self) -> bool:
        return self.replaces is not None or (self.part_of is not None and self.origin is not None)

    def slots(self) -> list[int | None]:
        """For each column, its place in the table that this one stands for. No place comes twice."""
        slots: list[int | None] = []
        for source in self.sources:
            slots.append(
                source[1] if source and source[0] == self.stands_for and source[1] not in slots else None
            )
        return slots

    def written(self) -> Written:
        """Its writes since the last search for orphans."""
        slots = self.slots()
        logged = {
            column: slot for column, at in self.layout.places().items() if (slot := slots[at]) is not None
        }
        return Written(self.log, self.searched_to, self.layout.columns[: self.layout.keys], logged)

    def altered_to(self, name: str, now: Layout, only_names: bool) -> Table:
        sources, was = self.sources, self.layout
        if len(now.columns) != len(was.columns):
            # The key keeps its place, though a rowid may have had to take another of its names.
            origins = dict(zip(was.columns[was.keys :], sources[was.keys :]))
            sources = sources[: now.keys] + tuple(map(origins.get, now.columns[now.keys :]))
            sources += (None,) * (len(now.columns) - len(sources))
        return self._replace(name=name, layout=now, sources=sources, altered=self.altered or not only_names)

    def filled_by(
        self, connection: sqlite3.Connection, copy: Copy, source: str, theirs: Table | None
    ) -> Table:
        """Notes which column each of its own was filled from. `theirs` is the source, if it was touched."""
        start = theirs.layout if theirs else layout(connection, source)
        origins = {c: theirs.sources[at] if theirs else (source, at) for c, at in start.places().items()}
        values: list[str | None] = []
        for value in copy.values:
            values += column_names(connection, source) if value == "*" else [value]
        places, sources = self.layout.places(), list(self.sources)
        columns = copy.columns or [c for c in column_names(connection, self.name) if c in places]
        # Of two columns that are filled from one, its namesake stands for it.
        kept = {value for column, value in zip(columns, values) if column == value}
        for column, value in zip(columns, values):
            if column in places and value in origins and (column == value or value not in kept):
                sources[places[column]] = origins[value] or sources[places[column]]
        return self._replace(sources=tuple(sources))

    def in_place_of(self, origin: str, start: Layout, last: Table) -> Table:
        """`last` stood for `origin` until it was dropped. Columns of unknown source go by their names there."""
        sources = [source if source and source[0] == origin else None for source in self.sources]
        theirs = last.layout.places()
        for column, place in self.layout.places().items():
            if sources[place] is None and column in theirs and last.sources[theirs[column]] not in sources:
                sources[place] = last.sources[theirs[column]]
        if self.layout.hidden and start.hidden:
            sources[0] = (origin, 0)
        return self._replace(replaces=origin, sources=tuple(sources), unknown=True)


def add_counts(one: tuple[int, ...], other: Any) -> tuple[int, ...]:
    return tuple(map(sum, zip(one, other)))
