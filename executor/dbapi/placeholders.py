"""The `%s` and `%(name)s` of psycopg and PyMySQL, under which `%%` means `%` even inside a string."""

import re
from collections.abc import Callable, Mapping

from executor.dbapi.errors import ProgrammingError
from executor.sql.parameters import Parameters
from executor.sql.script import read_script

_FORMAT = re.compile(r"%%|%(?:\(([^)]+)\))?[sbt]")
_MAY_BE_OTHER_STYLE = re.compile(r"\?|\$1|(?<!:):[A-Za-z_]")


def adapted(sql: str, parameters: Parameters, adapt: Callable[[object], object]) -> Parameters:
    """A dict may hold more than the SQL names, and that may be of any type."""
    if isinstance(parameters, Mapping):
        return {name: adapt(value) for name, value in parameters.items() if str(name) in sql}
    return list(map(adapt, parameters))


def has_format_style(sql: str, dialect: str) -> bool:
    """A text with `?`, `$1` or `:name` is left as it is, so its `LIKE '%s%'` stays a pattern."""
    if "%" not in sql:
        return False
    if not _MAY_BE_OTHER_STYLE.search(sql):
        return True
    statements = read_script(sql, dialect).statements
    marks = {each.text[start] for each in statements for (start, _), _ in each.placeholders}
    return not marks or "%" in marks


def replace_formats(sql: str, parameters: Parameters, place: Callable[[str | int, object], str]) -> str:
    """`place` is given each placeholder's name or position with its value, and returns the text for it."""
    used = 0

    def replacement(match: re.Match[str]) -> str:
        nonlocal used
        if match[0] == "%%":
            return "%"
        if not parameters and not match[1]:
            return match[0]
        if isinstance(parameters, Mapping) != bool(match[1]):
            raise ProgrammingError("%s takes its value from a list, and %(name)s from a dict.")
        if isinstance(parameters, Mapping):
            if match[1] not in parameters:
                raise ProgrammingError(f"the SQL has {match[0]}, and no parameter has that name.")
            return place(match[1], parameters[match[1]])
        used += 1
        return place(used, parameters[used - 1]) if used <= len(parameters) else ""

    text = _FORMAT.sub(replacement, sql)
    if not isinstance(parameters, Mapping) and used != len(parameters):
        raise ProgrammingError(f"the SQL takes {used} parameters, and {len(parameters)} were given.")
    return text
