"""What a runtime is opened with."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from executor.model.spec import Progress, ProjectImage, Runtime
from executor.policy.schema import Policy


class ProjectImageSource(Protocol):
    def image(self) -> ProjectImage | None: ...

    def pass_over(self, why: str) -> None:
        """Tell the user why that image is not used."""


class Needs(NamedTuple):
    """What a runtime must know before any sandbox is laid out."""

    # The workspace, then each other folder of the host's that the sandbox has.
    roots: tuple[str, ...]
    policy: Policy
    image: str | None
    # Name -> the loopback address that it has in the sandbox.
    host_names: Mapping[str, str]
    progress: Progress
    devcontainer: ProjectImageSource | None = None


class RuntimeSource(Protocol):
    def open_runtime(self, needs: Needs) -> Runtime: ...
