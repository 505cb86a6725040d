"""Definitions as SHOW CREATE gives them, and what it takes to send them back."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from executor.model.errors import UndoConflict
from executor.model.rows import Row
from executor.sql.engine import NotCaptured, StatementFailed
from executor.sql.mysql.reach import TableName
from executor.sql.mysql.role import Privileges
from executor.sql.mysql.session import EXACT, MysqlSession
from executor.sql.mysql.tables import sql_name
from executor.sql.mysql.undo import is_locked_out
from executor.sql.mysql.values import literal

NAME = r"`(?:[^`]|``)+`"
_STRING = r"'(?:[^'\\]|\\.|'')*'"
_COUNTER = re.compile(r"^(\) ENGINE=\w+) AUTO_INCREMENT=(\d+)", re.MULTILINE)
# What SHOW CREATE shows for a character that it cannot, and a FLOAT that it may have rounded.
_LOST_CHARACTER = re.compile(rf"(?:COMMENT[ =]{_STRING}|{NAME})|(?P<value>{_STRING})")
_ROUNDED = re.compile(rf"^  {NAME} float (?:[\w ]+ )?DEFAULT '?-?[0.]*(?:\d\.?){{6}}", re.MULTILINE)
_ANY_DEFINER = ("SUPER", "SET USER", "SET_USER_ID", "SET_ANY_DEFINER")
SHOWING = {**EXACT, "sql_quote_show_create": "1"}


def _show(session: MysqlSession, what: str, name: TableName) -> Row:
    with session.using({**SHOWING, "character_set_results": "binary"}):
        (row,) = session.rows(f"SHOW CREATE {what} {sql_name(name)}")
    return tuple(value.decode(errors="replace") if isinstance(value, bytes) else value for value in row)


def definition_of(session: MysqlSession, name: TableName) -> str:
    """Of a table or a view."""
    return str(_show(session, "TABLE", name)[1])


def counter_in(definition: str) -> int:
    return int(found[2]) if (found := _COUNTER.search(definition)) else 0


def without_counter(definition: str) -> str:
    return _COUNTER.sub(r"\1", definition)


def require_faithful(text: str, label: str) -> None:
    values = (found["value"] or "" for found in _LOST_CHARACTER.finditer(text))
    if "\ufffd" in text or any("?" in value for value in values) or _ROUNDED.search(text):
        raise NotCaptured(f"the server may not show a default or a member in {label} exactly")


def resendable(session: MysqlSession, text: str, definition: str) -> str:
    """MySQL shows the collation that a column inherits, and would take that for the column's own."""
    inherited = re.search(r"^\) ENGINE=.*? COLLATE=(\w+)", definition, re.MULTILINE)
    if session.is_mariadb or not inherited:
        return text
    column = rf"^( *{NAME} \w+(?:\((?:{_STRING}|[^')])*\))?) COLLATE {inherited[1]}\b"
    return re.sub(column, r"\1", text, flags=re.MULTILINE)


class StoredCode(NamedTuple):
    """A trigger or a view, with the settings under which it was made."""

    text: str
    settings: dict[str, str]


def stored_code(session: MysqlSession, what: str, name: TableName, definer: str) -> StoredCode:
    """Raises NotCaptured unless this login could make it again."""
    row, privileges = _show(session, what, name), Privileges(session)
    modes, text, client, collation = row[1:5] if what == "TRIGGER" else ("", *row[1:4])
    ((user, is_guarded),) = session.rows(
        "SELECT current_user(), @@log_bin AND NOT @@log_bin_trust_function_creators"
    )
    about = f"the {what.lower()} {name[1]}"
    if definer != user and all(privileges.lacks(None, privilege) for privilege in _ANY_DEFINER):
        raise NotCaptured(f"only its definer or an administrator could make {about} again")
    if what == "TRIGGER" and is_guarded and privileges.lacks(None, "SUPER"):
        raise NotCaptured(f"with the binary log on, only an administrator could make {about} again")
    if "\ufffd" in text or not (text.isascii() or client.startswith("utf8")):
        raise NotCaptured(f"{about} was not written in UTF-8")
    settings = {"sql_mode": modes, "character_set_client": client, "collation_connection": collation}
    return StoredCode(text, {setting: literal(value) for setting, value in settings.items()})


@contextmanager
def as_conflict(label: str, what: str) -> Iterator[None]:
    """The server's own message may quote a row."""
    try:
        yield
    except StatementFailed as failure:
        if is_locked_out(failure):
            raise
        raise UndoConflict(f"later work is in the way of {what} (error {failure.code})", (label,)) from None
