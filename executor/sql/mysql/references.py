"""Foreign keys, checked by hand. Undo turns the server's checks off, since they would set off cascades."""

from collections.abc import Iterator, Sequence
from hashlib import sha256

from executor.sql.mysql.catalogue import Catalogue
from executor.sql.mysql.finder import locking, referring
from executor.sql.mysql.reach import TableName
from executor.sql.mysql.session import MysqlSession
from executor.sql.mysql.spool import Change, Spool, pack
from executor.sql.mysql.tables import Column, Image, Reference, Table, any_of, pick, sql_name
from executor.sql.mysql.values import quote

_BATCH = 500


def _renamed(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    return [column._replace(name=name) for column, name in zip(columns, names, strict=True)]


def _having(columns: Sequence[Column], values: set[Image]) -> str:
    return any_of(
        columns, ([c.literal(part) for c, part in zip(columns, value, strict=True)] for value in values)
    )


def orphans_among(
    reader: MysqlSession, reference: Reference, columns: Sequence[Column], condition: str, lock: str = ""
) -> Iterator[str]:
    """A digest of each value by which the children that meet a condition refer to no parent."""
    pairs = zip(reference.parent_columns, reference.columns, strict=True)
    joined = " AND ".join(f"p.{quote(theirs)} = c.{quote(own)}" for theirs, own in pairs)
    filled = " AND ".join(f"{quote(name)} IS NOT NULL" for name in reference.columns)
    values = ", ".join(column.read() for column in _renamed(columns, reference.columns))
    for value in reader.select_exactly(
        f"DISTINCT {values} FROM {sql_name(reference.child)} c WHERE {condition} AND {filled} "
        f"AND NOT EXISTS (SELECT 1 FROM {sql_name(reference.parent)} p WHERE {joined}) {lock}"
    ):
        yield sha256(pack([reference.name.encode(), *value])).hexdigest()[:24]


class ReferenceCheck:
    """Collects the values that an undo could leave without a parent."""

    def __init__(self, catalogue: Catalogue, spool: Spool) -> None:
        self._catalogue, self._spool = catalogue, spool
        # Both ends of a foreign key have the same types, so either's columns can write its values.
        self._noted: dict[tuple[Reference, bool], list[Column]] = {}
        # Parents that come back together with their children.
        self.unchecked: set[TableName] = set()

    def __bool__(self) -> bool:
        return bool(self._noted)

    def note(self, table: Table, changes: Sequence[Change]) -> None:
        """Each of these is taken from `after` back to `before`."""

        def differing(positions: Sequence[int]) -> list[Change]:
            return [
                change
                for change in changes
                if not (change.before and change.after)
                or pick(change.before, positions) != pick(change.after, positions)
            ]

        touched = differing(table.indexed) if table.indexed else []
        if any(change.before for change in touched):
            for reference in self._catalogue.parents(table.name):
                positions = table.positions(reference.columns)
                self._add(
                    reference, True, table, positions, [change.before for change in differing(positions)]
                )
        if any(change.after for change in touched):
            for reference in self._catalogue.children(table.name):
                positions = table.positions(reference.parent_columns)
                self._add(
                    reference, False, table, positions, [change.after for change in differing(positions)]
                )

    def _add(
        self,
        reference: Reference,
        is_child: bool,
        table: Table,
        positions: Sequence[int],
        rows: list[Image | None],
    ) -> None:
        if reference.parent not in self.unchecked and (values := referring(rows, positions)):
            self._noted[reference, is_child] = [table.columns[position] for position in positions]
            self._spool.set_aside(f"{reference.id} {is_child}", values)

    def orphans(
        self, reader: MysqlSession, parent_lock: str = "", lock: str = ""
    ) -> Iterator[tuple[Reference, str]]:
        """As `reader` sees them. `parent_lock` keeps in place each parent that a restored row needs."""
        for (reference, is_child), columns in self._noted.items():
            for batch in self._spool.take_back(f"{reference.id} {is_child}", _BATCH):
                values = set(batch)
                if is_child:
                    values -= self._parents(reader, reference, columns, values, parent_lock)
                if values:
                    condition = _having(_renamed(columns, reference.columns), values)
                    for digest in orphans_among(reader, reference, columns, condition, lock):
                        yield reference, digest

    def _parents(
        self, reader: MysqlSession, reference: Reference, columns: list[Column], values: set[Image], lock: str
    ) -> set[Image]:
        if lock and (parent := self._catalogue.table(reference.parent)):
            positions = parent.positions(reference.parent_columns)
            return set(locking(reader, parent, positions, positions, values, lock))
        theirs = _renamed(columns, reference.parent_columns)
        read, source = ", ".join(column.read() for column in theirs), sql_name(reference.parent)
        return set(reader.select_exactly(f"{read} FROM {source} WHERE {_having(theirs, values)}"))
