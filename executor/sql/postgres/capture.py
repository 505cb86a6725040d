"""The rows that some statements removed and added, read from PostgreSQL's own row versions.

A cursor that was opened before the write still sees the table as it was, and a row's `xmax` and `xmin` say which
transaction ended and began it. So capture installs nothing, needs no ownership, and sees cascades and triggers like
any other write. Others commit meanwhile, so each row must be proven ours. The server's counts say when all are found.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from psycopg.pq.abc import PGresult

from executor.sql.ledger import EntryWriter, Section
from executor.sql.postgres.images import fields
from executor.sql.postgres.relations import TableShape
from executor.sql.postgres.session import PostgresSession, Prepared, Streamed, array

_FIRST_FETCH = 1000
_FETCH_BYTES = 4 << 20
_LARGEST_FETCH = 20_000
_FEW_ROWS = 1000
# The whole number of a row's 32-bit id, given a whole one that is near it.
_WHOLE = "({near} + (({id}::text::bigint - {near} + 2147483648) & 4294967295) - 2147483648)"
_UNSEEN = "(SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint)"
# The server refuses to tell of an id that it has not given out, so those beyond the snapshot are not asked about.
_STATUS = f"""CASE WHEN {{id}} < {_UNSEEN} THEN pg_xact_status({{id}}::text::xid8)
  WHEN {{id}} < {_UNSEEN} + 1000000 THEN 'in progress' END"""
# An xmax is a transaction or a multixact, and SQL cannot see which. So it is read both ways.
_UNCOMMITTED = Prepared(f"""
SELECT mark FROM (SELECT DISTINCT pg_catalog.unnest($1::text[]) AS mark) marks, LATERAL (
    SELECT mark::xid UNION ALL
    SELECT xid FROM pg_get_multixact_members(CASE WHEN mxid_age(mark::xid) BETWEEN 1
      AND (SELECT mxid_age(relminmxid) FROM pg_catalog.pg_class WHERE oid = $2::oid) THEN mark::xid END)
    WHERE mode IN ('nokeyupd', 'upd')) ender(xid),
  LATERAL (SELECT {_WHOLE.format(id="ender.xid", near="$3::bigint")}) whole(id),
  LATERAL (SELECT CASE WHEN id >= $4::bigint THEN {_STATUS.format(id="id")} END) told(status)
GROUP BY mark HAVING bool_or(status = 'in progress' AND id >= $3::bigint) AND NOT bool_or(status = 'committed')
""")


class TransactionIds(NamedTuple):
    """The statements wrote under `first` and later ids. Every id below `horizon` had ended before they began."""

    first: int
    horizon: int

    def ours(self, column: str) -> str:
        """For the xmin of a visible row: no other transaction's row shows before its commit."""
        whole = _WHOLE.format(id=column, near=self.first)
        is_recent = f"age({column}) <= age('{self.first & 0xFFFFFFFF}'::xid)"
        return f"CASE WHEN {is_recent} THEN {_STATUS.format(id=whole)} = 'in progress' END"


class Found(NamedTuple):
    section: Section = (0, 0)
    rows: int = 0


def _column(result: PGresult, column: int) -> list[bytes]:
    value = result.get_value
    return [value(row, column) or b"" for row in range(result.ntuples)]


def _array(items: list[bytes]) -> str:
    return '{"' + b'","'.join(items).decode() + '"}' if items else "{}"


def copy_rows(
    session: PostgresSession,
    recorder: EntryWriter,
    name: str,
    condition: str = "true",
    see_places: Callable[[list[bytes]], None] | None = None,
) -> Found:
    """Record the rows that are visible now, and count them. The table is `t` in the condition."""
    start, count = recorder.size, 0
    overflow: list[Exception] = []

    def receive(result: PGresult) -> bool:
        nonlocal count
        if result.ntuples and not overflow:
            count += result.ntuples
            if see_places and count <= _FEW_ROWS:
                see_places(_column(result, 1))
            try:
                recorder.add(b"\0".join(_column(result, 0)))
            except Exception as error:  # raised once the server has finished, so the transaction survives
                overflow.append(error)
        return True

    session.send(Streamed(f"SELECT ROW(t.*), t.ctid FROM ONLY {name} t WHERE {condition}", (), receive))
    if overflow:
        raise overflow[0]
    return Found((start, recorder.size), count)


def open_cursors(oid: int, name: str, hint: list[bytes]) -> Iterator[tuple[str, str]]:
    """Names and declarations, from the narrowest to one that misses nothing. None costs until it is fetched from."""
    searches = [f"t.ctid = ANY('{_array(hint)}'::tid[])"] if hint else []
    searches += ["age(t.xmax) <= (SELECT age(pg_current_xact_id()::xid))", "NOT t.xmax = '0'::xid"]
    for number, search in enumerate(searches):
        cursor = f"executor_{oid}_{number}"
        rows = f"SELECT ROW(t.*), t.ctid, t.xmax FROM ONLY {name} t WHERE {search}"
        yield cursor, f"DECLARE {cursor} NO SCROLL CURSOR FOR {rows}"


