"""What one stage hands to the next: a plan, its dry run, and an authorisation. Each is signed JSON."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from executor.evidence.keys import PublicKey, SigningKey
from executor.model.errors import InputError
from executor.model.governance import digest, timestamp
from executor.util.files import read_json, write_private

FORMAT_VERSION = 1


@dataclass(frozen=True, slots=True, repr=False)
class Document:
    """`data` is what the file holds. Nothing in it is believed until its signature has been checked."""

    data: dict[str, Any]

    FORMAT: ClassVar[str]
    NOUN: ClassVar[str]
    GOOD: ClassVar[str]
    BAD: ClassVar[str]

    @classmethod
    def issue(cls, key: SigningKey, id: str, reasons: list[str], fields: Mapping[str, object]) -> Self:
        """Make and sign one. Any reason gives it the bad status."""
        status = cls.BAD if reasons else cls.GOOD
        start = {
            "format": cls.FORMAT,
            "version": FORMAT_VERSION,
            "id": id,
            "status": status,
            "reasons": reasons,
        }
        data = json.loads(json.dumps({**start, "created": timestamp(), **fields}))
        return cls({**data, "signature": key.sign(cls(data)._message())})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read one that was saved. The stage that is given it checks its signature."""
        data = read_json(path, InputError)
        if data.get("format") != cls.FORMAT:
            raise InputError(f"{path}: format: should be {cls.FORMAT!r}, not {data.get('format')!r}.")
        if data.get("version") != FORMAT_VERSION:
            raise InputError(
                f"{path}: version: this release reads {FORMAT_VERSION}, not {data.get('version')!r}."
            )
        return cls(data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON that only you can read. A plan holds its text and parameters unredacted."""
        write_private(path, [json.dumps(self.data, indent=2).encode(), b"\n"], InputError)

    @property
    def digest(self) -> str:
        """The SHA-256 of its content, by which later stages refer to it."""
        return digest({key: value for key, value in self.data.items() if key != "signature"})

    def _message(self) -> bytes:
        # The prefix keeps a record, or a document of another kind, from passing for this one.
        return f"{self.FORMAT} {self.digest}".encode()

    def is_signed_by(self, key: PublicKey) -> bool:
        """Whether it is exactly as the holder of this key signed it."""
        return key.signed(self._message(), str(self.data.get("signature")))

    @property
    def id(self) -> str:
        """Also the id of its record in the evidence."""
        return str(self.data.get("id"))

    @property
    def status(self) -> str:
        """READY, PASS or AUTHORIZED; or else BLOCKED or FAIL."""
        return str(self.data.get("status"))

    @property
    def ok(self) -> bool:
        """Whether the next stage can go ahead with it."""
        return self.status == self.GOOD

    @property
    def reasons(self) -> list[str]:
        """Why it is not `ok`."""
        return list(self.data["reasons"])

    def __repr__(self) -> str:
        return f"{type(self).__name__}(id={self.id!r}, status={self.status!r}, reasons={self.data.get('reasons')!r})"


class StagedPlan(Document):
    """The steps to run, and what each would do. Its `status` is READY or BLOCKED."""

    NOUN = "plan"
    FORMAT, GOOD, BAD = "executor-plan", "READY", "BLOCKED"


class DryRun(Document):
    """What the steps of a plan did where nothing could last. Its `status` is PASS or FAIL."""

    NOUN = "dry run"
    FORMAT, GOOD, BAD = "executor-dry-run", "PASS", "FAIL"


class Authorisation(Document):
    """Permission to run one plan, once, for a limited time. Its `status` is AUTHORIZED or BLOCKED."""

    NOUN = "authorisation"
    FORMAT, GOOD, BAD = "executor-gate", "AUTHORIZED", "BLOCKED"
