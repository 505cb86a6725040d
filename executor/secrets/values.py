"""What a value looks like: a placeholder, a piece of code, a password or a generated key."""

import re

from executor.secrets.patterns import STAND_IN

_WORD = re.compile(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}(?![a-z])")
_UNSPEAKABLE = re.compile(r"(?i)^[^aeiouy]+$|[^aeiouy]{5}|q[^ul]|[jvz][^aeiouy]")
_NOT_ALPHANUMERIC = re.compile(r"[^A-Za-z0-9]+")
_PLACEHOLDER = re.compile(
    r"(?i)placeholder|example|sample|change.?(?:me|this|it)|replace|redacted|dummy|xxxxx|\*\*\*|\.\.\.|00000000"
    r"|(?<![a-z0-9])(?:your|fake|mock|todo|insert|enter|here|xxx+|not.?a.?real)(?![a-z0-9])|^your"
)
_FIELD = re.compile(r"\$\{|\$\(|\{\{|\{%|<%|#\{|%\(\w+\)|\{[\w.]*\}")
# A variable, a path, or something that is encrypted or hashed already.
_REFERENCE = re.compile(
    r"""(?x)
      ^(?: \$[A-Za-z_:]+\d?$ | \$[A-Z_][A-Z\d_]*(?:$|/) | %\w+%?$ | @[\w.]+@$ | <.*>$ | \[.*\]$ | __\w+__$
         | [~.]{1,2}/ | /[a-z.]+/ | [A-Z]:\\ | ![a-zA-Z!]+$ | [*&][a-z_-]+$ | \w+:// | arn: | ENC[(\[]
         | \$(?:2[aby]|argon2|[156]\$) | pbkdf2_ | sha\d+[-$:] | md5\$ )"""
)
_CODE = re.compile(
    r"^[-!*&$@:]*[A-Za-z_][\w.:>-]*[(\[<]|^[(\[{]|^[$@]?[A-Za-z_]\w*(?:(?:\??\.|->|::)[A-Za-z_]\w*)+$"
)
_DEFAULT = re.compile(
    r"(?i)(?:(?:my|the|new|old|db|top|super|some|wrong|bad)?[_-]?(?:p[a@]ss(?:w[o0]r?d|phrase)?|pwd|secret|token|key)"
    r"|postgres(?:ql)?|mysql|mariadb|mongo|redis|root|admin|guest|user(?:name)?|test(?:ing)?|dev|demo|local|minioadmin"
    r"|foo|bar|foobar|abc|true|false|null|none|nil|undefined|yes|no|on|off|string|str|text|required|optional|write|read"
    r"|default|empty|hidden|include|inherit|always|never|auto)[_-]?(?:1|123|1234)?!?|1234?5?6?"
    r"|(?:[a-z]+_)*password[12]|[~^v]?\d+\.\d+\.[\dx]+(?:-[a-z]+[.\d]*)?"
)


def is_placeholder(value: str) -> bool:
    """Whether it only stands for a secret, or says where one is."""
    if _PLACEHOLDER.search(value) or _REFERENCE.match(value):
        return not (value[0] + value[-1] in ("<>", "[]") and _is_line_noise(value))
    return bool(_FIELD.search(value)) and not _is_line_noise(value)


def _is_line_noise(value: str) -> bool:
    """A key that was drawn from all the signs on a keyboard has any pair of them now and then."""
    return looks_generated(value, 32) and not re.search(r"[A-Z]{3}_[A-Z]{3}|[a-z]{3}[._][a-z]{3}", value)


def is_default(value: str) -> bool:
    """A password that every tutorial uses, a keyword, a form's field or a package's version."""
    return bool(_DEFAULT.fullmatch(value))


def is_code(value: str) -> bool:
    """For a value without quotes: a call, a subscript or an attribute."""
    return bool(_CODE.match(value)) and not looks_generated(value.partition("(")[0], 24)


def looks_generated(value: str, shortest: int = 16) -> bool:
    """Whether it is long, and not made of words."""
    value = value[:256]
    letters = _NOT_ALPHANUMERIC.sub("", value)
    if len(value) < shortest or len(letters) < len(value) / 2 or len(set(letters)) < 6 or letters.isdigit():
        return False
    if value.count(" ") > len(value) // 20 or not value.isascii():
        return False
    in_words = sum(len(word) for word in _WORD.findall(value) if not _UNSPEAKABLE.search(word))
    mixes_in_digits = len(re.findall(r"[0-9][A-Za-z]", value)) > 2
    return in_words < len(letters) * (0.85 if mixes_in_digits else 0.55)


def looks_like_password(value: str) -> bool:
    """Whether it has the digit or sign that people add to a password, and no label or identifier has."""
    if len(value) < 7 or " " in value or (not value.isascii() and len(re.findall(r"[A-Za-z]", value)) < 7):
        return False
    return bool(re.search(r"[A-Za-z]", value) and re.search(r"[0-9!@#$%^&*+]", value)) or looks_generated(
        value
    )


def looks_like_passphrase(value: str) -> bool:
    """Several words that make no sentence, or among which is a generated one."""
    words = value[:256].split(" ")
    if len(words) < 2 or len(words) > 8:
        return False
    is_list = len(words) > 3 and all(re.fullmatch(r"[a-z]{4,}", word) for word in words)
    return is_list or any(map(looks_generated, words))


def stand_in_for(value: str) -> str:
    """A number stays a number, and a long key stays long enough for the programs that check that."""
    if value.isdigit():
        return "0"
    return f"hidden-by-the-{STAND_IN}" if len(value) >= 32 else STAND_IN
