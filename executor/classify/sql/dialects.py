"""The dialects. Three engines have rules of their own; the others are read through sqlglot's tokenizer."""

from functools import lru_cache

from executor.model.errors import InputError

POSTGRES = "postgres"
MYSQL = "mysql"
SQLITE = "sqlite"
NATIVE = frozenset({POSTGRES, MYSQL, SQLITE})

_ALIASES = {"postgresql": POSTGRES, "mariadb": MYSQL, "sqlite3": SQLITE, "mssql": "tsql"}


@lru_cache(maxsize=64)
def resolve_dialect(name: str) -> str:
    dialect = _ALIASES.get(name.lower(), name.lower())
    if dialect in NATIVE:
        return dialect
    from sqlglot.dialects.dialect import Dialects

    known = sorted(member.value for member in Dialects if member.value)
    if dialect not in known:
        raise InputError(f"unknown SQL dialect {name!r}. Choose one of: {', '.join(known)}")
    return dialect
