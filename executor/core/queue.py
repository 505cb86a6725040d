"""Held actions that wait for a person, and the authorisations that have been used.

Both lie in the state folder, which no sandbox can reach. Whatever is used once is spent in one transaction.
A wrong date can end an approval early, but deletes nothing: a row goes only once its time has surely passed.
"""

import json
import os
import re
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from executor.evidence.writer import EvidenceWriter
from executor.model.errors import EvidenceError, InputError
from executor.model.governance import Answer, current_user, timestamp
from executor.util.clock import DAY, Ages, Moment, moment
from executor.util.forks import no_fork
from executor.util.paths import state_home

if TYPE_CHECKING:
    from sqlite3 import Connection, Row

FORMAT_VERSION = 1
_WAITS_SECONDS = 7 * DAY
_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS tickets (id TEXT PRIMARY KEY, binding TEXT, questions TEXT, shown TEXT,
       permits TEXT, state TEXT, created REAL, expires REAL, lifetime REAL, answer TEXT)""",
    "CREATE INDEX IF NOT EXISTS by_binding ON tickets (binding)",
    "CREATE TABLE IF NOT EXISTS spent (id TEXT PRIMARY KEY)",
)
# A stored queue may lack these. `boot` and `uptime` are the moment of the question, and then of its answer.
# An answer that has `lapsed` counts no more, whatever the date does afterwards.
_CLOCK_COLUMNS = ("boot TEXT", "uptime REAL", "lapsed INTEGER NOT NULL DEFAULT 0")


class ApprovalState(StrEnum):
    HELD = "held"
    APPROVED = "approved"
    REJECTED = "rejected"
    USED = "used"


@dataclass(frozen=True, slots=True)
class HeldAction:
    """A question in the queue. All its text is redacted."""

    id: str
    state: ApprovalState
    created: str
    expires: str
    provider: str
    target: str
    folder: str | None
    task_id: str | None
    text: str
    # The start of its parameters or its standard input. It stays in the queue, and out of the evidence.
    given: str
    reason: str
    answer: Answer | None
    questions: frozenset[str]
    # Writes that the proxy refused, in the form in which it takes them back.
    permits: tuple[dict[str, Any], ...]

    def to_dict(self) -> dict[str, object]:
        """As JSON values."""
        return {key: value for key, value in asdict(self).items() if key not in ("questions", "permits")}


def _held_action(row: "Row") -> HeldAction:
    return HeldAction(
        row["id"],
        ApprovalState(row["state"]),
        timestamp(row["created"]),
        timestamp(row["expires"]),
        **json.loads(row["shown"]),
        answer=Answer(**json.loads(row["answer"])) if row["answer"] else None,
        questions=frozenset(json.loads(row["questions"])),
        permits=tuple(json.loads(row["permits"])),
    )


def _prepare(database: "Connection") -> None:
    for statement in _SCHEMA:
        database.execute(statement)
    if not any(
        column["name"] == "boot" for column in database.execute("PRAGMA table_info(tickets)").fetchall()
    ):
        for column in _CLOCK_COLUMNS:
            database.execute(f"ALTER TABLE tickets ADD COLUMN {column}")
    # A row with only a date is aged from now on.
    database.execute(
        "UPDATE tickets SET boot = ?, uptime = ?, lapsed = (state != ? AND expires < ?) WHERE boot IS NULL",
        [*moment(), ApprovalState.HELD, time.time()],
    )


def _expire(database: "Connection") -> None:
    ages = Ages()
    rows = database.execute("SELECT id, state, expires, lifetime, boot, uptime, lapsed FROM tickets")
    for id, state, expires, lifetime, boot, uptime, lapsed in rows.fetchall():
        lasts = _WAITS_SECONDS if state == ApprovalState.HELD else lifetime
        made, date = Moment(boot, uptime), expires - lasts
        if ages.at_least(made, date) > lasts:
            database.execute("DELETE FROM tickets WHERE id = ?", [id])
        elif state != ApprovalState.HELD and not lapsed:
            # An approval grants access, so either clock is enough to end it.
            is_past_date = state == ApprovalState.APPROVED and expires < time.time()
            if is_past_date or ages.best_guess(made, date) > lasts:
                database.execute("UPDATE tickets SET lapsed = 1 WHERE id = ?", [id])


class ApprovalQueue:
    """The store, and what a session does with it."""

    def __init__(self) -> None:
        self._home = state_home()
        self._path = os.path.join(self._home, f"approvals-v{FORMAT_VERSION}.db")

    @contextmanager
    def transaction(self) -> Iterator["Connection"]:
        # Most sandboxes never hold anything.
        import sqlite3

        try:
            os.makedirs(self._home, 0o700, exist_ok=True)
            if not os.path.exists(self._path):
                os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600))
            with no_fork, closing(sqlite3.connect(self._path, timeout=30, isolation_level=None)) as database:
                database.row_factory = sqlite3.Row
                database.execute("PRAGMA secure_delete = ON")
                database.execute("BEGIN IMMEDIATE")
                _prepare(database)
                _expire(database)
                yield database
                database.execute("COMMIT")
        except (sqlite3.Error, OSError) as error:
            raise EvidenceError(
                f"the approval queue {self._path} cannot be used: {error}. Free some space if the disk is full. "
                "Otherwise restore its permissions, or delete it: held actions then ask again, and it no longer "
                "knows which authorisations have been used."
            ) from error

    def select(self, condition: str, *values: object) -> list[HeldAction]:
        if not os.access(self._path, os.F_OK):
            return []
        with self.transaction() as database:
            rows = database.execute(
                f"SELECT * FROM tickets WHERE NOT lapsed AND ({condition}) ORDER BY created", values
            )
            return [_held_action(row) for row in rows]

    def any_with_permits(self) -> bool:
        return bool(self.select("state = ? AND permits != '[]'", ApprovalState.APPROVED))

    def answered(self, binding: str) -> list[HeldAction]:
        return self.select(
            "binding = ? AND state IN (?, ?)", binding, ApprovalState.APPROVED, ApprovalState.REJECTED
        )

    def hold(
        self,
        id: str,
        binding: str,
        questions: Collection[str],
        permits: Sequence[object],
        shown: dict[str, str | None],
        lifetime: float,
    ) -> str:
        """The id under which it waits: that of an earlier try, if the question is the same."""
        question = (binding, json.dumps(sorted(questions)), json.dumps(permits))
        with self.transaction() as database:
            same = "SELECT id FROM tickets WHERE binding = ? AND questions = ? AND permits = ? AND state = ?"
            if row := database.execute(same, [*question, ApprovalState.HELD]).fetchone():
                return str(row["id"])
            now = time.time()
            times = (now, now + _WAITS_SECONDS, lifetime, *moment())
            database.execute(
                "INSERT INTO tickets (binding, questions, permits, id, shown, state, "
                "created, expires, lifetime, boot, uptime) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                [*question, id, json.dumps(shown), ApprovalState.HELD, *times],
            )
        return id

    def spend(self, ids: Collection[str]) -> bool:
        """All of them, or none if one was used, withdrawn or has expired."""
        with self.transaction() as database:
            state = "SELECT 1 FROM tickets WHERE id = ? AND state = ? AND NOT lapsed"
            if not all(database.execute(state, [id, ApprovalState.APPROVED]).fetchone() for id in ids):
                return False
            database.executemany(
                "UPDATE tickets SET state = ? WHERE id = ?", [(ApprovalState.USED, id) for id in ids]
            )
        return True

    def is_spent(self, id: str) -> bool:
        with self.transaction() as database:
            return bool(database.execute("SELECT 1 FROM spent WHERE id = ?", [id]).fetchone())

    def spend_authorisation(self, id: str) -> bool:
        """True for exactly one caller. An id is never forgotten, so setting the clock back revives none."""
        with self.transaction() as database:
            return bool(database.execute("INSERT OR IGNORE INTO spent VALUES (?)", [id]).rowcount)


class Approvals:
    """The queue of held actions, for whoever decides on them. An id may be cut short, to four characters or more."""

    def __init__(self) -> None:
        self._queue = ApprovalQueue()

    def pending(self) -> list[HeldAction]:
        """What waits for a decision, oldest first."""
        return self._queue.select("state = ?", ApprovalState.HELD)

    def get(self, id: str) -> HeldAction:
        """One question, in whatever state. Raises InputError if there is none with this id."""
        start = id.strip().lower()
        found = self._queue.select("id GLOB ?", f"{start}*") if re.fullmatch("[0-9a-f]{4,}", start) else []
        if len(found) > 1:
            raise InputError(f"{id} is the start of {len(found)} ids in the queue. Give more of it.")
        if not found:
            raise InputError(
                f"nothing in the queue has the id {id}, or it has expired. `executor approve` lists all."
            )
        return found[0]

    def approve(self, id: str, *, by: str | None = None, note: str = "") -> HeldAction:
        """The same action, tried again before the approval expires, then runs once."""
        return self._decide(id, Answer(True, by or current_user(), "queue", note))

    def reject(self, id: str, *, by: str | None = None, note: str = "") -> HeldAction:
        """The same action, tried again, is then denied with `note`. It also withdraws an unused approval."""
        return self._decide(id, Answer(False, by or current_user(), "queue", note))

    def _decide(self, id: str, answer: Answer) -> HeldAction:
        held = self.get(id)
        with closing(EvidenceWriter()) as writer, self._queue.transaction() as database:
            decision = writer.redactor.value(asdict(answer))
            update = database.execute(
                "UPDATE tickets SET state = ?, answer = ?, expires = ? + lifetime, boot = ?, uptime = ?, lapsed = 0 "
                "WHERE id = ? AND state != ?",
                [
                    ApprovalState.APPROVED if answer.approved else ApprovalState.REJECTED,
                    json.dumps(decision),
                    time.time(),
                    *moment(),
                    held.id,
                    ApprovalState.USED,
                ],
            )
            if not update.rowcount:
                raise InputError(
                    f"the approval of {held.id} has been used. Try the action again to ask anew."
                )
            about = {name: getattr(held, name) for name in ("task_id", "target", "text", "reason")}
            status = "APPROVED" if answer.approved else "REJECTED"
            writer.note(
                "approval", {**about, "status": status, "approval_id": held.id, "approvals": [decision]}
            )
            return _held_action(database.execute("SELECT * FROM tickets WHERE id = ?", [held.id]).fetchone())
