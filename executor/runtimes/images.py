"""The images that the Docker runtime starts: the default one, built on first use, and adapted ones.

An image gets its tag as the last step of a build, so a tag never names half an image.
"""

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import docker
from docker.errors import DockerException, NotFound
from docker.utils import parse_repository_tag

from executor.model.errors import ImageError
from executor.model.spec import Progress
from executor.secrets.detection import variable_holds_secret
from executor.util.locks import LockFile
from executor.util.paths import shipped, state_home

Inspected = dict[str, Any]

BASE_SETTING = "EXECUTOR_IMAGE_BASE"
BOOTSTRAP = "bootstrap"
REGISTRY_BASE = "debian:trixie-slim"
REPOSITORY = "contained-executor"

_DEFAULT_RECIPE = ("Dockerfile", "bootstrap.sh", "packages.txt", "tools.sh")
_REFERENCE = re.compile(r"[A-Za-z0-9][\w.:/@-]*", re.ASCII)
_LOG_LINES_IN_ERROR = 8


def ensure_image(api: docker.APIClient, image: str | None, progress: Progress) -> Inspected:
    """The engine's description of `image`. None is the default image, which is built if it is missing."""
    with _engine_errors(f"use the image {image or default_tag()}"):
        if found := find(api, default_tag() if image is None else image):
            return found
        if image is not None:
            raise ImageError(
                f"the Docker engine has no image named {image}. "
                f"Fetch and adapt it with: executor image build --from {image}"
            )
        with _build_lock(progress):
            return find(api, default_tag()) or _build_default(api, progress)


def default_tag() -> str:
    """Named after its recipe, so an upgrade that changes the recipe builds a new image."""
    recipe = b"\0".join(Path(shipped("images"), name).read_bytes() for name in _DEFAULT_RECIPE)
    return f"{REPOSITORY}:{hashlib.sha256(recipe).hexdigest()[:12]}"


def adapted_tag(source: str) -> str:
    return f"{REPOSITORY}/adapted:{re.sub(r'[^A-Za-z0-9_.]', '-', source)[-128:].lstrip('.-')}"


def variables_of(image: Inspected) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in (image["Config"] or {}).get("Env") or ())


def must_leave_out(image: Inspected) -> tuple[str, ...]:
    """What of it would fail verification, in words."""
    return (
        *(
            f"secret variable {name}"
            for name, value in variables_of(image).items()
            if variable_holds_secret(name, value)
        ),
        *(f"volume {path}" for path in (image["Config"] or {}).get("Volumes") or ()),
    )


def rebuild_default(api: docker.APIClient, progress: Progress) -> Inspected:
    with _engine_errors("build the default image"), _build_lock(progress):
        return _build_default(api, progress)


def adapt_image(
    api: docker.APIClient, source: str, tag: str, progress: Progress
) -> tuple[Inspected, tuple[str, ...]]:
    """Build `tag` from `source`, with bash and python3. Also names the volumes and secrets left out."""
    with _engine_errors(f"adapt the image {source}"):
        _check_reference(tag)
        progress(f"Adapting the image {source}")
        image = fetch(api, source, progress)
        variables, left_out = variables_of(image), must_leave_out(image)
        kept = {name: value for name, value in variables.items() if not variable_holds_secret(name, value)}
        built = _build(api, "adapt.Dockerfile", source, progress, "flattened" if left_out else "adapted")
        # A commit takes the variables as data, where a Dockerfile would parse and expand them.
        container = api.create_container(built, ["bash"], environment=kept)["Id"]
        try:
            return give_tag(api, api.commit(container)["Id"], tag), left_out
        finally:
            api.remove_container(container)


def _build_default(api: docker.APIClient, progress: Progress) -> Inspected:
    progress(f"Building the image {default_tag()}. This takes a few minutes, once.")
    base = os.environ.get(BASE_SETTING)
    # Without a bridge, build steps would need the host's own network. mmdebstrap needs no build step.
    if base == BOOTSTRAP or (not base and not _has_bridge(api) and shutil.which("mmdebstrap")):
        return give_tag(api, _bootstrap(api, progress), default_tag())
    try:
        fetch(api, base or REGISTRY_BASE, progress)
    except ImageError as error:
        if base:
            raise
        if not shutil.which("mmdebstrap"):
            raise ImageError(
                f"{error}\nSet {BASE_SETTING} to a Debian image in a registry that you can reach, "
                "or install mmdebstrap, which needs no registry."
            ) from error
        progress(f"No registry answers ({error})")
        return give_tag(api, _bootstrap(api, progress), default_tag())
    return give_tag(api, _build(api, "Dockerfile", base or REGISTRY_BASE, progress), default_tag())


