"""The ways in which the contract suite can be given a sandbox. `pytest --runtimes NAME,...` chooses among them."""

import os
from typing import NamedTuple


class Variant(NamedTuple):
    # What the `runtime` fixture gives a test.
    runtime: str
    # Tests marked `local` are left out on a copy, and test_copy*.py are left out elsewhere.
    on_a_copy: bool = False
    # A fixture that sets the variant up for one test.
    fixture: str | None = None
    # An engine of the user's own, below $XDG_RUNTIME_DIR. It becomes DOCKER_HOST for the whole run.
    socket: str | None = None

    @property
    def address(self):
        return self.socket and f"unix://{os.environ['XDG_RUNTIME_DIR']}/{self.socket}"


VARIANTS = {
    "bubblewrap": Variant("bubblewrap"),
    "docker": Variant("docker"),
    "rootless_docker": Variant("docker", socket="docker.sock"),
    "podman": Variant("docker", socket="podman/podman.sock"),
    "copy": Variant("docker", on_a_copy=True, fixture="engine_behind_a_relay"),
    "gvisor": Variant("docker", on_a_copy=True, fixture="on_gvisor"),
    "crun": Variant("docker", fixture="on_crun"),
    "remote_docker": Variant("docker", on_a_copy=True, fixture="engine_behind_tls"),
    "kubernetes": Variant("kubernetes", on_a_copy=True),
}
BY_DEFAULT = ("docker", "bubblewrap")
WITH_A_CLUSTER = ("kubernetes", "remote_docker")
