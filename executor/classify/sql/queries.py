"""Queries and row writes. Writes, locks and calls are found on the tokens, so a failed parse hides none."""

from executor.classify.sql.calls import find_calls
from executor.classify.sql.dialects import MYSQL, POSTGRES, SQLITE
from executor.classify.sql.findings import Findings
from executor.classify.sql.shape import shape_of
from executor.classify.sql.tokens import STRING, VARIABLE, Span, SqlTokens, words
from executor.classify.sql.tree import ParsedQuery, read_tree
from executor.model.effects import EffectKind
from executor.model.sql import StatementKind, TableName

QUERY_STARTS = words("select with values table ( insert replace update delete merge")
LOCK_ROWS = "lock rows"

_MYSQL_MODIFIERS = words("low_priority high_priority delayed quick ignore")
_TEMPORARY = words("global local temp temporary unlogged table")
_LOCK_STRENGTHS = (("update",), ("share",), ("no", "key", "update"), ("key", "share"))
_BEFORE_COLUMN = words(". as , select")
_BEFORE_ACTION = words("for do then on")
# Transact-SQL needs no semicolon, and sqlglot would take the next statement's first word for an alias.
_STATEMENT_WORDS = words("""
    alter backup begin bulk checkpoint commit create dbcc delete deny disable drop enable exec execute grant insert
    kill merge reconfigure restore revert revoke rollback save setuser shutdown truncate update updatetext use
    waitfor writetext
""")
_LOCK_HINTS = words("updlock xlock holdlock tablock tablockx")


def read_query(tokens: SqlTokens, found: Findings) -> None:
    _QueryReader(tokens, found).read()


