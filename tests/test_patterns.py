"""Before Python 3.11.5, which Debian 12 has, a possessive quantifier on a group matches wrongly (gh-106052)."""

import re
from pathlib import Path

import executor

POSSESSIVE_GROUP = re.compile(r"(?<!\\)\)(?:[*+?]|\{+[\d,]+\}+)\+")


def test_patterns_use_atomic_groups_in_place_of_possessive_ones():
    assert POSSESSIVE_GROUP.search("(?:a|b)*+") and not POSSESSIVE_GROUP.search("(?>(?:a|b)*)[ab]*+")
    assert not [
        f"{path}:{number}"
        for path in Path(executor.__file__).parent.rglob("*.py")
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if POSSESSIVE_GROUP.search(line)
    ]
