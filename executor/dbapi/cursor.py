"""A cursor: the whole of a statement's results, held in memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from executor.dbapi.errors import InterfaceError, ProgrammingError
from executor.dbapi.types import Column
from executor.model.rows import Row
from executor.sql.parameters import Parameters

# As sqlite3 calls it, with the cursor and the row.
RowFactory = Callable[..., Any]
# psycopg's and PyMySQL's own ways to ask for dicts need a cursor of theirs.
_ASK_FOR_DICTS = ("dict_row", "DictCursor", "SSDictCursor")
_ASK_FOR_TUPLES = ("tuple_row", "Cursor", "SSCursor")


class ResultSet(NamedTuple):
    description: tuple[Column, ...]
    rows: list[Row]


class Executed(NamedTuple):
    sets: Sequence[ResultSet] = ()
    row_count: int = -1
    last_row_id: int | None = None


class Runner(Protocol):
    """What a cursor needs of its connection."""

    closed: bool
    _FETCH_NEEDS_ROWS: ClassVar[bool]

    def commit(self) -> None: ...
    def rollback(self) -> None: ...
    def _execute(self, sql: str, parameters: Parameters | None) -> Executed: ...
    def _execute_many(self, sql: str, parameters: Iterable[Parameters]) -> Executed: ...
    def _execute_script(self, sql: str) -> None: ...
    def _cursor_for(self, factory: RowFactory, cursor: "Cursor") -> object: ...


class Cursor:
    """PEP 249's cursor. It is also an iterator and a context manager."""

    def __init__(self, connection: Runner, row_factory: RowFactory | None) -> None:
        self.connection = connection
        self.row_factory = row_factory
        self.arraysize = 1
        self.closed = False
        self.lastrowid: int | None = None
        self._show(Executed())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop the rows that are left."""
        self.closed = True
        self._rows: Iterator[Row] = iter(())
        self._later: deque[ResultSet] = deque()

    def _require_open(self) -> None:
        if self.closed:
            raise InterfaceError("the cursor is closed.")

    def _show(self, executed: Executed) -> Self:
        self.rowcount = executed.row_count
        self.description: tuple[Column, ...] | None = None
        self._rows, self._later = iter(()), deque(executed.sets)
        if executed.last_row_id is not None:
            self.lastrowid = executed.last_row_id
        self.nextset()
        return self

    def _start(self) -> None:
        self._require_open()
        self._show(Executed())

    def execute(self, sql: str, parameters: Parameters | None = None) -> Self:
        """Run a statement or a script. Raises `Held` or `Denied` if the gate stops it."""
        self._start()
        return self._show(self.connection._execute(sql, parameters))

    def executemany(self, sql: str, parameters: Iterable[Parameters]) -> Self:
        """Run it for each item, in batches. Under autocommit they are all one action."""
        self._start()
        return self._show(self.connection._execute_many(sql, parameters))

    def executescript(self, sql: str) -> Self:
        """As in sqlite3: commit, and then run the script as an action of its own."""
        self._start()
        self.connection._execute_script(sql)
        return self

    def nextset(self) -> bool | None:
        """Move to the rows of the script's next statement that returned any. None if there is none."""
        self._require_open()
        if not self._later:
            return None
        self.description, rows = self._later.popleft()
        self._rows = iter(rows)
        return True

    def _fetch(self, count: int | None) -> list[Any]:
        self._require_open()
        if self.description is None:
            if self.connection._FETCH_NEEDS_ROWS:
                raise ProgrammingError("the last statement gave no rows to fetch.")
            return []
        rows, factory = islice(self._rows, count), self.row_factory
        name = getattr(factory, "__name__", "")
        if factory is None or name in _ASK_FOR_TUPLES:
            return list(rows)
        if name in _ASK_FOR_DICTS:
            names = [column.name for column in self.description]
            return [dict(zip(names, row, strict=True)) for row in rows]
        cursor = self.connection._cursor_for(factory, self)
        return [factory(cursor, row) for row in rows]

    def fetchone(self) -> Any:
        """The next row, or None."""
        return next(iter(self._fetch(1)), None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        """The next `size` rows, by default `arraysize`."""
        return self._fetch(max(0, self.arraysize if size is None else size))

    def fetchall(self) -> list[Any]:
        """All the rows that are left. No limit of the policy's applies."""
        return self._fetch(None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        for row in self._fetch(1):
            return row
        raise StopIteration

    def setinputsizes(self, sizes: object) -> None:
        """Does nothing, as PEP 249 allows."""

    def setoutputsize(self, size: int, column: int | None = None) -> None:
        """Does nothing, as PEP 249 allows."""
