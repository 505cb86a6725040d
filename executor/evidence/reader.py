"""Reading evidence: this user's store, or an export that somebody handed over."""

import json
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from itertools import islice
from typing import Any

from executor.evidence.chain import Chain, default_folder, evidence_errors, lines_backwards
from executor.evidence.intents import recover
from executor.evidence.keys import PublicKey
from executor.evidence.lines import FORMAT_VERSION, MAX_LINE_BYTES, link_of, members, trimmed
from executor.evidence.summary import RecordCounts
from executor.evidence.verify import Checkpoint, Verdict, verify
from executor.model.errors import EvidenceError, InputError
from executor.model.governance import current_user, digest, timestamp
from executor.util.clock import DAY, Ages
from executor.util.files import read_json, write_private

PathLike = str | os.PathLike[str]
Record = dict[str, Any]

REPORT_LIMIT = 2000


@dataclass(frozen=True, slots=True)
class Selection:
    """`target` is a workspace's folder or a database. `since` is in local time unless it names a zone."""

    task_id: str | None = None
    request_id: str | None = None
    target: PathLike | None = None
    since: datetime | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.since, datetime | None):
            raise InputError(f"since must be a datetime, not {type(self.since).__name__}.")

    def wanted(self) -> dict[str, str]:
        target = None if self.target is None else os.fspath(self.target)
        if target and os.path.exists(target):
            target = os.path.realpath(target)
        values = {"task_id": self.task_id, "request_id": self.request_id, "target": target}
        return {name: value for name, value in values.items() if value is not None}

    def to_dict(self) -> dict[str, str]:
        return {**self.wanted(), **({"since": timestamp(self.since.timestamp())} if self.since else {})}

    def picker(self) -> Callable[[bytes], Record | None]:
        wanted, since = self.wanted(), self.to_dict().get("since", "")
        marks = [members({name: value}).encode() for name, value in wanted.items()]

        def pick(line: bytes) -> Record | None:
            # Looking for the bytes first spares parsing most lines.
            if all(mark in line for mark in marks):
                with suppress(ValueError, KeyError, TypeError, RecursionError):
                    record: Record = json.loads(line)
                    if record["time"] >= since and all(record[name] == wanted[name] for name in wanted):
                        return record if {"seq", "id", "kind"} <= record.keys() else None
            return None

        return pick


