"""What the text of a definition shows: which objects to describe, and which values to copy before it runs.

A mistake here costs a question and never a wrong undo, since the capture checks what really changed.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from executor.classify.sql.blocks import block_parts
from executor.classify.sql.tokens import SqlTokens, words
from executor.model.sql import Statement, StatementKind
from executor.sql.engine import CatalogueFindings
from executor.sql.postgres.migration.definition import Target
from executor.sql.postgres.migration.deparsed import tokens_of
from executor.sql.postgres.migration.locks import ACCESS_EXCLUSIVE, SHARE_UPDATE_EXCLUSIVE
from executor.sql.server import lasting_reason

_CATALOGS = {
    **dict.fromkeys(("table", "view", "sequence", "index"), "pg_class"),
    **dict.fromkeys(("type", "domain"), "pg_type"),
    **dict.fromkeys(("function", "procedure", "routine"), "pg_proc"),
    "schema": "pg_namespace",
    "extension": "pg_extension",
    "statistics": "pg_statistic_ext",
}
# The parts that are named together with their table, and the lock that creating one takes.
_PARTS = {
    "index": "SHARE",
    "trigger": "SHARE ROW EXCLUSIVE",
    "policy": ACCESS_EXCLUSIVE,
    "rule": ACCESS_EXCLUSIVE,
    "statistics": SHARE_UPDATE_EXCLUSIVE,
}
_MODIFIERS = words("or replace global local temp temporary unlogged unique recursive constraint materialized")
_VERBS = words("create alter drop comment truncate")
_ROW_VERBS = words("insert update delete merge")
_DEFINES_NOTHING = ("LOCK", "ANALYZE", "ANALYSE", "SET CONSTRAINTS")


class Conversion(StrEnum):
    DIRECT = "direct"  # one cast to the new type
    CASTS = "casts"  # several casts of the column
    COMPUTED = "computed"  # anything else, which no cast can reverse


class Retyping(NamedTuple):
    type: str
    conversion: Conversion


@dataclass(slots=True)
class Intent:
    # Each with the lock that the statement is sure to take on it, if it is a table.
    targets: dict[Target, str] = field(default_factory=dict)
    dropped: list[Target] = field(default_factory=list)
    # Each with whether its child tables are spared.
    truncated: dict[Target, bool] = field(default_factory=dict)
    dropped_columns: list[tuple[Target, str]] = field(default_factory=list)
    retyped: dict[tuple[Target, str], Retyping] = field(default_factory=dict)
    # It or its undo may reach what depends on the targets.
    deep: bool = False
    cascades: bool = False
    creates: bool = False
    alters: bool = False
    renames: bool = False
    restarts: bool = False
    # It may run a function or a trigger, which may write rows.
    runs_code: bool = False
    concurrently: bool = False
    gap: str = ""

    def aim_at(self, tokens: SqlTokens, index: int, catalog: str, lock: str = "") -> tuple[Target, int]:
        name, rest = tokens.table(index)
        target = Target(catalog, name.schema, name.name) if name else Target(catalog, None, "")
        if self.targets.get(target) != ACCESS_EXCLUSIVE:
            self.targets[target] = lock
        return target, rest


def _conversion(using: SqlTokens, column: str, type_keys: list[str]) -> Conversion:
    keys = using.keys
    start = next((at for at in range(using.count) if keys[at] not in ("(", "cast")), 0)
    if not using.is_name(start) or using.name(start) != column:
        return Conversion.COMPUTED
    rest = keys[start + 1 : using.count]
    while rest[:1] == [")"]:
        rest.pop(0)
    if rest and rest[0] not in ("::", "as"):
        return Conversion.COMPUTED
    beyond_types = words("at and or is in like between collate not isnull notnull")
    if any(
        key in beyond_types
        or not (key.isidentifier() or key in ["(", ")", "[", "]", ",", ".", "::", '"', "1"])
        for key in rest
    ):
        return Conversion.COMPUTED
    written = [using.source(at) for at in range(using.count - len(rest) + 1, using.count)]
    return Conversion.DIRECT if not rest or written in (type_keys, [*type_keys, ")"]) else Conversion.CASTS


def _retyping(action: SqlTokens, column: str, start: int) -> Retyping:
    using = action.find("using", start=start)
    end = action.find("collate", start=start) or using or action.count
    end = min(end, using or end)
    first, last = action.span(start, end)
    conversion = Conversion.DIRECT
    if using is not None:
        written = [action.source(at) for at in range(start, end)]
        conversion = _conversion(action.slice(using + 1), column, written)
    return Retyping(action.text[first:last], conversion)


def _alter_table(tokens: SqlTokens, start: int, target: Target, intent: Intent) -> None:
    for action in tokens.items(tokens.skip(start, "*")):
        verb = action.keys[0]
        at = action.skip(action.skip(1, "column"), "if", "exists")
        if verb in ("attach", "detach", "inherit") or action.at(0, "no", "inherit"):
            intent.gap = "undo does not cover a change of a table's parent"
        if verb not in ("drop", "alter") or action.keys[1] == "constraint" or not action.is_name(at):
            continue
        column, after = action.name(at), action.skip(at + 1, "set", "data")
        if verb == "drop":
            intent.dropped_columns.append((target, column))
        elif action.keys[after] == "type":
            intent.retyped[target, column] = _retyping(action, column, after + 1)
        elif not action.at(after, "set", "expression"):
            continue
        intent.targets[target], intent.deep = ACCESS_EXCLUSIVE, True


def _truncate(tokens: SqlTokens, intent: Intent) -> None:
    intent.runs_code = True
    for item in tokens.items(tokens.skip(1, "table")):
        target, _ = intent.aim_at(item, item.skip(item.skip(0, "only"), "("), "pg_class", ACCESS_EXCLUSIVE)
        intent.truncated[target] = item.keys[0] == "only"


def _comment(tokens: SqlTokens, intent: Intent) -> bool:
    at = tokens.skip(2, "materialized")
    noun = tokens.keys[at]
    if noun == "column":
        intent.aim_at(tokens.slice(0, (tokens.find("is") or 2) - 2), at + 1, "pg_class")
    elif noun in ("constraint", "trigger", "policy", "rule"):
        of_domain = tokens.keys[at + 3] == "domain" and tokens.keys[at + 4] not in ("is", ".")
        intent.aim_at(tokens, at + 3 + of_domain, "pg_type" if of_domain else "pg_class")
    elif noun in _CATALOGS:
        intent.aim_at(tokens, at + 1, _CATALOGS[noun])
    else:
        return False
    return True


def _part(tokens: SqlTokens, noun: str, at: int, intent: Intent) -> None:
    creates = tokens.keys[0] == "create"
    word = "from" if noun == "statistics" else "to" if creates and noun == "rule" else "on"
    table = tokens.skip((tokens.find(word, start=at) or 0) + 1, "only")
    intent.aim_at(tokens, table, "pg_class", _PARTS[noun] if creates and not intent.concurrently else "")


def _read_definition(tokens: SqlTokens, intent: Intent) -> bool:
    """False if undo does not cover statements of its kind."""
    verb = tokens.keys[0]
    cascades = verb != "create" and any(
        tokens.keys[at] == "cascade" and tokens.keys[at - 2] != "on" for at in range(tokens.count)
    )
    intent.cascades |= cascades
    intent.alters |= verb in ("alter", "drop", "truncate")
    intent.restarts |= "restart" in tokens.keys
    if verb == "truncate":
        _truncate(tokens, intent)
        return True
    if verb == "comment":
        return _comment(tokens, intent)
    at = tokens.skip_any(1, _MODIFIERS)
    noun = tokens.keys[at]
    if verb not in _VERBS or not (noun in _CATALOGS or noun in _PARTS):
        return False
    intent.concurrently = tokens.keys[at + 1] == "concurrently"
    at = tokens.skip(tokens.skip(tokens.skip(at + 1, "concurrently"), "if", "not", "exists"), "if", "exists")
    intent.creates |= verb == "create"
    intent.deep |= cascades or tokens.at(1, "or", "replace")
    if noun in _PARTS and (verb == "create" or noun not in _CATALOGS):
        _part(tokens, noun, at, intent)
    elif verb == "drop":
        for item in tokens.items(at):
            target, _ = intent.aim_at(item, 0, _CATALOGS[noun], ACCESS_EXCLUSIVE if noun == "table" else "")
            if noun not in _PARTS:
                intent.dropped.append(target)
    else:
        lock = SHARE_UPDATE_EXCLUSIVE if (verb, noun) == ("alter", "table") else ""
        target, rest = intent.aim_at(tokens, tokens.skip(at, "only"), _CATALOGS[noun], lock)
        if lock:
            _alter_table(tokens, rest, target, intent)
        intent.deep |= verb == "alter" and noun in ("type", "domain") and tokens.keys[rest] != "rename"
        intent.runs_code |= noun in ("table", "view") and verb == "create" and tokens.has("as")
    intent.renames |= verb == "alter" and (tokens.has("rename") or tokens.has("set", "schema"))
    return noun != "extension" or verb == "create" or (verb == "drop" and not cascades)


@lru_cache(256)
def intent_of(statement: Statement) -> Intent:
    intent, tokens = Intent(), tokens_of(statement.text)
    intent.runs_code = not all(call.pure for call in statement.calls)
    if statement.command == "SELECT" and statement.kind is StatementKind.CREATE:
        intent.targets = {Target("pg_class", *write.table): "" for write in statement.writes}
        intent.creates = intent.runs_code = covered = True
    elif statement.command.startswith(_DEFINES_NOTHING) or tokens.at(0, "set", "constraints"):
        intent.runs_code = covered = True
    elif tokens.keys[0] == "do":
        inner = [tokens_of(text) for text, is_statement in block_parts(statement.text) if is_statement]
        # Rows that it writes show in the counts.
        inner = [each for each in inner if each.keys[0] not in _ROW_VERBS]
        covered = {_read_definition(each, intent) for each in inner} == {True}
        intent.runs_code = True
        # A copy that is taken before the block could be stale by the time that its statement runs.
        if len(inner) > 1 and (intent.renames or intent.retyped or intent.truncated):
            covered = False
    else:
        covered = _read_definition(tokens, intent)
    if not covered or (statement.outside_transaction and not intent.concurrently):
        intent.gap, intent.runs_code = f"undo does not cover {statement.command}", True
    return intent


def foresee(statement: Statement) -> CatalogueFindings:
    intent = intent_of(statement)
    if intent.concurrently:
        return CatalogueFindings(runs_at_commit=True)
    is_known = not intent.gap or bool(intent.targets) or statement.kind is StatementKind.DROP
    return CatalogueFindings(gap=intent.gap, lasting="" if is_known else lasting_reason(statement))
