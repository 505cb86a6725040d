"""The syntax tree. Nodes keep only what can change a command's effects; positions index the parsed text."""

from __future__ import annotations

Span = tuple[int, int]

MAX_BYTES = 4 * 1024 * 1024
MAX_DEPTH = 100
# Words, and the quotes and expansions in them. With its effects, each takes up to a kilobyte.
MAX_PIECES = 50_000


class ShellSyntaxError(Exception):
    """Bash would reject the text."""

    def __init__(self, message: str, position: int) -> None:
        super().__init__(message)
        self.position = position


class LimitReached(Exception):
    """Analysis stopped at one of its limits. The message completes "this would run ..."."""


def too_deep() -> LimitReached:
    return LimitReached(f"code that is nested too deep to analyse (the limit is {MAX_DEPTH} levels)")


class LiteralText:
    __slots__ = ("quoted", "text")

    def __init__(self, text: str, quoted: bool) -> None:
        self.text = text
        self.quoted = quoted


class ParameterExpansion:
    """`$name`, or `${PREFIX name [subscript] OPERATOR operand}`. The name is empty if it is malformed."""

    __slots__ = ("name", "operand", "operator", "prefix", "quoted", "subscript")

    def __init__(self, name: str, quoted: bool) -> None:
        self.name = name
        self.quoted = quoted
        self.prefix = self.operator = ""
        self.subscript: list[Part] | None = None
        self.operand: list[Part] = []


class Substitution:
    """`$(body)`, or with `process`, `<(body)` and `>(body)`."""

    __slots__ = ("body", "process", "quoted")

    def __init__(self, body: list[Node], quoted: bool, process: bool = False) -> None:
        self.body = body
        self.quoted = quoted
        self.process = process


class Backticks:
    """Bash parses these only when it runs them, so a mistake inside is no syntax error of the whole."""

    __slots__ = ("code", "quoted", "span")

    def __init__(self, code: str, quoted: bool, span: Span) -> None:
        self.code = code
        self.quoted = quoted
        self.span = span


class Arithmetic:
    """`$((parts))` in a word, or `((parts))` as a command."""

    __slots__ = ("parts", "span")

    def __init__(self, parts: list[Part], span: Span) -> None:
        self.parts = parts
        self.span = span


Part = LiteralText | ParameterExpansion | Substitution | Backticks | Arithmetic


class Word:
    """Either `text` is the word's one and only value, or `parts` must be expanded."""

    __slots__ = ("parts", "span", "text")

    def __init__(self, text: str, parts: list[Part] | None, span: Span) -> None:
        self.text = text
        self.parts = parts
        self.span = span


class Assignment:
    """`value` is a list for `name=(a b)`."""

    __slots__ = ("append", "name", "span", "subscript", "value")

    def __init__(
        self, name: str, subscript: list[Part] | None, append: bool, value: Word | list[Word], span: Span
    ) -> None:
        self.name = name
        self.subscript = subscript
        self.append = append
        self.value = value
        self.span = span


class Redirect:
    """For a here-document, `target` becomes its raw body, and `expands` says that no quote protects it."""

    __slots__ = ("descriptor", "expands", "operator", "span", "target")

    def __init__(self, descriptor: str, operator: str, target: Word, span: Span) -> None:
        self.descriptor = descriptor
        self.operator = operator
        self.target = target
        self.span = span
        self.expands = False


class SimpleCommand:
    """`declared` holds the assignments among the arguments of `export`, `local` and their kin."""

    __slots__ = ("assignments", "declared", "redirects", "words")

    def __init__(self) -> None:
        self.assignments: list[Assignment] = []
        self.words: list[Word] = []
        self.declared: list[Assignment] = []
        self.redirects: list[Redirect] = []


class PipelineCommand:
    __slots__ = ("stages",)

    def __init__(self, stages: list[Node]) -> None:
        self.stages = stages


class AndOrList:
    """`first && a || b`. Each link says whether it runs on success."""

    __slots__ = ("first", "links")

    def __init__(self, first: Node, links: list[tuple[bool, Node]]) -> None:
        self.first = first
        self.links = links


class Group:
    """`{ body; }`, or a negated pipeline. With `subshell`: `( body )`, `body &` and `coproc`."""

    __slots__ = ("body", "subshell")

    def __init__(self, body: list[Node], subshell: bool) -> None:
        self.body = body
        self.subshell = subshell


class Branching:
    """`if` and `case`: words that are expanded, and lists that may or may not run."""

    __slots__ = ("bodies", "words")

    def __init__(self, words: list[Word], bodies: list[list[Node]]) -> None:
        self.words = words
        self.bodies = bodies


class Loop:
    """`while`, `until` and `for ((...))`, with the condition as part of the body."""

    __slots__ = ("body",)

    def __init__(self, body: list[Node]) -> None:
        self.body = body


class For:
    """`for` and `select`. Without `in`, `words` is None."""

    __slots__ = ("body", "name", "words")

    def __init__(self, name: Word, words: list[Word] | None, body: list[Node]) -> None:
        self.name = name
        self.words = words
        self.body = body


class Condition:
    """`[[ words ]]`, without its brackets and connectives."""

    __slots__ = ("words",)

    def __init__(self, words: list[Word]) -> None:
        self.words = words


class Function:
    __slots__ = ("body", "name")

    def __init__(self, name: Word, body: Node) -> None:
        self.name = name
        self.body = body


class Redirected:
    __slots__ = ("command", "redirects")

    def __init__(self, command: Node, redirects: list[Redirect]) -> None:
        self.command = command
        self.redirects = redirects


Node = (
    SimpleCommand
    | PipelineCommand
    | AndOrList
    | Group
    | Branching
    | Loop
    | For
    | Condition
    | Arithmetic
    | Function
    | Redirected
)
