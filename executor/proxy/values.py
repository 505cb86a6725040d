"""The values in a request's arguments."""

import json
from collections.abc import Iterator

from executor.util.files import without_repeats

MAX_PARSED_BYTES = 4 << 20


def parse_json(text: bytes | str) -> object:
    """None unless every parser would read it alike."""
    try:
        return json.loads(text, object_pairs_hook=without_repeats) if len(text) <= MAX_PARSED_BYTES else None
    except (ValueError, RecursionError):
        return None


def switch(name: str) -> str:
    """One spelling for the option `--no-dry-run` and the argument `no` + `DryRun`."""
    return "--" + name.replace("-", "").lower()


def leaves(value: object) -> Iterator[str]:
    """The strings and numbers in a value, looking into JSON, so that a command line and its request agree."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str) and value.startswith(("{", "[")):
            value = parse_json(value) or value
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif value is not None and not isinstance(value, bool) and value not in ("true", "false"):
            yield str(value)
