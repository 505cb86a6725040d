"""A recording: the steps that one application took on one engine, a JSON object a line."""

import json
import re
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, StrEnum
from functools import partial
from pathlib import Path
from typing import NamedTuple
from uuid import UUID


class Role(StrEnum):
    MIGRATION = "migration"
    QUERY = "query"
    SEED = "seed"  # rows of ours, so that a migration has something to lose; never counted
    SETUP = "setup"  # another application's migration, or a write that was seen enough; applied directly


class Kind(StrEnum):
    """In rising order: a step has the highest kind among its statements."""

    READ = "reads"
    SETTING = "settings"
    WRITE = "writes"
    SCHEMA = "schema changes"


COMMENTS = r"(?:\s|--[^\n]*|/\*.*?\*/)*+"
_KINDS = {
    Kind.SETTING: r"SET\b|RESET\b|PRAGMA[^=(]*=",
    Kind.WRITE: r"(INSERT|UPDATE|DELETE|REPLACE|MERGE|TRUNCATE|LOCK)\b"
    r"|WITH\b.*\b(INSERT\s+INTO|DELETE\s+FROM|UPDATE\s+\S+\s+SET)\b",
    Kind.READ: r"[(\s]*(SELECT|WITH|SHOW|PRAGMA|DESCRIBE|EXPLAIN|VALUES)\b",
}


class Statement(NamedTuple):
    """Placeholders are `$1` on PostgreSQL, and `?` elsewhere."""

    sql: str
    parameters: list[object]

    @property
    def kind(self) -> Kind:
        """By its first words. The code that is measured has no say in how it is counted."""
        for kind, pattern in _KINDS.items():
            if re.match(f"{COMMENTS}(?:{pattern})", self.sql, re.I | re.S):
                return kind
        return Kind.SCHEMA


def _renumbered(placeholder: re.Match[str], by: int) -> str:
    return f"${int(placeholder[1]) + by}"


@dataclass
class Step:
    role: Role
    name: str
    statements: list[Statement] = field(default_factory=list)
    # The migration's file as it was shipped, if it has one.
    file: str = ""
    # How many rows the database gained when a migration was applied directly.
    growth: int | None = None

    @property
    def kind(self) -> Kind:
        return max((statement.kind for statement in self.statements), key=list(Kind).index)

    def as_script(self) -> Statement:
        if self.file or len(self.statements) == 1:
            return Statement(self.file, []) if self.file else self.statements[0]
        texts, values = [], []
        for sql, parameters in self.statements:
            if parameters:
                sql = re.sub(r"\$(\d+)", partial(_renumbered, by=len(values)), sql)
            texts.append(sql.rstrip().removesuffix(";"))
            values += parameters
        return Statement("\n;\n".join(texts), values)


class Recording(NamedTuple):
    """The queries were sent to a database that had the migrations, and none of the seeds."""

    migrations: list[Step]
    queries: list[Step]

    def unseeded(self) -> list[Step]:
        steps = [step for step in self.migrations if step.role is not Role.SEED]
        return [Step(Role.SETUP, step.name, step.statements) for step in steps]


_TYPES = {
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (timedelta, timedelta.total_seconds, lambda seconds: timedelta(seconds=seconds)),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "bytes": (bytes | memoryview, lambda value: value.hex(), bytes.fromhex),
}


def _encode(value: object) -> object:
    for name, (type_, encode, _) in _TYPES.items():
        if isinstance(value, type_):
            return {name: encode(value)}
    if isinstance(value, Enum):
        return value.value
    if type(value).__name__ in ("Json", "Jsonb"):
        return (value.dumps or json.dumps)(value.obj)
    return str(value)


def _decode(fields: dict[str, object]) -> object:
    if len(fields) == 1:
        ((name, value),) = fields.items()
        return _TYPES[name][2](value)
    return fields


def save(recording: Recording, path: Path) -> None:
    with path.open("w") as file:
        for part, steps in recording._asdict().items():
            for step in steps:
                print(json.dumps({"part": part, **vars(step)}, default=_encode), file=file)


def load(path: Path) -> Recording:
    recording = Recording([], [])
    with path.open() as file:
        for line in file:
            fields = json.loads(line, object_hook=_decode)
            fields["role"] = Role(fields["role"])
            fields["statements"] = [Statement(*statement) for statement in fields["statements"]]
            getattr(recording, fields.pop("part")).append(Step(**fields))
    return recording