class Evidence:
    """The signed record of every action, to list, verify, export and report on.

    With no argument, it reads this user's store. With `export` and `key`, it reads those two files and nothing
    else. `key` is then the public key that checks the records. Methods that take `**selection` accept `task_id`,
    `request_id`, `target` (a workspace or a database) and `since` (a datetime).
    """

    def __init__(self, export: PathLike | None = None, key: PathLike | None = None) -> None:
        if export is not None and key is None:
            raise InputError(
                "an export is checked against the signer's public key (--key), which must reach you by a way that "
                "you trust. The signer prints it with `executor evidence key`."
            )
        self._export = export
        self._folder = default_folder()
        if key is None:
            with self._store() as chain:
                self.key = chain.key.public
        else:
            self.key = PublicKey.load(key)

    @contextmanager
    def _store(self) -> Iterator[Chain]:
        if self._export is not None:
            raise InputError("that needs the store itself, not an export.")
        with evidence_errors(self._folder), closing(Chain(self._folder)) as chain:
            # A store that is damaged, or whose disk is full, can still be read.
            with suppress(EvidenceError, OSError):
                chain.catch_up()
                recover(chain)
            yield chain

    def _lines(self) -> Iterator[bytes]:
        if self._export is None:
            with self._store() as chain:
                yield from trimmed(chain.oldest_first())
            return
        try:
            with open(self._export, "rb", buffering=1 << 20) as file:
                first = file.readline(MAX_LINE_BYTES)
                if first.startswith((b"\xff\xfe", b"\xfe\xff")):
                    raise InputError(
                        f"{self._export}: is UTF-16. Copy the export as it was written, in UTF-8."
                    )
                yield from trimmed([first])
                yield from trimmed(iter(lambda: file.readline(MAX_LINE_BYTES), b""))
        except OSError as error:
            raise InputError(f"{self._export}: cannot be read: {error.strerror}.") from None

    def records(self, **selection: Any) -> Iterator[Record]:
        """The selected records, oldest first. They are not verified."""
        return filter(None, map(Selection(**selection).picker(), self._lines()))

    def latest(self, limit: int | None = 20, **selection: Any) -> list[Record]:
        """The last `limit` selected records, or with None all of them, newest first. They are not verified."""
        if self._export is not None:
            return list(reversed(deque(self.records(**selection), limit)))
        with self._store() as chain:
            return list(
                islice(filter(None, map(Selection(**selection).picker(), chain.newest_first())), limit)
            )

    def find(self, id: str) -> Record:
        """The latest record whose id starts so. Raises InputError if there is none, EvidenceError if it was altered."""
        mark, pick = f'",{members({"id": id.lower()})[:-1]}'.encode(), Selection().picker()
        with self._store() as chain:
            for line in chain.newest_first():
                if mark in line[:256] and (record := pick(line)):
                    if not self._is_signed(line):
                        raise EvidenceError(f"the record {id} is not as it was signed.")
                    return record
        raise InputError(f"no record has the id {id}. `executor evidence log` lists them.")

    def verify(self, checkpoint: Checkpoint | PathLike | None = None) -> Verdict:
        """Check the hashes and signatures. The verdict is `valid`, or names the first bad record.

        Records cut from the end show only against a `checkpoint`, or the path of one.
        """
        return verify(self._lines(), self.key, _as_checkpoint(checkpoint))

    def export(self, path: PathLike) -> None:
        """Write every record to `path`, as JSON Lines that only this user can read."""
        write_private(path, self.export_lines(), InputError)

    def export_lines(self) -> Iterator[bytes]:
        """What `export` writes, a line at a time, each with its ending."""
        return (line + b"\n" for line in self._lines())

    def checkpoint(self, path: PathLike | None = None) -> Checkpoint:
        """Note the last record, and save that to `path` if given. Keep it where the store's holder cannot change it."""
        with self._store() as chain:
            chain.catch_up()
            head = chain.head
        if not head.seq:
            raise InputError("there is no record yet, so there is nothing to make a checkpoint of.")
        checkpoint = Checkpoint(head.seq, head.hash)
        if path is not None:
            saved = {"format": "executor-checkpoint", "version": FORMAT_VERSION, **asdict(checkpoint)}
            write_private(path, [json.dumps(saved).encode(), b"\n"], InputError)
        return checkpoint

    def _summarise(
        self, selection: Selection, keep: int, checkpoint: Checkpoint | None
    ) -> tuple[dict[str, Any], list[tuple[bytes, Record]]]:
        """One reading serves the verdict, the counts and the records, so all three are of the same bytes."""
        counts, pick = RecordCounts(selection.to_dict()), selection.picker()
        kept = deque[tuple[bytes, Record]](maxlen=keep)

        def counted() -> Iterator[bytes]:
            for line in self._lines():
                if record := pick(line):
                    # A record too mangled to count fails verification as well.
                    with suppress(KeyError, TypeError, AttributeError, ValueError):
                        counts.add(record)
                    kept.append((line, record))
                yield line

        lines = counted()
        verdict = verify(lines, self.key, checkpoint)
        deque(lines, maxlen=0)
        return counts.to_dict(verdict), list(kept)

    def summary(self, checkpoint: Checkpoint | PathLike | None = None, **selection: Any) -> dict[str, Any]:
        """Counts of the selected records, and the verdict on the whole chain."""
        return self._summarise(Selection(**selection), 0, _as_checkpoint(checkpoint))[0]

    def report(
        self,
        path: PathLike,
        diff: Callable[[Record], str] | None = None,
        limit: int = REPORT_LIMIT,
        checkpoint: Checkpoint | PathLike | None = None,
        **selection: Any,
    ) -> dict[str, Any]:
        """Write one HTML page with the latest `limit` records, and give their summary. `diff` supplies diffs."""
        from executor.evidence.report import doubted, render

        summary, kept = self._summarise(Selection(**selection), limit, _as_checkpoint(checkpoint))
        sound = summary["chain"]["valid"]
        records = [record if sound or self._is_signed(line) else doubted(record) for line, record in kept]
        wanted = {each["digest"] for record in records if (each := record.get("verification"))}
        write_private(path, [render(summary, records, self._checks(wanted), diff).encode()], InputError)
        return summary

    def _is_signed(self, line: bytes) -> bool:
        link = link_of(line)
        return link is not None and link.is_signed_by(self.key)

    def _checks(self, wanted: set[str]) -> dict[str, Any]:
        """The record that holds them may lie outside the selection."""
        found: dict[str, Any] = {}
        for line in self._lines():
            if len(found) == len(wanted):
                break
            if b'"checks":[' in line:
                with suppress(ValueError, KeyError, TypeError):
                    record = json.loads(line)
                    name = record["verification"]["digest"]
                    if name in wanted and name == digest(record["checks"]):
                        found[name] = record["checks"]
        return found

    def prune(self, older_than_days: float) -> int:
        """Drop each file whose records are all older, and say how many records that was."""
        if not 0 <= older_than_days <= 1e6:
            raise InputError(f"the age to prune from must be 0 days or more, not {older_than_days}.")
        verdict = self.verify()
        if verdict.fault == "empty":
            return 0
        if not verdict.valid:
            raise EvidenceError(f"{verdict.message} Nothing was pruned, because that could hide the fault.")
        today = Ages().earliest_date() if older_than_days else time.time()
        cutoff = timestamp(max(0, today - older_than_days * DAY))
        with self._store() as chain, chain.lock:
            old, kept_from = [], verdict.first
            for path, size in chain.snapshot():
                last = link_of(next(filter(None, lines_backwards(path, size)), b""))
                if last is None or last.time > cutoff:
                    break
                old.append(path)
                kept_from = last.seq + 1
            if old:
                # The record comes first: a crash then leaves too much, never too little.
                fields = {
                    "id": os.urandom(6).hex(),
                    "kind": "prune",
                    "user": current_user(),
                    "kept_from": kept_from,
                }
                chain.append(members(fields), new_file=True)
                chain.flush()
                for path in old:
                    os.unlink(path)
        return kept_from - verdict.first


def _as_checkpoint(given: Checkpoint | PathLike | None) -> Checkpoint | None:
    if given is None or isinstance(given, Checkpoint):
        return given
    saved = read_json(given, InputError)
    is_ours = (saved.get("format"), saved.get("version")) == ("executor-checkpoint", FORMAT_VERSION)
    if not (
        is_ours
        and isinstance(saved.get("seq"), int)
        and saved["seq"] > 0
        and isinstance(saved.get("hash"), str)
    ):
        raise InputError(f"{given}: is not a checkpoint. `executor evidence checkpoint` writes one.")
    return Checkpoint(saved["seq"], saved["hash"])
