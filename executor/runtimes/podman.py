"""Where Podman's version of the Docker API differs. Requests and reports are translated; checks stay the same."""

from contextlib import suppress
from typing import Any

import docker
from docker.errors import APIError

from executor.model.errors import RuntimeUnavailable

_OWNER = "contained-executor"
# Podman gives a read-only container a writable tmpfs at each, unless the request has a mount there.
_SCRATCH_FOLDERS = ("/run", "/var/tmp")


def is_podman(api: docker.APIClient) -> bool:
    return "Libpod-Api-Version" in api.get(f"{api.base_url}/_ping", timeout=api.timeout).headers


def translate_request(api: docker.APIClient, name: str, options: dict[str, Any]) -> None:
    host = options["HostConfig"]
    mounts, host["Mounts"], host["Binds"] = host["Mounts"], [], []
    for number, mount in enumerate(mounts):
        source, target = mount.get("Source", ""), mount["Target"]
        overlay = mount.get("VolumeOptions", {}).get("DriverConfig")
        # It parses Mounts again as comma-separated text, and Binds as colon-separated.
        splits = any(character in source + target for character in ',"\r\n')
        if not overlay and not (source and splits):
            host["Mounts"].append(mount)
        elif ":" in source + target:
            raise RuntimeUnavailable(
                f"Podman cannot mount {target}: its path has both a colon and a comma, quote or line break"
            )
        elif not overlay:
            host["Binds"].append(f"{source}:{target}:{'ro' if mount['ReadOnly'] else 'rw'}")
        else:
            # It ignores the driver options of a volume that has no name.
            api.create_volume(f"{name}-{number}", driver_opts=overlay["Options"], labels={_OWNER: name})
            host["Binds"].append(f"{name}-{number}:{target}:nocopy")
    taken = {mount["Target"] for mount in mounts}
    host["Tmpfs"] |= {folder: "ro" for folder in _SCRATCH_FOLDERS if folder not in taken}
    options["UnsetEnv"] = ["TERM"]


def translate_report(api: docker.APIClient, inspected: dict[str, Any]) -> dict[str, Any]:
    host = dict(inspected["HostConfig"])
    # Its CapAdd and CapDrop are differences from defaults that vary by version. Its own API has the whole set.
    native = api.get(f"{api.base_url}/v4.0.0/libpod/containers/{inspected['Id']}/json", timeout=api.timeout)
    native.raise_for_status()
    host["CapAdd"], host["CapDrop"] = native.json()["BoundingCaps"], ["ALL"]
    # It says so whatever the mode is. The kernel's view shows whether the namespace is the host's.
    if host["IpcMode"] == "shareable":
        host["IpcMode"] = "private"
    host["Tmpfs"] = {
        folder: flags
        for folder, flags in (host["Tmpfs"] or {}).items()
        if folder not in _SCRATCH_FOLDERS or "ro" not in flags.split(",")
    }
    host["Mounts"] = [
        {
            **mount,
            "Target": mount["Destination"],
            "VolumeOptions": {"DriverConfig": api.inspect_volume(mount["Name"])},
        }
        for mount in inspected["Mounts"]
        if mount["Type"] == "volume"
    ]
    return {**inspected, "HostConfig": host}


def remove_volumes(api: docker.APIClient, name: str) -> None:
    """A volume with a name outlives its container."""
    with suppress(APIError, OSError):
        for volume in api.volumes({"label": f"{_OWNER}={name}"})["Volumes"] or ():
            api.remove_volume(volume["Name"], force=True)
