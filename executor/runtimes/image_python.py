"""Giving an image the Python and bash that the guest needs, as one more layer. It takes no network and no build."""

import hashlib
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import docker
from docker.errors import APIError

from executor.guest import files
from executor.model.errors import ImageError
from executor.model.spec import Progress
from executor.runtimes import images
from executor.runtimes.engine_traits import EngineTraits
from executor.runtimes.images import Inspected
from executor.util.files import write_atomically
from executor.util.paths import SYSTEM_PATH, make_state_folder, state_home
from executor.util.system import IS_LINUX

# No longer, or the paths in portable_python.py would not fit.
FOLDER = "/.executor"

_LABEL = "contained-executor.python"
_PACKER = os.path.join(os.path.dirname(__file__), "portable_python.py")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_NOBODY = 65534
_SECONDS = 120
# Debian's python3-minimal has no ctypes.
_HAS_ALL = (
    "import ctypes, json, shutil, sys\n"
    "sys.exit(sys.version_info < (3, 8) or not all(map(shutil.which, ('bash', 'chmod'))))"
)


def guest_python(image: Inspected) -> str:
    """The image's own may come first on its PATH, and be too old."""
    return f"{FOLDER}/bin/python3" if _LABEL in (image["Config"].get("Labels") or ()) else "python3"


def with_python(
    api: docker.APIClient, image: Inspected, traits: EngineTraits, progress: Progress
) -> Inspected:
    """`image` itself, if it has all that the guest needs."""
    digest = image["Id"].partition(":")[2]
    marker = os.path.join(state_home(), "complete-images", f"v1-{digest}")
    if os.path.exists(marker) or _LABEL in (image["Config"].get("Labels") or ()):
        return image
    recipe = hashlib.sha256(files.read(_PACKER)).hexdigest()
    tag = f"{images.REPOSITORY}/with-python:{digest[:32]}-{recipe[:8]}"
    if made := images.find(api, tag):
        return made
    if _has_all(api, image, traits):
        make_state_folder(os.path.dirname(marker))
        write_atomically(marker, b"")
        return image
    progress("Adding Python and bash to a copy of the image, once")
    archive = _from_host(image) or _from_default_image(api, image, traits, progress)
    variables = [f"PATH={_search_path(image)}:{FOLDER}/bin"]
    with _container(
        api, {"Image": image["Id"], "Cmd": ["bash"], "Entrypoint": [""], "Env": variables}
    ) as container:
        api.put_archive(container, "/", archive)
        made = api.commit(container, conf={"Labels": {_LABEL: "added"}})
    return images.give_tag(api, made["Id"], tag)


def _search_path(image: Inspected) -> str:
    folders = f"{images.variables_of(image).get('PATH', '')}:{SYSTEM_PATH}".split(":")
    return ":".join(dict.fromkeys(filter(None, folders)))


@contextmanager
def _container(api: docker.APIClient, options: dict[str, Any]) -> Iterator[str]:
    container = api.create_container_from_config(options)["Id"]  # type: ignore[no-untyped-call]
    try:
        yield container
    finally:
        api.remove_container(container, v=True, force=True)


def _run_python(api: docker.APIClient, image: Inspected, traits: EngineTraits, *code: str) -> bytes | None:
    """Its output, or None if it failed. It has no network, no capability, and nothing of the host's."""
    options: dict[str, Any] = {
        "Image": image["Id"],
        "Entrypoint": ["python3", "-I", "-S", "-B", "-c"],
        "Cmd": list(code),
        "Env": [f"PATH={_search_path(image)}"],
        "User": f"{_NOBODY}:{_NOBODY}",
        "WorkingDir": "/",
        "Healthcheck": {"Test": ["NONE"]},
        "HostConfig": {
            "NetworkMode": "none",
            "ReadonlyRootfs": True,
            "CapDrop": ["ALL"],
            "SecurityOpt": traits.security_options(["no-new-privileges"]),
            "LogConfig": {"Type": "none"},
            "Memory": 1 << 30,
            "PidsLimit": 256,
            **({"Runtime": traits.oci_runtime} if traits.oci_runtime else {}),
        },
    }
    with _container(api, options) as container:
        output = api.attach(container, stderr=False, stream=True) if len(code) > 1 else ()
        try:
            api.start(container)
        except APIError as error:
            if "python3" in str(error):
                return None
            raise
        content = b"".join(output)
        return None if api.wait(container, _SECONDS)["StatusCode"] else content


def _has_all(api: docker.APIClient, image: Inspected, traits: EngineTraits) -> bool:
    return _run_python(api, image, traits, _HAS_ALL) is not None


def _from_host(image: Inspected) -> bytes | None:
    if not IS_LINUX or _ARCHITECTURES.get(platform.machine()) != image["Architecture"]:
        return None
    command = [os.path.realpath(sys.executable), "-I", "-S", "-B", _PACKER, FOLDER]
    packed = subprocess.run(command, capture_output=True, cwd="/", check=False)
    return None if packed.returncode else packed.stdout


def _from_default_image(
    api: docker.APIClient, image: Inspected, traits: EngineTraits, progress: Progress
) -> bytes:
    source = images.ensure_image(api, None, progress)
    fits = source["Architecture"] == image["Architecture"]
    if fits and (archive := _run_python(api, source, traits, files.read(_PACKER).decode(), FOLDER)):
        return archive
    raise ImageError(
        f"the image needs bash and Python 3.8 or newer, and none for {image['Architecture']} could be taken from "
        "this machine or the default image. Install them with: executor image build --from IMAGE"
    )
