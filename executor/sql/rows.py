"""Where a statement's rows go: the first into the result, and all of them to a listener."""

import hashlib
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from executor.model.errors import JournalError
from executor.model.rows import Row, RowListener
from executor.util.paths import state_home

_SPOOLED_IN_MEMORY = 4 << 20


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JournalError(
            f"cannot keep the rows for on_rows in {state_home()}: {error.strerror}."
        ) from error


class Rows:
    """Keeps the first rows of the last result, and passes all of them to a listener.

    With `holds_back` the listener gets them only from `deliver`, since a write may yet be rolled back and run again.
    With `digests`, `digest` tells whether a second run has shown the caller the same.
    """

    def __init__(
        self, limit: int, listener: RowListener | None = None, holds_back: bool = False, digests: bool = False
    ) -> None:
        self._limit = limit
        self._listener = listener
        self._spool: IO[bytes] | None = None
        if listener and holds_back:
            self._spool = tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY, dir=state_home())  # noqa: SIM115
        self._hash = hashlib.sha256() if digests else None
        self.columns: tuple[str, ...] = ()
        self.kept: list[Row] = []
        self.more = False
        # The engine's own code for each column's type, where it has one.
        self.types: tuple[int, ...] = ()
        self.row_count: int | None = None
        self.last_row_id: int | None = None

    def count_write(self, matched: int, last_row_id: int | None = None) -> None:
        """The rows that a statement itself matched, without cascades and triggers, and the key that it generated."""
        self.row_count, self.last_row_id = (self.row_count or 0) + matched, last_row_id

    def start(self, columns: tuple[str, ...], types: tuple[int, ...] = ()) -> None:
        self.columns, self.types, self.kept, self.more = columns, types, [], False
        if columns:
            self._pass_on([])

    def _pass_on(self, rows: Sequence[Row]) -> None:
        if self._spool:
            with _reporting():
                pickle.dump((self.columns, rows), self._spool)
        elif self._listener:
            self._listener(self.columns, rows)

    def add(self, rows: Sequence[Row]) -> bool:
        """False once no more rows are wanted."""
        room = self._limit - len(self.kept)
        self.kept += rows[:room]
        self.more = self.more or len(rows) > room
        if self._hash:
            self._hash.update("".join(map(repr, rows if self._listener else rows[:room])).encode())
        if rows:
            self._pass_on(rows)
        return self._listener is not None or not self.more

    @property
    def digest(self) -> bytes:
        """A caller also acts on how many rows matched, and on the key that was generated."""
        return self._hash.digest() + repr((self.row_count, self.last_row_id)).encode() if self._hash else b""

    def mark(self) -> Any:
        """For an engine that may take back some writes and run them again."""
        position = self._spool.tell() if self._spool else 0
        return (
            position,
            self._hash and self._hash.copy(),
            self.columns,
            self.kept.copy(),
            self.more,
            self.row_count,
        )

    def rewind(self, mark: Any) -> None:
        position, hash, self.columns, kept, self.more, self.row_count = mark
        self._hash, self.kept = hash and hash.copy(), kept.copy()
        if self._spool:
            self._spool.seek(position)
            self._spool.truncate()

    def deliver(self, listener: RowListener) -> None:
        """Pass on what was held back."""
        if self._spool:
            end = self._spool.tell()
            with _reporting():
                self._spool.seek(0)
            while self._spool.tell() < end:
                # Nobody else can have written this file, which has no name.
                listener(*pickle.load(self._spool))

    def close(self) -> None:
        if self._spool:
            self._spool.close()
