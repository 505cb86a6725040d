"""Where the secrets are in a text, whatever its format.

Every search is linear: a pattern starts with plain characters, and what it runs over is not searched again.
"""

import base64
import re
import string
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from executor.secrets.detection import TEMPLATE_NAME
from executor.secrets.patterns import TOKEN_PREFIXES, WHOLE_TOKENS
from executor.secrets.values import (
    is_code,
    is_default,
    is_placeholder,
    looks_generated,
    looks_like_passphrase,
    looks_like_password,
)


class Span(NamedTuple):
    start: int
    end: int


class Syntax(Enum):
    # Only what is in quotes is a value.
    CODE = auto()
    SETTINGS = auto()
    # Settings whose values run to the end of the line.
    LINES = auto()
    TEXT = auto()


class Suspicion(IntEnum):
    # Tests, docs and templates are full of made-up passwords.
    LOW = 0
    NORMAL = 1
    # For a file that is known to hold a secret, or is only being shown: one value too many costs little.
    HIGH = 2


_ENDINGS = {
    Syntax.CODE: "py pyi js mjs cjs jsx ts mts tsx vue svelte rb php go rs java kt kts scala groovy gradle c h cc cpp "
    "hpp cs swift m dart ex exs erl lua pl pm r jl clj hs zig tf html htm css scss map ejs erb ipynb proto graphql",
    Syntax.SETTINGS: "json jsonc json5 toml xml config conf plist tfvars hcl env envrc sh bash zsh fish ps1 bat",
    Syntax.LINES: "yml yaml ini cfg cnf properties",
}
_SYNTAXES = {ending: syntax for syntax, endings in _ENDINGS.items() for ending in endings.split()}
_ILLUSTRATION = re.compile(
    r"(?:^|[/._-])(?:tests?|specs?|fixtures?|testdata|mocks?|snapshots?|examples?|samples?|docs?|templates?"
    r"|locales?|i18n|l10n|lang|translations?|readme|changelog)(?:[/._-]|$)"
)

_TOKEN = re.compile(rf"(?:{TOKEN_PREFIXES})([\w.-]{{16,}}+)", re.A)
_WHOLE_TOKEN = re.compile(WHOLE_TOKENS, re.A)
_WHOLE_TOKEN_STARTS = ("npm_", "AKIA", "ASIA", "eyJ")
_WEBHOOK = re.compile(r"://(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]{24,}+)")
_URL_LOGIN = re.compile(r"""://(?:[^/\s:@"'<>]*+:([^/\s"'<>]+)|(\w{20,}+))@[\w\[$]""")
_BEARER = re.compile(r"(?:bearer|basic) ++([\w.~+/=-]{16,}+)", re.A)
# Between two lines of a key, which may be indented, escaped, commented out or joined from several strings.
_GAP = (
    r"""(?>(?:[\s"',.#>*;]|\\{1,2}[nr]|\\$|&\#1[03];|\+(?=[\s"'])"""
    r"|(?:Proc-Type|DEK-Info|Version|Comment):[^\n\\]{0,99})*)"
)
_KEY_LINE = r"(?:[A-Za-z0-9+/=]|\\/)"
_PRIVATE_KEY = re.compile(
    rf"P(?:RIVATE KEY(?: BLOCK)?-----|rivate-Lines: \d++){_GAP}((?>{_KEY_LINE}{{32,}})"
    rf"(?>(?:{_GAP}(?:(?>{_KEY_LINE}{{16,}})|(?>{_KEY_LINE}+)(?={_GAP}(?:-----END|Private-MAC|=\w{{4}}\s))))*))",
    re.M,
)
_ENCODED_PEM = re.compile(r"LS0tLS1CRUdJTi[A-Za-z0-9+/]{64,}+=*")

