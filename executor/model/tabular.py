"""Rows as a table, CSV or JSON. A cell is data in each: it drives no terminal and is no formula."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from datetime import date, time, timedelta
from decimal import Decimal

from executor.model.intervals import as_interval
from executor.model.json_values import MAX_SAFE_INTEGER, JsonString, JsonValue, is_portable, repeats_a_key
from executor.model.tagged import is_tagged
from executor.model.text import printable

_NUMBERS = (int, float, Decimal)
# With any apostrophes before it, so that the one that is added can be told from the text's own.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[-=+@\uff1d\uff0b\uff0d\uff20])")
# How PostgreSQL prints the earliest date and an amount that is owed. Neither can name a cell or a function.
_HARMLESS = re.compile(r"-infinity|-[$£¥€]?[0-9][0-9., \u00a0\u202f]*[$£¥€]?")
# A line of only `\.` ends the input of PostgreSQL's COPY.
_NOT_UNICODE = re.compile("[\udc80-\udcff]")
_NEEDS_QUOTES = re.compile(r'[",\r\n]|\A(?:\\\.)?\Z')
# One long cell must not pad every other row to its width.
_WIDEST_PADDING = 60


def _as_json_document(value: JsonValue) -> object:
    """A string in a JSON column is always JSON's text, which is also how the engine takes it back."""
    if isinstance(value, JsonString) or not is_portable(value) or is_tagged(value):
        return value.text
    return value.text if repeats_a_key(value.text) else value


def as_json_value(value: object, largest: float = MAX_SAFE_INTEGER) -> object:
    """What JSON's own forms would change becomes a string, as does an integer past `largest`."""
    if value is None:
        return value
    if type(value) is str:
        # SQLite may hold text that is not UTF-8, and JSON cannot.
        is_unicode = value.isascii() or not _NOT_UNICODE.search(value)
        return value if is_unicode else as_json_value(value.encode(errors="surrogateescape"))
    if isinstance(value, int):
        return value if -largest <= value <= largest else str(value)
    if isinstance(value, JsonValue):
        return _as_json_document(value)
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes | bytearray | memoryview):
        return "\\x" + value.hex()
    if isinstance(value, list | tuple):
        return [as_json_value(item, largest) for item in value]
    if isinstance(value, dict):
        return {key: as_json_value(item, largest) for key, item in value.items()}
    return str(as_interval(value) if isinstance(value, timedelta) else value)


def _text(value: object) -> str:
    # The commonest cells, for which json would build an encoder each time.
    if type(value) in (int, str, float):
        return str(value)
    if isinstance(value, JsonValue):
        return value.text
    plain = as_json_value(value, math.inf)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _csv_cell(value: object, verbatim: bool) -> str:
    if value is None:
        return ""
    if type(value) is int:
        return str(value)
    text = _text(value)
    if not verbatim and type(value) is str and _FORMULA.match(text) and not _HARMLESS.fullmatch(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def as_csv(rows: Iterable[Sequence[object]], verbatim: bool = False) -> str:
    """NULL is nothing, and the empty string is `""`.

    Unless `verbatim`, text that a spreadsheet would run gets a leading apostrophe.
    """
    return "".join([",".join([_csv_cell(value, verbatim) for value in row]) + "\r\n" for row in rows])


def _escaped(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _table_cell(value: object) -> str:
    """Text that would pass for another value is quoted, and only inside those quotes is a backslash an escape."""
    if value is None:
        return "NULL"
    text = _text(value)
    looks_quoted = text.startswith("'") and text.endswith("'")
    if text == "NULL" or looks_quoted or text.endswith(" ") or not text.isprintable():
        return "'" + _escaped(text.replace("\\", "\\\\")) + "'"
    return text


def as_table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    if not columns:
        return ""
    cells = [[_escaped(name) for name in columns], *([_table_cell(value) for value in row] for row in rows)]
    widths = [min(_WIDEST_PADDING, max(map(len, column))) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join(
            cell.rjust(width) if isinstance(value, _NUMBERS) else cell.ljust(width)
            for value, cell, width in zip(row, texts, widths, strict=True)
        ).rstrip()
        for row, texts in zip((columns, *rows), cells, strict=True)
    ]
    lines.insert(1, "  ".join("-" * width for width in widths))
    return "\n".join(lines) + "\n"
