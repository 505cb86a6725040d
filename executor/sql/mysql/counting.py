"""Counting what cascades and triggers wrote, which the server reports nowhere: the tables are compared."""

from collections import Counter

from executor.sql.mysql.reach import TableName
from executor.sql.mysql.session import MysqlSession, quote

# Past this, only a table's size is compared, and updates by cascades and triggers go uncounted.
_MOST_COMPARED = 250_000


def size(session: MysqlSession, table: TableName, at_most: int = 2**63) -> int:
    source = ".".join(map(quote, table))
    return int(session.rows(f"SELECT count(*) FROM (SELECT 1 FROM {source} LIMIT {at_most}) t")[0][0])


def _digest(columns: list[str]) -> str:
    parts = ", ".join(f"ifnull(md5({quote(name)}), '-')" for name in columns) or "''"
    return f"cast(conv(left(md5(concat({parts})), 15), 16, 10) AS unsigned)"


class RowDigests:
    """A digest of each row of a table, as the transaction sees it."""

    def __init__(self, session: MysqlSession, table: TableName) -> None:
        self._session, self._table = session, table
        self._size = size(session, table)
        self.exact = self._size <= _MOST_COMPARED
        columns = session.rows(
            "SELECT column_name, column_key = 'PRI' FROM information_schema.columns "
            "WHERE table_schema = %s AND table_name = %s ORDER BY ordinal_position",
            *table,
        )
        key = [name for name, in_key in columns if in_key]
        digests = f"{_digest(key)}, {_digest([name for name, _ in columns])}"
        self._query = f"SELECT {digests} FROM {'.'.join(map(quote, table))}"
        self._rows = Counter(session.each(self._query) if self.exact else ())

    def changes(self) -> tuple[int, int, int]:
        """Rows inserted, updated and deleted. With no key, a row gone and a row added make an update."""
        grown = size(self._session, self._table) - self._size
        if not self.exact or grown > _MOST_COMPARED:
            self.exact = False
            return max(grown, 0), 0, max(-grown, 0)
        self._rows.subtract(self._session.each(self._query))
        gone, added = Counter[int](), Counter[int]()
        for (key, _), surplus in self._rows.items():
            if surplus:
                (gone if surplus > 0 else added)[key] += abs(surplus)
        updated = (gone & added).total()
        return added.total() - updated, updated, gone.total() - updated
