"""What each writer is about to do. A writer holds a lock on its file for life, so a free lock means that it died.

A file has a line for each version of the intent, and an empty line after the last one. Each line stands for
a whole record, which is the one to add if the writer never adds its own.
"""

import errno
import json
import os
from contextlib import suppress
from typing import Any

from executor.evidence.chain import Chain
from executor.evidence.lines import FORMAT_VERSION, link_of, members
from executor.util.files import sync_folder
from executor.util.locks import LockFile
from executor.util.system import sync_to_disk

# Room that must be free before an action starts, so that its record will fit.
RESERVE_BYTES = 1 << 20
_LOST = {
    "outcome": "lost",
    "executed": None,
    "exit_code": None,
    "reason": "lost: the executor ended before it could record the outcome. How far the action got is unknown.",
}


def _folder(chain: Chain) -> str:
    folder = os.path.join(chain.folder, "intents")
    os.makedirs(folder, 0o700, exist_ok=True)
    return folder


class IntentFile:
    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._end = 0
        self._path = os.path.join(_folder(chain), f"v{FORMAT_VERSION}-{os.urandom(8).hex()}")
        # Under the chain's lock, or the new file could be taken for a dead writer's.
        with chain.lock:
            self._file = LockFile(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            self._file.acquire()

    def check_room(self, size: int) -> None:
        disk = os.fstatvfs(self._file.fileno())
        if disk.f_blocks and disk.f_bavail * disk.f_frsize < RESERVE_BYTES + 2 * size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def write(self, body: str, durable: bool, after: int | None = None) -> None:
        """`after` is a record that comes before this action's own."""
        line = f'{{"after":{self._chain.head.seq if after is None else after},{body}}}\n\n'.encode()
        written = 0
        while written < len(line):
            written += os.pwrite(self._file.fileno(), line[written:], self._end + written)
        self._end += len(line) - 1
        if durable:
            sync_to_disk(self._file.fileno())
            sync_folder(os.path.dirname(self._path))

    def clear(self) -> None:
        if self._end:
            self._end = 0
            os.pwrite(self._file.fileno(), b"\n", 0)

    def close(self) -> None:
        """An intent that still stands is left for `recover`."""
        if not (self._end or self._file.inherited):
            with suppress(OSError):
                os.unlink(self._path)
        self._file.close()


def _last_version(content: bytes) -> dict[str, Any] | None:
    latest = None
    for line in content.split(b"\n"):
        try:
            latest = json.loads(line)
        except ValueError:
            # The end, or a line that was never finished, before which the action cannot have moved on.
            break
    return latest if isinstance(latest, dict) and {"after", "id"} <= latest.keys() else None


def _is_recorded(chain: Chain, action_id: str, after: int) -> bool:
    mark = f'",{members({"id": action_id})},'.encode()
    for line in chain.newest_first():
        link = link_of(line)
        if link and link.seq <= after:
            break
        if mark in line[:256]:
            return True
    return False


def recover(chain: Chain) -> None:
    """Add a record for each action whose writer died."""
    folder = _folder(chain)
    with chain.lock:
        for name in sorted(os.listdir(folder)):
            if not name.startswith(f"v{FORMAT_VERSION}-"):
                continue
            with suppress(FileNotFoundError), LockFile(f"{folder}/{name}", os.O_RDONLY) as file:
                if not file.try_acquire():
                    continue
                if record := _last_version(file.read()):
                    chain.catch_up()
                    if not _is_recorded(chain, record["id"], record.pop("after")):
                        if "outcome" not in record:
                            record |= {**_LOST, "severity": record.get("attempted_severity")}
                        chain.append(members(record))
                        chain.flush()
                os.unlink(f"{folder}/{name}")
