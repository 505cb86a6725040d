"""Settings files that are secret by name, rewritten to hold their keys and only plainly harmless values.

Whatever is not understood is left out, comments too: people keep their old passwords there.
"""

import json
import re
from collections.abc import Callable, Container
from typing import Any

from executor.secrets.patterns import STAND_IN
from executor.secrets.values import looks_generated, stand_in_for

_SECRET_KEY = re.compile(
    r"pass|pwd|secret|token|key|auth|cred|salt|private|hook|sign|(?:^|_)(?:pin|otp|code|pat|pw)(?:_|$)"
)
_SWITCH = re.compile(
    r"(?i)|true|false|yes|no|on|off|null|none|~|[01]|\$\{\w+\}|\$[A-Z_]+|<%= *ENV\[.\w+.\] *%>"
)
_MODE = re.compile(
    r"(?i)dev(?:elopment)?|prod(?:uction)?|test(?:ing)?|staging|local(?:host)?|debug|info|warn(?:ing)?|error|trace"
    r"|verbose|silent|auto|always|never|(?:en|dis)abled?|required?|prefer|json|text|utf-?8|utc|https?|\*"
    r"|127\.0\.0\.1|0\.0\.0\.0|\d{1,5}|\d{1,4}\.\d{1,3}(?:\.\d{1,3})?|\d{1,5}(?:ms|[smhd]|[kmg]i?b?)"
)
_WORDS = r"[A-Za-z]{1,20}\d{0,2}(?:[ _./-](?:[A-Za-z]{1,20}\d{0,2}|\d{1,2}[a-z]?)){0,7}"
_HOST = r"[a-z0-9.-]{1,100}(?::\d{1,5})?"
# (how a key ends, the values that are harmless under it)
_BY_KEY = (
    (r"port|timeout|ttl|size|length|limit|count|ms|seconds|minutes|days|bytes|rounds|age", r"\d{1,12}"),
    (r"expires_in|expiry|expiration|lifetime", r"\d{1,9}[smhd]?"),
    (r"hosts?|hostname|domain|server|addr|address|bind", rf"{_HOST}(?:, ?{_HOST}){{0,9}}"),
    (r"path|dir|directory|folder|file|root|prefix", rf"[.~]{{0,2}}/(?:{_WORDS}/?)?"),
    (
        r"env|environment|mode|level|name|user|username|database|db|schema|driver|adapter|connection|engine|dialect"
        r"|backend|provider|channel|mailer|region|zone|tz|timezone|locale|lang|language|encoding|charset|format|type"
        r"|kind|bucket|queue|store|disk|model|module|app|algorithm|version|protocol|scheme|theme|dir|path|file|title",
        _WORDS,
    ),
)
_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+:]{0,30}://)(?:(?P<login>\S*)@)?(?P<host>[\w.\[\]${}-]*(?::\d{1,5}|:\$\{\w+\})?)"
    r"(?P<path>/[^\s?#]*)?(?:\?(?P<query>[^\s#]*))?"
)
_QUOTED = r""""(?>(?:[^"\\]|\\.)*)"|'(?>(?:[^']|'')*)'|`[^`]*+`"""
_LINE = re.compile(
    rf"""(?sx)(?: (?P<start>[ \t]*+(?:export[ \t]++)?(?P<key>[\w./@-]++(?>(?::[\w/-]++)*))
                            [ \t]*+(?:=(?!=)|:(?=\s))[ \t]*+)
                  (?:(?P<quoted>{_QUOTED})(?=[ \t]*+(?:[\#\r\n]|$))|(?P<bare>(?>(?:[^\s]|[ \t]++(?=[^\s\#]))*)))
               | (?P<section>\[[\w .:-]++\]) )?
    (?P<rest>[^\r\n]*+)(?P<end>\r\n?|\n|$)"""
)
_PEM = re.compile(r"-----BEGIN [A-Z0-9 ]++-----(?>(?:[^-]|-(?!----))*)(?:-----END [A-Z0-9 ]++-----)?")
_YAML_LINE = re.compile(
    r"""(?P<indent>[ ]*+(?>(?:-(?:[ ]++|$))*))(?:(?P<key>[\w./<:-]*[\w<]|"[\w ./-]++"|'[\w ./-]++'):(?:[ ]++|$))?"""
    r"(?:&[\w-]++(?:[ ]++|$))?"
)
_YAML_SCALAR = re.compile(rf"(?:{_QUOTED})(?=\s*+(?:#|$))|(?>(?:\S|[ \t]++(?=[^\s#]))*)")
_FLOW_ITEM = re.compile(
    rf"""(?:(["']?[\w.-]++["']?):[ ]++)?({_QUOTED}|[^\s,\[\]{{}}][^,\[\]{{}}]*+|(?=[\[{{]))"""
)


