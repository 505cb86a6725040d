"""The server's text of an expression, changed so that it is parsed into the very expression that it came from."""

from executor.classify.sql.lexer import lex
from executor.classify.sql.tokens import SqlTokens

_DEEPEST = 10_000


def tokens_of(text: str) -> SqlTokens:
    keys, spans, _ = lex(text, "postgres", False, _DEEPEST)
    return SqlTokens(text, "postgres", keys, spans)


def faithful(text: str) -> str:
    if not any(sign in text for sign in (") AND ", ") OR ", "])::text[]")):
        return text
    tokens = tokens_of(text)
    keys, edits = tokens.keys, []
    for start, end in tokens.partner.items():
        if start > end or keys[start - 1] != "(":
            continue
        after = tokens.spans[end][1]
        if keys[end + 1] in ("and", "or") and tokens.slice(start + 1, end).has(keys[end + 1]):
            # From BETWEEN or IN. The parser would merge this group into the one around it, but for a cast.
            edits.append((after, after, "::boolean"))
        elif (
            keys[start - 2] in ("any", "all")
            and keys[start + 1] == "array"
            and tokens.at(end + 1, "::", "text", "[", "]", ")")
        ):
            # From IN on a varchar. The parser adds this cast itself, and would move a written one to each element.
            edits.append((after, tokens.spans[end + 4][1], ""))
    for start, end, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    return text
