"""The program call behind an effect on the network, from which the request that it will make is predicted."""

from typing import NamedTuple

from executor.model.effects import Effect

# A word after expansion. None where the text does not tell all of it.
Word = str | None


class Call(NamedTuple):
    """`title` is the program with its subcommands. `folders` are those that it may run in, as effects name paths."""

    effect: Effect
    title: str
    words: tuple[Word, ...]
    operands: tuple[Word, ...]
    # For each flag given: all of its names, and its values.
    flags: tuple[tuple[tuple[str, ...], tuple[Word, ...]], ...]
    folders: tuple[str | None, ...]

    def has(self, *names: str) -> bool:
        return any(name in known for known, _ in self.flags for name in names)

    def values(self, name: str) -> list[Word]:
        return [value for known, values in self.flags if name in known for value in values]
