"""Registered providers. A registration lies in the state folder, in RBEK's shape, and is read before each action."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

from executor.model.errors import InputError, PolicyError
from executor.model.governance import Capability, Identity, Registration, digest
from executor.util.files import read_json, write_private
from executor.util.paths import state_home

FORMAT_VERSION = 1
_DIGEST = "registration_digest"
_PINNED = ("runtime", "image", "target")
_EXTERNAL = (Capability.EXTERNAL_READ, Capability.EXTERNAL_WRITE)


def _describe(identity: Identity, capabilities: Iterable[str], enabled: bool = True) -> dict[str, Any]:
    names = sorted(map(str, set(capabilities)))
    document = {
        "provider_version": FORMAT_VERSION,
        "name": identity.name,
        "capabilities": names,
        "enabled": enabled,
        "network_allowed": any(name in _EXTERNAL for name in names),
        "runtime": identity.runtime,
        "image": identity.image,
    }
    # One registration of the shell serves every workspace.
    if ":" in identity.name:
        document["target"] = identity.target
    return {**document, _DIGEST: digest(document)}


def fault_in(document: dict[str, Any], name: str) -> str | None:
    if document.get(_DIGEST) != digest({key: value for key, value in document.items() if key != _DIGEST}):
        return "does not match its digest, so it was edited"
    if document.get("name") != name or document.get("provider_version", FORMAT_VERSION) != FORMAT_VERSION:
        return "is for another provider or another release"
    capabilities = document.get("capabilities")
    if not isinstance(capabilities, list) or not all(each in tuple(Capability) for each in capabilities):
        return f"must list capabilities from: {', '.join(Capability)}"
    return None if document.get("enabled") is True else "is disabled"


def _checked(document: dict[str, Any], identity: Identity) -> Registration:
    fault = fault_in(document, identity.name)
    for key in _PINNED:
        if not fault and document.get(key, actual := getattr(identity, key)) != actual:
            fault = f"is for the {key} {document[key]}, and the provider has changed to {actual}"
    if fault:
        return _refused(f"the registration of provider {identity.name} {fault}")
    offline = () if document.get("network_allowed") is True else _EXTERNAL
    granted = frozenset(document["capabilities"]).difference(offline)
    return Registration(document[_DIGEST], granted)


def _refused(sentence: str) -> Registration:
    return Registration("", fault=f"{sentence}. The user can run `executor provider register`")


class Registry:
    def __init__(self) -> None:
        self._folder = os.path.join(state_home(), "providers")
        self._built_in: dict[Identity, tuple[str, Registration]] = {}

    def path(self, name: str) -> str:
        return f"{self._folder}/{quote(name, safe='', errors='surrogateescape')}.json"

    def look_up(self, identity: Identity, required: bool) -> Registration:
        """Without a file a provider has every capability, unless the policy requires one."""
        if identity not in self._built_in:
            built_in = _checked(_describe(identity, Capability), identity)
            self._built_in[identity] = (self.path(identity.name), built_in)
        path, built_in = self._built_in[identity]
        if not os.access(path, os.F_OK):
            unregistered = f"provider {identity.name} is not registered, and the policy requires that"
            return _refused(unregistered) if required else built_in
        try:
            return _checked(read_json(path, InputError), identity)
        except InputError as error:
            return _refused(str(error).rstrip("."))

    def register(
        self, identity: Identity, capabilities: Iterable[str], enabled: bool = True
    ) -> dict[str, Any]:
        document = _describe(identity, capabilities, enabled)
        if fault := fault_in(_describe(identity, document["capabilities"]), identity.name):
            raise InputError(f"a registration {fault}.")
        for level in (state_home(), self._folder):
            os.makedirs(level, 0o700, exist_ok=True)
        write_private(self.path(identity.name), [json.dumps(document, indent=2).encode(), b"\n"], InputError)
        return document

    def remove(self, name: str) -> None:
        try:
            os.unlink(self.path(name))
        except FileNotFoundError:
            raise PolicyError(f"provider {name} is not registered.") from None

    def names(self) -> list[str]:
        with suppress(FileNotFoundError):
            return sorted(unquote(name[:-5]) for name in os.listdir(self._folder) if name.endswith(".json"))
        return []
