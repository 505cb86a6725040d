"""Taking secrets out of text before it is stored.

No shape matches a substitution or a command with its arguments, so that an agent cannot dress one up as a secret
to keep it from the record, or from the person who approves it.
"""

import os
import re
from collections.abc import Iterable
from typing import Any

from executor.secrets.detection import variable_holds_secret
from executor.secrets.patterns import (
    MARK,
    NAME_ENDINGS,
    NAME_WORDS,
    QUERY_WORDS,
    TOKEN_PREFIXES,
    WHOLE_TOKENS,
    spellings,
)

# A shorter value would blank ordinary words, and so give itself away.
_SHORTEST = 4
_SHORTEST_GUESSED = 8

_WORD = r"""(?![$<>])(?>(?:(?!\$\()[^\s"'`;&|<>()\\])+)"""
_QUOTED = r"""(?<=')[^\s'`;&|<>()]++(?=')|(?<=")(?!\$)[^\s"`;&|<>()]++(?=")"""
_VALUE = rf"""["']?({_QUOTED}|{_WORD})"""
# A parameter that the proxy has masked stays as it is, so that its request can still be approved.
_NOT_MASKED = r"(?!\*\*\*(?:&|\Z))"
_ASSIGNED_WORD = "|".join(f"{word}=" for word in f"{NAME_WORDS}|{QUERY_WORDS}".split("|"))
# Each has a hint, which is far quicker to look for, in lower case. Its group is the secret.
_SHAPES = (
    (
        TOKEN_PREFIXES.lower() + r"|npm_|a[ks]ia|eyj",
        rf"(?<![A-Za-z0-9])((?:{TOKEN_PREFIXES})[\w.-]{{16,}}+|{WHOLE_TOKENS})",
    ),
    (r"://", r"""://[^/\s:@'"]*+:((?:(?!\$\()[^/\s`'"|<>{}]){1,256})@"""),
    (
        r"private[ -]",
        r"""(?:PRIVATE\ KEY(?:\ BLOCK)?-----|Private-Lines:\ \d++)((?>(?:(?>(?:\s|\\[nr])*)
            (?:[A-Za-z0-9+/=]{16,}+ | [A-Za-z0-9+/=]++(?=(?:\s|\\[nr])*(?:-----END|Private-MAC))))+))""",
    ),
    (
        r"bearer|authorization",
        r"(?i:bearer|authorization[\"']?:\ *+[\"']?(?:basic|token))\ ++([\w.~+/=-]{8,}+)",
    ),
    (
        rf"{NAME_ENDINGS}|signature",
        rf"""(?:(?i:{NAME_ENDINGS}|signature)["']?(?:=|:\ ?|\ =\ )|--(?:password|token|api-key)\ )
            {_NOT_MASKED}{_VALUE}""",
    ),
    # Code says `key=` all the time. So such a word counts in a variable's name, unless a path follows,
    # and in a query, before a long value.
    (_ASSIGNED_WORD, rf"""(?<=[A-Z0-9]_)(?=[A-Z]++=)(?i:{NAME_WORDS})=(?!["']?[/~.]){_VALUE}"""),
    (
        _ASSIGNED_WORD,
        rf"[?&](?:[\w.-]{{0,40}}[_.-])?(?i:{NAME_WORDS}|{QUERY_WORDS})=([\w%+/=.~-]{{16,}}+)",
    ),
    (r"password|identified", r"(?i:password|identified\ by)\ ++'((?>(?:[^'\n`$;]|''|\$(?!\())+))'"),
    (r"curl", rf"""\ (?:-u|--user)[\ =]?["']?[\w.@-]++:({_WORD})"""),
    (r"mysql|mariadb", rf"""\ -p["']?({_WORD})"""),
)
_HINT = re.compile("|".join(dict.fromkeys(hint for hint, _ in _SHAPES)))
# `find_secrets` finds nothing in a text without one of these.
_SCAN_HINT = re.compile(
    rf"{_SHAPES[0][0]}|pass|pw|secret|token|key|auth|credential|salt|_pat|://|bearer|private-|ls0tls1"
)
_INERT = re.compile(r"""(?:[^\s"'`;&|<>()\\$]|\$(?![({]))+""")


def _blank_value(value: str) -> str:
    """Of a value that a shell could take for commands, only the pieces go that are no program's name."""
    if _INERT.fullmatch(value) or re.fullmatch(
        r"(?>(?:[A-Za-z0-9+/=]{16,}+(?>(?:\s|\\[nr])*))+)[A-Za-z0-9+/]*+=*", value
    ):
        return MARK
    return _INERT.sub(
        lambda piece: (
            MARK if re.search(r"\d[A-Za-z]|[a-z][A-Z]", piece[0]) and "/" not in piece[0] else piece[0]
        ),
        value,
    )


def _blank(match: re.Match[str]) -> str:
    start, end = match.span(1)
    return match.string[match.start() : start] + MARK + match.string[end : match.end()]


def secrets_in_environment() -> list[str]:
    """The values of this process's variables that look like secrets. A path only says where one is."""
    return [
        value
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST_GUESSED
        and not value.startswith("/")
        and variable_holds_secret(name, value)
    ]


class Redactor:
    """Replaces the secrets that it has been told of, and whatever looks like one, with MARK."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._secrets: set[str] = set()
        self._forms: list[str] = []
        self.learn(secrets)

    def learn(self, secrets: Iterable[str]) -> None:
        if new := {secret for secret in secrets if len(secret) >= _SHORTEST} - self._secrets:
            self._secrets |= new
            forms = {*self._forms, *(form for secret in new for form in spellings(secret, _SHORTEST))}
            self._forms = sorted(forms, key=len, reverse=True)

    def known(self, text: str) -> str:
        """Replaces only the secrets that it has been told of."""
        for form in self._forms:
            if form in text:
                text = text.replace(form, MARK)
        return text

    def text(self, text: str) -> str:
        text = self.known(text)
        lowered = text.lower()
        if _SCAN_HINT.search(lowered):
            from executor.secrets.scanning import Syntax, find_secrets, replaced

            text = replaced(text, find_secrets(text, Syntax.SETTINGS), _blank_value)
            # A key's lines go as one, with the break before them.
            text = re.sub(rf"(?<=[-\d])\r?\n(?={re.escape(MARK)}\s+(?:-----END|Private-MAC))", "", text)
            lowered = text.lower()
        if _HINT.search(lowered):
            for hint, shape in _SHAPES:
                if re.search(hint, lowered):
                    text = re.sub(shape, _blank, text, flags=re.VERBOSE)
        return text

    def value(self, value: Any) -> Any:
        """The same JSON value, with every string but the keys redacted."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {key: self.value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        return value
