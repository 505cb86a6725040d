"""The host's own programs as a sandbox's system: what bubblewrap always runs on, and Docker where it can."""

import glob
import os
from functools import cache

from executor.model.spec import SYSTEM_FOLDERS, Mount, Purpose
from executor.util.paths import SYSTEM_PATH

# What programs need from /etc in order to work. None of it names a user or holds a key.
_ETC_ALLOWED = (
    *("alternatives", "ld.so.cache", "localtime", "os-release", "mime.types", "protocols", "services"),
    *("fonts", "ssl/certs", "ssl/openssl.cnf", "ca-certificates/extracted", "pki/ca-trust", "pki/tls/certs"),
    *("crypto-policies", "java-*", "java", "maven/m2.conf", "maven/logging", "m2.conf", "debian_version"),
    *("python3.*", "R/ldpaths", "R/Makeconf", "R/Renviron", "texmf", "ImageMagick-*", "groff", "xml"),
)


def python() -> str | None:
    """The one that the guest would run on."""
    programs = (os.path.realpath(f"{folder}/python3") for folder in SYSTEM_PATH.split(":"))
    return next((path for path in programs if path.startswith("/usr/") and os.access(path, os.X_OK)), None)


def system_id() -> str:
    return f"host:{python()}"


@cache
def links() -> dict[str, str]:
    """Such as /bin, where it leads to usr/bin."""
    return {folder: os.readlink(folder) for folder in SYSTEM_FOLDERS if os.path.islink(folder)}


@cache
def _paths() -> list[str]:
    folders = [folder for folder in SYSTEM_FOLDERS if folder not in links()]
    return [*folders, *(path for pattern in _ETC_ALLOWED for path in sorted(glob.glob(f"/etc/{pattern}")))]


def mounts() -> list[Mount]:
    return [Mount(p, os.path.realpath(p), purpose=Purpose.SYSTEM) for p in _paths() if os.path.exists(p)]
