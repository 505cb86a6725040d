"""Ways to start a guest. Each turns a sandbox spec into a running instance; none runs on the bare host."""

import sys

from executor.model.errors import InputError, RuntimeUnavailable
from executor.model.spec import Progress, Runtime
from executor.runtimes import engine

RUNTIMES = ("docker", "bubblewrap")


def open_runtime(
    name: str, workspace: str, image: str | None, oci_runtime: str | None, progress: Progress
) -> Runtime:
    if name not in ("auto", *RUNTIMES):
        raise InputError(f"there is no runtime {name!r}. Use auto, {' or '.join(RUNTIMES)}.")
    needs_docker = bool(image or oci_runtime)
    if name == "auto":
        name = "docker" if needs_docker or sys.platform != "linux" or not engine.silence() else "bubblewrap"
    if name == "docker":
        from executor.runtimes.docker import DockerRuntime

        return DockerRuntime(image, oci_runtime, progress)
    if needs_docker:
        raise RuntimeUnavailable("bubblewrap runs the host's programs: an image or OCI runtime needs docker.")
    from executor.runtimes.bubblewrap import BubblewrapRuntime

    return BubblewrapRuntime(workspace)
