"""Taking secrets out of text before it is stored.

No shape matches a substitution or a command with its arguments, so that an agent cannot dress one up as a secret
to keep it from the record, or from the person who approves it.
"""

import base64
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote, quote_plus

from executor.secrets.detection import variable_holds_secret

MARK = "[redacted]"
# A shorter value would blank ordinary words, and so give itself away.
_SHORTEST = 4
_SHORTEST_GUESSED = 8

_WORD = r"""(?![$<>])(?>(?:(?!\$\()[^\s"'`;&|<>()\\])+)"""
_QUOTED = r"""(?<=')[^\s'`;&|<>()]++(?=')|(?<=")(?!\$)[^\s"`;&|<>()]++(?=")"""
_TOKEN = r"""(?<![A-Za-z0-9])(?:
      (?:gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|xapp-|sk-|[sr]k_(?:live|test)_|whsec_|hf_|pypi-|AIza|ya29\.
        |dop_v1_|shpat_|SG\.|AGE-SECRET-KEY-)[\w.-]{16,}+
    | npm_[A-Za-z0-9]{30,}+ | (?:AKIA|ASIA)[A-Z0-9]{16}
    | (?<![\w-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+ )"""
_NAME = r"(?i:password|passwd|passphrase|_pwd|secret|token|api[_-]?key|(?:access|private|secret)[_-]?key|signature)"
# Each has a hint, which is far quicker to look for. Its group is the secret.
_SHAPES = (
    (
        r"gh._|_pat_|pat[-_]|xox|xapp|k[-_]|whsec|hf_|pypi-|aiza|ya29|dop_|sg\.|key-|npm_|a[ks]ia|eyj",
        f"({_TOKEN})",
    ),
    (r"://", r"""://[^/\s:@'"]*+:((?:(?!\$\()[^/\s`'"|<>{}]){1,256})@"""),
    (
        r"private key",
        r"""PRIVATE\ KEY(?:\ BLOCK)?-----((?>(?:(?>(?:\s|\\[nr])*)
            (?:[A-Za-z0-9+/=]{16,}+ | [A-Za-z0-9+/=]++(?=(?:\s|\\[nr])*-----END)))+))""",
    ),
    (
        r"bearer|authorization",
        r"(?i:bearer|authorization[\"']?:\ *+[\"']?(?:basic|token))\ ++([\w.~+/=-]{8,}+)",
    ),
    (
        r"pass|_pwd|secret|token|key|signature",
        rf"""(?:{_NAME}["']?(?:=|:\ ?|\ =\ )|--(?:password|token|api-key)\ )["']?({_QUOTED}|{_WORD})""",
    ),
    (r"password|identified", r"(?i:password|identified\ by)\ ++'((?>(?:[^'\n`$;]|''|\$(?!\())+))'"),
    (r"curl", rf"""\ (?:-u|--user)[\ =]?["']?[\w.@-]++:({_WORD})"""),
    (r"mysql|mariadb", rf"""\ -p["']?({_WORD})"""),
)
_HINT = re.compile("|".join(hint for hint, _ in _SHAPES))


def _base64_cores(secret: bytes) -> Iterator[str]:
    """The part of its encoding that does not depend on its neighbours, for each of three offsets."""
    for offset in range(3):
        bits = (offset + len(secret)) * 8
        core = base64.b64encode(bytes(offset) + secret).decode()[-(-offset * 8 // 6) : bits // 6]
        yield from (core, core.replace("+", "-").replace("/", "_"))


def _forms(secret: str) -> set[str]:
    raw = secret.encode(errors="surrogateescape")
    escaped = (json.dumps(secret)[1:-1], shlex.quote(secret).strip("'"), secret.replace("'", "''"))
    encoded = (quote(raw), quote(raw, safe=""), quote_plus(raw), raw.hex(), raw.hex().upper())
    return {form for form in (secret, *escaped, *encoded, *_base64_cores(raw)) if len(form) >= _SHORTEST}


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
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._secrets: set[str] = set()
        self._forms: list[str] = []
        self.learn(secrets)

    def learn(self, secrets: Iterable[str]) -> None:
        if new := {secret for secret in secrets if len(secret) >= _SHORTEST} - self._secrets:
            self._secrets |= new
            forms = {*self._forms, *(form for secret in new for form in _forms(secret))}
            self._forms = sorted(forms, key=len, reverse=True)

    def text(self, text: str) -> str:
        for form in self._forms:
            if form in text:
                text = text.replace(form, MARK)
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
