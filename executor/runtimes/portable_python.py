"""Packs this Python and the system's bash for an image that lacks them. The tar archive goes to standard output.

It runs as a script, on a Linux host or in the default image, with the folder in the image as its argument.

The image may have another C library, or none. So each program comes with its loader and libraries. A variable that
named them would reach the image's own programs too, so two paths are rewritten in place instead: the program's path to
its loader, and the loader's path to the list of libraries that it loads first.
"""

import glob
import io
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile

_SYSTEM_PATH = "/usr/bin:/bin"
_PRELOAD_LIST = b"/etc/ld.so.preload"
# Each is large, or needs libraries that are.
_LEFT_OUT = re.compile(
    r"(site|dist)-packages|config-.*|tests?|idlelib|turtledemo|_?tkinter.*|_(test|xx|g?dbm|curses).*|nis\..*"
    r"|sitecustomize.py|.*\.opt-\d\.pyc"
)


def _add(archive: tarfile.TarFile, path: str, content: bytes, mtime: float = 0) -> None:
    member = tarfile.TarInfo(path.lstrip("/"))
    member.size, member.mode, member.mtime = len(content), 0o755, int(mtime)
    archive.addfile(member, io.BytesIO(content))


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _with_path(content: bytes, old: bytes, new: str) -> bytes:
    if old + b"\0" not in content or len(new) > len(old):
        sys.exit(f"{old.decode()} cannot be replaced: the C library is not glibc")
    return content.replace(old + b"\0", new.encode().ljust(len(old) + 1, b"\0"), 1)


def _needs(files: list[str]) -> tuple[str, dict[str, str]]:
    """The first file's loader, and the libraries of all by name."""
    ldd = shutil.which("ldd", path=_SYSTEM_PATH) or sys.exit("there is no ldd")
    listing = subprocess.run([ldd, *files], capture_output=True, text=True, env={}, check=False).stdout
    loader = re.search(r"(?m)^\t(/\S*/ld[-\w.]+) ", listing) or sys.exit(f"{files[0]} has no loader")
    return loader[1], dict(re.findall(r"(?m)^\t([^\s/]+) => (/.+) \(0x", listing))


def _add_programs(
    archive: tarfile.TarFile, top: str, group: str, programs: dict[str, str], modules: list[str]
) -> None:
    loader, libraries = _needs([*programs.values(), *modules])
    own_loader, own_list = f"{top}/ld.{group}", f"{top}/libs.{group}"
    for name, path in programs.items():
        _add(archive, f"{top}/bin/{name}", _with_path(_read(path), loader.encode(), own_loader))
    _add(archive, own_loader, _with_path(_read(loader), _PRELOAD_LIST, own_list))
    _add(archive, own_list, " ".join(f"{top}/lib/{group}/{name}" for name in libraries).encode())
    for name, path in libraries.items():
        _add(archive, f"{top}/lib/{group}/{name}", _read(path))


def _standard_library(folder: str) -> list[str]:
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _LEFT_OUT.fullmatch(name)]
        found += [f"{parent}/{name}" for name in names if not _LEFT_OUT.fullmatch(name)]
    return list(filter(os.path.isfile, found))


def main(top: str) -> None:
    library = sysconfig.get_path("stdlib")
    files = _standard_library(library)
    modules = sorted(set(glob.glob(f"{glob.escape(library)}/lib-dynload/*.so")).intersection(files))
    tools = {
        name: shutil.which(name, path=_SYSTEM_PATH) or sys.exit(f"there is no {name}")
        for name in ("bash", "chmod", "mkdir", "rmdir")
    }
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        _add_programs(archive, top, "py", {"python3": os.path.realpath(sys.executable)}, modules)
        _add_programs(archive, top, "sh", tools, [])
        # Python finds this from its own place. The compiled files hold while the sources keep their times.
        target = f"{top}/{sys.platlibdir}/{os.path.basename(library)}"
        for path in files:
            _add(archive, target + path.removeprefix(library), _read(path), os.stat(path).st_mtime)


if __name__ == "__main__":
    main(sys.argv[1])
