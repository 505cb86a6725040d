"""The tables of a policy that allow providers and capabilities, define tags, and shape the evidence."""

import difflib
import fnmatch
import os
import re
from collections.abc import Collection, Iterable
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from executor.model.governance import ENGINES, PROVIDERS, Capability, Demand
from executor.model.network import split_url
from executor.policy.table import Flag, Table, VariableName, lower


def choose_from(name: str, known: Collection[str], what: str) -> str:
    if name not in known:
        close = difflib.get_close_matches(name, known, 1)
        advice = f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(known)}"
        raise ValueError(f"{name!r} is no {what}. {advice}")
    return name


def _provider_name(name: str) -> str:
    kind, colon, database = name.strip().partition(":")
    return choose_from(kind.lower(), ENGINES if colon else PROVIDERS, "provider") + colon + database


def _tag_name(name: str) -> str:
    if name in tuple(Capability) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise ValueError(
            f"{name!r} cannot name a tag; use lower-case letters, digits and dashes, such as money"
        )
    return name


def _host_pattern(text: str) -> str:
    place = split_url(text if "://" in text else f"https://{text}")
    if place is None or place[1] != "/":
        raise ValueError('write a host, such as "api.example.com" or "*.example.com"')
    return place[0].host


def _workspace_path(text: str) -> str:
    path = os.path.normpath(text)
    if not text or path.split("/")[0] in ("", "..", "~") or re.search(r"[*?\\\0]", path):
        raise ValueError('write a file or folder in the workspace, with no wildcard, such as "deploy/live"')
    return path


def _capability_setting(value: object) -> str | tuple[str, ...]:
    if lower(value) in ("allow", "deny"):
        return str(lower(value))
    demands = [lower(each) for each in (value if isinstance(value, list | tuple) else [value])]
    if not demands or not all(each in tuple(Demand) for each in demands):
        raise ValueError('write "allow", "deny", "dry_run", "person" or ["dry_run", "person"]')
    return tuple(sorted(set(map(str, demands))))


def _upper(value: object) -> object:
    return value.strip().upper() if isinstance(value, str) else value


ProviderName = Annotated[str, AfterValidator(_provider_name)]
CapabilityName = Annotated[str, BeforeValidator(lower)]
TagName = Annotated[str, BeforeValidator(lower), AfterValidator(_tag_name)]
ProviderSetting = Annotated[Literal["allow", "deny"], BeforeValidator(lower)]
# "allow", "deny", or the demands under which it is allowed.
CapabilitySetting = Annotated[str | tuple[str, ...], BeforeValidator(_capability_setting)]


class Tag(Table):
    """A domain of the user's own. It covers every request to its hosts, and changes to its paths and tables."""

    hosts: tuple[Annotated[str, AfterValidator(_host_pattern)], ...] = ()
    paths: tuple[Annotated[str, AfterValidator(_workspace_path)], ...] = ()
    tables: tuple[str, ...] = ()

    def names_host(self, host: str) -> bool:
        """`host` may be a pattern too."""
        host = host.lower().rstrip(".")
        return any(fnmatch.fnmatchcase(host, own) or fnmatch.fnmatchcase(own, host) for own in self.hosts)

    def names_table(self, table: str | None) -> bool:
        """A name with no schema, on either side, stands for that table in every schema. None may be any."""
        if table is None:
            return bool(self.tables)
        parts = table.lower().split(".")[::-1]
        return any(all(map(fnmatch.fnmatchcase, parts, own.lower().split(".")[::-1])) for own in self.tables)


class Narrowing(Table):
    """A file in the shape of RBEK's policies. It can only take away from the policy that it narrows."""

    policy_version: str | int | float
    name: str
    effect: Annotated[Literal["ALLOW", "DENY"], BeforeValidator(_upper)]
    allowed_providers: tuple[ProviderName, ...]
    allowed_capabilities: tuple[CapabilityName, ...]
    require_registered_providers: Flag = False

    def allows_provider(self, names: Iterable[str]) -> bool:
        return self.effect == "ALLOW" and any(name in self.allowed_providers for name in names)


class EvidenceSettings(Table):
    output: Flag = False
    payloads: Flag = False
    parameters: Flag = False
    redact_variables: tuple[VariableName, ...] = ()
