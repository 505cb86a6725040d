"""What the text of a SQL statement shows. Views, triggers and overloads show only in the catalogue."""

from enum import StrEnum
from typing import NamedTuple

from executor.model.effects import Classification, Effect


class StatementKind(StrEnum):
    READ = "read"  # a query, SHOW, EXPLAIN or a reading PRAGMA; its calls and locks may still have effects
    INSERT = "insert"
    UPDATE = "update"
    DELETE = "delete"
    MERGE = "merge"
    UPSERT = "upsert"  # ON CONFLICT DO UPDATE, ON DUPLICATE KEY UPDATE, REPLACE
    CREATE = "create"  # SELECT INTO too
    ALTER = "alter"
    DROP = "drop"
    TRUNCATE = "truncate"
    GRANT = "grant"  # privileges, roles and owners
    TRANSACTION = "transaction"
    SETTING = "setting"  # state that lasts as long as the connection: SET, PREPARE, LISTEN, cursors
    UTILITY = "utility"  # VACUUM, COPY, LOCK, NOTIFY, ATTACH and their like
    OPAQUE = "opaque"  # DO, CALL, EXECUTE, and whatever could not be read


class TableName(NamedTuple):
    """A name as the engine looks it up: unquoted, and folded to lower case where the dialect does that."""

    schema: str | None
    name: str

    def __str__(self) -> str:
        return self.name if self.schema is None else f"{self.schema}.{self.name}"


class Write(NamedTuple):
    table: TableName
    kind: StatementKind


class FunctionCall(NamedTuple):
    """`pure` says that the built-in of this name changes nothing. A user's function may share the name."""

    schema: str | None
    name: str
    pure: bool


class Placeholder(NamedTuple):
    """`span` indexes the statement's text. `key` is a name, a number from 1, or None for `?` and `%s`."""

    span: tuple[int, int]
    key: str | int | None


# The modes of a transaction, as settings.
ISOLATION, READ_ONLY = "transaction_isolation", "transaction_read_only"


class Setting(NamedTuple):
    """`value` is literal SQL, or None for the default. Unless it `lasts`, it ends with the transaction."""

    name: str
    value: str | None
    lasts: bool


class Statement(NamedTuple):
    """One statement. `text` is `script[span[0]:span[1]]`; its effects' spans index the script."""

    text: str
    span: tuple[int, int]
    kind: StatementKind
    command: str  # "SELECT", "DROP TABLE", "CREATE INDEX", "COMMIT"
    effects: tuple[Effect, ...]
    reads: tuple[TableName, ...] = ()
    writes: tuple[Write, ...] = ()
    calls: tuple[FunctionCall, ...] = ()
    attributes: tuple[str, ...] = ()  # each `f` of `x.f`, which PostgreSQL may run as `f(x)`
    operators: tuple[str, ...] = ()  # each distinct operator; PostgreSQL lets a user define them
    placeholders: tuple[Placeholder, ...] = ()
    locks: bool = False  # FOR UPDATE, FOR SHARE, LOCK
    cascades: bool = False  # DROP, TRUNCATE or ALTER with CASCADE
    commits: bool = False  # ends the open transaction, or may
    outside_transaction: bool = False  # the engine refuses or ignores it inside a transaction
    error: str | None = None  # why it could not be read; `reads` and `writes` are then incomplete
    settings: tuple[Setting, ...] = ()  # harmless ones, where it does nothing else; or the modes of a BEGIN
    savepoint: str = ""  # the name in SAVEPOINT, RELEASE and ROLLBACK TO


class Script(NamedTuple):
    """`error` is set when the text could not be split safely. There are then no statements: run nothing."""

    statements: tuple[Statement, ...]
    classification: Classification
    error: str | None = None
