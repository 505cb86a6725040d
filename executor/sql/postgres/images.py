"""A row's image is its text as a record, such as `(1,,"a b")`. A field is one column's part of it."""

import re
from collections.abc import Iterator

_FIELD = re.compile(r'[(,]("[^"]*+(?>(?:""[^"]*+)*)"|[^,)]*+)')


def fields(image: str) -> Iterator[str]:
    """Still quoted, so that they can be compared and joined. NULL is empty."""
    return (match[1] for match in _FIELD.finditer(image))


def as_field(text: str | None) -> str:
    return "" if text is None else '"' + text.replace("\\", "\\\\").replace('"', '""') + '"'
