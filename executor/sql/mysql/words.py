"""A statement's tokens, for cutting it into the pieces that capture reuses."""

from collections.abc import Container, Iterator, Sequence

from executor.sql.mentions import tokens
from executor.sql.mysql.values import literal

# The first token, and the one past the last.
Span = tuple[int, int]
# A table's database, where that is named, and its name.
Named = tuple[str | None, str]


class Unreadable(Exception):
    pass


class Words:
    def __init__(self, text: str, values: Sequence[object] = ()) -> None:
        self._text, self._tokens = text, tokens(text, "mysql")
        self.end = len(self._tokens)
        # Keywords and signs. A quoted name, a value and a name after a dot are none.
        self._words: list[str] = []
        self._closers: dict[int, int] = {}
        opened: list[int] = []
        for at, (kind, word, _) in enumerate(self._tokens):
            is_name = kind == "quoted" or (kind == "word" and self[at - 1] == ".")
            self._words.append("" if is_name else word)
            if kind == "murky" or (self[at] == ")" and not opened):
                raise Unreadable
            if self[at] == "(":
                opened.append(at)
            elif self[at] == ")":
                self._closers[opened.pop()] = at
        marks = [at for at, word in enumerate(self._words) if word == "?"]
        if opened or len(marks) != len(values):
            raise Unreadable
        self.values = dict(zip(marks, values, strict=True))

    def __getitem__(self, at: int) -> str:
        return self._words[at] if 0 <= at < len(self._words) else ""

    def within(self, span: Span) -> list[str]:
        return self._words[slice(*span)]

    def is_name(self, at: int) -> bool:
        return at < self.end and self._tokens[at][0] in ("word", "quoted")

    def name(self, at: int) -> str:
        """As it is spelled."""
        if not self.is_name(at):
            raise Unreadable
        kind, word, end = self._tokens[at]
        return word if kind == "quoted" else self._text[end - len(word) : end]

    def path(self, at: int) -> tuple[list[str], int]:
        """The parts of a dotted name, and where it ends."""
        parts = [self.name(at)]
        while self[at + 1] == "." and self.is_name(at + 2):
            at += 2
            parts.append(self.name(at))
        return parts, at + 1

    def table(self, at: int) -> tuple[Named, int]:
        path, end = self.path(at)
        return (path[-2] if len(path) > 1 else None, path[-1]), end

    def rest(self, at: int) -> str:
        """All the text from this token on."""
        return self._text[self._tokens[at - 1][2] :]

    def after(self, at: int) -> int:
        """Past this token, or past the brackets that it opens."""
        return self._closers.get(at, at) + 1

    def skip(self, words: Container[str], at: int) -> int:
        while self[at] in words:
            at += 1
        return at

    def find(self, words: Container[str], at: int, end: int | None = None) -> int:
        """The next of these outside brackets, or else the end."""
        end = self.end if end is None else end
        while at < end and self._words[at] not in words:
            at = self.after(at)
        return min(at, end)

    def items(self, at: int, end: int) -> Iterator[Span]:
        """What commas part."""
        while at < end:
            comma = self.find((",",), at, end)
            yield at, comma
            at = comma + 1

    def sql(self, at: int, end: int) -> str:
        """These tokens, with each parameter's value in its place."""
        pieces = []
        for number in range(at, end):
            start = self._tokens[number - 1][2] if number else 0
            is_parameter = number in self.values
            pieces.append(
                f" {literal(self.values[number])} "
                if is_parameter
                else self._text[start : self._tokens[number][2]]
            )
        return "".join(pieces)