# In lower case: the end of a name, and whatever gives it a value.
_ASSIGNMENT = re.compile(
    r"""(?x)(pass(?:word|wd|phrase)?|pwd?|secret|token|key|auth|credential|salt|_pat)s?+
    (?>(?:[_-](?:base|data|value|prod|production|live|dev|staging|old|new|b64|base64)|_?\d\d?)?)
    (?>(?P<more>(?>(?:_(?!key|token|secret|pass|pw|credential|salt)[a-z]{2,12}+){1,2}))?)
    (?: (?P<apart> ["']\s++value= | ["']?,?[ \r]*+\n[ \t]*+["']?value["']?:[ ]*+ | ",\ ?"value":\ ?
                 | </(?:key|name)>\s*+<(?:string|value)> | :[ ]++[|>][-+]?\r?\n[ ]++ )
      | (?P<tag> (?>(?:\ [a-z]++="[^"<>]*+"){0,4})>\s*+(?>(?:<!\[cdata\[)?) )
      | (?P<sign> (?>(?:\\?["'])?)\]?+[ \t]*+(?>(?::\ ?[&a-z]{3,9}+\ (?==))?)(?:=>|[:?]=|=(?!=)|:(?!:))
                  [ \t]*+(?>(?:(?:!!str|&[a-z_]++)\ ++(?=\S))?)
                  (?>(?:[(\[]\s*+(?=["']) | <<-?[a-z]++\s++ | \r?\n[ \t]++(?=[^\s:=]++\r?\n))?) )
      | (?P<fallback> ["')\]]{0,2}+\ (?:\|\||\?\?|or)\ (?=["']) )
      | (?P<comma> ["'],[ ]*+(?=["']) )
      | (?P<space> [ \t]++(?=[^\s=]{8}) )
    )""",
    re.A,
)
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"
_QUOTED = re.compile(
    r'''[bru@]?(?:"""\s*+([^"\s]++)\s*+"""|"((?>(?:[^"\\\n]|\\.)*))"|'((?>(?:[^'\\\n]|\\.|'')*))'|`([^`\n]*+)`'''
    r"""|\\"([^"\\\n]*+)\\")"""
)
_BARE = re.compile(r"""(?>(?:[^\s"'`;&,<\\]|[;&,<](?![A-Za-z][\w ]{0,30}=|[\s"'/]|$|amp;))+)""")
_REST_OF_LINE = re.compile(r"(?>(?:[^\s]|[ \t]++(?=[^\s#]))*)")
_MORE_LINES = re.compile(r"(?>(?:\r?\n[ ]++[\w+/=]{16,}+(?=\s|$))*)")
_IN_TAG = re.compile(r"(?>(?:[^<>\]\s]|\](?!\]>)|[ ]++(?=[^\s<]))*)(?=\s*+(?:</|\]\]>))")
_PASSWORD_NAME = re.compile(r"pass(?:word|wd|phrase)$|(?:^|[_.-]|db|require|store|key)(?:pass|pwd?)$")
_SECRET_NAME = re.compile(
    r"secret$|(?:api|access|secret|private|account|master|auth|signing|encryption|license|app|client)[_.-]?key$"
    r"|(?:api|access|auth|refresh|bot|session|private|bearer)[_.-]?token$"
)
_PUBLIC_NAME = re.compile(
    r"(?:^|pub|public|publishable|cache|primary|foreign|sort|partition|idempotency|site|gpg|object|row|storage|host"
    r"|translation|project|routing|hash|search|ssh|websocket|next|page|continuation|sync|csrf|change|client_?request)"
    r"[_.-]?key$|(?:next|page|continuation|sync|csrf|xsrf|change|publickey|idempotency|cancel)[_.-]?token$|bypass$"
)
_ABOUT_A_SECRET = re.compile(
    r"_(?:ids?|name|ur[il]|file|path|hash|digest|sha|arn|type|ref|prefix|pattern|regex|chars|public)(?![a-z])"
)
# The password is the group.
_IN_COMMANDS = (
    ("identified by", r"identified by '([^'\n]++)'"),
    ("curl ", r""" (?:-u|--user)[ =]?["']?[\w.@-]++:([^\s"']++)"""),
    ("mysql", r""" -p["']?([^\s"']++)"""),
)
_NAMES_ITSELF = re.compile(r"(?i)passw|secret|token|api.?key|_key|^key|credential")
_KUBERNETES_DATA = re.compile(r"(?m)^(?:stringData|data):[ \t\r]*+\n((?>(?:[ \t#][^\n]*+\n?|\r?\n)*))")
_YAML_VALUE = re.compile(r"""(?m)^ ++[\w.-]++: ++(?:[|>][-+]?\r?\n ++)?["']?([^\r\n]*[^\s"'])""")


