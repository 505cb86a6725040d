"""Keeping triggers from firing again during an undo, since what they wrote is among the captured rows.

ALTER TABLE ... DISABLE TRIGGER would lock every other writer out. A trigger's function can be replaced with no lock
on any table, and is put back before the transaction ends, so no other session ever sees the replacement.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from executor.model.errors import UndoConflict
from executor.sql.mentions import scan, tokens
from executor.sql.postgres.session import PostgresSession, Prepared, array, quote

# The bits of pg_trigger.tgtype.
_EACH_ROW, _BEFORE, INSERT, DELETE, UPDATE = 1, 2, 4, 8, 16
# A cascade fires the statement triggers of the table that it reaches, even if it finds no row there.
_TRIGGERS = Prepared("""
SELECT t.oid, tgrelid <> t.oid, tgrelid::regclass::text, quote_ident(tgname), tgtype, tgenabled::text,
  pg_has_role(relowner, 'USAGE'), p.oid,
  pg_has_role(proowner, 'USAGE') AND has_schema_privilege(pronamespace, 'CREATE') AND p.oid >= 16384
    AND has_language_privilege('plpgsql', 'USAGE') AND (current_setting('is_superuser')::bool OR lanname = 'plpgsql'
      AND NOT EXISTS (SELECT FROM unnest(proconfig) setting WHERE setting NOT LIKE 'search\\_path=%')),
  CASE lanname WHEN 'plpgsql' THEN prosrc ELSE '' END, tgqual IS NOT NULL OR tgattr::text <> '',
  CASE WHEN proname IN ('moddatetime', 'insert_username') AND lanname = 'c'
    THEN convert_from(rtrim(tgargs, '\\x00'), getdatabaseencoding()) END
FROM unnest($1::oid[]) t(oid), LATERAL (
    SELECT t.oid UNION SELECT conrelid FROM pg_constraint
    WHERE confrelid = t.oid AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))) reached(oid)
  JOIN pg_trigger ON tgrelid = reached.oid JOIN pg_class c ON c.oid = tgrelid
  JOIN pg_proc p ON p.oid = tgfoid JOIN pg_language l ON l.oid = prolang
WHERE NOT tgisinternal AND tgenabled IN ('O', 'A') AND (tgrelid = t.oid OR tgtype & 1 = 0)
""")
_FUNCTIONS = """
SELECT format('%s.%I()', pronamespace::regnamespace, proname), pg_get_functiondef(oid),
  CASE WHEN proisstrict THEN 'STRICT' ELSE 'CALLED ON NULL INPUT' END
FROM pg_proc WHERE oid = ANY($1::oid[]) ORDER BY oid
"""
_DO_NOTHING = """RETURNS trigger LANGUAGE plpgsql
AS $$BEGIN IF TG_OP = 'DELETE' THEN RETURN OLD; END IF; RETURN NEW; END$$"""
_ASSIGNMENT = re.compile(r"(?:(?<=;)|\b(?:begin|then|else)) \S+ \. (\S+) (?:: )?= ([^;]*);")
_ONE = re.compile(r"[^\d.]1")
_OF_THE_MOMENT = re.compile(
    r"\b(now|(current|clock|statement|transaction)_timestamp|localtimestamp|current_date|(current|session)_user"
    r"|txid_current|pg_current_xact_id|nextval)\b"
)


class Trigger(NamedTuple):
    # The table whose rows are put back, and whether the trigger is on another, which a cascade reaches.
    written: int
    is_on_child: bool
    table: str
    name: str
    type: int
    mode: str
    table_is_ours: bool
    function: int
    replaceable: bool
    source: str
    has_condition: bool
    stamped: str | None

    @property
    def label(self) -> str:
        return f"{self.name} ON {self.table}"

    def fires_on(self, events: int) -> bool:
        if self.is_on_child:
            return bool(events & (DELETE | UPDATE) and self.type & (DELETE | UPDATE))
        return bool(self.type & events)


def triggers_of(session: PostgresSession, oids: Iterable[int]) -> list[Trigger]:
    tables = list(oids)
    return [Trigger(*row) for row in session.look_up(_TRIGGERS, array(tables))] if tables else []


def _stamps_in(source: str) -> set[str]:
    words = []
    for kind, word, end in tokens(source, "postgres"):
        is_one = kind == "value" and _ONE.search(source, max(0, end - 2), end)
        words.append("1" if is_one else "'" if kind == "value" else word.replace(" ", "\0"))
    text = " ".join(words)
    stamps, others = set[str](), set[str]()
    for column, value in _ASSIGNMENT.findall(text):
        counts_up = re.fullmatch(rf"(coalesce \( )?(old|new) \. {re.escape(column)} (, \S \) )?\+ 1 ", value)
        # A value that is worked out from other columns would be stale once those are put back.
        reads_the_row = set(re.findall(r"\b(?:old|new) \. (\S+)", value)) - {column}
        is_stamp = counts_up or (_OF_THE_MOMENT.search(value) and not reads_the_row)
        if value != f"old . {column} ":
            (stamps if is_stamp else others).add(column.replace("\0", " "))
    return stamps - others


def stamps(triggers: Iterable[Trigger], assigned: Iterable[str]) -> set[str]:
    """The columns in which a trigger notes when, how often or by whom a row was updated. Always quoted.

    One that the action `assigned` is among them only if the trigger overwrites it whatever happens.
    """
    names: set[str] = set()
    for trigger in triggers:
        if trigger.type & (_EACH_ROW | _BEFORE | UPDATE) == _EACH_ROW | _BEFORE | UPDATE:
            own = {trigger.stamped} if trigger.stamped else _stamps_in(trigger.source)
            if trigger.has_condition or {"if", "case", "coalesce"} & scan(trigger.source, "postgres").words:
                own -= set(assigned)
            names |= own
    return set(map(quote, names))


@contextmanager
def silenced(session: PostgresSession, triggers: list[Trigger]) -> Iterator[None]:
    """After an error the functions stay replaced, so the caller must roll back."""
    if not triggers:
        yield
        return
    oids = array({trigger.function for trigger in triggers})
    # This changes nothing. It keeps others from changing a function between our reading it and putting it back.
    session.send(
        *(f"ALTER FUNCTION {name} {as_it_is}" for name, _, as_it_is in session.look_up(_FUNCTIONS, oids))
    )
    functions = session.look_up(_FUNCTIONS, oids)
    replacements = [f"CREATE OR REPLACE FUNCTION {name} {_DO_NOTHING}" for name, *_ in functions]
    session.send("SET LOCAL check_function_bodies = off", *replacements)
    yield
    if session.look_up(_FUNCTIONS, oids, first=[definition for _, definition, _ in functions]) != functions:
        raise UndoConflict("a trigger's function would not be left as it is", (triggers[0].table,))


@contextmanager
def disabled(session: PostgresSession, triggers: list[Trigger]) -> Iterator[None]:
    """The last resort. Its lock is taken only when no other writer is about, so nobody queues behind a wait."""
    distinct = {trigger.label: trigger for trigger in triggers}.values()
    for trigger in distinct:
        session.send(
            f"LOCK TABLE ONLY {trigger.table} IN SHARE ROW EXCLUSIVE MODE NOWAIT",
            f"ALTER TABLE ONLY {trigger.table} DISABLE TRIGGER {trigger.name}",
        )
    yield
    for trigger in distinct:
        enable = "ENABLE ALWAYS" if trigger.mode == "A" else "ENABLE"
        session.send(f"ALTER TABLE ONLY {trigger.table} {enable} TRIGGER {trigger.name}")
