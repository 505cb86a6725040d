"""The `[profiles]` table of a policy: which hosts a command may reach, and with which credentials."""

import difflib
import re
import shlex
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from executor.model.network import Origin, split_url
from executor.model.plan import ISOLATED, Decision
from executor.policy.table import Flag, Table, VariableName, Verdict, lower

NETWORKED = "networked"
PYTHON_INDEX, NPM_REGISTRY, GIT_FORGE, AWS = "python-index", "npm-registry", "git-forge", "aws"
CARGO_REGISTRY, GO_PROXY = "cargo-registry", "go-proxy"
MAVEN_REPOSITORY, CONDA_CHANNEL = "maven-repository", "conda-channel"
INDEX_PRESETS = (PYTHON_INDEX, NPM_REGISTRY, CARGO_REGISTRY, GO_PROXY, MAVEN_REPOSITORY, CONDA_CHANNEL)
# How a plan says "all of INDEX_PRESETS". Stored approvals hold a digest of it, so it does not grow with them.
EVERY_INDEX = (PYTHON_INDEX, NPM_REGISTRY)
# The programs that speak a protocol other than HTTP, and the port that each uses unless told otherwise.
DEFAULT_PORTS = {
    **dict.fromkeys(("ssh", "scp", "sftp", "rsync"), 22),
    **dict.fromkeys(("psql", "pg_dump", "pg_restore", "pg_isready", "createdb", "dropdb"), 5432),
    **dict.fromkeys(("mysql", "mysqldump", "mysqladmin", "mariadb"), 3306),
    **dict.fromkeys(("redis-cli", "valkey-cli"), 6379),
    "mongosh": 27017,
}
# Where `executor init` and `executor policy allow` write, unless told otherwise.
POLICY_FILE = "executor.toml"


def _url(url: str) -> str:
    origin, path = split_url(url) or (None, "")
    if origin is None or not re.fullmatch(r"[!->@-~]+", path):
        raise ValueError(
            'write a URL with no user, password or query, such as "https://api.example.com" '
            'or "tcp://db.example.com:5432"'
        )
    if origin.scheme == "tcp" and (path != "/" or "*" in origin.host):
        raise ValueError('a tcp:// URL is one host and a port, such as "tcp://db.example.com:5432"')
    return f"{origin}{path.rstrip('/')}"


def _address(address: str) -> str:
    if "/" in address or "*" in address or split_url(f"tcp://{address}") is None:
        raise ValueError('write a host and a port, such as "127.0.0.1:8443"')
    return address


def _absolute(path: str) -> str:
    if not path.startswith(("/", "~/")) or "\0" in path:
        raise ValueError("write a path that starts with / or ~/")
    return path


def _proxy(url: str) -> str:
    if url and not (url.startswith("http://") and split_url(url)):
        raise ValueError(
            'write "http://HOST:PORT", or "" for none. A proxy that needs a password goes in HTTPS_PROXY'
        )
    return url


def _read_rule(rule: str) -> str:
    if not re.fullmatch(r"[A-Z]+ /\S*", rule):
        raise ValueError('write a method and a path, such as "POST /v1/search"')
    return rule


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise ValueError('write a header\'s name, such as "X-Api-Key"')
    return name


Path = Annotated[str, AfterValidator(_absolute)]
Port = Annotated[int, Field(ge=1, le=65535, strict=True)]
_PresetName = Literal[
    "python-index",
    "npm-registry",
    "cargo-registry",
    "go-proxy",
    "maven-repository",
    "conda-channel",
    "git-forge",
    "aws",
]
Preset = Annotated[_PresetName, BeforeValidator(lower)]


class Credential(Table):
    env: VariableName | None = None
    file: Path | None = None
    command: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    # How it is sent: as basic authentication with `username`, as the value of `header`, or as a bearer token.
    username: str | None = None
    header: Annotated[str, AfterValidator(_header_name)] | None = None
    prefix: Annotated[str, Field(pattern=r"^[ -~]*$")] = ""
    # The sandbox's variable that holds a placeholder. The default is `env`.
    placeholder: VariableName | None = None
    # The section of an AWS credentials file.
    section: str = "default"
    unknown_code: Flag = False

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        if sum(source is not None for source in (self.env, self.file, self.command)) != 1:
            raise ValueError("give exactly one of env, file and command")
        if self.username is not None and (self.header or self.prefix):
            raise ValueError("username is for basic authentication, which takes no header or prefix")
        return self


