"""Ways to start a guest. Each turns a sandbox spec into a running instance; none runs on the bare host."""

from executor.model.errors import InputError, RuntimeUnavailable
from executor.model.spec import RUNTIMES, Runtime
from executor.runtimes import engine, sharing
from executor.runtimes.needs import Needs, RuntimeSource
from executor.util.system import IS_LINUX

__all__ = ["Needs", "RuntimeSource", "is_remote", "open_runtime"]


def is_remote(name: str) -> bool:
    """Whether that runtime works on a copy of any workspace."""
    if name in ("auto", "docker") and not engine.silence():
        return sharing.reason_to_copy() is not None
    return name == "kubernetes"


def open_runtime(choice: str | RuntimeSource, needs: Needs) -> Runtime:
    if not isinstance(choice, str) and hasattr(choice, "open_runtime"):
        return choice.open_runtime(needs)
    if choice not in ("auto", *RUNTIMES):
        raise InputError(f"there is no runtime {choice!r}. Use auto, {', '.join(RUNTIMES)}, or a PodPool.")
    if choice == "kubernetes":
        from executor.runtimes.kubernetes.runtime import open_alone

        return open_alone(needs)
    needs_docker = bool(needs.image or needs.policy.sandbox.oci_runtime)
    if choice == "auto":
        choice = "docker" if needs_docker or not IS_LINUX or not engine.silence() else "bubblewrap"
    if choice == "docker":
        from executor.runtimes.docker import DockerRuntime

        return DockerRuntime(needs)
    if needs_docker:
        raise RuntimeUnavailable("bubblewrap runs the host's programs: an image or OCI runtime needs docker.")
    from executor.runtimes.bubblewrap import BubblewrapRuntime

    return BubblewrapRuntime(needs.roots[0])
