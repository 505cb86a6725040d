"""Whether a file holds a secret, and the file without it."""

import codecs
import re
from collections.abc import Container
from itertools import islice
from typing import NamedTuple

from executor.secrets.detection import (
    HEAD_BYTES,
    SECRET_NAME,
    TEMPLATE_NAME,
    holds_secret,
    is_git_config,
    without_git_credentials,
)
from executor.secrets.patterns import MARK, PRIVATE_KEY, STAND_IN
from executor.secrets.scanning import (
    Span,
    Suspicion,
    Syntax,
    find_secrets,
    merged,
    replaced,
    suspicion_of,
    syntax_of,
)
from executor.secrets.values import (
    is_default,
    is_placeholder,
    looks_generated,
    looks_like_password,
    stand_in_for,
)

PLACEHOLDER = b"# executor hides this file from the sandbox. The policy's workspace.reveal can show it.\n"
_HEADING = "# executor hides the secret values in this file. The policy's workspace.reveal can show them."

# UTF-32's mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_SECRET_SETTINGS = re.compile(r"\.secrets?|\.?secrets?(?:\.[a-z]+)?\.(?:json|ini|properties|ya?ml|toml)")
_ONE_VALUE_PATH = re.compile(
    r"(?:^|/)\.?(?:secrets?|credentials)/[^/]+$|(?:^|[/._-])(?:pass(?:word|wd|phrase)?|secret|token|(?:api)?key)"
    r"(?:[._-](?:txt|file|secret))?$"
)
# Each value is looked for in the whole text.
_MOST_REPEATED = 64


class Text(NamedTuple):
    """A file's characters, and how to write them the same way again."""

    text: str
    mark: bytes
    encoding: str

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(
            self.encoding, "surrogateescape" if self.encoding == "utf-8" else "replace"
        )


class Stripped(NamedTuple):
    content: bytes
    # What was taken out. Never store or show these.
    values: frozenset[str]


def decode(content: bytes) -> Text | None:
    """None for a binary file."""
    mark, encoding = next((pair for pair in _MARKS if content.startswith(pair[0])), (b"", "utf-8"))
    if not mark and b"\0" in content[:8000]:
        if re.match(rb"(?:[\t-~]\0){8}", content):
            encoding = "utf-16-le"
        elif re.match(rb"(?:\0[\t-~]){8}", content):
            encoding = "utf-16-be"
        else:
            return None
    text = content[len(mark) :].decode(encoding, "surrogateescape" if encoding == "utf-8" else "replace")
    return Text(text, mark, encoding)


def _name_of(path: str) -> str:
    return path.rpartition("/")[2].lower()


def _is_one_value(path: str, content: bytes) -> bool:
    """A file that is nothing but a password or a token, and is named so."""
    if len(content) > 4096 or not _ONE_VALUE_PATH.search(path.lower()) or not (decoded := decode(content)):
        return False
    value = decoded.text.strip()
    if not re.fullmatch(r"[^\s#{\[]\S{5,}", value) or is_placeholder(value) or is_default(value):
        return False
    return suspicion_of(path) is not Suspicion.LOW or looks_generated(value)


def has_secret_name(path: str) -> bool:
    """Whether `is_secret_by_name` could hold, which spares reading the others."""
    name = _name_of(path)
    return bool(
        SECRET_NAME.fullmatch(name)
        or _SECRET_SETTINGS.fullmatch(name)
        or _ONE_VALUE_PATH.search(path.lower())
    )


def is_secret_by_name(path: str, content: bytes) -> bool:
    """Whether all of the file is taken for secret, but for what is plainly harmless."""
    name = _name_of(path)
    if SECRET_NAME.fullmatch(name):
        head = content[:HEAD_BYTES]
        decoded = decode(head)
        if holds_secret(name, decoded.text.encode(errors="replace") if decoded else head):
            return True
    if _SECRET_SETTINGS.fullmatch(name) and suspicion_of(path) is not Suspicion.LOW:
        return True
    return _is_one_value(path, content) and not TEMPLATE_NAME.search(name)


