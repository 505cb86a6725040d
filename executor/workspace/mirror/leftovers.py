"""Clearing away, in the guest, what an earlier sandbox left in a kept volume. No command has run yet."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Collection
from contextlib import suppress

from executor.util.system import remove_attributes


def remove(path: bytes) -> None:
    """Whatever it is, and whatever its permissions."""
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
        return
    os.chmod(path, stat.S_IRWXU)
    for folder, names, _ in os.walk(path):
        for name in names:
            if not os.path.islink(inside := os.path.join(folder, name)):
                os.chmod(inside, stat.S_IRWXU)
    shutil.rmtree(path)


def make_folder(path: bytes) -> None:
    """Unless it is a mount point, a command can delete the folder or put something else there."""
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            return
        os.unlink(path)
    os.makedirs(path)


def clear_around(folder: bytes, roots: Collection[bytes], is_mirrored: bool = False) -> None:
    """Leave in a volume only the mirrored folders, and plain folders on the way to them."""
    is_mirrored = is_mirrored or folder in roots
    ways = {root[len(folder) + 1 :].partition(b"/")[0] for root in roots if root.startswith(folder + b"/")}
    for name in () if is_mirrored else set(os.listdir(folder)) - ways:
        remove(os.path.join(folder, name))
    for name in ways:
        make_folder(inside := os.path.join(folder, name))
        # An engine makes the way to a volume inside another, as root.
        with suppress(PermissionError):
            os.chmod(inside, 0o755)
            remove_attributes(inside)
        clear_around(inside, roots, is_mirrored)
