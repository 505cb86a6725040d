"""The harmless settings that a caller has chosen. They are kept here, so that they outlast any connection."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from executor.model.sql import ISOLATION, READ_ONLY, Setting, Statement


def _with(values: Mapping[str, str], settings: Sequence[Setting]) -> dict[str, str]:
    changed = {**values, **{setting.name: setting.value for setting in settings}}
    return {name: value for name, value in changed.items() if value is not None}


@dataclass(frozen=True, slots=True, eq=False)
class Settings(Mapping[str, str]):
    """`now` is in force, and `lasting` will be once the transaction has committed."""

    now: Mapping[str, str] = field(default_factory=dict)
    lasting: Mapping[str, str] = field(default_factory=dict)

    def __getitem__(self, name: str) -> str:
        return self.now[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.now)

    def __len__(self) -> int:
        return len(self.now)

    def after(self, statement: Statement) -> "Settings":
        lasting = [setting for setting in statement.settings if setting.lasts]
        return Settings(_with(self.now, statement.settings), _with(self.lasting, lasting))

    def committed(self) -> "Settings":
        return self if self.now == self.lasting else Settings(self.lasting, self.lasting)

    @property
    def for_engine(self) -> dict[str, str]:
        return {name: value for name, value in self.now.items() if name not in (ISOLATION, READ_ONLY)}

    @property
    def isolation(self) -> str | None:
        return self.now.get(ISOLATION)

    @property
    def read_only(self) -> bool:
        return READ_ONLY in self.now

    def split(self, statements: Sequence[Statement]) -> Iterator[tuple["Settings", list[Statement]]]:
        """Each run of other statements, with the settings that it is under. Settings at the end get an empty run."""
        settings, is_due = self, True
        for are_settings, run in groupby(statements, lambda statement: bool(statement.settings)):
            is_due = are_settings
            if are_settings:
                for statement in run:
                    settings = settings.after(statement)
            else:
                yield settings, list(run)
        if is_due:
            yield settings, []
