"""What a function does whose source cannot be read: a built-in, or one that is compiled."""

import re
import tomllib
from enum import Enum, auto
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from executor.classify.sql.functions import pure_functions
from executor.classify.sql.tokens import words
from executor.sql.postgres.code import Call

_COMPILED = ("c", "internal")
_LAST_FOR_THE_TRANSACTION = words("""
    pg_advisory_xact_lock pg_advisory_xact_lock_shared pg_try_advisory_xact_lock pg_try_advisory_xact_lock_shared
    pg_current_xact_id txid_current
""")
_RUN_THEIR_ARGUMENTS = ("crosstab", "connectby", "query_to_xml", "ts_stat")
# Not volatile, and yet they run SQL that their arguments only hint at, or read files.
_DECEPTIVE = ("table_to_xml", "schema_to_xml", "database_to_xml", "xpath_table", "pg_config")
# connectby pastes its arguments together, so none may open a quote, a comment or a call for the next.
_PLAIN_FRAGMENT = re.compile(r'(?:[\w.~>|,/ ]|"\w+"|-(?!-|$))*')


class Function(NamedTuple):
    """A row of the catalogue. `source` is None unless it is SQL or PL/pgSQL, or stands for an aggregate's parts."""

    oid: int
    name: str
    volatility: str
    language: str
    source: str | None
    defaults: str | None
    # The extension that it is part of, if only a superuser could have written it.
    extension: str | None
    # Its name in its library, if it is compiled.
    symbol: str
    # Only the server can call it, as a part of an index or an aggregate.
    takes_internal: bool
    # Its settings change how its text is read, or what the server counts.
    alters_reading: bool
    # It may find other tables and functions by a name than its caller would.
    has_own_path: bool

    @property
    def is_built_in(self) -> bool:
        return self.oid < 16384

    @property
    def is_stock(self) -> bool:
        """It came with the server or with an extension."""
        is_alias = self.language == "internal" and self.volatility == "i"
        return self.is_built_in or self.extension is not None or is_alias


class Behaviour(Enum):
    HARMLESS = auto()
    WAITS = auto()
    HOLDS = auto()  # takes a lock or an id that ends with the transaction
    ADVANCES_A_SEQUENCE = auto()
    NOTIFIES = auto()
    SETS = auto()  # set_config
    RUNS_ITS_ARGUMENTS = auto()
    UNKNOWN = auto()


_BY_NAME = {
    "nextval": Behaviour.ADVANCES_A_SEQUENCE,
    "pg_notify": Behaviour.NOTIFIES,
    "set_config": Behaviour.SETS,
    **dict.fromkeys(("bernoulli", "system"), Behaviour.HARMLESS),  # TABLESAMPLE's methods
    **dict.fromkeys(("pg_sleep", "pg_sleep_for", "pg_sleep_until"), Behaviour.WAITS),
    **dict.fromkeys(_LAST_FOR_THE_TRANSACTION, Behaviour.HOLDS),
}


@cache
def harmless_in_extensions() -> dict[str, frozenset[str]]:
    listed = tomllib.loads((files(__package__) / "harmless.toml").read_text("utf-8"))
    return {extension: words(names) for extension, names in listed.items()}


def behaviour(function: Function) -> Behaviour:
    name = function.name
    if function.is_built_in and name in _BY_NAME:
        return _BY_NAME[name]
    if name in harmless_in_extensions().get(function.extension or "", ()):
        return Behaviour.HARMLESS
    if not (function.is_built_in or function.language in _COMPILED):
        is_believed = function.extension is not None and function.volatility == "i"
        return Behaviour.HARMLESS if is_believed else Behaviour.UNKNOWN
    if any(each.startswith(_DECEPTIVE) for each in (name, function.symbol)):
        return Behaviour.UNKNOWN
    if any(each.startswith(_RUN_THEIR_ARGUMENTS) for each in (name, function.symbol)):
        return Behaviour.RUNS_ITS_ARGUMENTS
    if function.takes_internal and function.extension:
        return Behaviour.HARMLESS
    is_listed = function.is_built_in and name in pure_functions("postgres")
    return Behaviour.HARMLESS if is_listed or function.volatility != "v" else Behaviour.UNKNOWN


def sql_in_arguments(function: Function, call: Call) -> list[str] | None:
    """The SQL that a call of `crosstab` or its like runs, or None if the text does not show it."""
    texts = [text for text in call.arguments or () if text is not None]
    if not texts or len(texts) != len(call.arguments or ()) or function.defaults:
        return None
    if "connectby" in function.symbol and not all(map(_PLAIN_FRAGMENT.fullmatch, texts)):
        return None
    return texts


def local_setting(call: Call) -> str | None:
    """What a call of `set_config` sets, if the text shows that, and it ends with the transaction."""
    match call.arguments:
        case (str(name), _, "true"):
            return name.lower()
    return None
