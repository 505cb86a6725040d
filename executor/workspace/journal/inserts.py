"""Rows on their way into the database, written many to a statement.

SQLite runs a statement without Python's lock, so a thread writes one batch while the caller reads and hashes
the next.
"""

import sqlite3
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial

_BATCH_ROWS = 128
_BATCH_BYTES = 2 * 1024 * 1024

# The start of a statement -> its rows' keys and values, in turn.
_Batch = dict[str, list[bytes]]


def in_background(work: Callable[[], object]) -> threading.Thread | None:
    """Runs `work` at once where no thread can start, as in an exit handler."""
    thread = threading.Thread(target=work)
    try:
        thread.start()
    except RuntimeError:
        work()
        return None
    return thread


class BatchedInserts:
    """Nothing else may use the connection between `add` and the next `drain` or `discard`."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        self._batch: _Batch = defaultdict(list)
        self._bytes = 0
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def add(self, statement: str, key: bytes, value: bytes) -> None:
        values = self._batch[statement]
        values += key, value
        self._bytes += len(value)
        if len(values) >= 2 * _BATCH_ROWS or self._bytes >= _BATCH_BYTES:
            self._wait()
            self._thread = in_background(partial(self._write_or_keep_error, self._take()))

    def drain(self) -> None:
        self._wait()
        if self._batch:
            self._write(self._take())

    def discard(self) -> None:
        if self._thread:
            self._thread.join()
        self._thread = self._error = None
        self._take()

    def _wait(self) -> None:
        if self._thread:
            self._thread.join()
            self._thread = None
        if self._error:
            raise self._error

    def _take(self) -> _Batch:
        batch, self._batch = self._batch, defaultdict(list)
        self._bytes = 0
        return batch

    def _write(self, batch: _Batch) -> None:
        for statement, values in batch.items():
            while values:
                # Powers of two, since each distinct statement stays cached along with its last values.
                rows = 1 << (len(values) // 2).bit_length() - 1
                self.connection.execute(
                    f"{statement} VALUES {','.join(['(?,?)'] * rows)}", values[: 2 * rows]
                )
                del values[: 2 * rows]

    def _write_or_keep_error(self, batch: _Batch) -> None:
        try:
            self._write(batch)
        except BaseException as error:
            self._error = error
