"""The host's inventory of volumes that outlast their sandbox."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from executor.util.files import write_atomically
from executor.workspace.mirror import inventory

# No folder has this name.
_GUESTS_DIGEST = b""


class KeptVolumes:
    """`path` is the inventory's file, and `volumes` are where the sandbox has its volumes."""

    def __init__(self, path: str, volumes: Sequence[str]) -> None:
        self._path = path
        self.volumes = volumes
        # Whether an inventory was taken, and no new one saved.
        self.was_given_up = False

    def take(self) -> tuple[bytes, dict[bytes, Any]]:
        """The digest of the guest's inventory, and each folder's own. The file is gone until `save`."""
        data = b""
        with suppress(FileNotFoundError), open(self._path, "rb") as file:
            data = file.read()
            os.unlink(self._path)
            self.was_given_up = True
        folders = inventory.unpacked(data[: inventory.DIGEST_BYTES], data[inventory.DIGEST_BYTES :])
        return folders.pop(_GUESTS_DIGEST, b""), folders

    def save(self, guests_digest: bytes, folders: dict[bytes, Any]) -> None:
        write_atomically(self._path, b"".join(inventory.packed({**folders, _GUESTS_DIGEST: guests_digest})))
        self.was_given_up = False
