"""The private virtual environment. Written directly: `python -m venv` takes longer than the whole start."""

from __future__ import annotations

import os
import sys

from executor.guest import files

_ACTIVATE = """\
deactivate () {{ PATH=$_OLD_VIRTUAL_PATH; unset VIRTUAL_ENV _OLD_VIRTUAL_PATH; unset -f deactivate; }}
_OLD_VIRTUAL_PATH=$PATH
export VIRTUAL_ENV={quoted} PATH={quoted}/bin:$PATH
"""
# The system's own launchers name the system's Python, which would not see what is installed here.
_LAUNCHER = '#!/bin/sh\nexec "${{0%/*}}/python" -P -m {module} "$@"\n'
_LAUNCHERS = {"pip": "pip", "pip3": "pip", "pytest": "pytest"}


def runs_here(folder: str) -> bool:
    """Whether a venv's interpreter exists, and is the version that its packages were installed for."""
    interpreter = os.path.realpath(f"{folder}/bin/python")
    try:
        versions = [name for name in os.listdir(f"{folder}/lib") if name.startswith(("python", "pypy"))]
    except OSError:
        return False
    settings = files.read_or_empty(f"{folder}/pyvenv.cfg", 65536).decode(errors="replace").splitlines()
    homes = [line.partition("=")[2].strip() for line in settings if line.partition("=")[0].strip() == "home"]
    prefixes = [os.path.dirname(home) for home in homes] + [os.path.dirname(os.path.dirname(interpreter))]
    return os.access(interpreter, os.X_OK, effective_ids=True) and any(
        os.path.exists(f"{prefix}/{lib}/{version}/os.py")
        for prefix in prefixes
        for lib in ("lib", "lib64")
        for version in versions
    )


def _add_packages(path: str, packages: str) -> None:
    files.write(path, os.fsencode(f"import site; site.addsitedir({packages!r})\n"))


def _inherit(folder: str, packages: str, original: str) -> None:
    """Offer the covered venv's packages and scripts. Pure Python ones work under any interpreter."""
    for version in os.listdir(f"{original}/lib"):
        _add_packages(f"{packages}/covered-{version}.pth", f"{original}/lib/{version}/site-packages")
    for name in set(os.listdir(f"{original}/bin")) - set(os.listdir(f"{folder}/bin")):
        script = files.read_or_empty(f"{original}/bin/{name}", 65536)
        if script.startswith(b"#!") and b"python" in script[:512]:
            files.write(f"{folder}/bin/{name}", script, 0o755)


def _has_module(name: str, version: str, prefixes: list[str]) -> bool:
    folders = (f"lib/{version}/site-packages", f"lib/{version}/dist-packages", "lib/python3/dist-packages")
    return any(os.path.isdir(f"{prefix}/{folder}/{name}") for prefix in prefixes for folder in folders)


def ensure(folder: str, original: str, interpreter: str = "", version: str = "", active: str = "") -> None:
    """Make `folder` a venv, unless it is one. `original` is where the venv that it covers can be read.

    It is made of the guest's Python, or of `interpreter`, whose folder under lib is `version`. It can import the
    packages of `active`, the venv in the user's shell.
    """
    interpreter = interpreter or os.path.realpath(sys.executable)
    version = version or f"python{sys.version_info[0]}.{sys.version_info[1]}"
    number = version.lstrip("python").rstrip("t")
    packages = f"{folder}/lib/{version}/site-packages"
    if not os.path.exists(f"{folder}/pyvenv.cfg"):
        prefix = os.path.dirname(os.path.dirname(interpreter))
        os.makedirs(packages, exist_ok=True)
        os.makedirs(f"{folder}/bin", exist_ok=True)
        for name in ("python", "python3", version):
            files.remove(f"{folder}/bin/{name}")
            os.symlink(interpreter, f"{folder}/bin/{name}")
        quoted = "'" + folder.replace("'", "'\\''") + "'"
        files.write(f"{folder}/bin/activate", os.fsencode(_ACTIVATE.format(quoted=quoted)))
        for name, module in _LAUNCHERS.items():
            # A pytest that has a Python of its own, as pipx gives it, is further down the PATH.
            if name == "pytest" and not _has_module(
                name, version, [prefix, f"{prefix}/local", active or prefix]
            ):
                continue
            launcher = _LAUNCHER.format(module=module)
            launcher = launcher if int(number.partition(".")[2]) >= 11 else launcher.replace(" -P", "")
            files.write(f"{folder}/bin/{name}", launcher.encode(), 0o755)
        if active:
            _add_packages(f"{packages}/active.pth", f"{active}/lib/{version}/site-packages")
        files.write(f"{folder}/.gitignore", b"*\n")
        settings = f"home = {os.path.dirname(interpreter)}\ninclude-system-site-packages = true\n"
        files.write(f"{folder}/pyvenv.cfg", f"{settings}version = {number}\n".encode())
    if original and os.access(packages, os.W_OK, effective_ids=True):
        _inherit(folder, packages, original)
