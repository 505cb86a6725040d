"""Dialects that have no lexer here: sqlglot's tokens stand in, and whatever they may hide is refused."""

import re

from sqlglot.dialects.dialect import Dialect
from sqlglot.errors import TokenError
from sqlglot.tokenizer_core import TokenType

from executor.classify.sql.tokens import NAME, NUMBER, STRING, Span

_WORDS = re.compile(r"[A-Za-z_]\w*(?:\s+[A-Za-z_]\w*)*", re.ASCII)
_WORD = re.compile(r"\w+")
# sqlglot skips both as comments. Engines of MySQL's family run the first, and no engine knows the second.
_NOT_A_COMMENT = re.compile(r"/\*M?!|\{#")


def lex_foreign(text: str, dialect: str) -> tuple[list[str], list[Span], str | None]:
    keys: list[str] = []
    spans: list[Span] = []
    try:
        tokens = Dialect.get_or_raise(dialect).tokenize(text.replace("\ufeff", " ", text[:1] == "\ufeff"))
    except (TokenError, RecursionError):
        return keys, spans, "a quote or a comment is never closed"
    position = 0
    for token in tokens:
        start, end = token.start, token.end + 1
        if not position <= start < end:  # the rest of a command, which sqlglot hands over as one string
            continue
        if _NOT_A_COMMENT.search(text, position, start):
            break
        position = end
        source = text[start:end]
        if token.token_type is TokenType.IDENTIFIER:
            keys.append(NAME)
        elif token.token_type is TokenType.NUMBER:
            keys.append(NUMBER)
        elif token.token_type.name.endswith("STRING"):
            keys.append(STRING)
        elif _WORDS.fullmatch(source):  # ORDER BY is one token there
            for word in _WORD.finditer(text, start, end):
                keys.append(word[0].lower())
                spans.append(word.span())
            continue
        else:
            keys.append(NAME if token.token_type is TokenType.VAR else source)
        spans.append((start, end))
    if _NOT_A_COMMENT.search(text, position):
        return keys, spans, "a comment may hold code"
    return keys, spans, None
