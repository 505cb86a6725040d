"""A connection with its authorizer and the session's settings."""

from __future__ import annotations

import os
import sqlite3
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, nullcontext, suppress
from typing import Any
from urllib.parse import quote as quote_path

from executor.sql.sqlite.worker.authorizer import READ, Authorizer, Reach
from executor.sql.sqlite.worker.codec import as_text, batches, bindable, encode, is_raw_text
from executor.sql.sqlite.worker.tables import unnoticed
from executor.sql.sqlite.worker.tokens import first_tokens, name_of

_BATCH_ROWS = 500
_ENABLE_FOREIGN_KEYS = 1002
# Settings that SQLite does not report, with their defaults.
_WRITE_ONLY = {"case_sensitive_like": [(0,)]}


def switched_on(settings: dict[str, str], name: str) -> bool | None:
    """As SQLite reads the value. None if it was not set."""
    if name not in settings:
        return None
    value = name_of(settings[name]).lstrip("+")
    return value in ("on", "yes", "true") or (value.isdigit() and int(value) != 0)


class Connection(sqlite3.Connection):
    def __init__(self, path: str, mode: str, lock_seconds: float, must_stop: Callable[[], bool]) -> None:
        address = f"file:{quote_path(os.fsencode(path))}?mode={mode}"
        super().__init__(address, timeout=lock_seconds, isolation_level=None, uri=True)
        self.text_factory = as_text
        self.set_progress_handler(must_stop, 20_000)
        self.execute("PRAGMA foreign_keys = ON")
        # Some builds would write zeros over capture's log, which is in a file that has no name.
        self.execute("PRAGMA temp.secure_delete = OFF")
        # Apple's build has it on.
        self.execute("PRAGMA legacy_alter_table = OFF")
        self.authorizer = Authorizer(self)
        self.enforces_keys = True
        self._longest_wait = self.value("PRAGMA busy_timeout")
        # What each setting that is in force has replaced.
        self._defaults: dict[str, int] = {}

    def value(self, query: str) -> Any:
        return self.execute(query).fetchone()[0]

    def apply(self, settings: dict[str, str]) -> None:
        """Puts these settings in force, and every other back to its default."""
        for name in {*settings, *self._defaults} - {"foreign_keys"}:
            # An older SQLite lacks some. It turns defer_foreign_keys off by itself, so none is taken for granted.
            for (now,) in _WRITE_ONLY.get(name) or self.execute(f"PRAGMA {name}").fetchall():
                default = self._defaults.setdefault(name, now)
                # Turning that one off once more would forget the violations that are still to be checked.
                is_off = name == "defer_foreign_keys" and not (now or switched_on(settings, name))
                if not is_off:
                    self.execute(f"PRAGMA {name} = {settings.get(name, default)}").close()
            if name not in settings:
                self._defaults.pop(name, None)
        if "busy_timeout" in settings and self.value("PRAGMA busy_timeout") > self._longest_wait:
            self.execute(f"PRAGMA busy_timeout = {self._longest_wait}").close()
        if not self.in_transaction:
            self.enforce_keys(switched_on(settings, "foreign_keys") is not False)

    def enforce_keys(self, on: bool) -> bool:
        """Inside a transaction SQLite ignores the pragma, and heeds the C call. False if that is out of reach."""
        if on != self.enforces_keys:
            if not self.in_transaction:
                self.execute(f"PRAGMA foreign_keys = {int(on)}")
            elif sys.version_info >= (3, 12):
                self.setconfig(_ENABLE_FOREIGN_KEYS, on)
            else:
                self._configure(_ENABLE_FOREIGN_KEYS, on)
            self.enforces_keys = bool(self.value("PRAGMA foreign_keys"))
        return on == self.enforces_keys

    def _configure(self, option: int, on: bool) -> None:
        """`setconfig`, for CPython 3.8 to 3.11. In each of them the handle is the connection's first field."""
        if sys.implementation.name != "cpython":
            return
        # A build may lack ctypes, or hide SQLite's functions.
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            call = ctypes.CDLL(getattr(sys.modules["_sqlite3"], "__file__", None)).sqlite3_db_config
            call.argtypes = (ctypes.c_void_p, ctypes.c_int)
            handle = ctypes.c_void_p.from_address(id(self) + object.__basicsize__)
            call(handle, option, ctypes.c_int(on), None)

    def bind(self, text: str, values: Sequence[Any]) -> tuple[str, Sequence[Any]]:
        if any(map(is_raw_text, values)) and self.value("PRAGMA encoding") != "UTF-8":
            raise sqlite3.DataError("a parameter is not valid Unicode, which a UTF-16 database cannot hold")
        return bindable(text, values)

    def prepare(self, text: str, values: Sequence[Any], mode: str) -> Reach:
        """Runs nothing."""
        explained = text if first_tokens(text, 1) == ["explain"] else f"EXPLAIN {text}"
        # Explaining a write sets changes() to 0.
        keeping = unnoticed(self) if mode != READ and "changes" in text.lower() else nullcontext()
        with keeping, self.authorizer.checking(mode) as reach:
            self.execute(explained, values).close()
        return reach

    def results(
        self, text: str, values: Sequence[Any], mode: str, blind: bool = False
    ) -> Generator[bytes, None, None]:
        """Runs a statement of the user's. Each batch has the columns and some rows. The first may have no rows."""
        with self.authorizer.checking(mode, blind), closing(self.execute(text, values)) as cursor:
            if columns := [column[0] for column in cursor.description or ()]:
                found = batches(cursor, lambda rows: encode([columns, rows]), _BATCH_ROWS)
                yield next(found, None) or encode([columns, []])
                yield from found
            else:
                # Some pragmas work a step for each row, and name no column.
                for _ in cursor:
                    pass
