"""The ports of this machine that control sandboxes. One that reached them could approve itself, or leave."""

import glob
import os
import re
import time
from functools import lru_cache

from executor.guest.files import read_or_empty
from executor.util import ports

_USUAL_ENGINE_PORTS = (2375, 2376)
_ENGINES = (b"dockerd", b"podman")
_LOCAL_ADDRESS = re.compile(
    rb"(?:tcp|https?):(?://)?(?:localhost|127\.[\d.]+|0\.0\.0\.0|\[::1?\])?:(\d{1,5})\b"
)
_FRESH_SECONDS = 2


def _ports_in(*texts: bytes) -> set[int]:
    return {int(port) for text in texts for port in _LOCAL_ADDRESS.findall(text)}


@lru_cache(maxsize=1)
def _configured(docker_folder: str, kubeconfig: str, period: int) -> dict[int, str]:
    """From the settings and command lines of engines. `period` only lets the answer go stale."""
    settings = [*glob.glob(f"{glob.escape(docker_folder)}/contexts/meta/*/meta.json")]
    daemons = ("/etc/docker/daemon.json", os.path.expanduser("~/.config/docker/daemon.json"))
    texts = [read_or_empty(path) for path in settings]
    # A daemon's settings also name registries and proxies, as http:// URLs.
    texts += [found for path in daemons for found in re.findall(rb'tcp://[^"]*', read_or_empty(path))]
    for path in glob.glob("/proc/[0-9]*/cmdline"):
        words = read_or_empty(path, 4096).split(b"\0")
        if os.path.basename(words[0]) in _ENGINES:
            texts += [word for word in words if b"tcp:" in word]
    clusters = [
        server
        for path in kubeconfig.split(os.pathsep)
        for server in re.findall(rb"""\bserver"?:\s*(\S+)""", read_or_empty(path))
    ]
    return {
        **dict.fromkeys(_ports_in(*clusters), "a Kubernetes API server"),
        **dict.fromkeys(_ports_in(*texts), "a container engine"),
    }


def controller_at(port: int) -> str:
    """What controls sandboxes at this port of the host's loopback. Empty if nothing does."""
    if ports.is_own(port):
        return "the executor's own service"
    named = _ports_in(*(os.fsencode(os.environ.get(name, "")) for name in ("DOCKER_HOST", "CONTAINER_HOST")))
    if port in named or port in _USUAL_ENGINE_PORTS:
        return "a container engine"
    docker_folder = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    kubeconfig = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    return _configured(docker_folder, kubeconfig, int(time.monotonic() / _FRESH_SECONDS)).get(port, "")
