"""Matching values to placeholders. Only the placeholders are rewritten: no value enters the text."""

from collections.abc import Mapping, Sequence

from executor.model.errors import InputError
from executor.model.sql import Statement
from executor.sql.engine import Query

Parameters = Sequence[object] | Mapping[str, object]


def bind(statements: Sequence[Statement], parameters: Parameters, style: str) -> list[Query]:
    """Unnumbered placeholders take the values in order, across all statements of a script."""
    queries = []
    given = wanted = 0
    for statement in statements:
        pieces, at = [], 0
        values: list[object] = []
        numbers: dict[str | int, int] = {}
        for (start, end), key in statement.placeholders:
            if key is None:
                key = given = given + 1
            if isinstance(key, int):
                wanted = max(wanted, key)
            # A bare `?` cannot be repeated, so its value is.
            if key not in numbers or "{}" not in style:
                values.append(_value(parameters, key))
                numbers[key] = len(values)
            pieces += [statement.text[at:start], style.format(numbers[key]), " "]
            at = end
        queries.append(Query(statement, "".join([*pieces, statement.text[at:]]), values))
    if len(parameters) != wanted and not isinstance(parameters, Mapping):
        raise InputError(f"the SQL takes {wanted} parameters, and {len(parameters)} were given.")
    return queries


def _value(parameters: Parameters, key: str | int) -> object:
    if isinstance(key, str):
        if not isinstance(parameters, Mapping) or key not in parameters:
            raise InputError(f"the SQL has a placeholder named {key}, and no parameter has that name.")
        return parameters[key]
    if isinstance(parameters, Mapping):
        raise InputError("the SQL has placeholders with no name, so its parameters must be a list.")
    if not 0 < key <= len(parameters):
        raise InputError(f"the SQL takes parameter {key}, and {len(parameters)} were given.")
    return parameters[key - 1]
