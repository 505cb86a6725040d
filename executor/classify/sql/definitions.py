"""CREATE, ALTER, DROP and their kin, read from their leading words: sqlglot has no grammar for most of them."""

from typing import NamedTuple

from executor.classify.sql.calls import find_calls
from executor.classify.sql.dialects import MYSQL, POSTGRES, SQLITE
from executor.classify.sql.findings import Findings
from executor.classify.sql.queries import QUERY_STARTS, read_query
from executor.classify.sql.splitter import is_stored_program
from executor.classify.sql.tokens import STRING, VARIABLE, SqlTokens, words
from executor.model.effects import EffectKind
from executor.model.sql import StatementKind, TableName, Write


def _phrases(text: str) -> frozenset[str]:
    return frozenset(phrase.strip() for phrase in text.split(","))


_RELATIONS = _phrases("table, view, materialized view, sequence, virtual table, foreign table")
_ACCESS = _phrases("role, user, group, default privileges, owned, user mapping")
_REMOTE = _phrases("server, foreign table, foreign data wrapper, subscription, user mapping, tablespace")
_CODE = _phrases("extension, language, event trigger, access method, transform, event")
_PLAIN = _phrases("""
    aggregate, cast, collation, conversion, database, domain, function, index, large object, operator,
    operator class, operator family, policy, procedure, publication, routine, rule, schema, statistics, system,
    text search configuration, text search dictionary, text search parser, text search template, trigger, type
""")
_OBJECTS = _RELATIONS | _ACCESS | _REMOTE | _CODE | _PLAIN
_MODIFIERS = words("""
    global local temp temporary unlogged unique recursive constraint trusted procedural fulltext spatial online
    ignore clustered nonclustered
""")
_OWN_TRANSACTION = words("database tablespace system subscription")
_TRUSTED_LANGUAGES = words("sql plpgsql")
# Their scripts only define things. The first group is what PostgreSQL itself marks as trusted.
_PLAIN_EXTENSIONS = words("""
    btree_gin btree_gist citext cube dict_int fuzzystrmatch hstore intarray isn lo ltree pg_trgm pgcrypto plpgsql
    seg tablefunc tcn tsm_system_rows tsm_system_time unaccent uuid-ossp

    bloom earthdistance moddatetime pg_buffercache pg_stat_statements pgstattuple postgis vector
""")
_LOCAL_MODULES = words("fts3 fts4 fts5 rtree rtree_i32 geopoly")
_LOCAL_ENGINES = words("innodb myisam aria memory heap csv archive blackhole")

# What each action of an ALTER does, by its first word. An action that is not listed is unknown.
_HARMLESS_ACTIONS = words("""
    add algorithm attach auto_increment character charset cluster collate comment default detach disable enable
    force inherit lock no not of rename replica reset row_format set validate
""")
_REWRITING_ACTIONS = words("change coalesce convert engine exchange import modify options reorganize restart")
_DELETING_ACTIONS = words("drop truncate discard")


class _DefinitionHead(NamedTuple):
    noun: str
    name: TableName | None
    rest: int
    modifiers: frozenset[str]

    def __str__(self) -> str:
        return f"{self.noun} {self.name}" if self.name else f"a {self.noun}"


def _read_head(tokens: SqlTokens, found: Findings, kind: StatementKind) -> _DefinitionHead | None:
    keys = tokens.keys
    start = _skip_view_options(tokens, tokens.skip(1, "or", "replace"))
    index = tokens.skip(tokens.skip_any(start, _MODIFIERS), "default", "conversion")
    modifiers = frozenset(keys[1:index])
    if keys[index - 1] == "conversion":
        index -= 1
    noun = next(
        (noun for size in (3, 2, 1) if (noun := " ".join(keys[index : index + size])) in _OBJECTS), None
    )
    if noun is None and keys[index] == "tables":
        noun = "table"
    if noun is None:
        found.malformed(f"no rule covers {found.command} {keys[index].upper()}".rstrip())
        return None
    found.kind = kind
    found.command += f" {noun.upper()}"
    found.cascades = tokens.has("cascade") and kind is not StatementKind.CREATE and _cascades(tokens)
    index += noun.count(" ") + 1
    if tokens.dialect == POSTGRES:
        found.outside_transaction = noun in _OWN_TRANSACTION or tokens.has("concurrently")
    if tokens.dialect == MYSQL:
        found.commits = "temporary" not in modifiers
    index = tokens.skip(index, "concurrently")
    index = tokens.skip(tokens.skip(tokens.skip(index, "if", "not", "exists"), "if", "exists"), "only")
    name, rest = tokens.table(index)
    if name is None and noun in _RELATIONS:
        found.malformed(f"{found.command} names nothing")
        return None
    if noun in _REMOTE:
        found.add(EffectKind.SEND, f"change a {noun}, which reaches past the database")
    if noun in _ACCESS:
        found.privilege(f"change who may do what, with {found.command}")
    return _DefinitionHead(noun, name, rest, modifiers)