class Host(Table):
    url: Annotated[str, AfterValidator(_url)]
    preset: Preset | None = None
    credential: Credential | None = None
    address: Annotated[str, AfterValidator(_address)] | None = None
    private: Flag = False
    ca_file: Path | None = None
    reads: tuple[Annotated[str, AfterValidator(_read_rule)], ...] = ()
    graphql: Annotated[str, Field(pattern=r"^/")] | None = None
    websocket: Flag = False
    minting: tuple[str, ...] = ()
    region: Annotated[str, Field(pattern=r"^[a-z0-9-]+$")] | None = None

    @model_validator(mode="after")
    def _suits_its_scheme(self) -> Self:
        if self.is_tunnel and (others := self.model_fields_set - {"url", "address", "private"}):
            raise ValueError(
                f"the proxy cannot see into a tcp:// connection; remove {', '.join(sorted(others))}"
            )
        return self

    @property
    def is_tunnel(self) -> bool:
        return self.url.startswith("tcp:")

    @property
    def place(self) -> tuple[Origin, str]:
        """The origin and the path prefix."""
        place = split_url(self.url)
        assert place is not None
        return place


class Service(Table):
    """A port of the host's loopback, which is at the same address inside."""

    port: Port

    @property
    def url(self) -> str:
        return f"tcp://localhost:{self.port}"


class Profile(Table):
    """A key that is None falls back to the `networked` profile, or for the two rows to `[gate]`."""

    hosts: tuple[Host, ...] = ()
    external_read: Verdict | None = None
    external_write: Verdict | None = None
    proxy: Annotated[str, AfterValidator(_proxy)] | None = None
    ca_file: Path | None = None
    services: tuple[Service, ...] = ()

    @model_validator(mode="after")
    def _can_keep_its_word(self) -> Self:
        if self.services and Decision.DENY in (self.external_read, self.external_write):
            raise ValueError(
                'reads and writes to a service cannot be told apart, so "deny" cannot hold for it. '
                "List the service in another profile"
            )
        return self


class NetworkedProfile(Profile):
    package_indexes: Flag = False


class Profiles(Table):
    model_config = ConfigDict(extra="allow", frozen=True)
    __pydantic_extra__: dict[str, Profile] = Field(init=False)

    networked: NetworkedProfile = NetworkedProfile()

    @model_validator(mode="after")
    def _are_well_named(self) -> Self:
        for name in self.__pydantic_extra__:
            if difflib.get_close_matches(name.lower(), [NETWORKED], cutoff=0.8):
                raise ValueError(f"{name} is too like {NETWORKED}. Correct it, or choose another name")
            if name == ISOLATED or not re.fullmatch(r"[\w-]+", name):
                raise ValueError(
                    f"{name!r} cannot name a profile; use letters, digits and dashes, and not {ISOLATED}"
                )
        return self

    @model_validator(mode="after")
    def _list_a_port_in_one_way(self) -> Self:
        for host in (host for profile in self.by_name().values() for host in profile.hosts):
            _, name, port = host.place[0]
            if name in ("localhost", "127.0.0.1", "::1") and port in self.service_ports.values():
                raise ValueError(f"port {port} is both a service and the host {host.url}. Remove one of them")
        return self

    @cached_property
    def service_ports(self) -> dict[str, int]:
        """Each service's port, by the URL that stands for it in a plan."""
        return {each.url: each.port for profile in self.by_name().values() for each in profile.services}

    def by_name(self) -> dict[str, Profile]:
        """In the order in which they are searched for a host."""
        return {NETWORKED: self.networked, **self.__pydantic_extra__}


def allow_line(url: str, policy: str, option: str = "") -> str:
    """What to tell someone whose policy, named by `policy`, does not list `url`, or the port of an `option`."""
    line = shlex.join(["executor", "policy", "allow", *filter(None, [option]), url])
    if "/" in policy:
        return f"The user can list it with: {line} --policy {shlex.quote(policy)}"
    extends = " --extends strict" if policy == "strict" else ""
    return f"The user can list it in {POLICY_FILE} with: {line}{extends}"
