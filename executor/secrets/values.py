"""What a value looks like: a placeholder, a piece of code, a password or a generated key."""

import re

_WORD = re.compile(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}(?![a-z])")
_UNSPEAKABLE = re.compile(r"(?i)^[^aeiouy]+$|[^aeiouy]{5}|q[^ul]|[jvz][^aeiouy]")
_NOT_ALPHANUMERIC = re.compile(r"[^A-Za-z0-9]+")
_PLACEHOLDER = re.compile(
    r"(?i)placeholder|example|sample|change.?(?:me|this|it)|replace|redacted|dummy|xxxxx|\*\*\*|\.\.\.|00000000"
    r"|(?<![a-z0-9])(?:your|fake|mock|todo|insert|enter|here|xxx+|not.?a.?real)(?![a-z0-9])|^your"
)
# A variable, a template's field, a path, or something that is encrypted or hashed already.
_REFERENCE = re.compile(
    r"""(?x) \$\{ | \$\( | \{\{ | \{% | <% | \#\{ | %\(\w+\) | \{[\w.]*\}
    | ^(?: \$[A-Za-z_:]+\d?$ | \$[A-Z_][A-Z\d_]*(?:$|/) | %\w+%?$ | @[\w.]+@$ | <.*>$ | \[.*\]$ | __\w+__$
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
)


def is_placeholder(value: str) -> bool:
    """Whether it only stands for a secret, or says where one is."""
    return bool(_PLACEHOLDER.search(value) or _REFERENCE.search(value))


def is_default(value: str) -> bool:
    """A password that every tutorial uses, or a keyword."""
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
    if " " in value or not value.isascii():
        return False
    in_words = sum(len(word) for word in _WORD.findall(value) if not _UNSPEAKABLE.search(word))
    mixes_in_digits = len(re.findall(r"[0-9][A-Za-z]", value)) > 2
    return in_words < len(letters) * (0.85 if mixes_in_digits else 0.55)


def looks_like_password(value: str) -> bool:
    """Whether it has the digit or sign that people add to a password, and no label or identifier has."""
    if len(value) < 7 or " " in value or not value.isascii():
        return False
    return bool(re.search(r"[A-Za-z]", value) and re.search(r"[0-9!@#$%^&*+]", value)) or looks_generated(
        value
    )
