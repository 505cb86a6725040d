"""Writing a policy file, and adding a host to one, with its comments kept.

Only content that was trusted before, or that was written here, is trusted afterwards.
"""

import json
import os
import stat
import tomllib
from collections.abc import Mapping
from typing import Any, NamedTuple

from executor.model.errors import PolicyError
from executor.policy.load import SHIPPED, _Loader, is_trusted, load_policy, read_policy, trust, validated
from executor.policy.network import Host
from executor.policy.schema import FORMAT_VERSION, Policy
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
    settings = host.model_dump(mode="json", exclude_defaults=True)
    key = profile if profile.replace("-", "_").isidentifier() and profile.isascii() else _toml(profile)
    return "".join([f"[[profiles.{key}.hosts]]\n", *(f"{k} = {_toml(v)}\n" for k, v in settings.items())])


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
    """A file that does not exist is made, and extends `extends`."""
    if name in SHIPPED:
        raise PolicyError(
            f"{name} is a shipped policy. Name a file, which may extend it with --extends {name}."
        )
    path = os.path.abspath(os.path.expanduser(name))
    host = validated(Host, "the new entry", settings)
    table = host_table(profile, host)
    if not os.path.lexists(path):
        return PolicyEdit(create_policy(path, f"{heading(extends)}\n{table}"), True, True)
    if os.path.islink(path):
        raise PolicyError(
            f"{path} is a link, which a sandbox could have left. Name the file that it leads to."
        )
    content, policy = read_policy(path), load_policy(path)
    was_trusted = is_trusted(path, content)
    known = policy.profiles.by_name().get(profile)
    if same := [entry for entry in (known.hosts if known else ()) if entry.url == host.url]:
        if all(getattr(same[0], key) == getattr(host, key) for key in host.model_fields_set):
            return PolicyEdit(policy, False, was_trusted)
        raise PolicyError(f"{host.url} is listed already, with other settings. Edit its entry in {path}.")
    newline = "\r\n" if b"\r\n" in content else "\n"
    blank_line = "\n" if content.endswith(b"\n") else "\n\n"
    content += (blank_line + table).replace("\n", newline).encode()
    try:
        tomllib.loads(content.decode("utf-8-sig"))
    except tomllib.TOMLDecodeError:
        raise PolicyError(
            f"{path} lists its hosts inline, so none can be appended. Add this to them:\n{table}"
        ) from None
    policy = _save(path, content, replacing=True)
    if was_trusted:
        trust(path, content)
    return PolicyEdit(policy, True, was_trusted)
