"""All that a statement can set off, by the catalogue: views, policies, triggers, defaults and functions.

A function's declared volatility is only a hint, so its source is read wherever there is one. What has no source,
or builds its SQL at run time, is opaque. Overloads are told apart by schema and by the number of their arguments.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from executor.sql.engine import Engine, Risk
from executor.sql.postgres.code import Call, Code, read_code
from executor.sql.postgres.functions import Behaviour, Function, behaviour, local_setting, sql_in_arguments
from executor.sql.postgres.lookups import AMBIENT, BUILT_IN_NAMES, FUNCTIONS, RELATIONS, CatalogueReader
from executor.sql.postgres.role import contains_functions
from executor.sql.postgres.session import Command, array
from executor.sql.postgres.subject import Subject
from executor.sql.server import CatalogueWalk, StatementReach

_HOLD_CREDENTIALS = frozenset(
    {"pg_authid", "pg_shadow", "pg_user_mapping", "pg_user_mappings", "pg_subscription"}
    | {"pg_hba_file_rules", "pg_ident_file_mappings", "pg_file_settings", "user_mapping_options"}
)
# Settings that change neither a limit of ours, nor what a name means, nor how a value is written.
_TUNING = re.compile(r"(enable_|hnsw\.|ivfflat\.|pg_trgm\.).+|client_min_messages|jit|work_mem")


@dataclass(slots=True)
class PostgresReach(StatementReach):
    # The oids of the tables that it may write.
    tables: set[int] = field(default_factory=set)
    writes_catalogue: bool = False
    # A definition's own statements or calls write rows.
    defines_and_writes: bool = False
    verbs: set[str] = field(default_factory=set)

    @property
    def removes_rows(self) -> bool:
        return bool(self.verbs - {"insert", "define"})

    def _is_contained(self, engine: Engine) -> bool:
        return contains_functions(engine.verify())


class _Via(IntEnum):
    """How code is reached, from the most plainly to the least."""

    TEXT = 0  # it is the statement
    CALL = 1  # through calls of functions that are declared volatile
    DISGUISE = 2  # through what looks like a read: a view, `x.f`, or a function that is not declared volatile
    TABLE = 3  # the owner attached it to a table or a type, and it runs with no say of the statement's author


class _Place(NamedTuple):
    via: _Via
    # The search path is not known, so a name may mean something of any schema.
    anywhere: bool


class _PostgresWalk(CatalogueWalk):
    """One pass, which takes `verbs` for all the ways in which rows are written."""

    def __init__(self, catalogue: CatalogueReader, subject: Subject, verbs: frozenset[str]) -> None:
        super().__init__()
        self._catalogue = catalogue
        self._subject, self._verbs = subject, verbs
        self.reach = PostgresReach(verbs=set(verbs))
        self._pending: defaultdict[_Place, set[Code]] = defaultdict(set)
        self._ambient_modes = (str(bool(verbs)), str("define" in verbs))
        self._signs = ""
        self._types: set[str] = set()
        # What the owner attached is part of any write, but it would be a surprise in a read.
        self._in_tables: dict[str, Risk] = {}

    def run(self) -> PostgresReach:
        subject = self._subject
        code = subject.code
        if "define" in subject.verbs and self._verbs != {"define"}:
            # What it defines may carry its writes to any table that it names.
            code = code._replace(targets=code.names)
        self._code("", code, _Place(_Via.TEXT, subject.anywhere))
        while self._pending:
            place = min(self._pending)
            self._follow(self._pending.pop(place), place)
            if not self._pending:
                self._follow_ambient()
        if not subject.verbs and Risk.WRITES_ROWS not in self.reach.risks.values():
            self.reach.risks |= self._in_tables
        return self.reach

    def _follow(self, codes: set[Code], place: _Place) -> None:
        names = {name for code in codes for name in code.names}
        targets = {name for code in codes for name in code.targets}
        calls = [call for code in codes for call in code.calls if self._is_new(call, place.anywhere)]
        self._signs += " ".join(code.signs for code in codes)
        self._types |= names
        verbs, anywhere, path = self._verbs, str(place.anywhere), self._catalogue.schemas
        lookups: dict[str, Command] = {}
        if names:
            modes = (self.reach.removes_rows, "truncate" in verbs, "define" in verbs)
            lookups[RELATIONS] = (RELATIONS, array(names), array(targets), path, anywhere, *map(str, modes))
        if calls:
            counts = (-1 if call.arguments is None else len(call.arguments) for call in calls)
            columns = ((call.name for call in calls), (call.schema or "" for call in calls), counts)
            lookups[FUNCTIONS] = (FUNCTIONS, *map(array, columns), anywhere, path)
        if self._ambient_modes not in self._catalogue.ambient:
            lookups[AMBIENT] = (AMBIENT, *self._ambient_modes)
        if not lookups:
            return
        found = dict(zip(lookups, self._catalogue.rows(*lookups.values()), strict=True))
        if AMBIENT in found:
            self._catalogue.ambient[self._ambient_modes] = found[AMBIENT]
        for row in found.get(RELATIONS, ()):
            if self._is_new("relation", *row[:2], place.anywhere):
                self._relation(place, *row)
        for row in found.get(FUNCTIONS, ()):
            self._function(Function(*row[1:]), calls[row[0]], place)

    def _follow_ambient(self) -> None:
        for spelling, types, text in self._catalogue.ambient[self._ambient_modes]:
            is_due = spelling in self._signs if spelling else not types or not self._types.isdisjoint(types)
            if is_due and self._is_new("ambient", text):
                self._pending[_Place(_Via.TABLE, anywhere=True)].add(self._read(text))

    def _read(self, text: str | None) -> Code:
        code = read_code(text or "")
        if code.murky:
            self._opaque("use a name that cannot be read from the text")
        return code

    def _opaque(self, reason: str) -> None:
        self.reach.risks[reason] = Risk.OPAQUE

    def _changes(self, reason: str, via: _Via, risk: Risk) -> None:
        """Something that needs a transaction that may write. It asks only where it passes for a read."""
        if via is _Via.TABLE:
            self._in_tables[reason] = risk if risk is Risk.HOLDS else Risk.WRITES
        elif risk is Risk.HOLDS and self._subject.verbs:
            return
        elif via is _Via.DISGUISE and risk is not Risk.HOLDS:
            self.reach.risks.setdefault(reason, Risk.WRITES)
        else:
            self.reach.risks[reason] = risk

    def _notifies(self, what: str, via: _Via) -> None:
        """It is sent at COMMIT, and no undo recalls it. So it passes only as the database's own word of a write."""
        if not self._subject.may_write and (via is _Via.TEXT or not self._verbs):
            self._opaque(f"{what}notify other connections")

    def _sets(self, setting: str | None, what: str, via: _Via) -> None:
        """An application's own setting, such as `app.tenant`, may say who is asking: only its own code may set it."""
        if setting and (_TUNING.fullmatch(setting) or ("." in setting and via is not _Via.TEXT)):
            self._changes(f"change {setting} until the transaction ends", via, Risk.HOLDS)
        else:
            self._opaque(
                f"{what}change {setting or 'a setting'}, which no rollback is known to make harmless"
            )

    def _code(self, name: str, code: Code, place: _Place) -> None:
        """The body of the function `name`, or with no name the subject's own code."""
        via = place.via
        what = f"run the function {name}, which would " if name else ""
        if code.murky:
            self._opaque("use a name that cannot be read from the text")
        if code.unaccountable:
            self._opaque(f"{what}do more than read and write rows")
        if code.empties and via is not _Via.TABLE:
            self.reach.risks[f"{what}delete every row of a table"] = Risk.WRITES
        if code.verbs and name:
            self.reach.verbs |= code.verbs
            self._changes(f"run the function {name}, which writes", via, Risk.WRITES_ROWS)
        if code.holds:
            self._changes(f"{what}hold locks until the transaction ends", via, Risk.HOLDS)
        if code.notifies:
            self._notifies(what, via)
        for setting in code.settings:
            self._sets(setting, what, via)
        self._pending[place].add(code)

    def _relation(
        self,
        place: _Place,
        oid: int,
        is_written: bool,
        name: str,
        kind: str,
        shows_secrets: bool,
        query: str | None,
        attached: list[str],
        rules: list[str],
        types: list[str],
    ) -> None:
        if kind == "f":
            self._opaque(f"use the foreign table {name}, which is outside the database")
        elif oid < 16384 and name in _HOLD_CREDENTIALS:
            # Any role may list the subscriptions, and the server keeps their one secret column from it.
            if shows_secrets or place.via is not _Via.TEXT:
                self._opaque(f"use {name}, which holds credentials")
        elif is_written and kind == "r" and oid >= 16384:
            self.reach.tables.add(oid)
        self.reach.writes_catalogue |= is_written and oid < 16384
        self._types.update(types)
        for code in map(self._read, attached):
            # A deferred trigger runs under whatever search path is set by then.
            anywhere = place.anywhere or "deferrable" in code.names
            self._pending[_Place(_Via.TABLE, anywhere)].add(code._replace(targets=frozenset()))
        for rule in map(self._read, rules):
            self._pending[place._replace(via=_Via.TABLE)].add(rule)
            self.reach.verbs |= rule.verbs
            if oid < 16384:
                self._opaque(f"set off a rule on {name}, which does more than write rows")
        if query:
            view, via = self._read(query), max(place.via, _Via.DISGUISE)
            if view.holds:
                self._changes(f"use the view {name}, which locks rows", via, Risk.HOLDS)
            targets = view.names if is_written else frozenset()
            self._pending[place._replace(via=via)].add(view._replace(targets=targets))

    def _function(self, function: Function, call: Call, place: _Place) -> None:
        name, caller = function.name, place
        if call.is_attribute or function.volatility != "v":
            place = place._replace(via=max(place.via, _Via.DISGUISE))
        if place.via is not _Via.TABLE and not function.is_stock:
            self.reach.custom.append(name)
        if function.defaults:
            self._pending[place].add(self._read(function.defaults))
        if function.source is None:
            self._compiled(function, call, place if call.is_attribute else caller)
            return
        inside = _Place(max(place.via, _Via.CALL), place.anywhere or function.has_own_path)
        if self._is_new("function", function.oid, inside):
            body = read_code(function.source)
            is_unaccountable = body.unaccountable or function.alters_reading
            is_believed = behaviour(function) is Behaviour.HARMLESS
            self._code(name, body._replace(unaccountable=is_unaccountable and not is_believed), inside)

    def _compiled(self, function: Function, call: Call, place: _Place) -> None:
        name, via = function.name, place.via
        match behaviour(function):
            case Behaviour.HARMLESS:
                pass
            case Behaviour.WAITS:
                self.reach.risks[f"run the function {name}, which waits"] = Risk.STALLS
            case Behaviour.HOLDS:
                self._changes(
                    f"run the function {name}, which lasts until the transaction ends", via, Risk.HOLDS
                )
            case Behaviour.ADVANCES_A_SEQUENCE:
                self.reach.advances_sequences = True
                if not self._verbs:
                    # No rollback sets it back, so what passes for a read is not even tried first.
                    self.reach.risks["advance a sequence"] = Risk.HOLDS if via <= _Via.CALL else Risk.OPAQUE
            case Behaviour.NOTIFIES:
                self._notifies("", via)
            case Behaviour.SETS:
                self._sets(local_setting(call), "call set_config to ", via)
            case Behaviour.RUNS_ITS_ARGUMENTS if (texts := sql_in_arguments(function, call)) is not None:
                for text in texts:
                    self._code(name, read_code(text), place)
            case _:
                self._opaque(f"run the function {name}, whose effects no rollback is known to take back")


