"""Where Podman's version of the Docker API differs. Requests and reports are translated; checks stay the same."""

import os
from contextlib import suppress
from typing import Any

import docker
from docker.errors import APIError

from executor.model.errors import RuntimeUnavailable
from executor.runtimes import cgroups, engine
from executor.runtimes.verification.mounts import PODMAN_FOLDERS, PODMAN_TMP

_OWNER = "contained-executor"
# The settings that each cgroup controller serves.
_LIMITS = {"memory": ("Memory", "MemorySwap"), "pids": ("PidsLimit",), "cpu": ("CpuPeriod", "CpuQuota")}


def is_podman(api: docker.APIClient) -> bool:
    return "Libpod-Api-Version" in api.get(f"{api.base_url}/_ping", timeout=api.timeout).headers


def is_users_own() -> bool:
    """Whether the engine runs as this ordinary user, and so within this user's cgroups."""
    return not engine.is_remote() and os.stat(engine.socket_path()).st_uid == os.geteuid() != 0


def _add_mount(api: docker.APIClient, name: str, mount: dict[str, Any], host: dict[str, Any]) -> None:
    source, target = mount.get("Source", ""), mount["Target"]
    kept, source = (source, "") if mount["Type"] == "volume" else ("", source)
    # It parses Mounts again as comma-separated text, and Binds as colon-separated.
    if source and not any(character in source + target for character in ',"\r\n'):
        host["Mounts"].append(mount)
    elif ":" in source + target:
        raise RuntimeUnavailable(
            f"Podman cannot mount {target}: its path has both a colon and a comma, quote or line break"
        )
    elif source:
        host["Binds"].append(f"{source}:{target}:{'ro' if mount.get('ReadOnly') else 'rw'}")
    else:
        # It ignores the driver options of a volume that has no name.
        options = mount["VolumeOptions"].get("DriverConfig", {}).get("Options")
        own = f"{name}-{len(host['Binds'])}"
        volume = api.inspect_volume(kept) if kept else api.create_volume(own, None, options, {_OWNER: name})
        if target == "/tmp":
            # Unless /tmp is a bind, Podman adds a tmpfs there, which lands under or over a volume by chance.
            host["Mounts"].append({"Type": "bind", "Source": volume["Mountpoint"], "Target": target})
            target = PODMAN_TMP
        host["Binds"].append(f"{volume['Name']}:{target}:nocopy")


def _drop_undelegated_limits(host: dict[str, Any]) -> None:
    """Docker leaves out a limit that it cannot set, and Podman fails. Verification names what is then missing."""
    for controller in cgroups.undelegated() if is_users_own() else ():
        host.update(dict.fromkeys(_LIMITS[controller], 0))


def _with_volume_at_tmp(mounts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    by_target = {mount["Destination"]: mount for mount in mounts}
    volume, bind = by_target.get(PODMAN_TMP), by_target.get("/tmp")
    if not (volume and bind and volume["Type"] == "volume" and volume["Source"] == bind["Source"]):
        return mounts
    return [*(mount for mount in mounts if mount not in (volume, bind)), {**volume, "Destination": "/tmp"}]


def translate_request(api: docker.APIClient, name: str, options: dict[str, Any]) -> None:
    host = options["HostConfig"]
    mounts, host["Mounts"], host["Binds"] = host["Mounts"], [], []
    for mount in mounts:
        _add_mount(api, name, mount, host)
    _drop_undelegated_limits(host)
    taken = {mount["Target"] for mount in mounts}
    # Podman would fill these itself, with something writable or something of the host's.
    host["Tmpfs"] |= {folder: "ro" for folder in PODMAN_FOLDERS if folder not in taken}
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
        if folder not in PODMAN_FOLDERS or "ro" not in flags.split(",")
    }
    mounts = _with_volume_at_tmp(inspected["Mounts"])
    host["Mounts"] = [_as_requested(api, mount) for mount in mounts if mount["Type"] == "volume"]
    return {**inspected, "Mounts": mounts, "HostConfig": host}


def _as_requested(api: docker.APIClient, mount: dict[str, Any]) -> dict[str, Any]:
    volume = api.inspect_volume(mount["Name"])
    is_throwaway = mount["Name"].rpartition("-")[0] == (volume.get("Labels") or {}).get(_OWNER)
    return {
        "Type": "volume",
        "Target": mount["Destination"],
        "Source": "" if is_throwaway else mount["Name"],
        "VolumeOptions": {"DriverConfig": volume if volume.get("Options") else None},
    }


def remove_volumes(api: docker.APIClient, name: str) -> None:
    """A volume with a name outlives its container."""
    with suppress(APIError, OSError):
        for volume in api.volumes({"label": f"{_OWNER}={name}"})["Volumes"] or ():
            api.remove_volume(volume["Name"], force=True)
