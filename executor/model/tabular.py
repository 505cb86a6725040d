"""Rows as a table, CSV or JSON. A cell is data in each: it drives no terminal and is no formula."""

import csv
import io
import json
import math
from collections.abc import Iterable, Sequence
from datetime import date, time
from decimal import Decimal

from executor.model.text import printable

_NUMBERS = (int, float, Decimal)
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
# One long cell must not pad every other row to its width.
_WIDEST_PADDING = 60


def as_json_value(value: object) -> object:
    """Exact numbers, NaN and the infinities become strings, since JSON's numbers would change them."""
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return "\\x" + value.hex()
    if isinstance(value, list | tuple):
        return [as_json_value(item) for item in value]
    if isinstance(value, dict):
        return {key: as_json_value(item) for key, item in value.items()}
    if isinstance(value, Decimal):
        return format(value, "f")
    return value.isoformat() if isinstance(value, date | time) else str(value)


def _text(value: object) -> str:
    # The commonest cell, for which json would build an encoder each time.
    if type(value) is int:
        return str(value)
    plain = as_json_value(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _csv_cell(value: object) -> str:
    if value is None:
        return ""
    text = _text(value)
    may_run = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r", "\n"))
    return "'" + text if may_run and not isinstance(value, _NUMBERS) else text


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run gets a leading apostrophe. Numbers stay as they are."""
    out = io.StringIO()
    csv.writer(out).writerows([_csv_cell(value) for value in row] for row in rows)
    return out.getvalue()


def _table_cell(value: object) -> str:
    return "NULL" if value is None else printable(_text(value)).replace("\n", "\\n").replace("\t", "\\t")


def as_table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    if not columns:
        return ""
    cells = [[_table_cell(value) for value in row] for row in (columns, *rows)]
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