def syntax_of(path: str) -> Syntax:
    name = path.rpartition("/")[2].lower()
    stem, _, ending = name.rpartition(".")
    # In `settings.py.bak` it is the ending before the last that tells.
    known = _SYNTAXES.get(ending) or _SYNTAXES.get(stem.rpartition(".")[2] if "." in stem else "")
    return known or (Syntax.SETTINGS if name.startswith(".") else Syntax.TEXT)


def suspicion_of(path: str) -> Suspicion:
    path = path.lower()
    # Whatever else its name says, `settings.test.local.json` is a person's own.
    if re.search(r"[._-]local[._-][a-z]+$", path) and not TEMPLATE_NAME.search(path.rpartition("/")[2]):
        return Suspicion.NORMAL
    illustrates = _ILLUSTRATION.search(path) or TEMPLATE_NAME.search(path.rpartition("/")[2])
    return Suspicion.LOW if illustrates else Suspicion.NORMAL


def find_secrets(
    text: str, syntax: Syntax = Syntax.TEXT, suspicion: Suspicion = Suspicion.NORMAL
) -> list[Span]:
    """The secret values, in order, without their quotes. No two overlap."""
    # Unlike str.lower, this keeps every character in its place.
    lowered = text.encode("latin-1", "replace").lower().decode("latin-1")
    spans = [*_tokens(text, suspicion), *_private_keys(text), *_assigned(text, lowered, syntax, suspicion)]
    if "://" in text:
        spans += _in_urls(text, suspicion)
    if "bearer " in lowered or "authorization" in lowered:
        spans += (
            Span(*found.span(1))
            for found in _BEARER.finditer(lowered)
            if _is_real(text[found.start(1) : found.end(1)], suspicion, 20)
        )
    for hint, pattern in _IN_COMMANDS:
        if suspicion and hint in lowered:
            values = (Span(*found.span(1)) for found in re.finditer(pattern, lowered))
            spans += (span for span in values if _is_chosen(text[span.start : span.end]))
    if suspicion and "kind: Secret" in text:
        spans += _in_kubernetes_secrets(text)
    if suspicion and syntax is Syntax.TEXT:
        spans += _in_columns(text, lowered)
    return merged(spans)


def merged(spans: Iterable[Span]) -> list[Span]:
    result: list[Span] = []
    for span in sorted(spans):
        if result and span.start < result[-1].end:
            result[-1] = Span(result[-1].start, max(span.end, result[-1].end))
        else:
            result.append(span)
    return result


def replaced(text: str, spans: Iterable[Span], replacement: Callable[[str], str]) -> str:
    pieces: list[str] = []
    at = 0
    for start, end in spans:
        pieces += (text[at:start], replacement(text[start:end]))
        at = end
    return "".join([*pieces, text[at:]])


def _is_made_up(value: str, suspicion: Suspicion) -> bool:
    if suspicion is Suspicion.LOW and re.search(r"(?i)12345|abcde|qwert|deadbeef|test", value):
        return True
    return is_placeholder(value)


def _is_real(value: str, suspicion: Suspicion, shortest: int = 16) -> bool:
    return looks_generated(value, shortest) and not _is_made_up(value, suspicion)


def _is_chosen(value: str) -> bool:
    is_port = bool(re.search(r"\d:\d", value))
    return looks_like_password(value) and not (is_port or is_default(value) or is_placeholder(value))


def _tokens(text: str, suspicion: Suspicion) -> Iterator[Span]:
    at = 0
    while found := _TOKEN.search(text, at):
        start, at, body = found.start(), found.end(), found[1]
        # The `n` of an escaped line break does not make it part of a word.
        if text[start - 1 : start].isalnum() and text[start - 2 : start] != "\\n":
            continue
        is_long = len(body) >= 32 and body.isalnum() and not body.isalpha() and len(set(body)) > 3
        if (is_long or looks_generated(body)) and not _is_made_up(body, suspicion):
            yield Span(start, start + len(found[0].rstrip(".")))
    if any(start in text for start in _WHOLE_TOKEN_STARTS):
        for found in _WHOLE_TOKEN.finditer(text):
            start, end = found.span()
            stands_alone = not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum())
            # Tests and docs are full of expired JSON web tokens.
            is_telling = suspicion or not found[0].startswith("eyJ")
            if stands_alone and is_telling and _is_real(found[0], suspicion):
                yield Span(start, end)


