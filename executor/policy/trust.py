"""What a person has trusted of the policy files that a sandbox can write. It is kept in the state folder."""

import hashlib
import os
from contextlib import suppress

from executor.model.errors import PolicyError
from executor.util.files import write_atomically
from executor.util.paths import make_state_folder, state_home


def _record(kind: str, subject: bytes) -> str:
    return os.path.join(state_home(), "trusted-policies", f"{kind}-{hashlib.sha256(subject).hexdigest()}")


def _marker(path: str, content: bytes) -> str:
    return _record("v1", os.fsencode(os.path.realpath(path)) + b"\0" + content)


def latest_copy(path: str) -> str:
    """Where the version that was trusted last is kept. No link is followed: a sandbox could have made it."""
    return _record("latest-v1", os.fsencode(os.path.abspath(path)))


def is_trusted(path: str, content: bytes) -> bool:
    return os.path.exists(_marker(path, content))


def last_trusted(path: str) -> bytes | None:
    try:
        with open(latest_copy(path), "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise PolicyError(
            f"cannot read {latest_copy(path)}, the trusted copy of {path}: {error.strerror}."
        ) from error


def forget_latest(path: str) -> None:
    with suppress(OSError):
        os.unlink(latest_copy(path))


def trust(path: str, content: bytes) -> None:
    marker = _marker(path, content)
    folder, name = os.path.split(os.path.abspath(path))
    try:
        make_state_folder(os.path.dirname(marker))
        write_atomically(marker, os.fsencode(path))
        for spelling in {path, os.path.join(os.path.realpath(folder), name)}:
            write_atomically(latest_copy(spelling), content)
    except OSError as error:
        raise PolicyError(
            f"cannot note the trust in {marker}: {error.strerror}. Move away what is in the way, or restore "
            "its permissions."
        ) from error
