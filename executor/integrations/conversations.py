"""One `Database` for the conversations of a framework that pauses them and resumes them, perhaps in another process.

Each has its own settings, which are stored, and its own transaction, which cannot be. So that a transaction was begun
is stored instead: a statement that was meant for it must never commit by itself.
"""

import os
import threading
from weakref import WeakKeyDictionary

from executor import Database, InputError, Outcome, SqlResult
from executor.integrations.call_store import CallStore
from executor.sql.script import COMMIT, ROLLBACK, RunnableScript, read_script
from executor.sql.settings import Settings
from executor.util.forks import no_fork

_LOST = (
    "this conversation's transaction ended with the process that began it. Unless its COMMIT had been sent, "
    "nothing of it was kept. Nothing ran now. Send ROLLBACK, and begin again."
)


class _Shared:
    """What all the tools of one database have in common."""

    def __init__(self) -> None:
        # An approver may call the tool.
        self.turn = threading.RLock()
        # The id of each conversation's transaction.
        self.transactions: dict[str, str | None] = {}


_shared: WeakKeyDictionary[Database, _Shared] = WeakKeyDictionary()
_shared_lock = threading.Lock()
os.register_at_fork(after_in_child=_shared.clear)


def _has_ended(script: RunnableScript, result: SqlResult) -> bool:
    if script.has_begin:
        # It may have been refused for beginning one transaction inside another.
        return result.status == 0 and bool(script.ends_with or not script.opens)
    return bool(script.ends_with) and not script.forbidden and result.outcome is not Outcome.HELD


class Conversations:
    def __init__(self, db: Database) -> None:
        self._db, self._store = db, CallStore()
        with no_fork, _shared_lock:
            self._shared = _shared.setdefault(db, _Shared())

    def was_rolled_back(self, transaction_id: str) -> bool:
        is_open = transaction_id in (
            *self._shared.transactions.values(),
            self._db.transaction_id,
        )
        return not (
            is_open or self._store.has(["committed", transaction_id]) or Database.url_of(transaction_id)
        )

    def run(self, conversation: object, sql: str, timeout: float | None) -> SqlResult:
        """Calls that belong to no conversation cannot be told apart or resumed, and act as the database's owner."""
        if conversation is None:
            with self._shared.turn:
                return self._db.run(sql, timeout=timeout)
        with self._shared.turn:
            key, owners = ["settings", self._db.url, str(conversation)], self._db.settings
            stored = self._store.get(key)
            before = self._db.settings = owners if stored is None else Settings(stored, stored)
            try:
                return self._run(str(conversation), sql, timeout)
            finally:
                after, self._db.settings = self._db.settings, owners
                if after != before:
                    self._store.put(key, dict(after))

    def _run(self, name: str, sql: str, timeout: float | None) -> SqlResult:
        db, transactions, begun = self._db, self._shared.transactions, ["transaction", self._db.url, name]
        script = read_script(sql.removeprefix("\ufeff"), db.dialect)
        if name not in transactions and self._store.has(begun):
            if not (script.has_begin or script.ends_with == ROLLBACK):
                raise InputError(_LOST)
            self._store.release(begun)
        if not (script.opens or name in transactions):
            return db.run(sql, timeout=timeout)
        # A transaction belongs to the task that began it.
        task_id = f"{db.task_id or 'thread'}/{name}"
        self._store.claim(begun)
        # Where it is in doubt it counts as open, which at worst asks for a needless ROLLBACK.
        transactions.setdefault(name, None)
        result = db.run(sql, timeout=timeout, task_id=task_id)
        transactions[name] = result.transaction_id or transactions[name]
        if _has_ended(script, result):
            if script.ends_with == COMMIT and result.status == 0:
                self._store.claim(["committed", result.transaction_id])
            del transactions[name]
            self._store.release(begun)
        return result
