"""What a granted command is told, so that ordinary programs find the proxy and trust it."""

import hashlib
import os
import re
import ssl
import warnings
from collections.abc import Iterable, Mapping
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12

from executor.guest.files import read_or_empty
from executor.model.spec import OFFLINE_SWITCHES, SETTINGS
from executor.policy.network import GIT_FORGE
from executor.proxy.client_settings import ClientSettings
from executor.proxy.credentials import PLACEHOLDER
from executor.proxy.routes import PackageIndex, Route

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY", "YARN_HTTPS_PROXY")
_TRUST_VARIABLES = (
    "SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "AWS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS", "npm_config_cafile", "CARGO_HTTP_CAINFO", "DENO_CERT",
    "CONDA_SSL_VERIFY", "MAMBA_SSL_VERIFY",
)  # fmt: skip
_JAVA_OPTIONS = "JAVA_TOOL_OPTIONS"
# A command that adds to the variable keeps what it was lent in it.
_OUR_JAVA_OPTIONS = re.compile(rf"-Djavax\.net\.ssl\.trustStore={SETTINGS}/\S+(?: -Dhttps?\.proxy\S+){{4}} ?")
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


@lru_cache(maxsize=4)
def _java_trust_store(certificates: bytes) -> bytes:
    """Java reads no PEM. It takes a store with no password if it is told none."""
    with warnings.catch_warnings():
        # Some public authorities have a serial number that the standard forbids.
        warnings.simplefilter("ignore")
        loaded = x509.load_pem_x509_certificates(certificates)
    entries = [pkcs12.PKCS12Certificate(each, b"authority %d" % at) for at, each in enumerate(loaded)]
    return pkcs12.serialize_java_truststore(entries, NoEncryption())


class GrantEnvironment:
    def __init__(self, certificate: bytes, routes: list[Route], own: dict[Route, PackageIndex]) -> None:
        ca_file = "proxy-ca.pem"
        if any(route.host.is_tunnel for route in routes):
            # In a tunnel, a program meets the server's own certificate.
            public = ssl.get_default_verify_paths().cafile or os.devnull
            ca_file, certificate = "proxy-and-public-ca.pem", certificate + _certificates_in(public)
        self._trust_store = f"{ca_file.removesuffix('.pem')}.p12"
        self.files = {ca_file: certificate, self._trust_store: _java_trust_store(certificate)}
        self._has_hosts = bool(routes)
        clients = ClientSettings(routes, own)
        self._variables = {
            **dict.fromkeys(_TRUST_VARIABLES, f"{SETTINGS}/{ca_file}"),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), _LOOPBACK),
            **{name: online for name, (_, online) in OFFLINE_SWITCHES.items()},
            "NODE_USE_ENV_PROXY": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            **_placeholders(routes),
            **_git_rewrites(routes),
            **clients.variables(),
        }
        if npmrc := clients.npmrc():
            name = f"npmrc-{hashlib.sha256(npmrc).hexdigest()[:12]}"
            self.files[name] = npmrc
            self._variables["npm_config_globalconfig"] = f"{SETTINGS}/{name}"

    def variables(self, port: int, shell: Mapping[str, str]) -> dict[str, str]:
        """None for a grant that has only services, so that its command runs as it would with no grant."""
        if not self._has_hosts:
            return {}
        java = [f"-Djavax.net.ssl.trustStore={SETTINGS}/{self._trust_store}"]
        java += [
            f"-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={port}" for scheme in ("http", "https")
        ]
        ours = " ".join(java)
        return {
            **self._variables,
            **dict.fromkeys(_PROXY_VARIABLES, f"http://127.0.0.1:{port}"),
            # Of two settings of a property, the last wins.
            _JAVA_OPTIONS: f"{ours} {_OUR_JAVA_OPTIONS.sub('', shell.get(_JAVA_OPTIONS, ''))}".strip(),
        }
