"""The values in a request's arguments."""

import json
from collections.abc import Iterator

MAX_PARSED_BYTES = 4 << 20


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(table := dict(pairs)) != len(pairs):
        raise ValueError("parsers differ on which of two equal keys counts")
    return table


def parse_json(text: bytes | str) -> object:
    """None unless every parser would read it alike."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats) if len(text) <= MAX_PARSED_BYTES else None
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
