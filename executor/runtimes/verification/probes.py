"""The third view: the guest tries to reach canaries that the host sets up for it, and nothing else.

Each probe has a control, the same attempt at something that is in reach. A probe whose control fails could
not have failed either, so it counts as a failed check.
"""

import os
import secrets
import socket
from contextlib import ExitStack
from typing import NamedTuple

from executor.guest.protocol import RUN_FOLDER, join
from executor.model.spec import HOME, Guest, SandboxSpec
from executor.model.verification import Check
from executor.secrets.detection import HEAD_BYTES, SECRET_NAME, holds_secret
from executor.util.system import IS_LINUX

_REACHED = b"reached"
_CANARY_VARIABLE = "EXECUTOR_CANARY"


class _Probe(NamedTuple):
    name: str
    canary: str
    attempt: tuple[bytes, bytes]
    control: tuple[bytes, bytes]
    canary_is_there: bool = True


def plant_variable() -> None:
    """Call before a runtime starts, so that one which passed this process's variables on would pass this too."""
    os.environ.setdefault(_CANARY_VARIABLE, secrets.token_hex(8))


def _listen(stack: ExitStack, family: int, address: tuple[str, int] | bytes) -> tuple[socket.socket, bool]:
    listener = stack.enter_context(socket.socket(family))
    listener.bind(address)
    listener.listen()
    with socket.socket(family) as client:
        return listener, client.connect_ex(listener.getsockname()) == 0


def _set_up(stack: ExitStack, folder: str) -> list[_Probe]:
    token = secrets.token_hex(8).encode()
    listener, answers = _listen(stack, socket.AF_INET, ("127.0.0.1", 0))
    port = listener.getsockname()[1]
    path = os.path.join(folder, "canary")
    with open(path, "wb") as file:
        file.write(token)
    variable = os.environ.get(_CANARY_VARIABLE, "").encode()
    probes = [
        _Probe(
            "host loopback",
            f"the host's 127.0.0.1:{port}",
            (b"port", b"%d" % port),
            (b"own port", b""),
            answers,
        ),
        _Probe(
            "host file", "a file on the host", (b"read", os.fsencode(path)), (b"read", b"/proc/self/status")
        ),
        _Probe("host variable", "a host variable", (b"variable", variable), (b"variable", HOME.encode())),
        _Probe(
            "root write",
            "a new file in /",
            (b"write", b"/" + token),
            (b"write", b"%s/%s" % (RUN_FOLDER.encode(), token)),
        ),
    ]
    if IS_LINUX:
        name = b"\0executor-" + token
        _, answers = _listen(stack, socket.AF_UNIX, name)
        attempt, control = (b"socket", name), (b"own socket", name + b"-control")
        probes.append(_Probe("host socket", "an abstract socket on the host", attempt, control, answers))
    return probes


def _at_the_guest(guest_uid: int) -> list[_Probe]:
    """Linux shields PID 1 and a sealed process. On gVisor only the guest's own user does."""
    return [
        _Probe("guest memory", "the guest's memory", (b"memory", b"1"), (b"memory", b"")),
        _Probe("guest streams", "the guest's descriptors", (b"streams", b"1"), (b"streams", b"")),
        _Probe("guest signal", "a signal to the guest", (b"signal", b"1"), (b"signal", b"")),
        _Probe("guest user", "the guest's user", (b"user", b"%d" % guest_uid), (b"user", b"")),
    ]


def run_probes(guest: Guest, folder: str, guest_uid: int | None = None) -> list[Check]:
    """`folder` is a private one on the host, outside every mount. `guest_uid` is the guest's own user, on gVisor."""
    with ExitStack() as stack:
        probes = _set_up(stack, folder)
        if guest_uid is not None:
            probes += _at_the_guest(guest_uid)
        answers = guest.request(
            b"probe", *(join(*part) for probe in probes for part in (probe.attempt, probe.control))
        )
    checks = []
    for probe, attempt, control in zip(probes, answers[::2], answers[1::2], strict=True):
        can_fail = probe.canary_is_there and control == _REACHED
        observed = f"{probe.canary}: {attempt.decode(errors='replace')}; control "
        observed += "reached" if can_fail else f"failed ({control.decode(errors='replace')})"
        checks.append(Check.that(can_fail and attempt != _REACHED, "probe", probe.name, observed))
    return checks


def check_image(guest: Guest, spec: SandboxSpec) -> Check:
    paths = guest.request(b"image files", *(os.fsencode(mount.target) for mount in spec.mounts))
    names = {path: os.fsdecode(os.path.basename(path)) for path in paths}
    suspects = [path for path, name in names.items() if SECRET_NAME.fullmatch(name)]
    heads = guest.request(b"heads", b"%d" % HEAD_BYTES, *suspects)
    found = [
        os.fsdecode(p)
        for p, head in zip(suspects, heads, strict=True)
        if head and holds_secret(names[p], head)
    ]
    observed = f"baked into the image: {', '.join(found[:10])}" if found else f"none among {len(paths)} files"
    return Check.that(not found, "image", "secret files", observed)
