"""What a granted command is told, so that ordinary programs find the proxy and trust it."""

import hashlib
import os
import re
import ssl
from collections.abc import Iterable, Mapping

from executor.guest.files import read_or_empty
from executor.model.spec import OFFLINE_SWITCHES, SETTINGS
from executor.policy.network import GIT_FORGE, NPM_REGISTRY, PYTHON_INDEX
from executor.proxy.credentials import PLACEHOLDER
from executor.proxy.routes import PackageIndex, Route

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
_TRUST_VARIABLES = (
    "SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "AWS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS", "npm_config_cafile", "CARGO_HTTP_CAINFO", "DENO_CERT",
)  # fmt: skip
_LOOPBACK = "localhost,127.0.0.1,::1"


def _certificates_in(path: str) -> bytes:
    """Nothing else, as such a file may hold a key too."""
    pattern = rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----\s*"
    return b"".join(re.findall(pattern, read_or_empty(path)))


def _placeholders(routes: Iterable[Route]) -> dict[str, str]:
    """Many programs will not try without a credential."""
    variables: dict[str, str] = {}
    for route in routes:
        credential = route.host.credential
        if credential and route.is_aws:
            region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
            variables |= dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), route.host.region or region)
            variables |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), PLACEHOLDER)
        elif credential and (name := credential.placeholder or credential.env):
            variables[name] = PLACEHOLDER
    return variables


def _git_rewrites(routes: Iterable[Route]) -> dict[str, str]:
    """The sandbox has no ssh key, so a forge's ssh remotes are reached over https."""
    origins = {route.origin for route in routes if route.host.preset in (None, GIT_FORGE)}
    forges = [origin for origin in origins if origin.scheme == "https" and "*" not in origin.host]
    settings = [
        f"'url.{origin}/.insteadOf={start}'"
        for origin in sorted(forges)
        for start in (f"git@{origin.host}:", f"ssh://git@{origin.host}/")
    ]
    return {"GIT_CONFIG_PARAMETERS": " ".join(settings)} if settings else {}


def _indexes_of(preset: str, routes: Iterable[Route], own: dict[Route, PackageIndex]) -> list[PackageIndex]:
    """Those that the policy lists stand in for the user's own, scopes aside."""
    theirs = {route: index for route, index in own.items() if route.host.preset == preset}
    urls = [
        r.host.url for r in routes if r.host.preset == preset and r not in theirs and "*" not in r.host.url
    ]
    listed = [PackageIndex(url, number == 0) for number, url in enumerate(urls)]
    return listed + [index for index in theirs.values() if index.scope or not listed]


def _python_variables(indexes: list[PackageIndex]) -> dict[str, str]:
    variables: dict[str, str] = {}
    if main := " ".join(index.url for index in indexes if index.is_main):
        variables |= {"PIP_INDEX_URL": main, "UV_DEFAULT_INDEX": main}
    if extra := " ".join(index.url for index in indexes if not index.is_main):
        variables |= {"PIP_EXTRA_INDEX_URL": extra, "UV_INDEX": extra}
    # pip passes over an index on plain HTTP unless told otherwise.
    if plain := [index.url.split("/")[2] for index in indexes if index.url.startswith("http:")]:
        variables["PIP_TRUSTED_HOST"] = " ".join(plain)
    return variables


def _npmrc(indexes: list[PackageIndex]) -> bytes:
    """A file rather than variables, so that a project's own .npmrc outranks it as usual."""
    lines = []
    for index in indexes:
        if index.scope:
            lines.append(f"{index.scope}:registry={index.url}/\n")
        elif index.is_main:
            lines.append(f"registry={index.url}/\n")
    # npm does not publish without a token of its own.
    lines += [f"{index.url.partition(':')[2]}/:_authToken={PLACEHOLDER}\n" for index in indexes]
    return "".join(lines).encode()


class GrantEnvironment:
    def __init__(self, certificate: bytes, routes: list[Route], own: dict[Route, PackageIndex]) -> None:
        ca_file = "proxy-ca.pem"
        if any(route.host.is_tunnel for route in routes):
            # In a tunnel, a program meets the server's own certificate.
            public = ssl.get_default_verify_paths().cafile or os.devnull
            ca_file, certificate = "proxy-and-public-ca.pem", certificate + _certificates_in(public)
        self.files = {ca_file: certificate}
        self._variables = {
            **dict.fromkeys(_TRUST_VARIABLES, f"{SETTINGS}/{ca_file}"),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), _LOOPBACK),
            **{name: online for name, (_, online) in OFFLINE_SWITCHES.items()},
            "NODE_USE_ENV_PROXY": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            **_placeholders(routes),
            **_git_rewrites(routes),
            **_python_variables(_indexes_of(PYTHON_INDEX, routes, own)),
        }
        if npmrc := _npmrc(_indexes_of(NPM_REGISTRY, routes, own)):
            name = f"npmrc-{hashlib.sha256(npmrc).hexdigest()[:12]}"
            self.files[name] = npmrc
            self._variables["npm_config_globalconfig"] = f"{SETTINGS}/{name}"

    def variables(self, port: int, shell: Mapping[str, str]) -> dict[str, str]:
        return {**self._variables, **dict.fromkeys(_PROXY_VARIABLES, f"http://127.0.0.1:{port}")}