class _QueryReader:
    def __init__(self, tokens: SqlTokens, found: Findings) -> None:
        self.tokens = tokens
        self.keys = tokens.keys
        self.found = found
        self.declared: set[int] = set()  # names whose parenthesis holds columns, not arguments
        self.understood: set[int] = set()  # keywords that a rule has accounted for
        self.rewrites: dict[int, str] = {}
        # A target's name may be an alias. None stands for every table that is joined.
        self.targets: list[tuple[TableName | None, StatementKind, Span]] = []
        self.last_insert: int | None = None

    def read(self) -> None:
        tokens, found, keys = self.tokens, self.found, self.keys
        for index in [index for index, key in enumerate(keys) if key in _RULES]:
            if index not in self.understood and keys[index - 1] != ".":
                _RULES[keys[index]](self, index)
        functions = find_calls(tokens, found, self.declared)
        tree = read_tree(shape_of(tokens, functions, self.rewrites), tokens.dialect)
        for table in tree.reads:
            found.read(table)
        if self.targets:
            self._record_writes(tree)
        if tree.error:
            found.unreadable(tree.error)
        elif tree.writes and not self.targets:
            found.malformed("it writes to a table that cannot be told")
        if tokens.dialect == SQLITE and any(table.name == "pragma_optimize" for table in tree.reads):
            found.add(EffectKind.CHANGE, "update the planner's statistics")
        if not tokens.native:
            self._distrust_foreign()

    def _record_writes(self, tree: ParsedQuery) -> None:
        aliases = {} if self.tokens.dialect in (POSTGRES, SQLITE) else dict(tree.aliases)
        joined: list[TableName | None] = [*dict.fromkeys(aliases.values())] or [None]
        seen = set()
        for target, kind, span in self.targets:
            if target and target.schema is None and kind in (StatementKind.UPDATE, StatementKind.DELETE):
                target = aliases.get(target.name, target)
            if (target, kind) not in seen:
                seen.add((target, kind))
                for table in [target] if target else joined:
                    self.found.write(table, kind, span)

    def _drop(self, start: int, stop: int) -> None:
        self.rewrites.update(dict.fromkeys(range(start, stop), ""))
        self.understood.update(range(start, stop))

    def _target(self, verb: int, name: int, kind: StatementKind) -> int:
        table, stop = self.tokens.table(name)
        self.targets.append((table, kind, self.tokens.span(verb, max(stop, verb + 1))))
        self.understood.update(range(verb, stop))
        self.declared.add(stop - 1)
        return stop

    def _after_modifiers(self, verb: int) -> int:
        if self.tokens.dialect == MYSQL:
            stop = self.tokens.skip_any(verb + 1, _MYSQL_MODIFIERS)
        else:
            stop = verb + 3 if self.tokens.dialect == SQLITE and self.keys[verb + 1] == "or" else verb + 1
        self._drop(verb + 1, stop)
        return stop

    def with_list(self, index: int) -> None:
        tokens, keys = self.tokens, self.keys
        name = tokens.skip(index + 1, "recursive")
        while tokens.is_name(name) and keys[name] != "ordinality":
            body = tokens.after(name + 1) if keys[name + 1] == "(" else name + 1
            if keys[body] != "as":
                return
            self.declared.add(name)
            body = tokens.skip(tokens.skip(body + 1, "not"), "materialized")
            if keys[body] != "(":
                return
            rest = self._drop_search_and_cycle(tokens.after(body))
            if keys[rest] == "values":
                self.rewrites[rest] = "select"
            if keys[rest] != ",":
                return
            name = rest + 1

    def _drop_search_and_cycle(self, start: int) -> int:
        """SEARCH ... SET column, and CYCLE ... USING column. Neither can hold a parenthesis or a table."""
        keys = self.keys
        for opener, closer in (("search", "set"), ("cycle", "using")):
            stop = start
            while keys[start] == opener and keys[stop] not in (closer, "(", ")", ""):
                stop += 1
            if keys[stop] == closer:
                self._drop(start, stop + 2)
                start = stop + 2
        return start

    def insert(self, index: int) -> None:
        tokens, keys = self.tokens, self.keys
        if keys[index - 1] == "then" and keys[index] == "insert" and tokens.dialect != MYSQL:
            self.declared.add(index)
            return
        if keys[index + 1] == "(" or keys[index - 1] in _BEFORE_COLUMN:
            return
        name = self._after_modifiers(index)
        replaces = "replace" in keys[index:name] or keys[name] == "overwrite"
        if keys[name] in ("into", "overwrite"):
            name = tokens.skip(tokens.skip(name + 1, "into"), "table")
        elif tokens.dialect in (POSTGRES, SQLITE) or (keys[index] == "replace" and index > 0):
            return
        self.rewrites[index] = "insert"
        self.last_insert = len(self.targets)
        columns = self._target(index, name, StatementKind.UPSERT if replaces else StatementKind.INSERT)
        if keys[columns] == "(" and keys[columns + 1] not in QUERY_STARTS:
            inside = keys[columns + 1 : tokens.after(columns)]
            if "(" not in inside and ("[" in inside or "." in inside):  # sqlglot takes only plain columns
                self._drop(columns, tokens.after(columns))

    def update(self, index: int) -> None:
        tokens, keys = self.tokens, self.keys
        if keys[index - 1] == "do" or keys[index - 2 : index] == ["duplicate", "key"]:
            self.understood.add(index)
            self._make_upsert()
            return
        if keys[index - 1] in _BEFORE_COLUMN or keys[index - 1] in _BEFORE_ACTION:
            return
        name = tokens.skip(self._after_modifiers(index), "only")
        if keys[name] == "(" and tokens.dialect == POSTGRES:
            name += 1
        if not tokens.is_name(name) and tokens.dialect == POSTGRES:
            return
        stop = tokens.skip(tokens.table(name)[1], "as")
        if tokens.dialect == MYSQL and "set" not in keys[stop : stop + 2]:
            if index == 0 or keys[index - 1] == ")":
                self._update_joined(index)
            return
        self._target(index, name, StatementKind.UPDATE)
        if "replace" in keys[index:name]:
            self._target(index, name, StatementKind.DELETE)

    def _make_upsert(self) -> None:
        if self.last_insert is not None:
            table, _, span = self.targets[self.last_insert]
            self.targets[self.last_insert] = (table, StatementKind.UPSERT, span)

    def _update_joined(self, index: int) -> None:
        """MySQL's UPDATE a JOIN b writes the tables whose columns it assigns."""
        if self.targets:
            return
        assignments = self.tokens.find("set", start=index) or self.tokens.count
        for item in self.tokens.items(assignments + 1):
            column = item.table(0)[0]
            owner = TableName(None, column.schema) if column and column.schema else None
            self.targets.append((owner, StatementKind.UPDATE, self.tokens.span(index, index + 1)))

    def delete(self, index: int) -> None:
        tokens, keys = self.tokens, self.keys
        if keys[index - 1] in _BEFORE_COLUMN or keys[index - 1] in _BEFORE_ACTION:
            return
        name = self._after_modifiers(index)
        if keys[name] == "from":
            name = tokens.skip(name + 1, "only")
        elif tokens.dialect in (POSTGRES, SQLITE):
            return
        while True:
            stop = self._target(index, tokens.skip(name, "("), StatementKind.DELETE)
            index = name = tokens.skip(stop, ".", "*") + 1
            if keys[name - 1] != "," or tokens.dialect != MYSQL:
                return

    def merge(self, index: int) -> None:
        if self.keys[index + 1] == "into" or index == 0:
            name = self.tokens.skip(self.tokens.skip(index + 1, "into"), "only")
            self._target(index, name, StatementKind.MERGE)

    def into(self, index: int) -> None:
        tokens, keys = self.tokens, self.keys
        if keys[index - 1] == "as":
            return
        if keys[index + 1] in ("outfile", "dumpfile") and tokens.dialect != POSTGRES:
            self.found.add(EffectKind.SEND, "write a file on the server", span=tokens.span(index, index + 3))
            self._drop(index, index + 3)
        elif keys[index + 1] == VARIABLE:
            self.assignment(index)
            self._drop(index, tokens.skip_any(index + 1, frozenset({VARIABLE, ","})))
        else:
            name = tokens.skip_any(index + 1, _TEMPORARY)
            if not tokens.is_name(name) and name > index + 1:  # INTO temp FROM ...
                name -= 1
            self._drop(index, self._target(index, name, StatementKind.CREATE))

    def assignment(self, index: int) -> None:
        if self.tokens.dialect == MYSQL:
            self.found.add(EffectKind.CHANGE, "set a variable of the connection")

    def for_clause(self, index: int) -> None:
        tokens, keys = self.tokens, self.keys
        if keys[index - 2 : index] == ["next", "value"]:
            self.found.add(EffectKind.CHANGE, "advance a sequence", span=tokens.span(index - 2, index + 2))
            self._drop(index - 2, index + 1)
        elif tokens.at(index + 1, "read", "only"):
            self._drop(index, index + 3)
        elif strength := next((phrase for phrase in _LOCK_STRENGTHS if tokens.at(index + 1, *phrase)), None):
            stop = index + 1 + len(strength)
            while keys[stop] in ("of", ",") and tokens.is_name(stop + 1):
                stop = tokens.table(stop + 1)[1]
            self._lock(index, tokens.skip(tokens.skip(stop, "nowait"), "skip", "locked"))

    def lock_clause(self, index: int) -> None:
        if self.tokens.at(index + 1, "in", "share", "mode"):
            self._lock(index, index + 4)

    def _lock(self, start: int, stop: int) -> None:
        self._drop(start, stop)
        self.found.locks = True
        self.found.add(EffectKind.CHANGE, LOCK_ROWS, span=self.tokens.span(start, stop))

    def _distrust_foreign(self) -> None:
        keys = self.keys
        for index, key in enumerate(keys):
            if (
                key in _STATEMENT_WORDS
                and index not in self.understood
                and keys[index - 1] not in (".", "then")
            ):
                self.found.opaque(f"run {key.upper()}, which may start another statement")
            elif key == STRING and keys[index - 1] in ("from", "join"):
                self.found.fetch("read a file or a URL", self.tokens.spans[index])
            elif key in _LOCK_HINTS:
                self._lock(index, index + 1)
            elif key == "nextval":
                self.found.add(EffectKind.CHANGE, "advance a sequence", span=self.tokens.spans[index])


_RULES = {
    "with": _QueryReader.with_list,
    "insert": _QueryReader.insert,
    "replace": _QueryReader.insert,
    "update": _QueryReader.update,
    "delete": _QueryReader.delete,
    "merge": _QueryReader.merge,
    "into": _QueryReader.into,
    ":=": _QueryReader.assignment,
    "for": _QueryReader.for_clause,
    "lock": _QueryReader.lock_clause,
}
