"""From text to a syntax tree, and from the tree's byte columns back to character offsets."""

import ast
import re
import sys
import warnings
from array import array
from functools import cached_property

MAX_BYTES = 4 * 1024 * 1024
# A tree takes up to a kilobyte for each token. This many are about half a mebibyte of ordinary code.
MAX_TOKENS = 75_000
_TOKEN = r"""(?xs)
    (?P<f>[fF][rR]?|[rR][fF])?
    (?: '''(?:[^'\\]++|\\.|'(?!''))*(?:''')? | \"\"\"(?:[^"\\]++|\\.|"(?!""))*(?:\"\"\")?
      | '(?:[^'\\\n]++|\\.)*'? | "(?:[^"\\\n]++|\\.)*"? )
    | \w++ | \#[^\r\n]*+ | [\r\n]\s*+ | \S
"""
# The compiler finds errors that the parser lets through, such as `return` outside a function. Its cost is
# not linear, and doubles with each nested `finally`, so it only gets text on which that cannot matter.
_COMPILED_CHARACTERS = 100_000
_COMPILED_FINALLY_DEPTH = 4

# Before 3.12, the parser scans an f-string from its start for each field in it.
_F_STRING_WORK = 10**10
_F_STRING = re.compile(r"(?i)\b(?:fr?|rf)['\"]")

_FILENAME = "<classified>"
_BOM = "\ufeff"
_LINE_END = re.compile(r"\r\n?|\n")
_CODING = re.compile(r"(?:[^\r\n]*(?:\r\n?|\n))??[ \t\f]*#[^\r\n]*?coding[:=][ \t]*([-\w.]+)")
_FINALLY = re.compile(r"(?<![^\r\n])([ \t\f]*)finally\b")


class UnreadablePython(Exception):
    def __init__(self, reason: str, span: tuple[int, int], syntax: str | None = None) -> None:
        self.reason, self.span, self.syntax = reason, span, syntax


class Source:
    def __init__(self, code: str) -> None:
        self.code = code
        self._start = int(code.startswith(_BOM))
        self._columns: dict[int, array[int] | None] = {}

    def parse(self) -> ast.Module:
        text, whole = self.code[self._start :], (0, len(self.code))
        if len(text) > MAX_BYTES or len(text.encode(errors="replace")) > MAX_BYTES:
            raise UnreadablePython("run more Python than the limit of 4 MiB", whole)
        if len(text) > MAX_TOKENS and _has_too_many_tokens(text):
            raise UnreadablePython(f"run more Python than the limit of {MAX_TOKENS:,} tokens", whole)
        # From a file or a pipe, Python obeys the declaration, and UTF-7 can turn a comment into code.
        coding = _CODING.match(text)
        if coding and coding[1].lower().replace("_", "-") not in ("utf-8", "utf8", "ascii", "us-ascii"):
            raise UnreadablePython("run Python that is declared to be in another encoding than UTF-8", whole)
        if (
            sys.version_info < (3, 12)
            and text.count("{") * len(text) > _F_STRING_WORK
            and _F_STRING.search(text)
        ):
            raise UnreadablePython("run more f-string fields than Python 3.11 can parse in good time", whole)
        warnings.filterwarnings("ignore", module=_FILENAME)
        try:
            tree = ast.parse(text, _FILENAME)
            if len(text) <= _COMPILED_CHARACTERS and _finally_depth(text) <= _COMPILED_FINALLY_DEPTH:
                compile(text, _FILENAME, "exec", dont_inherit=True)
        except SyntaxError as error:
            message = f"line {error.lineno}: {error.msg}" if error.lineno else error.msg
            span = self._line_span(error.lineno) if error.lineno else whole
            raise UnreadablePython("run text that is not valid Python", span, message) from None
        except ValueError as error:  # NUL, or half of a surrogate pair
            raise UnreadablePython("run text that is not valid Python", whole, str(error)) from None
        return tree

    def span(self, node: ast.AST) -> tuple[int, int]:
        assert isinstance(node, ast.expr | ast.stmt | ast.pattern | ast.alias | ast.arg | ast.excepthandler)
        start = self._offset(node.lineno, node.col_offset)
        return start, max(start, self._offset(node.end_lineno or node.lineno, node.end_col_offset or 0))

    @cached_property
    def _line_starts(self) -> list[int]:
        return [self._start, *(end.end() for end in _LINE_END.finditer(self.code)), len(self.code)]

    def _line_span(self, line: int) -> tuple[int, int]:
        line = min(max(line, 1), len(self._line_starts) - 1)
        return self._line_starts[line - 1], self._line_starts[line]

    def _offset(self, line: int, byte: int) -> int:
        start, end = self._line_span(line)
        if line not in self._columns:
            text = self.code[start:end]
            self._columns[line] = (
                None
                if text.isascii()
                else array("I", (at for at, character in enumerate(text) for _ in character.encode()))
            )
        columns = self._columns[line]
        if columns is not None:
            byte = columns[byte] if 0 <= byte < len(columns) else end - start
        return min(start + max(byte, 0), end)


def _has_too_many_tokens(text: str) -> bool:
    """A rough count, for which a string is one token, besides the fields of an f-string."""
    count = 0
    for token in re.finditer(_TOKEN, text):
        count += 1
        for field in re.finditer(r"\{([^}]*)", token[0]) if token["f"] else ():
            count += sum(1 for _ in re.finditer(r"\w+|\S", field[1]))
        if count > MAX_TOKENS:
            return True
    return False


def _finally_depth(text: str) -> int:
    """An upper bound: nested clauses differ in their indentation."""
    return len(set(_FINALLY.findall(text))) if "finally" in text else 0
