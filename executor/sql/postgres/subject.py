"""Which code of a statement runs with it, and which it stores for others to run later."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from executor.classify.sql import analyze_sql
from executor.classify.sql.blocks import block_parts, quoted_code
from executor.model.sql import Statement, StatementKind
from executor.sql.engine import ROW_WRITES
from executor.sql.mentions import tokens
from executor.sql.postgres.code import Call, Code, read_code

_DEFINITIONS = (StatementKind.CREATE, StatementKind.ALTER, StatementKind.DROP)
_CACHED_LENGTH = 10_000
_DEFINE = frozenset({"define"})
_MAINTENANCE = ("ANALYZE", "ANALYSE", "CLUSTER", "REINDEX", "VACUUM")
_ROUTINES = ("CREATE FUNCTION", "CREATE PROCEDURE")
_RUN_IN_READS = ("CREATE VIEW", "CREATE POLICY", "ALTER POLICY")
# These may name a function with no parenthesis after it.
_ALTER_ROUTINES = ("ALTER FUNCTION", "ALTER PROCEDURE", "ALTER ROUTINE")
_BUILT_ON_FUNCTIONS = (" AGGREGATE", " CAST", " CONVERSION", " OPERATOR")
_ALTER_READING = frozenset({"standard_conforming_strings", "transaction_read_only", "track_counts"})
_OPEN = ("sign", "(")
_UNREADABLE = Code(murky=True)


class NewName(NamedTuple):
    """What a definition calls a function, or else a relation."""

    name: str
    is_function: bool


class Subject(NamedTuple):
    """Where a walk starts. `verbs` are its own ways of writing: SQL's verbs, and "define" for DDL."""

    code: Code
    verbs: frozenset[str] = frozenset()
    # Its names may come to mean things of any schema.
    anywhere: bool = False
    # It is stored code of which writes are to be expected, such as a trigger.
    may_write: bool = False
    stored: tuple["Subject", ...] = ()
    new_names: frozenset[NewName] = frozenset()


def _expression(*codes: Code) -> Code:
    """What the codes name and call. A statement's own commands are the classifier's to judge."""
    return Code(
        frozenset[str]().union(*(code.names for code in codes)),
        frozenset[Call]().union(*(code.calls for code in codes)),
        " ".join(code.signs for code in codes),
        targets=frozenset[str]().union(*(code.targets for code in codes)),
        murky=any(code.murky for code in codes),
    )


def _writing_every_name(code: Code) -> Code:
    """Of the user's own tables, that is: to read the catalogue is no sign of a write to it."""
    names = frozenset(name for name in code.names if not name.startswith(("pg_", "information_schema")))
    return Code(names, targets=names)


def _calling_every_name(code: Code) -> Code:
    return code._replace(names=frozenset(), calls=frozenset(Call(None, name, None) for name in code.names))


def _new_names(statement: Statement) -> frozenset[NewName]:
    pieces = [token[:2] for token in tokens(statement.text, "postgres")]
    if statement.command in _ROUTINES:
        before_parameters = pieces.index(_OPEN) - 1 if _OPEN in pieces else 0
        return frozenset({NewName(pieces[before_parameters][1], is_function=True)})
    if pieces[-3:-1] == [("word", "rename"), ("word", "to")]:
        return frozenset({NewName(pieces[-1][1], statement.command in _ALTER_ROUTINES)})
    made = (write.table.name for write in statement.writes if write.kind is StatementKind.CREATE)
    return frozenset(NewName(name, is_function=False) for name in made)


def _routine(text: str) -> Subject:
    """The body, with the defaults of the parameters. The routine that it replaces is of no account."""
    source = quoted_code(text)
    if source is None:
        return Subject(_UNREADABLE)
    opened = next((end for kind, piece, end in tokens(text, "postgres") if (kind, piece) == ("sign", "(")), 1)
    head = read_code(text[opened - 1 :])
    body = read_code(source) if source else head
    both = _expression(head, body)
    code = body._replace(
        names=both.names,
        calls=both.calls,
        signs=both.signs,
        murky=both.murky,
        unaccountable=body.unaccountable or not head.names.isdisjoint(_ALTER_READING),
    )
    return Subject(code, code.verbs, anywhere=True, may_write=True)