def _private_keys(text: str) -> Iterator[Span]:
    if "PRIVATE KEY" in text or "Private-Lines" in text:
        yield from (Span(*found.span(1)) for found in _PRIVATE_KEY.finditer(text))
    for found in _ENCODED_PEM.finditer(text):
        if b"PRIVATE" in base64.b64decode(found[0][:64]):
            yield Span(*found.span())


def _in_urls(text: str, suspicion: Suspicion) -> Iterator[Span]:
    for found in _URL_LOGIN.finditer(text):
        password = found[1]
        if password is None or suspicion is Suspicion.LOW:
            is_secret = _is_real(password or found[2], suspicion)
        else:
            is_secret = not (is_placeholder(password) or is_default(password)) and (
                suspicion is Suspicion.HIGH
                or (
                    len(password) > 5
                    and f"://{password}:" not in found[0]
                    and "passw" not in password.lower()
                )
            )
        # A list of hosts with their ports has a colon before an `@` too.
        if is_secret and not re.search(r"(?:^|:)\d+[,;]", password or ""):
            yield Span(*found.span(1 if password else 2))
    yield from (Span(*found.span(1)) for found in _WEBHOOK.finditer(text) if _is_real(found[1], suspicion))


def _assigned(text: str, lowered: str, syntax: Syntax, suspicion: Suspicion) -> Iterator[Span]:
    """Values that are given to a name such as `password`."""
    at = 0
    while found := _ASSIGNMENT.search(lowered, at):
        at, form = found.end(), found.lastgroup
        is_element = form == "tag" or found[0].endswith(("<string>", "<value>"))
        value = _IN_TAG.match(text, at) if is_element else _QUOTED.match(text, at)
        is_quoted = value is not None
        if not is_element and not is_quoted and (value := _BARE.match(text, at)):
            # It may end in another name, as in `secret = env.SECRET || ...`.
            at = max(at, value.end() - 24)
        if value is None or len(value[value.lastindex or 0]) < 4:
            continue
        start, end = value.span(value.lastindex or 0)
        line = text[max(found.start() - 120, 0) : found.start()].rpartition("\n")[2]
        before = line.rstrip(_NAME_CHARACTERS)
        name = text[found.start() - len(line) + len(before) : found.end(1)]
        own_syntax = syntax
        if found["more"]:
            # `SECRET_FOR_APP` is one, and `SECRET_ID` is none.
            if _ABOUT_A_SECRET.search(found["more"]) or not looks_generated(text[start:end], 20):
                continue
        elif name.lower() == "key" and (syntax is not Syntax.CODE or before.endswith(("?", "&"))):
            # Most things of this name are a digest, or no secret at all.
            is_digest = re.fullmatch(r"[0-9a-f-]+", text[start:end])
            name = name if is_digest or not text[start:end].rstrip("=").isalnum() else "some_key"
        if form == "tag" and not before.endswith(("<", ":")):
            continue
        if form == "comma" and not before[:-1].rstrip().endswith("(") and not name.startswith("--"):
            continue
        if form in ("space", "comma", "fallback"):
            # Prose and lists of names have these forms too.
            own_syntax = Syntax.TEXT
            ends_line = syntax is not Syntax.CODE and text[end : end + 1] in "\r\n"
            if not (
                (is_quoted or ends_line or name.startswith("--")) and looks_like_password(text[start:end])
            ):
                continue
        elif not is_quoted:
            # Inside a string: a connection string, a query, or an option of a command.
            is_embedded = found["sign"] == "=" and (before.endswith(tuple(";?&\"'")) or name.startswith("--"))
            is_variable = found["sign"] == "=" and name.isupper() and looks_generated(text[start:end], 20)
            if syntax is Syntax.CODE and not (is_embedded or is_variable):
                continue
            if form == "apart":
                at = end = _end_of(_MORE_LINES, text, end)
            elif syntax is Syntax.LINES and not before.strip(" \t-\ufeff"):
                at = end = _end_of(_REST_OF_LINE, text, start)
            elif is_code(text[start:end]):
                continue
            elif "{" in before or "(" in before:
                end = start + len(text[start:end].rstrip("})]"))
        is_doc_comment = (
            syntax is Syntax.CODE and suspicion is Suspicion.NORMAL and before.lstrip().startswith("* ")
        )
        if _is_secret(
            name, text[start:end], own_syntax, Suspicion.LOW if is_doc_comment else suspicion, is_quoted
        ):
            at = end
            yield Span(start, end)


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def _is_secret(name: str, value: str, syntax: Syntax, suspicion: Suspicion, is_quoted: bool) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    is_password = bool(_PASSWORD_NAME.search(name))
    if not (is_password or _SECRET_NAME.search(name)):
        if name.endswith(("pass", "pw")) or _PUBLIC_NAME.search(name):
            return False
        if suspicion is Suspicion.LOW and syntax not in (Syntax.SETTINGS, Syntax.LINES):
            return False
        if suspicion is Suspicion.HIGH and name.endswith("token") and looks_like_password(value):
            return not is_placeholder(value)
        return _is_real(value, suspicion) and not re.search(
            r"\.[a-z]{2,4}$|/[a-z]{3,}/|ABCDEFGH|\w-\w\]", value
        )
    if suspicion is Suspicion.LOW:
        return _is_real(value, suspicion, 20)
    if (
        is_default(value)
        or is_placeholder(value)
        or (not is_quoted and is_code(value) and not looks_like_password(value))
    ):
        return False
    if looks_generated(value):
        return True
    is_setting = syntax in (Syntax.SETTINGS, Syntax.LINES)
    if is_setting and looks_like_passphrase(value) and not _NAMES_ITSELF.search(value):
        return True
    if suspicion is Suspicion.HIGH:
        return looks_like_password(value) or ((is_setting or is_quoted) and not _NAMES_ITSELF.search(value))
    if looks_like_password(value):
        return is_setting or not (_NAMES_ITSELF.search(value) or re.search(r"[\\|\[]", value))
    # A label starts with a capital, or has spaces.
    is_plain = bool(re.fullmatch(r"[a-z0-9][A-Za-z0-9_-]{5,}", value)) and not _NAMES_ITSELF.search(value)
    return is_password and is_plain and (is_setting or (is_quoted and len(value) >= 16 and "_" not in value))


