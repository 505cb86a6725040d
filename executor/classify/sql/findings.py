"""What the rules have found out about one statement so far."""

from executor.classify.sql.tokens import Span
from executor.model.effects import Effect, EffectKind
from executor.model.sql import FunctionCall, StatementKind, TableName, Write

# From the mildest to the strongest: a statement takes the kind of its strongest write.
_WRITES = {
    StatementKind.INSERT: (EffectKind.CREATE, "add rows to"),
    StatementKind.UPDATE: (EffectKind.OVERWRITE, "update rows of"),
    StatementKind.UPSERT: (EffectKind.OVERWRITE, "add or replace rows of"),
    StatementKind.MERGE: (EffectKind.OVERWRITE, "merge rows into"),
    StatementKind.DELETE: (EffectKind.DELETE, "delete rows from"),
    StatementKind.CREATE: (EffectKind.CREATE, "create"),
    StatementKind.TRUNCATE: (EffectKind.DELETE, "delete every row of"),
}
_STRENGTH = {kind: rank for rank, kind in enumerate([StatementKind.READ, *_WRITES])}


class Findings:
    kind = StatementKind.READ
    command = savepoint = ""
    locks = cascades = commits = outside_transaction = False
    error: str | None = None

    def __init__(self, span: Span, nesting: int = 0) -> None:
        self.span = span
        self.nesting = nesting  # how many statements wrap this one, as EXPLAIN does
        self.effects: list[Effect] = []
        self.reads: list[TableName] = []
        self.writes: list[Write] = []
        self.calls: dict[FunctionCall, None] = {}

    def add(self, kind: EffectKind, reason: str, target: object = None, span: Span | None = None) -> None:
        self.effects.append(Effect(kind, None if target is None else str(target), span or self.span, reason))

    def read(self, table: TableName) -> None:
        self.reads.append(table)
        self.add(EffectKind.READ, f"read {table}", table)

    def write(self, table: TableName | None, kind: StatementKind, span: Span | None = None) -> None:
        effect, verb = _WRITES[kind]
        if table is not None:
            self.writes.append(Write(table, kind))
        self.add(effect, f"{verb} {table or 'a table'}", table, span)
        if _STRENGTH[kind] > _STRENGTH.get(self.kind, len(_STRENGTH)):
            self.kind = kind

    def session(self, reason: str) -> None:
        self.kind = StatementKind.SETTING
        self.add(EffectKind.CHANGE, reason)

    def privilege(self, reason: str) -> None:
        self.kind = StatementKind.GRANT
        self.add(EffectKind.PRIVILEGE, reason)

    def fetch(self, reason: str, span: Span | None = None) -> None:
        """Reading past the database is never a plain read."""
        self.add(EffectKind.FETCH, reason, span=span)
        self.add(EffectKind.UNKNOWN, "reach past the database", span=span)

    def opaque(self, reason: str) -> None:
        self.kind = StatementKind.OPAQUE
        self.add(EffectKind.UNKNOWN, reason)

    def unreadable(self, error: str) -> None:
        self.error = error
        self.add(EffectKind.UNKNOWN, f"run SQL that could not be read: {error}")

    def malformed(self, error: str) -> None:
        self.kind = StatementKind.OPAQUE
        self.unreadable(error)