class RowVersions:
    """One table's row versions, once the statements have run."""

    def __init__(
        self, session: PostgresSession, recorder: EntryWriter, shape: TableShape, ids: TransactionIds
    ) -> None:
        self._session, self._recorder, self._shape, self._ids = session, recorder, shape, ids
        # Where some of the new rows are, and whether they were found with no scan.
        self.places: list[bytes] = []
        self.found_by_hint = False
        # An update changed a key, so equal keys need not mean the same row.
        self.rekeyed = False
        # Rows that somebody else changed first, and whose later version we may have ended.
        self.overtaken: set[bytes] = set()

    def added(self, most: int, hint: list[bytes], first_new_page: int) -> Found:
        """No more than `most` rows can be new, so a narrow search that finds as many has found all."""
        ours, name = self._ids.ours("t.xmin"), self._shape.name
        searches = []
        if hint:
            table = "'" + name.replace("'", "''") + "'"
            latest = f"SELECT currtid2({table}, place) FROM pg_catalog.unnest('{_array(hint)}'::tid[]) place"
            searches.append(f"t.ctid = ANY(ARRAY({latest})) AND {ours}")
        if first_new_page > 0:
            searches.append(f"t.ctid >= '({first_new_page},0)' AND {ours}")
        if self._ids.first > 0xFFFFFFFF:
            # Ids have wrapped, so an ancient row may carry a recent one. Only a count of all would show it.
            searches += [f"t.xmin = '{self._ids.first & 0xFFFFFFFF}'::xid", ours]
        else:
            searches.append(f"{ours} LIMIT {most}")
        start = self._recorder.size
        for search in searches:
            self._recorder.rewind(start)
            self.places = []
            found = copy_rows(self._session, self._recorder, name, search, self.places.extend)
            if found.rows == most:
                self.found_by_hint = bool(hint) and search is searches[0]
                break
        return found

    def gone(self, most: int, cursors: list[str]) -> Found:
        start, count = self._recorder.size, 0
        for cursor in cursors:
            self._recorder.rewind(start)
            if (count := self._fetch_gone(cursor)) == most:
                break
        return Found((start, self._recorder.size), count)

    def _fetch_gone(self, cursor: str) -> int:
        count, size, more = 0, _FIRST_FETCH, True
        while more:
            (result,) = self._session.send(f"FETCH {size} FROM {cursor}")
            more = result.ntuples == size
            if images := self._ended_by_us(result):
                chunk = b"\0".join(images)
                self._recorder.add(chunk)
                count += len(images)
                size = max(1, min(_LARGEST_FETCH, _FETCH_BYTES * len(images) // len(chunk)))
        return count

    def _ended_by_us(self, fetched: PGresult) -> list[bytes]:
        """A row that we cannot see, though what ended it has not committed, was ended by us.

        An xmax may also be a mere lock's. That keeps others from deleting the row, and if they have updated it,
        its latest version is theirs.
        """
        if not fetched.ntuples:
            return []
        shape, ids = self._shape, self._ids
        images, places, marks = (_column(fetched, column) for column in range(3))
        key = [column.name for column in shape.columns if column.name in shape.key]
        replaced = f"""
            SELECT place, CASE WHEN latest <> place THEN t.key END
            FROM (SELECT place, currtid2($1, place) AS latest FROM pg_catalog.unnest($2::tid[]) place OFFSET 0) p
              LEFT JOIN LATERAL (SELECT t.xmin, ROW({", ".join(f"t.{name}" for name in key)}) AS key
                                 FROM ONLY {shape.name} t WHERE t.ctid = p.latest OFFSET 0) t ON true
            WHERE CASE WHEN latest = place THEN t.xmin IS NULL ELSE {ids.ours("t.xmin")} END"""
        ended, uncommitted = self._session.send(
            (replaced, shape.name, _array(places)),
            (_UNCOMMITTED, array({mark.decode() for mark in marks}), str(shape.oid), *map(str, ids)),
        )
        new_keys = dict(zip(_column(ended, 0), _column(ended, 1), strict=True))
        our_marks = set(_column(uncommitted, 0))
        at = [number for number, column in enumerate(shape.columns) if column.name in key]
        ours = []
        for image, place, mark in zip(images, places, marks, strict=True):
            if place in new_keys and mark not in our_marks and len(self.overtaken) < _FEW_ROWS:
                self.overtaken.add(place)
            elif place in new_keys and mark in our_marks:
                ours.append(image)
                if at and new_keys[place] and not self.rekeyed:
                    old = list(islice(fields(image.decode()), at[-1] + 1))
                    self.rekeyed = f"({','.join(old[each] for each in at)})" != new_keys[place].decode()
        return ours
