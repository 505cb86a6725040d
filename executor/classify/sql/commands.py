"""Chooses a statement's rule by its first word. A word that has no rule makes the statement opaque."""

from collections.abc import Callable

from executor.classify.sql import definitions, sessions
from executor.classify.sql.blocks import read_block
from executor.classify.sql.calls import find_attributes, find_calls
from executor.classify.sql.dialects import MYSQL, POSTGRES, SQLITE
from executor.classify.sql.findings import Findings
from executor.classify.sql.queries import LOCK_ROWS, QUERY_STARTS, read_query
from executor.classify.sql.tokens import NUMBER, STRING, SqlTokens, words
from executor.classify.sql.tree import read_tree
from executor.model.effects import EffectKind
from executor.model.sql import StatementKind

StatementRule = Callable[[SqlTokens, Findings], None]

_MAX_NESTING = 3
_EXPLAIN_OPTIONS = words("analyze analyse verbose extended partitions query plan")
_OFF = words("false off")
_TIMINGS = words("deferred immediate")
_DEFINITIONS = (StatementKind.CREATE, StatementKind.ALTER, StatementKind.DROP)
_ROW_WRITES = tuple(map(StatementKind, ("insert", "update", "upsert", "merge", "delete")))
# Within a block, nothing looks at the catalogue again between such a statement and a call of what it made.
_MAKES_CODE = ("CREATE FUNCTION", "CREATE PROCEDURE", "CREATE EXTENSION")


def read_statement(tokens: SqlTokens, found: Findings) -> None:
    first = tokens.keys[0]
    rule = _RULES.get(tokens.dialect, _FOREIGN).get(first)
    if not found.command:
        found.command = "SELECT" if first == "(" else first.upper() if first.isidentifier() else ""
    if tokens.count == 0 or found.nesting > _MAX_NESTING:
        found.malformed(f"{found.command} holds no statement that can be run")
    elif rule is None:
        found.commits = tokens.dialect == MYSQL
        found.malformed(f"no rule covers a statement that starts with {tokens.source(0)[:40]!r}")
    else:
        rule(tokens, found)
        if not tokens.native and rule not in _SELF_CHECKING:
            start, end = tokens.span()
            if error := read_tree(tokens.text[start:end], tokens.dialect).error:
                found.unreadable(error)


def _read_inner(tokens: SqlTokens, found: Findings) -> None:
    command = found.command
    found.nesting += 1
    read_statement(tokens, found)
    found.command = command


def _explain(tokens: SqlTokens, found: Findings) -> None:
    keys = tokens.keys
    start = tokens.skip_any(1, _EXPLAIN_OPTIONS)
    if keys[start] == "(" and keys[start + 1] not in QUERY_STARTS:
        start = tokens.after(start)
    while keys[start] == "format" and keys[start + 1] == "=":
        start = tokens.skip_any(start + 3, _EXPLAIN_OPTIONS)
    runs = any(_asks_to_run(tokens, index) for index in range(min(start, tokens.count)))
    if tokens.dialect not in (POSTGRES, SQLITE) and keys[start] not in QUERY_STARTS and not runs:
        table, rest = tokens.table(start)
        if table and rest + (tokens.dialect == MYSQL) >= tokens.count:  # DESCRIBE t [column]
            found.read(table)
            return
    inner = tokens.slice(start)
    _read_inner(inner, found)
    # SQLite carries out some pragmas even under EXPLAIN, so only statements that have a plan are let off.
    if not runs and inner.keys[0] in QUERY_STARTS and found.kind is not StatementKind.OPAQUE:
        written = {str(write.table) for write in found.writes}
        found.effects = [
            effect
            for effect in found.effects
            if effect.kind in (EffectKind.READ, EffectKind.UNKNOWN) or effect.target not in written
        ]
        for write in found.writes:
            if write.kind is not StatementKind.CREATE:
                found.read(write.table)
        found.writes = []
        if found.locks and tokens.dialect == POSTGRES:
            found.effects = [effect for effect in found.effects if effect.reason != LOCK_ROWS]
            found.locks = False
        found.kind = StatementKind.READ


def _asks_to_run(tokens: SqlTokens, index: int) -> bool:
    if not tokens.is_name(index) or tokens.name(index).lower() not in ("analyze", "analyse"):
        return False
    value = tokens.keys[index + 1]
    return not (value in _OFF or (value == NUMBER and tokens.source(index + 1) == "0"))


def _show(tokens: SqlTokens, found: Findings) -> None:
    if tokens.count < 2 and tokens.native:
        found.malformed("SHOW names nothing")
    elif ":=" in tokens.keys:
        found.session("set a variable of the connection")
    if (where := tokens.find("where")) is not None or (where := tokens.find("for")) is not None:
        find_calls(tokens.slice(where), found)