def _bootstrap(api: docker.APIClient, progress: Progress) -> str:
    if not shutil.which("mmdebstrap"):
        raise ImageError(f"{BASE_SETTING}={BOOTSTRAP} needs mmdebstrap: apt-get install mmdebstrap")
    progress("Installing Debian's packages with mmdebstrap")
    # Not a TemporaryDirectory, which a forked child would remove when it exits.
    folder = tempfile.mkdtemp(prefix="executor-image-")
    try:
        archive = os.path.join(folder, "root.tar")
        log: deque[str] = deque(maxlen=_LOG_LINES_IN_ERROR)
        with subprocess.Popen(
            ["sh", os.path.join(shipped("images"), "bootstrap.sh"), archive],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as mmdebstrap:
            for line in mmdebstrap.stdout or ():
                _report(line, log, progress)
        if mmdebstrap.returncode:
            raise ImageError(
                "mmdebstrap could not build the default image:\n{}\nIt needs a Debian mirror, 2 GB in the "
                "temporary folder, and either root or the uidmap package.".format("\n".join(log))
            )
        progress("Importing the image")
        answer = api.import_image_from_file(archive, changes=['CMD ["bash"]'])
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    if not (imported := re.search(r'"status":\s*"(sha256:\w+)"', answer)):
        raise ImageError(f"the Docker engine could not import the default image: {answer.strip()}")
    return imported[1]


def _build(
    api: docker.APIClient, dockerfile: str, base: str, progress: Progress, stage: str | None = None
) -> str:
    events = api.build(
        shipped("images"),
        dockerfile=dockerfile,
        buildargs={"BASE": base},
        target=stage,
        network_mode=None if _has_bridge(api) else "host",
        rm=True,
        forcerm=True,
        decode=True,
    )
    built = _follow(events, f"the build on {base} failed", progress)
    if not built:
        raise ImageError(f"the Docker engine ended the build on {base} without an image")
    return built


def fetch(api: docker.APIClient, image: str, progress: Progress) -> Inspected:
    if found := find(api, image):
        return found
    if os.environ.get(BASE_SETTING) == BOOTSTRAP:
        raise ImageError(
            f"the Docker engine has no image named {image}, and {BASE_SETTING}={BOOTSTRAP} rules out "
            "a registry. Load it with `docker load`, or unset that variable."
        )
    progress(f"Pulling {image}")
    with _engine_errors(f"pull {image}"):
        _follow(api.pull(image, stream=True, decode=True), f"could not pull {image}", progress)
    return _describe(api, image)


def _follow(events: Iterable[dict[str, Any]], failure: str, progress: Progress) -> str | None:
    """Pass on a build's or a pull's output. Returns the last image that it made."""
    log: deque[str] = deque(maxlen=_LOG_LINES_IN_ERROR)
    built = None
    for event in events:
        if "errorDetail" in event:
            raise ImageError("\n".join([f"{failure}: {event['errorDetail'].get('message')}", *log]))
        built = event.get("aux", {}).get("ID", built)
        if not event.get("progressDetail"):
            _report(event.get("stream") or event.get("status") or "", log, progress)
    return built


def _report(output: str, log: deque[str], progress: Progress) -> None:
    for line in re.sub(r"\x1b\[[\d;]*m", "", output).splitlines():
        if line := line.strip():
            log.append(line)
            progress(line)


def find(api: docker.APIClient, image: str) -> Inspected | None:
    _check_reference(image)
    try:
        return _describe(api, image)
    except NotFound:
        return None


def _describe(api: docker.APIClient, image: str) -> Inspected:
    return dict(api.inspect_image(image))  # type: ignore[no-untyped-call]


def _check_reference(image: str) -> None:
    # The name becomes part of a URL's path.
    if not _REFERENCE.fullmatch(image) or ".." in image.split("/"):
        raise ImageError(f"{image!r} is not an image name. One looks like python:3.13-slim.")


def give_tag(api: docker.APIClient, image_id: str, tag: str) -> Inspected:
    repository, version = parse_repository_tag(tag)
    api.tag(image_id, repository, version, force=True)
    return _describe(api, tag)


def _has_bridge(api: docker.APIClient) -> bool:
    return any(network["Driver"] == "bridge" for network in api.networks())


@contextlib.contextmanager
def _build_lock(progress: Progress) -> Iterator[None]:
    """Saves work only: builders with different state folders each make a whole image, and the last tags."""
    os.makedirs(state_home(), mode=0o700, exist_ok=True)
    with LockFile(os.path.join(state_home(), "image.lock")) as lock:
        if not lock.try_acquire():
            progress("Waiting for another process that is building the image")
            lock.acquire()
        yield


@contextlib.contextmanager
def _engine_errors(attempt: str) -> Iterator[None]:
    try:
        yield
    except (DockerException, OSError) as error:
        raise ImageError(f"could not {attempt}: {getattr(error, 'explanation', None) or error}") from error