def _walk(catalogue: CatalogueReader, subject: Subject) -> PostgresReach:
    verbs = subject.verbs
    reach = _PostgresWalk(catalogue, subject, verbs).run()
    # A write that was found on the way sets off more: triggers, defaults and cascades.
    while reach.verbs != verbs:
        verbs = frozenset(reach.verbs)
        reach = _PostgresWalk(catalogue, subject, verbs).run()
    return reach


def _shadowed(catalogue: CatalogueReader, subject: Subject) -> list[str]:
    """The built-ins whose names it gives away. A closer overload or a temporary table is found before them."""
    functions = [name for name, is_function in subject.new_names if is_function]
    tables = [name for name, is_function in subject.new_names if not is_function and name.startswith("pg_")]
    if not (functions or tables):
        return []
    return [name for (name,) in catalogue.rows((BUILT_IN_NAMES, array(functions), array(tables)))[0]]


def _harm_of_stored(catalogue: CatalogueReader, stored: Subject) -> list[str]:
    """The application runs stored code with its own rights, where nothing gates it or limits its time."""
    reach = _walk(catalogue, stored)
    expected = {Risk.HOLDS, Risk.WRITES_ROWS} if stored.may_write else {Risk.HOLDS}
    reasons = [reason for reason, risk in reach.risks.items() if risk not in expected]
    if reach.writes_catalogue:
        reasons.append("write to the system catalogue")
    return reasons


def trace(catalogue: CatalogueReader, subject: Subject) -> PostgresReach:
    reach = _walk(catalogue, subject)
    writes = subject.verbs - {"define"} or Risk.WRITES_ROWS in reach.risks.values()
    reach.defines_and_writes = "define" in subject.verbs and bool(writes)
    for name in _shadowed(catalogue, subject):
        reach.risks[f"define what queries could take for the built-in {name}"] = Risk.OPAQUE
    for stored in subject.stored:
        for reason in _harm_of_stored(catalogue, stored):
            reach.risks[f"store code that can later {reason}"] = Risk.OPAQUE
    return reach