def _cascades(tokens: SqlTokens) -> bool:
    keys = tokens.keys
    return any(key == "cascade" and keys[index - 2] != "on" for index, key in enumerate(keys))


def _skip_view_options(tokens: SqlTokens, index: int) -> int:
    """MySQL's ALGORITHM = x, DEFINER = user@host and SQL SECURITY x."""
    while tokens.keys[index] in ("algorithm", "definer", "sql") and index + 3 < tokens.count:
        index = tokens.skip(tokens.skip(tokens.skip(index + 3, VARIABLE), STRING), "(", ")")
        if tokens.keys[index - 1] == VARIABLE and tokens.source(index - 1) == "@":
            index += 1
    return index


def _record(found: Findings, head: _DefinitionHead, effect: EffectKind, reason: str) -> None:
    found.add(effect, reason, head.name)
    if head.name and head.noun in _RELATIONS and Write(head.name, found.kind) not in found.writes[-1:]:
        found.writes.append(Write(head.name, found.kind))


def create(tokens: SqlTokens, found: Findings) -> None:
    if tokens.dialect == MYSQL and is_stored_program(tokens.keys):
        found.commits = True
        found.opaque("store a program, which may run later with its definer's rights")
        return
    head = _read_head(tokens, found, StatementKind.CREATE)
    if head is None or head.noun in _ACCESS:
        return
    if "replace" in head.modifiers:
        _record(found, head, EffectKind.OVERWRITE, f"create or replace {head}")
    else:
        _record(found, head, EffectKind.CREATE, f"create {head}")
    if head.noun == "extension" and str(head.name) in _PLAIN_EXTENSIONS:
        return
    if head.noun in _CODE:
        found.add(EffectKind.UNKNOWN, f"install {head}, which runs code in the server")
    elif head.noun in ("table", "materialized view"):
        _create_table(tokens, found, head)
    elif head.noun == "index":
        _create_index(tokens, found)
    elif head.noun in ("function", "procedure"):
        _create_routine(tokens, found)
    elif head.noun == "virtual table" and tokens.keys[head.rest + 1] not in _LOCAL_MODULES:
        found.add(EffectKind.UNKNOWN, "use a module that may reach past the database")
    elif head.noun == "schema" and (tokens.has("grant") or _is_for_another_role(tokens)):
        found.privilege("give a role rights on a new schema")
    elif head.noun == "schema" and tokens.has("create", "index"):
        find_calls(tokens, found)


def _is_for_another_role(tokens: SqlTokens) -> bool:
    at = tokens.find("authorization")
    return at is not None and tokens.keys[at + 1] not in ("current_user", "current_role")


def _create_table(tokens: SqlTokens, found: Findings, head: _DefinitionHead) -> None:
    keys = tokens.keys
    if tokens.dialect == MYSQL:
        _check_storage(tokens, found)
    if (bounds := tokens.find("for", "values")) is not None:
        find_calls(tokens.slice(bounds, tokens.find("partition", "by", start=bounds)), found)
    start = tokens.find("as", start=head.rest)
    if start is not None:
        start += 1
    elif tokens.dialect == MYSQL and "select" in keys:  # AS is optional there
        start = min(keys.index(key) for key in ("select", "with") if key in keys)
        while keys[start - 1] == "(":
            start -= 1
    else:
        return
    stop = tokens.count
    if keys[stop - 1] == "data" and keys[stop - 2] in ("with", "no"):
        stop -= 2 if keys[stop - 2] == "with" else 3
    if start < stop and keys[start] in QUERY_STARTS:
        read_query(tokens.slice(start, stop), found)
    else:
        found.add(EffectKind.UNKNOWN, "fill the table from a statement that the text does not show")


def _check_storage(tokens: SqlTokens, found: Findings) -> None:
    keys = tokens.keys
    engine = tokens.find("engine")
    if engine is not None:
        engine = tokens.skip(engine + 1, "=")
        if not tokens.is_name(engine) or tokens.name(engine).lower() not in _LOCAL_ENGINES:
            found.add(EffectKind.UNKNOWN, "use a storage engine that may reach past the database")
    if any(key == "directory" and keys[index - 1] in ("data", "index") for index, key in enumerate(keys)):
        found.add(EffectKind.SEND, "write files in a folder of the server")


def _create_index(tokens: SqlTokens, found: Findings) -> None:
    on = tokens.find("on")
    columns = tokens.find("(")
    table = None if on is None else tokens.table(tokens.skip(on + 1, "only"))[0]
    if table is None or columns is None:
        found.malformed("CREATE INDEX names no table and columns")
        return
    found.read(table)
    if tokens.dialect != MYSQL:  # there, name(10) is a prefix, and an index cannot call a stored function
        find_calls(tokens.slice(columns), found)


