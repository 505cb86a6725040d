"""Changed rows in the ledger: one part for each statement and table, in the order of the statements."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from executor.sql.engine import NotCaptured
from executor.sql.ledger import EntryWriter, LedgerEntry
from executor.sql.mysql.reach import TableName
from executor.sql.mysql.spool import Change, pack, unpack
from executor.sql.mysql.tables import Table

_CHUNK_BYTES = 1 << 18
MOST_ORPHANS = 10_000


class Part(NamedTuple):
    schema: str
    table: str
    start: int
    end: int
    # A later change to any column of its rows is a conflict.
    whole_rows: bool = False

    @property
    def name(self) -> TableName:
        return self.schema, self.table


def _check(table: Table, change: Change, packet_bytes: int) -> None:
    if change.before is None:
        return
    # A value is sent back as hexadecimal.
    if sum(2 * len(value or b"") + 64 for value in change.before) + 4096 > packet_bytes:
        raise NotCaptured(f"a row of {table.label} is too large to be sent back (max_allowed_packet)")
    for position, (column, value) in enumerate(zip(table.columns, change.before, strict=True)):
        if column.loses(value) and (change.after is None or change.after[position] != value):
            raise NotCaptured(
                f"{table.label}.{column.name} holds JSON that its text would not give back exactly"
            )


def keep(recorder: EntryWriter, table: Table, changes: Iterable[Change], packet_bytes: int) -> Part:
    if (table.kind, table.engine) != ("BASE TABLE", "innodb"):
        raise NotCaptured(f"{table.label} is no plain InnoDB table")
    start, chunk = recorder.size, bytearray()
    for change in changes:
        _check(table, change, packet_bytes)
        before, after, times, remaining = change.packed()
        chunk += pack([before, after, b"%d" % times, b"%d" % remaining])
        if len(chunk) >= _CHUNK_BYTES:
            recorder.add(bytes(chunk))
            chunk.clear()
    if chunk:
        recorder.add(bytes(chunk))
    return Part(*table.name, start, recorder.size)


def changes_in(source: EntryWriter | LedgerEntry, part: Part) -> Iterator[Change]:
    for chunk in source.chunks((part.start, part.end)):
        fields = unpack(chunk)
        for at in range(0, len(fields), 4):
            before, after, times, remaining = fields[at : at + 4]
            yield Change.unpacked(before, after, int(times or 0), int(remaining or 0))


def manifest_of(tables: Iterable[Table], parts: Sequence[Part], orphans: Iterable[str]) -> dict[str, Any]:
    """`orphans` had no parent to begin with, so the undo may leave them without one."""
    known = set()
    for digest in orphans:
        known.add(digest)
        if len(known) > MOST_ORPHANS:
            raise NotCaptured("too many of its rows break a foreign key")
    return {
        "shapes": [[*table.name, table.shape] for table in tables],
        "parts": list(parts),
        "orphans": sorted(known),
    }


def parts_of(manifest: dict[str, Any]) -> list[Part]:
    return [Part(*part) for part in manifest["parts"]]
