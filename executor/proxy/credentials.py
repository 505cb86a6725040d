"""Fetching credentials on the host. No message here ever quotes one."""

import base64
import configparser
import json
import os
import subprocess
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from executor.model.errors import PolicyError
from executor.policy.network import CARGO_REGISTRY, GIT_FORGE, PYTHON_INDEX, Credential
from executor.proxy.routes import Route
from executor.util.paths import is_within
from executor.util.programs import host_program

PLACEHOLDER = "executor-placeholder"

_COMMAND_SECONDS = 60
_COMMAND_LASTS_SECONDS = 300
_MAX_BYTES = 1 << 16


class Secret(NamedTuple):
    """A token; or an AWS secret key, with its id and session token."""

    value: str
    key_id: str = ""
    session: str = ""

    def __repr__(self) -> str:
        return "Secret(...)"


def outside_workspace(path: str, roots: Iterable[str], what: str) -> str:
    """The file's place, which must be one that the sandbox can neither read nor replace."""
    path = os.path.abspath(os.path.expanduser(path))
    parts = path.split("/")
    on_the_way = [os.path.realpath("/".join(parts[:end])) for end in range(2, len(parts) + 1)]
    if any(is_within(place, root) for place in on_the_way for root in roots):
        raise PolicyError(f"{what} {path} lies in the workspace, within the sandbox's reach. Move it out.")
    return path


def _aws_secret(credential: Credential, text: str) -> Secret:
    if credential.env:
        stem = credential.env.removesuffix("SECRET_ACCESS_KEY")
        return Secret(
            text, *(os.environ.get(stem + end, "").strip() for end in ("ACCESS_KEY_ID", "SESSION_TOKEN"))
        )
    with suppress(ValueError, KeyError, TypeError, configparser.Error):
        if text.startswith("{"):
            keys = json.loads(text)
            return Secret(
                str(keys["SecretAccessKey"]), str(keys["AccessKeyId"]), keys.get("SessionToken") or ""
            )
        sections = configparser.ConfigParser(interpolation=None, strict=False)
        sections.read_string(text)
        section = sections[credential.section]
        session = section.get("aws_session_token", "")
        return Secret(section["aws_secret_access_key"], section["aws_access_key_id"], session)
    return Secret("")


def header_for(route: Route, secret: Secret, is_git: bool) -> tuple[bytes, bytes]:
    credential = route.host.credential
    assert credential is not None
    name, username = credential.header or "Authorization", credential.username
    if credential.header or credential.prefix:
        return name.encode(), (credential.prefix + secret.value).encode()
    if route.host.preset == CARGO_REGISTRY and username is None:
        return b"Authorization", secret.value.encode()
    if route.host.preset == GIT_FORGE:
        # Forges take a token as a password from git, and as a bearer token on their API.
        username = username or ("x-access-token" if is_git else None)
    elif route.host.preset == PYTHON_INDEX and username is None:
        username = "__token__"
    if username is None:
        return b"Authorization", b"Bearer " + secret.value.encode()
    return b"Authorization", b"Basic " + base64.b64encode(f"{username}:{secret.value}".encode())


class CredentialStore:
    """Reads credentials from their sources. `seen` are all that it has read, to be masked wherever they show."""

    def __init__(self, roots: tuple[str, ...]) -> None:
        self._roots = roots
        self._lock = threading.Lock()
        self._outputs: dict[tuple[str, ...], tuple[float, str]] = {}
        self.seen: frozenset[str] = frozenset()

    def secret(self, route: Route) -> Secret:
        credential = route.host.credential
        assert credential is not None
        about = f"the credential for {route.host.url}"
        with self._lock:
            source, text = self._read(credential, about)
            secret = _aws_secret(credential, text) if route.is_aws else Secret(text)
            if not text:
                raise PolicyError(f"{about}: {source} is empty or not set.")
            if route.is_aws and not (secret.value and secret.key_id):
                raise PolicyError(f"{about}: {source} does not give both an AWS key id and a secret key.")
            if not all(part.isascii() and part.isprintable() for part in secret):
                raise PolicyError(f"{about}: {source} should hold one line of ASCII, and nothing else.")
            self.seen |= {secret.value, secret.session} - {""}
        return secret

    def known(self, routes: Iterable[Route]) -> list[str]:
        """Every secret that can be had without running a command, and all that were had before."""
        for route in routes:
            if route.host.credential and not route.host.credential.command:
                with suppress(PolicyError):
                    self.secret(route)
        return sorted(self.seen)

    def _read(self, credential: Credential, about: str) -> tuple[str, str]:
        """The source's name for a message, and its text."""
        if credential.env:
            return f"the variable {credential.env}", os.environ.get(credential.env, "").strip()
        if credential.command:
            return f"the output of {credential.command[0]}", self._output(credential.command, about)
        path = outside_workspace(credential.file or "", self._roots, f"{about}:")
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                return path, file.read(_MAX_BYTES).strip()
        except OSError as error:
            raise PolicyError(f"{about}: {path} cannot be read: {error.strerror}.") from error

    def _output(self, command: tuple[str, ...], about: str) -> str:
        until, output = self._outputs.get(command, (0.0, ""))
        if time.time() < until:
            return output
        name, workspace = command[0], self._roots[0]
        program = (
            outside_workspace(name, self._roots, f"{about}:")
            if "/" in name
            else host_program(name, workspace)
        )
        if program is None:
            raise PolicyError(
                f"{about}: there is no program {name} on the host's PATH, outside the workspace."
            )
        try:
            finished = subprocess.run(
                [program, *command[1:]],
                cwd="/",
                env=host_environment(workspace),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_COMMAND_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise PolicyError(f"{about}: {name} gave no answer in {_COMMAND_SECONDS} s.") from None
        except OSError as error:
            raise PolicyError(f"{about}: {name} could not be run: {error.strerror}.") from error
        if finished.returncode:
            raise PolicyError(
                f"{about}: {name} exited with {finished.returncode}. Run it on the host to see why."
            )
        output = finished.stdout.decode("utf-8-sig", "replace").strip()
        self._outputs[command] = (time.time() + _COMMAND_LASTS_SECONDS, output)
        return output


def host_environment(workspace: str) -> dict[str, str]:
    """For a program that the host runs: no search path leads into the workspace, as an activated venv's does."""
    environment = dict(os.environ)
    for name in {"PATH", "PYTHONPATH", "NODE_PATH"} & environment.keys():
        folders = environment[name].split(":")
        environment[name] = ":".join(
            f for f in folders if os.path.isabs(f) and not is_within(os.path.realpath(f), workspace)
        )
    return environment
