"""The image for Docker on the host's own programs. It holds only the links that those are mounted under."""

import hashlib
import io
import tarfile
from contextlib import suppress
from typing import Any

import docker
from docker.errors import NotFound
from docker.utils import version_gte

from executor.guest import files
from executor.runtimes import host_system
from executor.runtimes.verification.mounts import parse_mountinfo

_REPOSITORY = "contained-executor/host"
# From here on, a read-only mount makes the mounts beneath it read-only too.
_RECURSIVE_API = "1.44"


def is_possible(api: docker.APIClient) -> bool:
    """For an engine that sees this machine's files."""
    lines = parse_mountinfo(files.read_or_empty("/proc/self/mountinfo"))
    has_writable_part = any(line.writable and line.target.startswith("/usr/") for line in lines)
    return bool(host_system.python()) and (
        not has_writable_part or version_gte(api.api_version, _RECURSIVE_API)
    )


def _archive() -> bytes:
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for path, target in {"/etc": "", **host_system.links()}.items():
            member = tarfile.TarInfo(path[1:])
            member.type = tarfile.SYMTYPE if target else tarfile.DIRTYPE
            member.linkname, member.mode = target, 0o755
            archive.addfile(member)
    return data.getvalue()


def ensure(api: docker.APIClient) -> dict[str, Any]:
    """The engine's description of it. It is imported if it is missing, which needs no registry and no build."""
    archive = _archive()
    tag = hashlib.sha256(archive).hexdigest()[:12]
    with suppress(NotFound):
        return dict(api.inspect_image(f"{_REPOSITORY}:{tag}"))  # type: ignore[no-untyped-call]
    api.import_image_from_data(archive, _REPOSITORY, tag)
    return dict(api.inspect_image(f"{_REPOSITORY}:{tag}"))  # type: ignore[no-untyped-call]
