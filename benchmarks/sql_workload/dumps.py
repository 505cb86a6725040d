"""All that a database holds, and how two such dumps differ."""

import sys
from difflib import unified_diff
from itertools import islice
from typing import NamedTuple

from benchmarks.sql_workload.targets import Target


class Dump(NamedTuple):
    definitions: list[str]
    rows: dict[str, list[str]]
    counters: dict[str, int]

    @staticmethod
    def of(target: Target, definitions: list[str] | None = None) -> "Dump":
        """A step that only writes rows passes the definitions, which are slow to get."""
        if definitions is None:
            definitions = list(map(sys.intern, target.definitions()))
        rows = {table: list(map(sys.intern, rows)) for table, rows in target.rows().items()}
        return Dump(definitions, rows, target.counters())

    def _lines(self) -> list[str]:
        return self.definitions + [
            f"{table}: {row}" for table in sorted(self.rows) for row in self.rows[table]
        ]

    def differs_from(self, before: "Dump") -> str:
        """Empty if it does not. A counter may have gone on, but not back: it would give out a key twice."""
        lines = [
            f"the counter of {name} went back from {value} to {self.counters[name]}"
            for name, value in before.counters.items()
            if self.counters.get(name, value) < value
        ]
        if (self.definitions, self.rows) != (before.definitions, before.rows):
            changes = islice(unified_diff(before._lines(), self._lines(), n=0, lineterm=""), 2, None)
            lines += [line[:400] for line in changes if not line.startswith("@@")] or ["other tables"]
        return "\n".join(lines[:12])