def _in_kubernetes_secrets(text: str) -> Iterator[Span]:
    offset = 0
    for document in text.split("\n---"):
        if re.search(r"(?m)^kind: Secret\s*?$", document):
            for block in _KUBERNETES_DATA.finditer(document):
                for found in _YAML_VALUE.finditer(document, *block.span(1)):
                    if not is_placeholder(found[1]):
                        yield Span(offset + found.start(1), offset + found.end(1))
        offset += len(document) + len("\n---")


def _in_columns(text: str, lowered: str) -> Iterator[Span]:
    """A table whose heading names a secret, as consoles and password managers export them."""
    heading = lowered[:1000].partition("\n")[0]
    names = [name.strip('"\r ').replace(" ", "_") for name in heading.split(",")]
    if len(names) < 2 or not all(re.fullmatch(r"[\w()-]{0,40}", name) for name in names):
        return
    columns = {
        at for at, name in enumerate(names) if _PASSWORD_NAME.search(name) or _SECRET_NAME.search(name)
    }
    if not columns:
        return
    column = 0
    for cell in re.compile(r'(?:"((?>(?:[^"\n]|"")*))"|([^,\r\n]*+))(,|\r?\n|)').finditer(
        text, len(heading) + 1
    ):
        group = 2 if cell[1] is None else 1
        value = cell[group]
        if column in columns and _is_chosen(value):
            yield Span(*cell.span(group))
        column = column + 1 if cell[3] == "," else 0