def _create_routine(tokens: SqlTokens, found: Findings) -> None:
    # A body that is not in a string is SQL, and may have a column named language.
    start = tokens.count if tokens.has("begin", "atomic") and not tokens.has("as", STRING) else 0
    while (language := tokens.find("language", start=start)) is not None:
        start = language + 1
        if start < tokens.count and tokens.name(start).lower() not in _TRUSTED_LANGUAGES:
            found.add(EffectKind.UNKNOWN, "define code in a language that can reach past the database")
    _check_definer(tokens, found)


def _check_definer(tokens: SqlTokens, found: Findings) -> None:
    if tokens.dialect != SQLITE and tokens.has("security", "definer"):
        found.add(EffectKind.UNKNOWN, "let others run code with its owner's rights")


def drop(tokens: SqlTokens, found: Findings) -> None:
    if tokens.keys[1] == "prepare":
        found.session("forget a prepared statement")
        return
    head = _read_head(tokens, found, StatementKind.DROP)
    if head is None:
        return
    others = [item.table(0)[0] for item in tokens.items(head.rest)[1:]]
    also = " and whatever depends on it" if found.cascades else ""
    for name in [head.name, *others]:
        each = head._replace(name=name)
        _record(found, each, EffectKind.DELETE, f"drop {each}{also}")


def truncate(tokens: SqlTokens, found: Findings) -> None:
    found.commits = tokens.dialect == MYSQL
    found.cascades = tokens.has("cascade")
    for item in tokens.items(tokens.skip(1, "table")):
        table = item.table(item.skip(item.skip(0, "only"), "("))[0]
        if table is None:
            found.malformed("TRUNCATE names no table")
            return
        found.write(table, StatementKind.TRUNCATE)
    if found.cascades:
        found.add(EffectKind.DELETE, "delete every row of the tables that refer to it")


def rename(tokens: SqlTokens, found: Findings) -> None:
    head = _read_head(tokens, found, StatementKind.ALTER)
    if head is None or head.noun in _ACCESS:
        return
    for name in [head.name, *(item.table(0)[0] for item in tokens.items(head.rest)[1:])]:
        _record(found, head._replace(name=name), EffectKind.CHANGE, f"rename {name}")


def alter(tokens: SqlTokens, found: Findings) -> None:
    head = _read_head(tokens, found, StatementKind.ALTER)
    if head is None or head.noun in _ACCESS:
        return
    if head.noun == "system":
        found.add(EffectKind.CONTROL, "change the server's configuration")
        return
    if head.noun in _CODE:
        found.add(EffectKind.UNKNOWN, f"alter {head}, which runs code in the server")
    if tokens.dialect == MYSQL:
        _check_storage(tokens, found)
    if "ignore" in head.modifiers:
        _record(found, head, EffectKind.DELETE, f"delete the rows of {head.name} that break a new key")
    _check_definer(tokens, found)
    start = tokens.skip(head.rest, "*")
    for action in tokens.items(tokens.after(start) if tokens.keys[start] == "(" else start):
        _alter_action(action, found, head)


def _alter_action(action: SqlTokens, found: Findings, head: _DefinitionHead) -> None:
    verb = action.keys[0]
    # To turn row security off shows every row at once, and no undo takes back what others then read.
    exposes_rows = verb in ("disable", "no") and action.has("row", "level", "security")
    if exposes_rows or (verb != "rename" and action.has("owner", "to")):
        found.privilege(f"change who may use {head}")
    elif verb in _DELETING_ACTIONS:
        _record(found, head, EffectKind.DELETE, f"drop part of {head}")
    elif verb in _REWRITING_ACTIONS or (verb == "alter" and (action.has("type") or action.has("restart"))):
        _record(found, head, EffectKind.OVERWRITE, f"rewrite values of {head}")
    elif verb in _HARMLESS_ACTIONS or verb == "alter":
        _record(found, head, EffectKind.CHANGE, f"alter {head}")
    elif head.noun == "table" or not verb:
        found.malformed(f"no rule covers {found.command} ... {verb.upper()}".rstrip(". "))
    else:
        _record(found, head, EffectKind.OVERWRITE, f"redefine {head}")
    if action.dialect == SQLITE or action.has("set", "default"):
        return
    # These expressions are computed at once, for each row that exists.
    for index in range(action.count):
        key, following = action.keys[index : index + 2]
        if key in ("default", "check", "exclude", "values") or (key, following) == ("as", "("):
            find_calls(action.slice(index + 1, action.find("references", start=index)), found)
            return
        if key == "using" and verb == "alter":
            find_calls(action.slice(index + 1), found)
            return


def comment(tokens: SqlTokens, found: Findings) -> None:
    found.kind = StatementKind.ALTER
    found.add(EffectKind.OVERWRITE, "replace the comment on an object")


def refresh(tokens: SqlTokens, found: Findings) -> None:
    head = _read_head(tokens, found, StatementKind.UTILITY)
    if head is not None:
        found.outside_transaction = False
        _record(found, head, EffectKind.OVERWRITE, f"replace the rows of {head}")
        found.add(EffectKind.UNKNOWN, "run the view's query, which the text does not show")
