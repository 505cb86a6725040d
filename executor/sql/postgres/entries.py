"""A table's entry in a manifest: where its old and new rows lie, and what their undo must know."""

from collections.abc import Iterable, Sequence
from typing import Any

from executor.sql.ledger import Section
from executor.sql.postgres.relations import TableShape

_MOST_PLACES = 1000


def _blank() -> dict[str, Any]:
    return {
        # Sections. A row that is among both the old and the new was only a stage on the way.
        "old": [],
        "new": [],
        # Inserted, updated and deleted.
        "counts": [0, 0, 0],
        # An update may have changed a key.
        "rekeyed": False,
        # With no key, these spare the undo a scan for as long as the new rows stay where they are.
        "places": [],
        # The columns that the statements set by name, and the triggers that were there when they ran.
        "assigned": [],
        "triggers": [],
    }


def table_entry(
    shape: TableShape,
    old: Section,
    new: Section,
    counts: Sequence[int],
    places: Sequence[bytes],
    *,
    rekeyed: bool,
) -> dict[str, Any]:
    return _blank() | {
        "name": shape.name,
        "label": shape.label,
        "oid": shape.oid,
        "columns": [[column.name, column.type, column.number] for column in shape.columns],
        "old": [old],
        "new": [new],
        "counts": list(counts),
        "rekeyed": rekeyed,
        "places": [] if shape.key else [place.decode() for place in places],
    }


def merged(entries: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """One for each table."""
    tables: dict[int, dict[str, Any]] = {}
    for entry in entries:
        table = tables.setdefault(entry["oid"], entry | _blank())
        for side in ("old", "new"):
            table[side] += [(start, end) for start, end in entry[side] if start < end]
        for names in ("assigned", "triggers"):
            table[names] = sorted({*table[names], *entry[names]})
        table["counts"] = [sum(pair) for pair in zip(table["counts"], entry["counts"], strict=True)]
        table["places"] += entry["places"][: _MOST_PLACES - len(table["places"])]
        table["rekeyed"] |= entry["rekeyed"]
    return list(tables.values())


def entry_from_version_1(table: dict[str, Any]) -> dict[str, Any]:
    return _blank() | table | {"old": [table["old"]], "new": [table["new"]], "rekeyed": True}
