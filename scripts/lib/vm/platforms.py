"""What the contract suite runs on inside the virtual machine."""

from typing import NamedTuple

CONTRACTS = ("tests/contracts",)
SELINUX = "security=selinux selinux=1 enforcing=1"

_DOCKER = "sudo systemctl start docker"
_ROOTLESS_DOCKER = "systemctl --user start docker; export DOCKER_HOST=unix://$XDG_RUNTIME_DIR/docker.sock"
_PODMAN = (
    "systemctl --user start podman.socket; export DOCKER_HOST=unix://$XDG_RUNTIME_DIR/podman/podman.sock"
)
# The machine's container image stands in for the default one, which it could not build.
_LOAD_IMAGE = """
tag=$(python -c 'from executor.runtimes.images import default_tag; print(default_tag())')
docker image inspect "$tag" >/dev/null 2>&1 || docker import --change 'CMD ["bash"]' - "$tag" <"$IMAGE" >/dev/null
"""
_CASEFOLD = """
export EXECUTOR_TEST_CASEFOLD=/mnt/folded
if [ ! -d /mnt/folded ]; then
    sudo mke2fs -q -t ext4 -O casefold /var/casefold 512M
    sudo mount -o loop /var/casefold /mnt
    sudo install -d -o tester -g tester /mnt/folded
    chattr +F /mnt/folded
fi
"""


class Platform(NamedTuple):
    # A name from tests/variants.py.
    runtime: str
    # Shell lines that run before its tests, each time.
    setup: str
    # Its share of the short run. Each is a path or a test's id.
    short: tuple[str, ...] = ()
    full: tuple[str, ...] = CONTRACTS
    kernel_options: str = ""


_MAIN_CHECKS = ("tests/contracts/test_main_checks.py",)
PLATFORMS = {
    "bubblewrap": Platform("bubblewrap", "", _MAIN_CHECKS),
    "podman": Platform("podman", _PODMAN + _LOAD_IMAGE, _MAIN_CHECKS),
    "docker": Platform("docker", _DOCKER + _LOAD_IMAGE),
    "rootless-docker": Platform("rootless_docker", _ROOTLESS_DOCKER + _LOAD_IMAGE),
    "gvisor": Platform("gvisor", _DOCKER + _LOAD_IMAGE),
    "selinux-bubblewrap": Platform("bubblewrap", "", kernel_options=SELINUX),
    "selinux-podman": Platform("podman", _PODMAN + _LOAD_IMAGE, kernel_options=SELINUX),
}
