"""What a command may reach, what a write is approved to do, and the record of each request."""

import re
import socket
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

from executor.model.errors import InputError
from executor.model.text import printable

PERMIT_VERSION = 1
READ, PUSH, TUNNEL, WEBSOCKET = "read", "git push", "connect", "websocket"

_DEFAULT_PORTS = {"http": 80, "https": 443}
# Only a form that every program reads alike: no user, escape or backslash in the authority.
_URL = re.compile(
    r"(https?|tcp)://(?:((?:\*\.)?[a-z0-9_-]+(?:\.[a-z0-9_-]+)*)\.?|\[([0-9a-f:.]{2,45})\])(?::([0-9]{1,5}))?([/?][^#]*)?",
    re.I | re.A,
)

# An address and port on the sandbox's loopback.
Listener = tuple[str, int]
# Stands for the port at which the sandbox's name lookups arrive.
RESOLVER: Listener = ("dns", 53)


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _DEFAULT_PORTS.get(self.scheme) else f"{host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


def split_url(url: str) -> tuple[Origin, str] | None:
    """The origin, and the path with its query, unchanged. None for anything but a plain URL."""
    match = _URL.fullmatch(url)
    if match is None:
        return None
    scheme, host = match[1].lower(), (match[2] or match[3]).lower()
    port = int(match[4] or _DEFAULT_PORTS.get(scheme, 0))
    if not 0 < port < 65536 or len(host) > 253:
        return None
    target = match[5] or "/"
    return Origin(scheme, host, port), target if target[0] == "/" else f"/{target}"


class RefAction(StrEnum):
    ADVANCE = "advance"  # create it, or move it forward
    OVERWRITE = "overwrite"
    DELETE = "delete"


class RefChange(NamedTuple):
    """A short `ref` stands for a branch or a tag. An empty `new` stands for any commit."""

    ref: str
    action: RefAction
    new: str = ""

    def __str__(self) -> str:
        verb = "create or fast-forward" if self.action is RefAction.ADVANCE else self.action
        return f"{verb} {self.ref} to {self.new[:12]}" if self.new else f"{verb} {self.ref}"


@dataclass(frozen=True, slots=True)
class Permit:
    """One network write, as it is put to a person and then matched on the wire. `Sandbox.approve` takes it.

    `operation` is an HTTP method, "git push", "connect", "websocket" or an AWS `service:Operation`. `values`
    are a push's options or an AWS call's arguments. `body` is a digest of the body, and `request` one of the whole
    request. An empty `url`, `body` or `request` binds nothing.
    """

    operation: str
    url: str
    refs: tuple[RefChange, ...] = ()
    values: tuple[str, ...] = ()
    body: str = ""
    request: str = ""
    preview: str = ""

    def __str__(self) -> str:
        details = ", ".join([*map(str, self.refs), *([self.preview] if self.preview else self.values)])
        sentence = f"{self.operation} {self.url}".strip()
        if details:
            sentence += f": {details}"
        return printable(sentence).replace("\n", "\\n")

    def to_dict(self) -> dict[str, object]:
        """The permit as JSON data, which `from_dict` reads back."""
        refs = [[change.ref, change.action.value, change.new] for change in self.refs]
        return {"version": PERMIT_VERSION, **asdict(self), "refs": refs, "values": list(self.values)}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Permit":
        """Read what `to_dict` gave. Raises `InputError` for anything else."""
        try:
            if saved["version"] != PERMIT_VERSION:
                raise ValueError(f"this release reads version {PERMIT_VERSION}, not {saved['version']!r}")
            texts = {name: str(saved[name]) for name in ("operation", "url", "body", "request", "preview")}
            refs = tuple(
                RefChange(str(ref), RefAction(action), str(new)) for ref, action, new in saved["refs"]
            )
            return cls(refs=refs, values=tuple(map(str, saved["values"])), **texts)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"that is not a saved permit: {error!r}.") from error


class Reach(NamedTuple):
    """What one effect needs of the network.

    `hosts` are the URLs of entries in `profile`, which is empty if none lists the host. `indexes` are the
    presets of the user's own package indexes. `url` is where the effect aims, as far as that is known.
    """

    profile: str = ""
    hosts: tuple[str, ...] = ()
    indexes: tuple[str, ...] = ()
    permits: tuple[Permit, ...] = ()
    url: str = ""
    # The kind of host that the program talks to, and for git the folders that it runs in.
    preset: str = ""
    folders: tuple[str, ...] = ()
    # The words of the call. One call may have several effects, and makes one push or connection for all of them.
    words: tuple[str | None, ...] = ()

    @property
    def origin(self) -> str:
        place = split_url(self.url)
        return str(place[0]) if place else ""


@dataclass(frozen=True, slots=True)
class Request:
    """One network request of a command, as the proxy saw it. A result lists them in `requests`.

    `operation` is "read", or the kind of write. `allowed` says whether the proxy let it out, and `status` is the
    server's or the proxy's HTTP status. `reason` says why it was refused, or what went wrong after that.
    """

    method: str
    url: str
    operation: str
    allowed: bool
    status: int | None = None
    reason: str = ""
    # Whether the proxy added a credential.
    credential: bool = False
    # Set on a refused write that a person may approve.
    permit: Permit | None = None
    # Set if the policy does not list the host.
    unlisted: bool = False

    @property
    def writes(self) -> bool:
        """Whether the proxy took it for a write. What it cannot tell counts as one."""
        return self.operation != READ

    @property
    def approvable(self) -> bool:
        """Whether it is a refused write that `Sandbox.approve` can let pass on the next try."""
        return self.permit is not None

    def to_dict(self) -> dict[str, object]:
        """The request as JSON data."""
        return {**asdict(self), "writes": self.writes, "permit": self.permit and self.permit.to_dict()}


class Grant(Protocol):
    """One command's access to the network."""

    @property
    def files(self) -> dict[str, bytes]:
        """What the sandbox must find in its settings folder."""

    @property
    def listeners(self) -> tuple[Listener, ...]:
        """Where to listen in the sandbox besides the proxy's port."""

    @property
    def services(self) -> tuple[int, ...]:
        """The ports of the host's loopback that it opens."""

    def variables(self, port: int, shell: Mapping[str, str]) -> dict[str, str]:
        """What to add to the command's environment, given the proxy's port in the sandbox and the shell's variables."""

    def serve(self, client: socket.socket, listener: Listener | None = None) -> None:
        """Take over a connection to the proxy's port, to the resolver, or to one of `listeners`. Returns at once."""

    def take_requests(self) -> tuple[Request, ...]: ...
    def close(self) -> None: ...