def _stored(statement: Statement, code: Code, script_verbs: frozenset[str]) -> list[Subject] | None:
    """What a definition stores, if it runs none of its own code."""
    command, own = statement.command, _expression(code)
    if command in _ROUTINES:
        return [_routine(statement.text)]
    if command in _ALTER_ROUTINES:
        named = _calling_every_name(own)._replace(unaccountable=not own.names.isdisjoint(_ALTER_READING))
        return [Subject(named, anywhere=True, may_write=True)]
    if command.endswith(_BUILT_ON_FUNCTIONS) or (command == "CREATE TYPE" and "subtype" in own.names):
        return [Subject(_calling_every_name(own), anywhere=True), Subject(own)]
    if command == "CREATE TRIGGER":
        return [Subject(own._replace(names=frozenset()), may_write=True)]
    if command == "CREATE RULE":
        rule = own._replace(empties=code.empties)
        return [Subject(rule, code.verbs, may_write=True)]
    if command == "CREATE VIEW" and script_verbs:
        # The script's other statements may write through it.
        return [Subject(own), Subject(_writing_every_name(own), script_verbs, may_write=True)]
    if command in _RUN_IN_READS:
        return [Subject(own)]
    return [] if command == "COMMENT" else None


def _definition(statement: Statement, code: Code, script_verbs: frozenset[str]) -> Subject:
    if statement.kind is StatementKind.DROP:
        # Undo computes a dropped table's checks and indexes again.
        return Subject(Code(code.names, murky=code.murky), _DEFINE)
    if (stored := _stored(statement, code, script_verbs)) is not None:
        return Subject(Code(), _DEFINE, stored=tuple(stored))
    # ON DELETE CASCADE writes nothing.
    writes_rows = any(write.kind in ROW_WRITES for write in statement.writes)
    if writes_rows:
        return Subject(_expression(code), _DEFINE | code.verbs)
    subject = Subject(_expression(code)._replace(targets=frozenset()), _DEFINE)
    if "enable" in code.names and not code.names.isdisjoint(("trigger", "rule")):
        wakened = Subject(_writing_every_name(code), _DEFINE | {"update"}, may_write=True)
        return subject._replace(stored=(wakened,))
    return subject


def _block(statement: Statement, script_verbs: frozenset[str]) -> Subject:
    """Nothing looks at the catalogue between a block's statements, so each name is looked for everywhere."""
    parts = []
    for text, is_statement in block_parts(statement.text):
        inner = analyze_sql(text).statements if is_statement else ()
        parts += [_subject(each, script_verbs) for each in inner] or [Subject(read_code(text))]
        parts.append(Subject(Code(read_code(text).names)))
    return Subject(
        _expression(*(part.code for part in parts)),
        frozenset[str]().union(*(part.verbs for part in parts)),
        anywhere=True,
        stored=tuple(each for part in parts for each in part.stored),
        new_names=frozenset[NewName]().union(*(part.new_names for part in parts)),
    )


def _subject(statement: Statement, script_verbs: frozenset[str]) -> Subject:
    if statement.command == "DO" and statement.kind is not StatementKind.OPAQUE:
        return _block(statement, script_verbs)
    code = read_code(statement.text)
    if statement.kind in _DEFINITIONS:
        return _definition(statement, code, script_verbs)._replace(new_names=_new_names(statement))
    own = _expression(code)
    if statement.kind is StatementKind.READ:
        return Subject(own._replace(targets=frozenset()))
    if statement.kind in ROW_WRITES and code.verbs:
        return Subject(own, code.verbs)
    if statement.command in _MAINTENANCE:
        return Subject(own, _DEFINE)
    verbs = {"truncate"} if statement.kind is StatementKind.TRUNCATE else {"define", "update"}
    return Subject(own._replace(targets=own.names), code.verbs | verbs)


_cached_subject = lru_cache(1024)(_subject)


def subjects(statements: Sequence[Statement]) -> list[Subject]:
    """One for each statement of a script. Those that differ only in their values are mostly equal."""
    writes_rows = any(statement.kind in ROW_WRITES for statement in statements)
    script_verbs = frozenset({"update"} if writes_rows else ())
    is_short = len(statements) == 1 and len(statements[0].text) < _CACHED_LENGTH
    return [(_cached_subject if is_short else _subject)(statement, script_verbs) for statement in statements]