def _maintain(tokens: SqlTokens, found: Findings) -> None:
    verb = tokens.keys[0]
    if (
        tokens.dialect == MYSQL
        and verb == "analyze"
        and tokens.keys[1] in QUERY_STARTS - {"table"} | {"format"}
    ):
        _explain(tokens, found)  # MariaDB's ANALYZE runs the statement
        return
    found.kind = StatementKind.UTILITY
    found.commits = tokens.dialect == MYSQL
    if tokens.dialect == POSTGRES:
        many = verb == "cluster" and tokens.count == 1
        many |= verb == "reindex" and any(map(tokens.has, ("concurrently", "schema", "database", "system")))
        found.outside_transaction = many or verb == "vacuum"
    elif verb == "vacuum":
        found.outside_transaction = True
        if tokens.has("into"):
            found.add(EffectKind.SEND, "write a copy of the database to a file")
            find_calls(tokens, found)
    found.add(EffectKind.CHANGE, f"rebuild storage or statistics with {found.command}")


def _copy(tokens: SqlTokens, found: Findings) -> None:
    keys = tokens.keys
    found.kind = StatementKind.UTILITY
    table, rest = tokens.table(tokens.skip(1, "binary"))
    if keys[rest] == "(":
        if table is None:
            _read_inner(tokens.slice(rest + 1, tokens.after(rest) - 1), found)
        rest = tokens.after(rest)
    direction, end = keys[rest : rest + 2]
    if direction not in ("from", "to") or (direction == "from" and table is None):
        found.malformed("COPY needs a table or a query, then FROM or TO")
        return
    if direction == "from":
        found.write(table, StatementKind.INSERT)
        if (where := tokens.find("where")) is not None:
            find_calls(tokens.slice(where), found)
    elif table:
        found.read(table)
    if end == "program":
        found.add(EffectKind.SEND, "run a program on the server")
    elif end not in ("stdin", "stdout"):
        if direction == "to":
            found.add(EffectKind.SEND, "write a file on the server")
        else:
            found.fetch("read a file on the server")


def _load_data(tokens: SqlTokens, found: Findings) -> None:
    into = tokens.find("into", "table")
    if into is None:
        found.opaque("load something that no rule covers")
        return
    found.kind = StatementKind.UTILITY
    kind = StatementKind.UPSERT if tokens.keys[into - 1] == "replace" else StatementKind.INSERT
    found.write(tokens.table(into + 2)[0], kind)
    found.fetch("read a file of the client" if tokens.has("local") else "read a file on the server")


def _prepare(tokens: SqlTokens, found: Findings) -> None:
    if tokens.at(1, "transaction", STRING):
        found.kind = StatementKind.TRANSACTION
        found.command = "PREPARE TRANSACTION"
        found.commits = True
        found.add(EffectKind.CONTROL, "leave a transaction and its locks open after the connection ends")
    else:
        found.session("keep a prepared statement on the connection")


def _declare(tokens: SqlTokens, found: Findings) -> None:
    query = tokens.find("for")
    _read_inner(tokens.slice(tokens.count if query is None else query + 1), found)
    if found.kind is StatementKind.READ:
        found.session("open a cursor")


def _set(tokens: SqlTokens, found: Findings) -> None:
    if (
        tokens.dialect == POSTGRES
        and tokens.keys[1] == "constraints"
        and tokens.keys[tokens.count - 1] in _TIMINGS
    ):
        found.command = "SET CONSTRAINTS"
        found.add(EffectKind.CHANGE, "change when the transaction checks its constraints")
        return
    inner = tokens.find("for") if tokens.dialect == MYSQL and tokens.keys[1] == "statement" else None
    if inner is None:
        sessions.setting(tokens, found)
        return
    _read_inner(tokens.slice(inner + 1), found)
    find_calls(tokens.slice(0, inner), found)
    found.opaque("run a statement with settings of its own, which can lift the connection's limits")


def _lock(tokens: SqlTokens, found: Findings) -> None:
    """PostgreSQL's lock ends with the transaction, like that of SELECT FOR UPDATE. MySQL's outlasts it."""
    if tokens.dialect == POSTGRES:
        found.add(EffectKind.CHANGE, "lock tables")
    else:
        _utility(EffectKind.CHANGE, "lock tables")(tokens, found)
    found.locks = True


def _call(tokens: SqlTokens, found: Findings) -> None:
    """In a transaction, PostgreSQL's procedure can do no more than a function."""
    name, rest = tokens.table(1)
    if name is None or tokens.keys[rest] != "(":
        found.malformed("CALL names no procedure")
        return
    find_calls(tokens.slice(1), found)
    if not any(effect.target == name.name for effect in found.effects):
        found.add(EffectKind.UNKNOWN, f"call {name.name}(), which may write", name.name)


