"""Writing a policy file, and adding a host, a service or a port to one, with its comments kept.

Only content that was trusted before, or that was written here, is trusted afterwards.
"""

import json
import os
import re
import stat
import tomllib
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from executor.model.errors import PolicyError
from executor.policy.load import SHIPPED, _Loader, read_policy, validated
from executor.policy.network import Host, Service
from executor.policy.schema import FORMAT_VERSION, Policy
from executor.policy.trust import is_trusted, last_trusted, trust
from executor.util.files import write_atomically


class PolicyEdit(NamedTuple):
    policy: Policy
    changed: bool
    trusted: bool


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{key} = {_toml(inner)}" for key, inner in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def host_table(profile: str, host: Host) -> str:
    return _table(profile, "hosts", host)


def _table(profile: str, kind: str, entry: Host | Service) -> str:
    settings = entry.model_dump(mode="json", exclude_defaults=True)
    key = profile if profile.replace("-", "_").isidentifier() and profile.isascii() else _toml(profile)
    return "".join([f"[[profiles.{key}.{kind}]]\n", *(f"{k} = {_toml(v)}\n" for k, v in settings.items())])


def heading(extends: str) -> str:
    return f"version = {FORMAT_VERSION}\nextends = {_toml(extends)}\n"


class _DraftLoader(_Loader):
    """Loads a policy as if the file at `path` held `content`."""

    def __init__(self, path: str, content: bytes) -> None:
        super().__init__(None)
        self._path, self._content = path, content

    def _read_trusted(self, path: str) -> bytes:
        return self._content if path == self._path else super()._read_trusted(path)


def _save(path: str, content: bytes, replacing: bool) -> Policy:
    """All or nothing, and only if it loads."""
    try:
        policy, _ = _DraftLoader(path, content).load(path, "/")
        write_atomically(path, content, mode=stat.S_IMODE(os.stat(path).st_mode) if replacing else None)
    except PolicyError as error:
        raise PolicyError(f"{error}\nNothing was changed.") from None
    except OSError as error:
        raise PolicyError(f"{path}: cannot be written: {error.strerror}.") from error
    return policy


def create_policy(path: str, text: str) -> Policy:
    path = os.path.abspath(path)
    if os.path.lexists(path):
        raise PolicyError(f"{path} exists already. Add a host to it with: executor policy allow URL")
    policy = _save(path, text.encode(), replacing=False)
    trust(path, text.encode())
    return policy


def allow_host(name: str, profile: str, settings: dict[str, Any], extends: str) -> PolicyEdit:
    """A file that does not exist is made, and extends `extends`. So it is for a service and a port."""
    host = validated(Host, "the new entry", settings)

    def is_listed(policy: Policy) -> bool:
        known = policy.profiles.by_name().get(profile)
        same = [entry for entry in (known.hosts if known else ()) if entry.url == host.url]
        if same and any(getattr(same[0], key) != getattr(host, key) for key in host.model_fields_set):
            raise PolicyError(
                f"{host.url} is listed already, with other settings. Edit its entry in {policy.name}."
            )
        return bool(same)

    return _edit(name, extends, is_listed, partial(_with_table, host_table(profile, host)))


def allow_service(name: str, profile: str, port: int, extends: str) -> PolicyEdit:
    service = validated(Service, "the new entry", {"port": port})

    def is_listed(policy: Policy) -> bool:
        known = policy.profiles.by_name().get(profile)
        return known is not None and service in known.services

    return _edit(name, extends, is_listed, partial(_with_table, _table(profile, "services", service)))


def allow_publishing(name: str, port: int, extends: str) -> PolicyEdit:
    return _edit(name, extends, lambda policy: port in policy.sandbox.publish, partial(_with_published, port))


def _with_table(table: str, text: str) -> str:
    text += ("\n" if text.endswith("\n") else "\n\n") + table
    if _parsed(text) is None:
        raise PolicyError(f"lists these inline, so none can be appended. Add this to them:\n{table}")
    return text


def _with_published(port: int, text: str) -> str:
    """Each place that may be the right one is tried, and kept only if the port is all that it changes."""
    wanted = tomllib.loads(text)
    wanted.setdefault("sandbox", {}).setdefault("publish", []).insert(0, port)
    lists = re.finditer(r"publish\s*=\s*\[(?=\s*(\]?))", text)
    places = [(found.end(), f"{port}" if found[1] else f"{port}, ") for found in lists]
    places += [
        (found.end(), f"\npublish = [{port}]") for found in re.finditer(r"(?m)^\s*\[\s*sandbox\s*\].*", text)
    ]
    places += [(len(text), f"\n[sandbox]\npublish = [{port}]\n"), (0, f"sandbox.publish = [{port}]\n")]
    for at, addition in places:
        if _parsed(edited := text[:at] + addition + text[at:]) == wanted:
            return edited
    raise PolicyError(
        f"has its [sandbox] table in a form that cannot be added to. Add {port} to its `publish`."
    )


def _parsed(text: str) -> dict[str, Any] | None:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return None


def _edit(
    name: str, extends: str, is_listed: Callable[[Policy], bool], change: Callable[[str], str]
) -> PolicyEdit:
    if name in SHIPPED:
        raise PolicyError(
            f"{name} is a shipped policy. Name a file, which may extend it with --extends {name}."
        )
    path = os.path.abspath(os.path.expanduser(name))
    if not os.path.lexists(path):
        return PolicyEdit(create_policy(path, change(heading(extends))), True, True)
    if os.path.islink(path):
        raise PolicyError(
            f"{path} is a link, which a sandbox could have left. Name the file that it leads to."
        )
    content = read_policy(path)
    policy, _ = _DraftLoader(path, content).load(path, "/")
    # A sandbox could have put back a version that was trusted before the last.
    was_trusted = is_trusted(path, content) and last_trusted(path) in (None, content)
    if is_listed(policy):
        return PolicyEdit(policy, False, was_trusted)
    try:
        text = change(content.decode("utf-8-sig").replace("\r\n", "\n"))
    except PolicyError as error:
        raise PolicyError(f"{path} {error}") from None
    mark = BOM_UTF8 if content.startswith(BOM_UTF8) else b""
    content = mark + text.replace("\n", "\r\n" if b"\r\n" in content else "\n").encode()
    policy = _save(path, content, replacing=True)
    if was_trusted:
        trust(path, content)
    return PolicyEdit(policy, True, was_trusted)