def has_secret(path: str, content: bytes) -> bool:
    """`path` is relative to the project: under `tests` or `docs`, it takes more to count as a secret."""
    if is_secret_by_name(path, content):
        return True
    decoded = decode(content)
    return bool(decoded and find_secrets(decoded.text, syntax_of(path), suspicion_of(path)))


def secret_values(path: str, content: bytes) -> set[str]:
    """The values that are secret wherever they stand."""
    text = decoded.text if (decoded := decode(content)) else ""
    return {text[start:end] for start, end in find_secrets(text, syntax_of(path), suspicion_of(path))}


def _all_spans(path: str, text: str, public: Container[str] = ()) -> list[Span]:
    """Every likely secret, and every other place where one of them stands."""
    spans = [
        span
        for span in find_secrets(text, syntax_of(path), Suspicion.HIGH)
        if text[slice(*span)] not in public
    ]
    return _with_repeats(text, spans, [text[start:end] for start, end in spans])


def _with_repeats(text: str, spans: list[Span], values: list[str]) -> list[Span]:
    spans = list(spans)
    telling = (value for value in dict.fromkeys(values) if looks_like_password(value) or len(value) >= 20)
    for value in islice(telling, _MOST_REPEATED):
        at = text.find(value)
        while at >= 0:
            spans.append(Span(at, at + len(value)))
            at = text.find(value, at + len(value))
    return merged(spans)


def masked(path: str, *versions: str) -> list[str]:
    """Versions of a file for showing, with a mark for each line of a value that is secret in any of them."""
    found = [(text, find_secrets(text, syntax_of(path), Suspicion.HIGH)) for text in versions]
    values = [text[start:end] for text, spans in found for start, end in spans]
    return [
        replaced(text, _with_repeats(text, spans, values), lambda value: re.sub(r"[^\r\n]+", MARK, value))
        for text, spans in found
    ]


def stripped(path: str, content: bytes, public: Container[str] = ()) -> Stripped:
    """The file as a sandbox may see it: still valid in its format, with stand-ins for all but `public` values."""
    name, decoded = _name_of(path), decode(content)
    if is_git_config(name, content) and (cleaned := without_git_credentials(content)) != content:
        return Stripped(stripped(path, cleaned).content, frozenset(secret_values(path, content)))
    if decoded is None:
        return _whole(content.hex(), public)
    text = decoded.text
    if is_secret_by_name(path, content):
        return _rewritten(name, decoded, public)
    if syntax_of(path) is Syntax.TEXT and re.match(rf"\s*(?:{PRIVATE_KEY})", text):
        return _whole(text, public)
    spans = _all_spans(path, text, public)
    values = frozenset(text[start:end] for start, end in spans)
    return Stripped(decoded.encode(replaced(text, spans, stand_in_for)), values)


def _whole(text: str, public: Container[str]) -> Stripped:
    return Stripped(PLACEHOLDER, frozenset(() if text.strip() in public else (text.strip(),)))


def _rewritten(name: str, decoded: Text, public: Container[str]) -> Stripped:
    from executor.secrets.settings import SettingsRewriter

    rewriter = SettingsRewriter(public)
    rewrite = rewriter.for_file(name, decoded.text)
    try:
        text = rewrite(decoded.text) if rewrite else ""
    except (ValueError, RecursionError):
        text = ""
    if not text.strip():
        return _whole(decoded.text, public)
    if rewrite != rewriter.json:
        text = f"{_HEADING}\n{text}"
    # A token is one wherever it stands, also under a harmless key.
    spans = [span for span in find_secrets(text) if text[slice(*span)] not in public]
    rewriter.removed.update(text[start:end] for start, end in spans)
    text = replaced(text, spans, lambda _: STAND_IN)
    if "\r\n" in decoded.text:
        text = re.sub(r"\r?\n", "\r\n", text)
    return Stripped(decoded.encode(text), frozenset(rewriter.removed - {_HEADING}))