def _block(tokens: SqlTokens, found: Findings) -> None:
    """A DO block is judged by all of its statements, whichever of them run."""
    parts = read_block(tokens) or []
    inner = [Findings(found.span, found.nesting + 1) for _ in parts]
    for part, each in zip(parts, inner, strict=True):
        (read_statement if part.is_statement else find_calls)(part.tokens, each)
        find_attributes(part.tokens, each)
        found.effects += [effect._replace(span=found.span) for effect in each.effects]
        found.reads += each.reads
        found.writes += each.writes
        found.calls |= each.calls
        found.cascades |= each.cascades
    kinds = {each.kind for each in inner} - {StatementKind.READ}
    is_plain = not any(
        each.error or each.outside_transaction or each.command in _MAKES_CODE for each in inner
    )
    if StatementKind.GRANT in kinds:
        found.kind = StatementKind.GRANT
    elif not (inner and is_plain and kinds <= {*_DEFINITIONS, *_ROW_WRITES}):
        found.opaque("run a block of procedural code")
    elif kinds & {*_DEFINITIONS}:
        found.kind = StatementKind.ALTER
    elif kinds:
        found.kind = max(kinds, key=_ROW_WRITES.index)


def _attach(tokens: SqlTokens, found: Findings) -> None:
    found.kind = StatementKind.UTILITY
    found.outside_transaction = True
    found.add(EffectKind.SEND, "open or create another database file")


def _grant(tokens: SqlTokens, found: Findings) -> None:
    found.commits = tokens.dialect == MYSQL
    found.privilege(f"change who may do what, with {found.command}")


def _do(tokens: SqlTokens, found: Findings) -> None:
    """MySQL's DO only evaluates expressions."""
    found.kind = StatementKind.UTILITY
    find_calls(tokens.slice(1), found)
    found.add(EffectKind.CHANGE, "evaluate expressions for their side effects")


def _utility(effect: EffectKind, reason: str) -> StatementRule:
    def rule(tokens: SqlTokens, found: Findings) -> None:
        found.kind = StatementKind.UTILITY
        found.commits = tokens.dialect == MYSQL
        found.add(effect, reason)

    return rule


def _session(reason: str) -> StatementRule:
    def rule(tokens: SqlTokens, found: Findings) -> None:
        found.session(reason)
        found.outside_transaction = tokens.at(0, "discard", "all")

    return rule


def _opaque(reason: str) -> StatementRule:
    def rule(tokens: SqlTokens, found: Findings) -> None:
        # PostgreSQL lets no routine commit a transaction that its caller began.
        found.commits = tokens.dialect != POSTGRES
        found.opaque(reason)

    return rule


def _rules(rules: dict[str, StatementRule]) -> dict[str, StatementRule]:
    return {verb: rule for verbs, rule in rules.items() for verb in verbs.split()}


_COMMON = _rules({
    "select with values ( insert update delete": read_query,
    "create": definitions.create,
    "alter": definitions.alter,
    "drop": definitions.drop,
    "explain": _explain,
    "begin commit rollback": sessions.transaction,
    "savepoint release": sessions.savepoint,
})  # fmt: skip
_SERVER = _COMMON | _rules({
    "truncate": definitions.truncate,
    "grant revoke": _grant,
    "start": sessions.transaction,
    "set reset": _set,
    "show": _show,
    "call": _opaque("call a procedure"),
    "execute": _opaque("run a statement that the text does not show"),
})  # fmt: skip
_FOREIGN = _SERVER | _rules(
    {"merge from": read_query, "describe desc": _explain, "use": _session("change database")}
)
_RULES = {
    POSTGRES: _SERVER | _rules({
        "table merge": read_query,
        "end abort": sessions.transaction,
        "comment": definitions.comment,
        "refresh": definitions.refresh,
        "reassign security": _grant,
        "vacuum analyze analyse reindex cluster": _maintain,
        "copy": _copy,
        "prepare": _prepare,
        "declare": _declare,
        "lock": _lock,
        "fetch move close": _session("move or close a cursor"),
        "deallocate discard": _session("discard state of the connection"),
        "listen unlisten": _session("change which notifications the connection gets"),
        "notify": _utility(EffectKind.CONTROL, "notify other connections"),
        "checkpoint": _utility(EffectKind.CHANGE, "force a checkpoint"),
        "import": _utility(EffectKind.SEND, "define tables from a foreign server"),
        "do": _block,
        "call": _call,
        "load": _opaque("load a library into the server"),
    }),
    MYSQL: _SERVER | _rules({
        "table replace": read_query,
        "describe desc": _explain,
        "rename": definitions.rename,
        "analyze optimize check checksum": _maintain,
        "load": _load_data,
        "do": _do,
        "prepare": _prepare,
        "lock unlock": _lock,
        "use": _session("change the connection's database"),
        "deallocate": _session("forget a prepared statement"),
        "handler": _session("open or move a handler on a table"),
        "repair": _utility(EffectKind.OVERWRITE, "repair tables, which can lose rows"),
        "flush kill shutdown restart purge stop change": _utility(EffectKind.CONTROL, "control the server"),
        "install uninstall": _opaque("load or unload a plugin of the server"),
    }),
    SQLITE: _COMMON | _rules({
        "replace": read_query,
        "end": sessions.transaction,
        "pragma": sessions.pragma,
        "vacuum analyze reindex": _maintain,
        "attach": _attach,
        "detach": _session("close an attached database"),
    }),
}  # fmt: skip
# In a foreign dialect, sqlglot must also accept whatever one of the other rules has read.
_SELF_CHECKING = (read_query, _explain, sessions.transaction)
