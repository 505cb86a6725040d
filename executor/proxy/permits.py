"""The approvals that are open. Each covers one write, once, until it expires."""

import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from executor.model.network import PUSH, Permit, RefAction, RefChange


@dataclass(eq=False, slots=True)
class OpenPermit:
    permit: Permit
    expires: float
    # The grant that it belongs to. None for one that any command may use.
    owner: object


def _parts(permit: Permit) -> list[Permit]:
    return [replace(permit, refs=(change,)) for change in permit.refs] or [permit]


def _covers_ref(allowed: RefChange, wanted: RefChange) -> bool:
    names = (
        [allowed.ref]
        if allowed.ref.startswith("refs/")
        else [f"refs/{k}/{allowed.ref}" for k in ("heads", "tags")]
    )
    is_milder = (allowed.action, wanted.action) == (RefAction.OVERWRITE, RefAction.ADVANCE)
    return (
        wanted.ref in names
        and (allowed.action is wanted.action or is_milder)
        and allowed.new in ("", wanted.new)
    )


def _same_operation(one: str, other: str) -> bool:
    """The aws program spells SendMessage as send-message."""
    if ":" not in one:
        return one == other
    return one.replace("-", "").lower() == other.replace("-", "").lower()


def covers(allowed: Permit, wanted: Permit) -> bool:
    """Both have one ref at most."""
    if not _same_operation(allowed.operation, wanted.operation) or len(allowed.refs) != len(wanted.refs):
        return False
    if allowed.request:
        return allowed.request == wanted.request
    return (
        allowed.url in ("", wanted.url)
        and allowed.body in ("", wanted.body)
        and allowed.values == wanted.values
        and all(map(_covers_ref, allowed.refs, wanted.refs))
    )


class PermitStore:
    def __init__(self, lasting_seconds: float) -> None:
        self._seconds = lasting_seconds
        self._lock = threading.Lock()
        # By the end of the ref's name, so that a push of thousands of tags costs no more than their number.
        self._open: dict[str, list[OpenPermit]] = {}

    def _bucket(self, part: Permit) -> list[OpenPermit]:
        return self._open.setdefault(part.refs[0].ref.rpartition("/")[2] if part.refs else "", [])

    def add(self, permit: Permit, owner: object = None) -> None:
        expires = time.time() + self._seconds
        self.give_back(OpenPermit(part, expires, owner) for part in _parts(permit))

    def give_back(self, taken: Iterable[OpenPermit]) -> None:
        """Only for a request of which nothing was sent."""
        with self._lock:
            for held in taken:
                self._bucket(held.permit).append(held)

    def take(self, wanted: Permit, owner: object) -> list[OpenPermit]:
        """Use up what covers all of this write. If some part is not covered, take nothing."""
        now, taken = time.time(), []
        with self._lock:
            for part in _parts(wanted):
                bucket = self._bucket(part)
                usable = (held for held in bucket if held.owner in (owner, None) and now < held.expires)
                if found := next((held for held in usable if covers(held.permit, part)), None):
                    bucket.remove(found)
                    taken.append(found)
                    continue
                for held in taken:
                    self._bucket(held.permit).append(held)
                return []
        return taken

    def open_to(self, owner: object) -> list[Permit]:
        now = time.time()
        with self._lock:
            everything = (held for bucket in self._open.values() for held in bucket)
            return [held.permit for held in everything if held.owner in (owner, None) and now < held.expires]

    def awaits_push(self, repository: str, owner: object) -> bool:
        return any(permit.operation == PUSH and permit.url == repository for permit in self.open_to(owner))

    def withdraw(self, owner: object) -> None:
        now = time.time()
        with self._lock:
            buckets = (
                (name, [held for held in bucket if held.owner is not owner and now < held.expires])
                for name, bucket in self._open.items()
            )
            self._open = {name: bucket for name, bucket in buckets if bucket}
