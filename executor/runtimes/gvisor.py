"""What a sandbox on gVisor is started with, by Docker or by Kubernetes. verification/gvisor.py checks the result."""

import re

from executor.guest import files
from executor.model.spec import GVisorSetup
from executor.runtimes.link import with_first_step

_NAME = re.compile(r"runsc|gvisor", re.IGNORECASE)


def is_named(*names: str | None) -> bool:
    """A name only says how to start the sandbox. Whether it then runs on gVisor is verified."""
    return any(name and _NAME.search(name) for name in names)


def guest_uid(uid: int) -> int:
    """The guest's own user, beside that of the commands."""
    return uid - 1


def setup(uid: int, container: str = "", pid: int | None = None) -> GVisorSetup:
    """`pid` is the container's first process, by the engine's numbering."""
    is_ours = container and container.encode() in files.read_or_empty(f"/proc/{pid}/cgroup")
    return GVisorSetup(guest_uid(uid), container, pid if is_ours else None)


def guest_command(command: list[str], uid: int, gid: int) -> list[str]:
    """It must start as root, with GVisorSetup.CAPABILITIES."""
    return with_first_step(command, f"take_own_user({guest_uid(uid)}, {uid}, {gid})")
