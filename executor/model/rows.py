"""What became of a SQL action, and what a database holds."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from executor.model.changes import Change, ChangeKind
from executor.model.result import Result
from executor.model.tabular import as_json_value, as_table

Row = tuple[Any, ...]
# Called with the column names and the next rows, as they arrive. Each result starts with a call that has none.
RowListener = Callable[[tuple[str, ...], Sequence[Row]], object]


class TransactionState(StrEnum):
    """How a SQL action's transaction ended."""

    NOT_RUN = "not_run"
    ROLLED_BACK = "rolled_back"  # every read ends so too
    COMMITTED = "committed"
    OPEN = "open"  # it ran inside a transaction, which has yet to commit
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
        """All the rows written."""
        return self.inserted + self.updated + self.deleted

    def reversed(self) -> "TableCount":
        """The count of the write that would undo this one."""
        return TableCount(self.table, self.deleted, self.updated, self.inserted)

    def as_change(self, undoable: bool) -> Change:
        """The table as an item of `Result.changes`."""
        kind = ChangeKind.MODIFIED
        if self.total and self.total in (self.inserted, self.deleted):
            kind = ChangeKind.CREATED if self.inserted else ChangeKind.DELETED
        return Change(self.table, kind, undoable=undoable)

    def __str__(self) -> str:
        counts = (("inserted", self.inserted), ("updated", self.updated), ("deleted", self.deleted))
        said = ", ".join(f"{count:,} {verb}" for verb, count in counts if count)
        return f"{self.table}: {said or 'definition changed'}"


def describe_counts(counts: Sequence[TableCount]) -> str:
    """For example "notes: 2 updated; orders: 1 deleted"."""

    return "; ".join(map(str, counts)) or "no rows changed"


@dataclass(frozen=True, slots=True, repr=False)
class SqlResult(Result):
    """A `Result` with the rows that a statement returned, and the counts of those that it wrote.

    `exit_code` is 0, or 1 where the engine reported an error, which `stderr` then holds. `columns` and `rows` are
    those of the last statement that returned any. `counts` is also set where the write was rolled back: by a dry
    run, or because the gate objected to those counts. `state` says which.
    """

    state: TransactionState = TransactionState.NOT_RUN
    columns: tuple[str, ...] = ()
    rows: Sequence[Row] = ()
    more_rows: bool = False
    counts: tuple[TableCount, ...] = ()
    # The role, or SQLite's sandbox, keeps every statement inside the database.
    confined: bool = False
    # Of the transaction that it ran in, or ended. That is the id of its COMMIT, which `undo` takes.
    transaction_id: str | None = None
    # As a driver gives them: the rows that its statements themselves matched, the last key generated,
    # the engine's code for each column's type, and its code for the error.
    row_count: int | None = None
    last_row_id: int | None = None
    column_types: tuple[int, ...] = ()
    error_code: str = ""

    @property
    def contained(self) -> bool:
        """Whether it was verified, and no statement could reach beyond the database."""
        return self.verified and self.confined

    @property
    def undoable(self) -> bool:
        """Whether it was committed, and `Database.undo` can take it back."""
        return self.state is TransactionState.COMMITTED and self.plan.undoable

    @property
    def truncated(self) -> bool:
        """Whether there were more rows than the policy's `limits.sql_rows`."""
        return self.more_rows

    @property
    def stdout(self) -> str:
        """The rows as a table of text."""
        return as_table(self.columns, self.rows)

    def details(self) -> dict[str, object]:
        """What it adds to its record in the evidence: the state and the counts, and none of the rows."""
        counts = [asdict(count) for count in self.counts]
        within = {"transaction_id": self.transaction_id} if self.transaction_id else {}
        return {"state": self.state.value, "counts": counts, "undoable": self.undoable, **within}

    def _summary(self) -> dict[str, object]:
        names = ("id", "outcome", "exit_code", "stderr", "reason", "notices", "verified", "contained")
        return {**{name: getattr(self, name) for name in names}, "state": self.state.value}

    def to_dict(self) -> dict[str, object]:
        """As JSON values, rows included. Exact numbers, times and bytes become strings."""
        rows = [[as_json_value(value) for value in row] for row in self.rows]
        return {**Result.to_dict(self), **self.details(), "columns": self.columns, "rows": rows}


@dataclass(frozen=True, slots=True)
class Column:
    """A column of a table or view. `type` and `default` are in the engine's own SQL."""

    name: str
    type: str
    nullable: bool
    default: str | None = None


def _definition(column: Column) -> str:
    text = f"{column.name} {column.type}".rstrip()
    if not column.nullable:
        text += " NOT NULL"
    return text if column.default is None else f"{text} DEFAULT {column.default}"


@dataclass(frozen=True, slots=True)
class ForeignKey:
    """`columns` refer to the columns `references` of `table`."""

    columns: tuple[str, ...]
    table: str
    references: tuple[str, ...]
    on_delete: str


@dataclass(frozen=True, slots=True)
class TableSchema:
    """A table or view. `str()` of it reads like its CREATE statement."""

    name: str
    kind: str  # "table" or "view"
    columns: tuple[Column, ...]
    primary_key: tuple[str, ...] = ()
    foreign_keys: tuple[ForeignKey, ...] = ()

    def __str__(self) -> str:
        lines = [_definition(column) for column in self.columns]
        if self.primary_key:
            lines.append(f"PRIMARY KEY ({', '.join(self.primary_key)})")
        for key in self.foreign_keys:
            target = key.table + (f" ({', '.join(key.references)})" if key.references else "")
            action = "" if key.on_delete in ("NO ACTION", "RESTRICT") else f" ON DELETE {key.on_delete}"
            lines.append(f"FOREIGN KEY ({', '.join(key.columns)}) REFERENCES {target}{action}")
        return f"{self.kind.upper()} {self.name} (\n  " + ",\n  ".join(lines) + "\n)"


class Schema(tuple[TableSchema, ...]):
    """The tables and views that the role can see. `str()` of it is meant for a prompt."""

    __slots__ = ()

    def __str__(self) -> str:
        return "\n".join(map(str, self))
