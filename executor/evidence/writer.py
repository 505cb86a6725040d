"""Writing evidence: a writer notes an intent before an action, and turns that into a record afterwards."""

import json
import os
from contextlib import suppress
from itertools import islice

from executor.evidence.chain import Attachment, Chain, as_evidence_error, default_folder, evidence_errors
from executor.evidence.intents import IntentFile, recover
from executor.evidence.lines import members
from executor.evidence.record import Fields
from executor.model.governance import current_user
from executor.secrets.redaction import Redactor, secrets_in_environment

_LOOK_BACK = 10_000


def new_id() -> str:
    return os.urandom(6).hex()


class EvidenceWriter:
    """For one thread at a time. Every method raises EvidenceError when the store cannot take more."""

    def __init__(self) -> None:
        self._folder = default_folder()
        self.redactor = Redactor(secrets_in_environment())
        self._intent: IntentFile | None = None
        # The id of the action whose intent is on disk.
        self._intended_id: str | None = None
        with evidence_errors(self._folder):
            self.chain = Chain(self._folder)

    def close(self) -> None:
        self._abandon()
        self.chain.close()

    def _abandon(self) -> None:
        if self._intent:
            self._intent.close()
        self._intent = self._intended_id = None

    def _intent_for(self, id: str) -> IntentFile:
        """What an earlier action failed to record is recovered first, like a dead writer's intent."""
        if self._intended_id not in (None, id):
            self._abandon()
        if self._intent is None:
            recover(self.chain)
            self._intent = IntentFile(self.chain)
        return self._intent

    def intend(self, id: str, body: str, attachment: Attachment | None, durable: bool) -> None:
        """From here on, the death of this process leaves `body` as a record with the outcome `lost`."""
        try:
            intent = self._intent_for(id)
            self.chain.catch_up()
            if attachment and not self.chain.has_attached(attachment[0]):
                body = f"{body},{attachment[1]}"
            intent.check_room(len(body))
            self._intended_id = id
            intent.write(body, durable)
        except OSError as error:
            raise as_evidence_error(self._folder, error) from error

    def withdraw(self, id: str) -> None:
        """What was intended has not happened."""
        with evidence_errors(self._folder):
            self._intent_for(id).clear()
            self._intended_id = None

    def write(self, id: str, body: str, attachment: Attachment | None = None, durable: bool = False) -> None:
        try:
            intent, after = self._intent_for(id), self.chain.head.seq
            try:
                self.chain.append(body, attachment)
                if durable:
                    self.chain.flush()
            except BaseException:
                with suppress(OSError):
                    intent.write(f"{body},{attachment[1]}" if attachment else body, durable, after)
                self._abandon()
                raise
            intent.clear()
            self._intended_id = None
        except OSError as error:
            raise as_evidence_error(self._folder, error) from error

    def note(self, kind: str, fields: Fields, id: str | None = None) -> None:
        """Record a decision. Its maker acts on it only if this returns, so a failure is not tried again."""
        body = members(
            {"id": id or new_id(), "kind": kind, "user": current_user(), **self.redactor.value(fields)}
        )
        with evidence_errors(self._folder):
            self.chain.append(body)
            self.chain.flush()

    def severities(self, key: str, value: str) -> list[str]:
        """Of the latest records whose `key` is `value`, as far as they can be read."""
        mark = members({key: value}).encode()
        levels = []
        with suppress(OSError):
            for line in islice(self.chain.newest_first(), _LOOK_BACK):
                if mark in line:
                    with suppress(ValueError, KeyError):
                        levels.append(json.loads(line)["severity"])
        return levels
