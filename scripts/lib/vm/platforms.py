"""What the contract suite runs on inside the virtual machine."""

from typing import NamedTuple

_SELINUX = "security=selinux selinux=1 enforcing=1"
_ENFORCING = '[ "$(getenforce)" = Enforcing ]\n'
_DOCKER = "sudo systemctl start docker\n"
_ROOTLESS_DOCKER = "systemctl --user start docker; export DOCKER_HOST=unix://$XDG_RUNTIME_DIR/docker.sock\n"
_PODMAN = (
    "systemctl --user start podman.socket; export DOCKER_HOST=unix://$XDG_RUNTIME_DIR/podman/podman.sock\n"
)
_CASEFOLD = """
export EXECUTOR_TEST_CASEFOLD=/mnt/folded
if [ ! -d /mnt/folded ]; then
    sudo mke2fs -q -t ext4 -O casefold /var/casefold 512M
    sudo mount -o loop /var/casefold /mnt
    sudo install -d -o tester -g tester /mnt/folded
    chattr +F /mnt/folded
fi
"""
# The machine has no network to build the default image with, so its disk comes with one.
LOAD_IMAGE = """
tag=$(python -c 'from executor.runtimes.images import default_tag; print(default_tag())')
docker image inspect "$tag" >/dev/null 2>&1 || docker import --change 'CMD ["bash"]' - "$tag" </opt/image.tar >/dev/null
"""

_MAIN_CHECKS = "tests/contracts/test_main_checks.py"


class Platform(NamedTuple):
    # A name from tests/variants.py.
    runtime: str
    # Shell lines that run before its tests, each time.
    setup: str
    # Its share of the short run, which has no container image.
    short: tuple[str, ...] = ()
    full: tuple[str, ...] = ("tests/contracts",)
    kernel_options: str = ""


PLATFORMS = {
    # Some of its tests ask an engine what is left over.
    "bubblewrap": Platform("bubblewrap", _DOCKER, (_MAIN_CHECKS,)),
    "podman": Platform("podman", _PODMAN, (_MAIN_CHECKS,)),
    "docker": Platform("docker", _DOCKER, (_MAIN_CHECKS,)),
    "rootless-docker": Platform("rootless_docker", _ROOTLESS_DOCKER, (_MAIN_CHECKS,)),
    "gvisor": Platform("gvisor", _DOCKER),
    "casefold": Platform("copy", _DOCKER + _CASEFOLD, full=("tests/contracts/test_copy_names.py",)),
    "selinux-bubblewrap": Platform("bubblewrap", _ENFORCING + _DOCKER, kernel_options=_SELINUX),
    "selinux-podman": Platform("podman", _ENFORCING + _PODMAN, kernel_options=_SELINUX),
}