class SettingsRewriter:
    """`public` values are kept. `removed` collects all that was taken out."""

    def __init__(self, public: Container[str]) -> None:
        self._public = public
        self.removed: set[str] = set()

    def _remove(self, value: str) -> str:
        if value in self._public or value.endswith(STAND_IN):
            return value
        self.removed.add(value)
        return stand_in_for(value)

    def _drop(self, text: str) -> None:
        if text.strip() and text.strip() not in self._public:
            self.removed.add(text.strip())

    def _value(self, key: str, value: str) -> str:
        key = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", key).lower()
        is_secret = bool(_SECRET_KEY.search(key))
        if _SWITCH.fullmatch(value) or (not is_secret and _MODE.fullmatch(value)):
            return value
        # It names a setting, and no git command runs without it.
        if (
            key.startswith("git_config_key_")
            and re.fullmatch(_WORDS, value)
            and not _has_generated_part(value)
        ):
            return value
        if len(value) < 2000 and (url := _URL.fullmatch(value)):
            return self._url(url, hides_path=bool(re.search("hook|secret|private|token$|key$", key)))
        ending = key.rpartition("_")[2]
        for endings, values in _BY_KEY[:4] if is_secret else _BY_KEY:
            is_such = re.fullmatch(endings, ending) or key.endswith("expires_in")
            if is_such and re.fullmatch(values, value) and not _has_generated_part(value):
                return value
        return self._remove(value)

    def _url(self, url: re.Match[str], hides_path: bool) -> str:
        login = ""
        if url["login"] is not None:
            user, colon, password = url["login"].partition(":")
            is_name = (
                password and re.fullmatch(rf"|{_WORDS}|\$\{{\w+\}}", user) and not _has_generated_part(user)
            )
            # Before such a password stands a token.
            if not is_name or password in ("x-oauth-basic", "x"):
                user = self._remove(user)
            login = f"{user}{colon}{self._value('password', password)}@"
        host = ".".join(
            self._remove(label) if _has_generated_part(label) else label for label in url["host"].split(".")
        )
        path = "/".join(
            part if not part else self._value("secret" if hides_path else "name", part)
            for part in (url["path"] or "").split("/")
        )
        pairs = [pair.partition("=") for pair in (url["query"] or "").split("&") if pair]
        query = "&".join(
            f"{key}={self._value(key, value)}" if sign and _is_key(key) else self._remove(key + sign + value)
            for key, sign, value in pairs
        )
        return f"{url['scheme']}{login}{host}{path}{'?' if query else ''}{query}"

    def _scalar(self, key: str, text: str) -> str:
        """A value as it is written, perhaps in quotes."""
        if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'`":
            return text[0] + self._value(key, text[1:-1]) + text[0]
        return self._value(key, text)

    def lines(self, text: str) -> str:
        """Dotenv and INI."""
        kept = []
        for line in _LINE.finditer(_PEM.sub(lambda key: self._remove(key[0]), text)):
            if line["start"] and _is_key(line["key"]):
                kept.append(
                    line["start"] + self._scalar(line["key"], line["quoted"] or line["bare"]) + line["end"]
                )
            elif line["section"] or not line[0].strip():
                kept.append((line["section"] or "") + line["end"])
            else:
                self._drop(line[0])
                continue
            self._drop(line["rest"])
        return "".join(kept)

    def yaml(self, text: str) -> str:
        kept, key = [], ""
        # Lines that are indented further than this continue a value.
        value_depth: int | None = None
        for whole in re.findall(r"[^\n]++\n?|\n", text):
            line = whole.rstrip("\r\n")
            depth = len(line) - len(line.lstrip(" "))
            if not line.strip() or line.rstrip() == "---":
                kept.append(whole)
                continue
            start = _YAML_LINE.match(line)
            if (
                not start
                or line.lstrip().startswith("#")
                or (value_depth is not None and depth > value_depth)
            ):
                self._drop(line)
                continue
            is_item = "-" in start["indent"]
            if not (_is_key(start["key"]) if start["key"] else is_item):
                self._drop(line)
                continue
            key = (start["key"] or key).strip("\"'")
            scalar = _YAML_SCALAR.match(line, start.end())
            value = scalar[0] if scalar and not scalar[0].startswith("#") else ""
            self._drop(line[start.end() + len(value) :])
            value_depth = (len(start["indent"]) if start["key"] else depth) if value else None
            kept.append(start[0] + self._yaml_value(key, value) + whole[len(line) :])
        return "".join(kept)

    def _yaml_value(self, key: str, value: str) -> str:
        if re.fullmatch(r"\*[a-z_-]+", value) and not _SECRET_KEY.search(key.lower()):
            return value
        if re.fullmatch(r"[|>][-+\d]*", value):
            return STAND_IN
        if value[:1] + value[-1:] not in ("[]", "{}"):
            return self._scalar(key, value)
        return _FLOW_ITEM.sub(
            lambda item: (f"{item[1]}: " if item[1] else "") + self._scalar(item[1] or key, item[2].strip()),
            value,
        )

    def _data(self, key: str, data: Any) -> Any:
        if isinstance(data, dict):
            return {
                name if _is_key(name) else f"{self._remove(name)}-{number}": self._data(name, item)
                for number, (name, item) in enumerate(data.items())
            }
        if isinstance(data, list):
            return [self._data(key, item) for item in data]
        if data is None or isinstance(data, bool):
            return data
        value = self._value(key, str(data))
        if isinstance(data, int | float):
            return data if value == str(data) else 0
        return value

    def json(self, text: str) -> str:
        """Raises ValueError if it is not JSON."""
        return json.dumps(self._data("", json.loads(text)), indent=2) + "\n"

    def toml(self, text: str) -> str:
        """Raises ValueError if it is not TOML."""
        import tomllib

        data = self._data("", tomllib.loads(text))
        tables = {name: data.pop(name) for name in list(data) if isinstance(data[name], dict)}
        lines = _toml_pairs(data)
        for name, table in tables.items():
            lines += ["", f"[{_toml_key(name)}]", *_toml_pairs(table)]
        return "".join(line + "\n" for line in lines)

    def for_file(self, name: str, text: str) -> Callable[[str], str] | None:
        """The method for this file's format. None for a key file, or any other that has no shape worth keeping."""
        if name.endswith((".json", ".tfstate", ".tfstate.backup", ".dockercfg")):
            return self.json
        if name.endswith((".yml", ".yaml")) or name == "config" or "kubeconfig" in name:
            return self.yaml
        if name.endswith(".toml"):
            return self.toml
        if re.search(r"env|vars$|rc$|^credentials$|\.(?:cnf|conf|ini|properties|s3cfg|secrets?)$", name):
            return None if name.endswith("netrc") or text.lstrip().startswith("-----") else self.lines
        return None


def _has_generated_part(value: str) -> bool:
    return any(looks_generated(part, 12) for part in re.split(r"[\s./_-]", value))


def _is_key(key: str) -> bool:
    """A line of base64 that ends in `=` is none, and nor is a token that a table is keyed by."""
    return not any(looks_generated(part, 16) for part in re.split(r"[\s\"'._:-]", key))


def _toml_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else json.dumps(key)


def _toml_pairs(table: dict[str, Any]) -> list[str]:
    return [f"{_toml_key(key)} = {_toml_value(value)}" for key, value in table.items()]


def _toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_toml_pairs(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml_value, value)) + "]"
    return json.dumps(value)
