"""What became of a SQL action, and what a database holds."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from executor.model.changes import Change, ChangeKind
from executor.model.result import Result
from executor.model.tabular import as_json_value, as_table

Row = tuple[Any, ...]
# Called with the column names and the next rows, as they arrive. The first call may bring no rows.
RowListener = Callable[[tuple[str, ...], Sequence[Row]], object]


class TransactionState(StrEnum):
    NOT_RUN = "not_run"
    ROLLED_BACK = "rolled_back"  # every read ends so too
    COMMITTED = "committed"
    UNKNOWN = "unknown"  # contact was lost, or an error came, where the work may have been kept


@dataclass(frozen=True, slots=True)
class TableCount:
    """The engine's own count of the rows written in one table, by cascades and triggers too."""

    table: str
    inserted: int = 0
    updated: int = 0
    deleted: int = 0

    @property
    def total(self) -> int:
        return self.inserted + self.updated + self.deleted

    def reversed(self) -> "TableCount":
        return TableCount(self.table, self.deleted, self.updated, self.inserted)

    def as_change(self, undoable: bool) -> Change:
        kind = ChangeKind.MODIFIED
        if self.total and self.total in (self.inserted, self.deleted):
            kind = ChangeKind.CREATED if self.inserted else ChangeKind.DELETED
        return Change(self.table, kind, undoable=undoable)

    def __str__(self) -> str:
        counts = (("inserted", self.inserted), ("updated", self.updated), ("deleted", self.deleted))
        said = ", ".join(f"{count:,} {verb}" for verb, count in counts if count)
        return f"{self.table}: {said or 'no rows'}"


def describe_counts(counts: Sequence[TableCount]) -> str:
    return "; ".join(map(str, counts)) or "no rows changed"


@dataclass(frozen=True, slots=True, repr=False)
class SqlResult(Result):
    """`exit_code` is 0, or 1 where the engine reported an error, which `stderr` then holds.

    `columns` and `rows` are those of the last statement that returned any. `counts` is also set where the
    write was rolled back: by a dry run, or because the gate objected to those counts.
    """

    state: TransactionState = TransactionState.NOT_RUN
    columns: tuple[str, ...] = ()
    rows: Sequence[Row] = ()
    more_rows: bool = False
    counts: tuple[TableCount, ...] = ()
    # The role, or SQLite's sandbox, keeps every statement inside the database.
    confined: bool = False

    @property
    def contained(self) -> bool:
        return self.verified and self.confined

    @property
    def undoable(self) -> bool:
        return self.state is TransactionState.COMMITTED and self.plan.undoable

    @property
    def truncated(self) -> bool:
        return self.more_rows

    @property
    def stdout(self) -> str:
        return as_table(self.columns, self.rows)

    def details(self) -> dict[str, object]:
        counts = [asdict(count) for count in self.counts]
        return {"state": self.state.value, "counts": counts, "undoable": self.undoable}

    def _summary(self) -> dict[str, object]:
        names = ("id", "outcome", "exit_code", "stderr", "reason", "notices", "verified", "contained")
        return {**{name: getattr(self, name) for name in names}, "state": self.state.value}

    def to_dict(self) -> dict[str, object]:
        rows = [[as_json_value(value) for value in row] for row in self.rows]
        return {**Result.to_dict(self), **self.details(), "columns": self.columns, "rows": rows}


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    type: str
    nullable: bool
    default: str | None = None


@dataclass(frozen=True, slots=True)
class ForeignKey:
    columns: tuple[str, ...]
    table: str
    references: tuple[str, ...]
    on_delete: str


@dataclass(frozen=True, slots=True)
class TableSchema:
    name: str
    kind: str  # "table" or "view"
    columns: tuple[Column, ...]
    primary_key: tuple[str, ...] = ()
    foreign_keys: tuple[ForeignKey, ...] = ()

    def __str__(self) -> str:
        lines = [
            f"{column.name} {column.type}".rstrip()
            + " NOT NULL" * (not column.nullable)
            + (f" DEFAULT {column.default}" if column.default is not None else "")
            for column in self.columns
        ]
        if self.primary_key:
            lines.append(f"PRIMARY KEY ({', '.join(self.primary_key)})")
        for key in self.foreign_keys:
            target = key.table + (f" ({', '.join(key.references)})" if key.references else "")
            action = f" ON DELETE {key.on_delete}" * (key.on_delete not in ("NO ACTION", "RESTRICT"))
            lines.append(f"FOREIGN KEY ({', '.join(key.columns)}) REFERENCES {target}{action}")
        return f"{self.kind.upper()} {self.name} (\n  " + ",\n  ".join(lines) + "\n)"


class Schema(tuple[TableSchema, ...]):
    """The tables and views that the role can see. `str()` of it is meant for a prompt."""

    __slots__ = ()

    def __str__(self) -> str:
        return "\n".join(map(str, self))
