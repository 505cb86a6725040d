"""A database's URL. Only `Address.secrets` holds the password, and no message repeats the URL given."""

import os
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from executor.model.errors import InputError
from executor.secrets.patterns import spellings

_DIALECTS = {"postgresql": "postgres", "postgres": "postgres", "mysql": "mysql", "mariadb": "mysql"}
_SECRET_OPTIONS = ("password", "sslpassword")
# A shorter encoding could be part of any word.
_SHORTEST_ENCODED = 4
_FORMS = "write sqlite:///FILE, postgresql://USER@HOST/NAME or mysql://USER@HOST/NAME"


@dataclass(frozen=True, slots=True)
class Address:
    """`url` has no password, and can be stored and shown. For SQLite, `database` is the file's real path."""

    dialect: str
    url: str
    database: str
    user: str = ""
    # As written, with the port: PostgreSQL takes a list of them.
    hosts: str = ""
    options: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)

    def scrub(self, message: str) -> str:
        forms = {form for secret in self.secrets.values() for form in spellings(secret, _SHORTEST_ENCODED)}
        # The longest first, since one may hold another.
        for form in sorted(forms, key=len, reverse=True):
            message = message.replace(form, "***")
        return message


def _file(path: str) -> Address:
    if not path or path == ":memory:":
        raise InputError("a SQLite database must be a file: write sqlite:///FILE.")
    path = os.path.realpath(os.path.expanduser(path))
    return Address("sqlite", f"sqlite:///{path}", path)


def parse_address(url: "str | os.PathLike[str]") -> Address:
    """Takes SQLAlchemy's spellings too, and a SQLite file's path."""
    if isinstance(url, os.PathLike):
        return _file(os.fspath(url))
    if not isinstance(url, str) or "\0" in url:
        raise InputError(f"the database's URL must be a str with no NUL: {_FORMS}.")
    scheme, separator, rest = url.strip().partition("://")
    if not separator and os.path.isfile(url):
        return _file(url)
    scheme = scheme.lower().partition("+")[0]
    if scheme == "sqlite" and rest[:1] in ("/", ""):
        return _file(rest[1:])
    if scheme not in _DIALECTS or not separator:
        raise InputError(f"that is neither a database's URL nor a file: {_FORMS}.")
    try:
        parts = urlsplit(f"//{rest}")
    except ValueError:
        parts = None
    if parts is None or "#" in rest or "@" in parts.path or (not parts.path and "@" in parts.query):
        raise InputError(
            "the database's URL is malformed. In a password, write / ? # [ ] as %2F %3F %23 %5B %5D."
        )
    options = dict(parse_qsl(parts.query.replace("+", "%2B")))
    secrets = {name: options.pop(name) for name in _SECRET_OPTIONS if name in options}
    if parts.password:
        secrets["password"] = unquote(parts.password)
    user, hosts = unquote(parts.username or ""), parts.netloc.rpartition("@")[2]
    login = f"{quote(user, safe='')}@" if user else ""
    query = f"?{urlencode(options, safe='/', quote_via=quote)}" if options else ""
    dialect = _DIALECTS[scheme]
    shown = f"{'postgresql' if dialect == 'postgres' else 'mysql'}://{login}{hosts}{parts.path}{query}"
    return Address(dialect, shown, unquote(parts.path[1:]), user, hosts, options, secrets)
