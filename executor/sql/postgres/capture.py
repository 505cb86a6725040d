"""The rows that a transaction removed and added, read from PostgreSQL's own row versions.

A cursor that was opened before the write still sees the table as it was, and a row's `xmax` and `xmin` say which
transaction ended and began it. So capture installs nothing, takes no lock of its own, needs no ownership, and
sees cascades and triggers like any other write. It needs REPEATABLE READ, where no other writer shows.
"""

from collections.abc import Iterator
from typing import NamedTuple

from psycopg.pq.abc import PGresult

from executor.sql.engine import COUNTS_DIFFER, NotCaptured
from executor.sql.ledger import EntryWriter, Section
from executor.sql.postgres.session import Command, PostgresSession, Streamed

_FIRST_FETCH = 1000
_FETCH_BYTES = 4 << 20
_LARGEST_FETCH = 20_000


class TransactionIds(NamedTuple):
    """A transaction's id, and the first id that its snapshot cannot see."""

    xid: int
    horizon: int

    @property
    def literal(self) -> str:
        return f"'{self.xid & 0xFFFFFFFF}'::xid"

    @property
    def wrapped(self) -> bool:
        """An ancient row may then carry a recent id, which only a count of the whole table would show."""
        return self.xid > 0xFFFFFFFF

    @property
    def added(self) -> str:
        """A visible row from beyond the horizon can only be from one of our own savepoints."""
        return (
            f"(t.xmin = {self.literal} OR age(t.xmin) BETWEEN -1000000 AND {min(0, self.xid - self.horizon)})"
        )


def _column(result: PGresult, column: int) -> list[bytes]:
    value = result.get_value
    return [value(row, column) or b"" for row in range(result.ntuples)]


def _places(places: list[bytes]) -> str:
    return '{"' + b'","'.join(places).decode() + '"}' if places else "{}"


class RowVersions:
    """One table's row versions. `hint` lists where the rows to be changed probably are."""

    def __init__(
        self,
        session: PostgresSession,
        recorder: EntryWriter,
        oid: int,
        name: str,
        ids: TransactionIds,
        hint: list[bytes] | None = None,
    ) -> None:
        self._session, self._recorder, self._name = session, recorder, name
        self._ids = ids
        self._hint = hint
        self._cursor = f"executor_{oid}_"
        self._searches: list[str] = []

    def watch(self) -> Iterator[Command]:
        """Cursors from the narrowest to one that misses nothing. Each costs nothing until it is fetched from."""
        self._searches = [f"t.xmax = {self._ids.literal}", "NOT t.xmax = '0'::xid"]
        if self._hint is not None:
            self._searches.insert(0, f"t.ctid = ANY('{_places(self._hint)}'::tid[])")
        for number, search in enumerate(self._searches):
            yield (
                f"DECLARE {self._cursor}{number} NO SCROLL CURSOR FOR "
                f"SELECT ROW(t.*), t.ctid FROM ONLY {self._name} t WHERE {search}"
            )

    def copy(self, condition: str = "true") -> tuple[Section, int]:
        """Record the rows that are visible now, and count them."""
        start, count = self._recorder.size, 0
        overflow: list[Exception] = []

        def receive(result: PGresult) -> bool:
            nonlocal count
            if result.ntuples and not overflow:
                count += result.ntuples
                try:
                    self._recorder.add(b"\0".join(_column(result, 0)))
                except Exception as error:  # raised once the server has finished, so the transaction survives
                    overflow.append(error)
            return True

        self._session.send(
            Streamed(f"SELECT ROW(t.*) FROM ONLY {self._name} t WHERE {condition}", (), receive)
        )
        if overflow:
            raise overflow[0]
        return (start, self._recorder.size), count

    def _still_there(self, fetched: PGresult, search: str) -> set[bytes]:
        """A row that was only locked bears our id too."""
        select = f"SELECT ctid FROM ONLY {self._name} t WHERE"
        ends = [(fetched.get_value(row, 1) or b"").decode() for row in (0, fetched.ntuples - 1)]
        first, last = (int(place[1:].partition(",")[0]) for place in ends)
        command: Command
        if search.startswith("t.xmax") and 0 <= last - first < fetched.ntuples:
            command = (f"{select} ctid >= $1::tid AND ctid <= $2::tid AND {search}", *ends)
        else:
            command = (f"{select} ctid = ANY($1::tid[])", _places(_column(fetched, 1)))
        return set(_column(self._session.send(command)[0], 0))

    def _fetch_gone(self, number: int, most: int) -> int:
        count, size = 0, _FIRST_FETCH
        while count < most:
            size = min(size, most - count) if number < len(self._searches) - 1 else size
            (result,) = self._session.send(f"FETCH {size} FROM {self._cursor}{number}")
            if not result.ntuples:
                break
            images = _column(result, 0)
            if there := self._still_there(result, self._searches[number]):
                places = _column(result, 1)
                images = [image for image, place in zip(images, places, strict=True) if place not in there]
            if images:
                chunk = b"\0".join(images)
                self._recorder.add(chunk)
                count += len(images)
                size = max(1, min(_LARGEST_FETCH, _FETCH_BYTES * len(images) // len(chunk)))
        return count

    def _gone(self, most: int) -> tuple[Section, int]:
        """No more than `most` rows can be gone, so a narrow search that finds as many has found all."""
        start, count = self._recorder.size, 0
        for number in range(len(self._searches)):
            self._recorder.rewind(start)
            if (count := self._fetch_gone(number, most)) == most:
                break
        return (start, self._recorder.size), count

    def _added(self, most: int, first_new_page: int | None) -> tuple[Section, int]:
        ids = self._ids
        ours = f"t.xmin = {ids.literal}"
        searches = []
        if self._hint:
            table = "'" + self._name.replace("'", "''") + "'"
            latest = f"SELECT currtid2({table}, place) FROM unnest('{_places(self._hint)}'::tid[]) place"
            searches.append(f"t.ctid = ANY(ARRAY({latest})) AND {ours}")
        if first_new_page:
            searches.append(f"t.ctid >= '({first_new_page},0)' AND {ours}")
        if ids.wrapped:
            searches.append(ours)
        start = self._recorder.size
        for search in searches:
            section, count = self.copy(search)
            if count == most:
                return section, count
            self._recorder.rewind(start)
        return self.copy(ids.added if ids.wrapped else f"{ids.added} LIMIT {most}")

    def changes(
        self, label: str, inserted: int, updated: int, deleted: int, first_new_page: int | None
    ) -> tuple[Section, Section]:
        """The old rows and the new. A row that was written twice counts twice for the server, and once here."""
        nothing = ((0, 0), 0)
        if (updated or deleted) and not self._searches:
            raise NotCaptured(f"rows of {label} were changed in a way that was not foreseen")
        old, gone = self._gone(updated + deleted) if updated or deleted else nothing
        new, added = self._added(inserted + updated, first_new_page) if inserted or updated else nothing
        if added - gone != inserted - deleted or added > inserted + updated or gone > updated + deleted:
            raise NotCaptured(COUNTS_DIFFER.format(label))
        return old, new
