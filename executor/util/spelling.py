"""Names on disks that ignore letter case or Unicode form, as those of macOS and Windows do."""

import os
import unicodedata
from contextlib import suppress

from executor.util.system import HOLD_ONLY, file_system_type

# Where Linux itself compares the names, all spellings share what is mounted on one: ext4, F2FS, XFS and tmpfs.
_FOLDED_BY_THE_KERNEL = (0xEF53, 0xF2F52010, 0x58465342, 0x01021994)


def folded(path: bytes) -> bytes:
    """One spelling for all that some file system may take for the same name."""
    if path.isascii():
        return path.lower()
    # Windows compares in upper case, where a dotless i is an I.
    text = unicodedata.normalize("NFD", os.fsdecode(path)).upper().casefold()
    # HFS+ skips joiners and direction marks, and ext4 all that is invisible.
    visible = (letter for letter in unicodedata.normalize("NFD", text) if not _is_invisible(letter))
    return os.fsencode("".join(visible))


def _is_invisible(letter: str) -> bool:
    return unicodedata.category(letter) == "Cf" or letter == "\u034f" or "\ufe00" <= letter <= "\ufe0f"


def folds_names(folder: str) -> bool:
    """Whether a name in `folder` can be found under another spelling. Nothing is written to find out."""
    with suppress(OSError):
        names = set(os.listdir(folder))
        for name in names:
            if name.isascii() and name.swapcase() not in names:
                return os.path.lexists(os.path.join(folder, name.swapcase()))
    # With no name to try, the folder above it on the same disk tells.
    return not os.path.ismount(folder) and folder != "/" and folds_names(os.path.dirname(folder))


def can_be_covered(path: str) -> bool:
    """Whether a mount on `path` hides it under every spelling. On FUSE or a WSL2 drive, it hides only the one."""
    with suppress(OSError):
        descriptor = os.open(os.path.dirname(path), HOLD_ONLY)
        try:
            return file_system_type(descriptor) in _FOLDED_BY_THE_KERNEL or not folds_names(
                os.path.dirname(path)
            )
        finally:
            os.close(descriptor)
    return True
