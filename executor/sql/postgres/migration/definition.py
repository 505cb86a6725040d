"""One object of the catalogue, as the statements that would make, set up and drop it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple


class Kind(StrEnum):
    """In the order of creation, where dependencies leave it open."""

    SCHEMA = "schema"
    EXTENSION = "extension"
    ENUM = "enum"
    TYPE = "type"
    SEQUENCE = "sequence"
    FUNCTION = "function"
    TABLE = "table"
    COLUMN = "column"  # one that holds values of its own
    GENERATED = "generated"
    NOT_NULL = "not null"
    IDENTITY = "identity"
    DEFAULT = "default"
    CONSTRAINT = "constraint"
    INDEX = "index"
    FOREIGN_KEY = "foreign key"
    VIEW = "view"
    MATERIALIZED_VIEW = "materialized view"
    ATTRIBUTE = "attribute"  # a column of a view or a composite type, or a value of an enum
    TRIGGER = "trigger"
    RULE = "rule"
    POLICY = "policy"
    STATISTICS = "statistics"
    OTHER = "other"


RANK = {kind: rank for rank, kind in enumerate(Kind)}
COLUMNS = (Kind.COLUMN, Kind.GENERATED)


class Address(NamedTuple):
    catalog: str
    oid: int
    column: int = 0


_NOUN = re.compile(r"^[A-Z -]+ | ON (DOMAIN )?")
_NOWHERE = Address("", 0)


class Target(NamedTuple):
    """An object that can be looked up by name. With no schema, it is looked for on the search path."""

    catalog: str
    schema: str | None
    name: str


class Setting(NamedTuple):
    """To change a setting, run the `clear` of the old one and the `apply` of the new."""

    apply: list[str]
    clear: list[str]


@dataclass(slots=True)
class Definition:
    """`name` is unique, and is how COMMENT ON names the object. Every name in it is quoted and qualified.

    An object with no `create` comes and goes with another: a view's column, a key's index, a partition's trigger.
    """

    kind: Kind
    name: str
    # The table, type, function or schema that it is, or is a part of.
    root: Target
    create: str = ""
    drop: str = ""
    # All that cannot be changed by a setting.
    form: str = ""
    settings: dict[str, Setting] = field(default_factory=dict)
    needs: list[str] = field(default_factory=list)
    # Why it could not be made again.
    obstacle: str = ""
    # What only some kinds have, such as a column's type. These are not compared.
    facts: dict[str, Any] = field(default_factory=dict)
    # The rest holds for this transaction only.
    address: Address = _NOWHERE
    # The transactions that wrote its rows of the catalogue.
    writers: tuple[str, ...] = ()

    def set(self, setting: str, statement: str) -> None:
        self.settings[setting] = Setting([statement], [])

    def same_as(self, other: "Definition") -> bool:
        return (self.kind, self.form, self.settings) == (other.kind, other.form, other.settings)

    @property
    def table(self) -> str:
        """The quoted name of the table that it is, or is a part of. Empty for any other object."""
        return str(self.facts.get("table", ""))

    @property
    def is_temporary(self) -> bool:
        return (self.root.schema or "").startswith("pg_temp")

    def label(self, search_path: list[str]) -> str:
        """How a count names its root."""
        schema, name = self.facts.get("root", ("", self.name))
        return name if self.root.schema in search_path or not schema else f"{schema}.{name}"

    def __str__(self) -> str:
        return _NOUN.sub(lambda noun: noun[0].lower(), self.name)

    def to_json(self) -> list[Any]:
        settings = {name: list(setting) for name, setting in self.settings.items()}
        texts = [self.create, self.drop, self.form]
        return [
            self.kind.value,
            self.name,
            list(self.root),
            *texts,
            settings,
            self.needs,
            self.obstacle,
            self.facts,
        ]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Definition":
        kind, name, root, create, drop, form, settings, needs, obstacle, facts = fields
        settings = {key: Setting(*setting) for key, setting in settings.items()}
        return cls(Kind(kind), name, Target(*root), create, drop, form, settings, needs, obstacle, facts)


Definitions = dict[str, Definition]


def dependents_in(definitions: Definitions) -> dict[str, list[Definition]]:
    dependents = defaultdict(list)
    for definition in definitions.values():
        for name in definition.needs:
            dependents[name].append(definition)
    return dependents


def with_dependents(names: Iterable[str], definitions: Definitions) -> Iterator[Definition]:
    """These, and all that a cascade would drop with them."""
    dependents, waiting = dependents_in(definitions), list(names)
    seen = set(waiting)
    while waiting:
        name = waiting.pop()
        yield definitions[name]
        for dependent in dependents[name]:
            if dependent.name not in seen:
                seen.add(dependent.name)
                waiting.append(dependent.name)


def columns_by_table(definitions: Iterable[Definition]) -> dict[str, list[Definition]]:
    """Each table's columns, in their order."""
    tables = defaultdict(list)
    for column in sorted((d for d in definitions if d.kind in COLUMNS), key=lambda d: d.facts["number"]):
        tables[column.table].append(column)
    return tables
