"""Checking a chain with nothing but its lines and the public key, in constant memory.

Every hash is checked. A good signature vouches for all before it, so signatures are checked a stretch apart and
at the end, and one by one only to find where a fault begins.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

from executor.evidence.keys import PublicKey
from executor.evidence.lines import BEFORE_FIRST, GENESIS, Link, link_of

_STRETCH = 512
_PRUNE = b'"kind":"prune"'


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """The last record at some moment. Kept where the writer cannot reach it, it shows a cut tail."""

    seq: int
    hash: str


@dataclass(frozen=True, slots=True)
class Verdict:
    """Whether a chain of records is as it was signed.

    If not, `fault` is "edited", "removed", "reordered", "cut" or "empty", and `record` is the first one it concerns.
    """

    valid: bool
    message: str
    key: str
    first: int = 0
    last: int = 0
    head: str = ""
    fault: str | None = None
    record: int | None = None

    def to_dict(self) -> dict[str, object]:
        """Its fields, ready for JSON."""
        return asdict(self)


class _ChainFault(Exception):
    def __init__(self, kind: str, record: int, message: str) -> None:
        self.kind, self.record, self.message = kind, record, message


class _ChainWalk:
    def __init__(self, lines: Iterator[bytes], key: PublicKey, checkpoint: Checkpoint | None) -> None:
        self._lines = lines
        self._key = key
        self._checkpoint = checkpoint
        self._unvouched: list[Link] = []
        self._kept_from = 1
        self.first = 0
        self.head = BEFORE_FIRST

    def _edited(self, seq: int) -> _ChainFault:
        doubt = ", or the evidence was signed with another key" if seq == self.first else ""
        return _ChainFault("edited", seq, f"record {seq} was edited{doubt}.")

    def _vouch(self) -> None:
        links, self._unvouched = self._unvouched, []
        if links and not links[-1].is_signed_by(self._key):
            raise self._edited(next(link.seq for link in links if not link.is_signed_by(self._key)))

    def _missing(self, seq: int, found: int) -> _ChainFault:
        if any((link := link_of(line)) and link.seq == seq for line in self._lines):
            return _ChainFault(
                "reordered", seq, f"record {seq} was moved: record {found} stands in its place."
            )
        return _ChainFault("removed", seq, f"record {seq} was removed: record {found} stands in its place.")

    def _diagnose(self, link: Link | None) -> _ChainFault:
        """`link` does not follow from the head. Either may be the one that was changed."""
        self._vouch()
        expected = self.head.seq + 1
        if link is None or not link.is_signed_by(self._key):
            return self._edited(expected)
        if link.seq > expected:
            return self._missing(expected, link.seq)
        if link.seq < expected:
            message = f"record {link.seq} was moved or repeated: it stands after record {self.head.seq}."
            return _ChainFault("reordered", link.seq, message)
        return _ChainFault(
            "edited", expected, f"record {expected} belongs to another chain than the one before it."
        )

    def _start(self, link: Link | None) -> None:
        """A chain that does not start at 1 must hold the record of its pruning, which `run` looks for."""
        genuine = link is not None and link.is_signed_by(self._key)
        self.first = link.seq if link and genuine else 1
        if link and genuine and link.seq > 1:
            self.head = Link(link.seq - 1, "", GENESIS, link.previous, b"", "")

    def run(self) -> None:
        checkpoint = self._checkpoint
        for line in self._lines:
            link = link_of(line)
            if not self.first:
                self._start(link)
            if link is None or link.previous != self.head.hash or link.seq != self.head.seq + 1:
                raise self._diagnose(link)
            self.head = link
            self._unvouched.append(link)
            is_prune = _PRUNE in line[:256]
            at_checkpoint = checkpoint is not None and link.seq == checkpoint.seq
            if len(self._unvouched) >= _STRETCH or is_prune or at_checkpoint:
                self._vouch()
            if is_prune:
                self._kept_from = max(self._kept_from, json.loads(line)["kept_from"])
            if checkpoint and at_checkpoint and link.hash != checkpoint.hash:
                raise _ChainFault("edited", link.seq, f"record {link.seq} is not the one in the checkpoint.")
        self._vouch()
        if not self.first:
            raise _ChainFault("empty", 1, "there is no record.")
        if self.first > self._kept_from:
            raise self._missing(self._kept_from, self.first)
        if checkpoint and self.head.seq < checkpoint.seq:
            seq = self.head.seq + 1
            raise _ChainFault("cut", seq, f"the tail was cut: records {seq} to {checkpoint.seq} are missing.")


def verify(lines: Iterable[bytes], key: PublicKey, checkpoint: Checkpoint | None = None) -> Verdict:
    """`lines` are trimmed."""
    walk = _ChainWalk(iter(lines), key, checkpoint)
    try:
        walk.run()
    except _ChainFault as fault:
        return Verdict(False, fault.message, key.fingerprint, fault=fault.kind, record=fault.record)
    first, last = walk.first, walk.head.seq
    message = f"records {first:,} to {last:,} are as they were signed."
    if first > 1:
        message += " Earlier ones were pruned, as a signed record says."
    return Verdict(True, message, key.fingerprint, first, last, walk.head.hash)
