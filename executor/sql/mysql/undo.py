"""The undo of row changes, as one transaction that gives way to every other."""

import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import count

from executor.model.errors import UndoConflict
from executor.sql.engine import Contended, NotCaptured, StatementFailed
from executor.sql.ledger import DONE, LedgerEntry
from executor.sql.mysql.capture import Capture
from executor.sql.mysql.catalogue import Catalogue
from executor.sql.mysql.observer import Observer
from executor.sql.mysql.reach import TableName
from executor.sql.mysql.record import parts_of
from executor.sql.mysql.restore import LOCK_TIMEOUT, SETTINGS, Restorer, conflict, require_harmless_triggers
from executor.sql.mysql.session import MysqlSession
from executor.sql.mysql.spool import Spool
from executor.sql.mysql.tables import Table

_NOWAIT_REFUSED = "3572"
_NO_SUCH_TABLE = "1146"
_LONGEST_PAUSE = 0.1


def is_locked_out(failure: StatementFailed) -> bool:
    return isinstance(failure, Contended) or failure.code in (LOCK_TIMEOUT, _NOWAIT_REFUSED)


def giving_way(session: MysqlSession, attempt: Callable[[], object]) -> None:
    """Try something that gives up at another's lock, again and again for as long as one may wait for a lock."""
    until = time.monotonic() + session.lock_seconds
    for number in count():
        try:
            attempt()
            return
        except StatementFailed as failure:
            if not is_locked_out(failure):
                raise
            if time.monotonic() >= until:
                raise StatementFailed(
                    "another transaction holds a lock that it needs", failure.code
                ) from None
        time.sleep(random.uniform(0, min(0.002 * 2**number, _LONGEST_PAUSE)))
        session.deadline.check()


class RowUndo:
    def __init__(
        self, session: MysqlSession, connect: Callable[[], MysqlSession], database: str, record: LedgerEntry
    ) -> None:
        self.session, self.connect, self.database, self.record = session, connect, database, record
        self.in_doubt = record.state != DONE
        # READ COMMITTED locks no gaps, but a binary log of statements does not allow it.
        self._locks_gaps = bool(session.rows("SELECT @@log_bin AND @@binlog_format = 'STATEMENT'")[0][0])

    @contextmanager
    def transaction(self) -> Iterator[Capture]:
        session = self.session
        # MySQL waits for a second at least, but for NOWAIT.
        settings = {**SETTINGS, "innodb_lock_wait_timeout": "0" if session.is_mariadb else "1"}
        with (
            session.using(settings),
            session.transaction("READ WRITE", "REPEATABLE READ" if self._locks_gaps else "READ COMMITTED"),
            closing(Spool()) as spool,
        ):
            yield Capture(session, Observer(session, self.connect), Catalogue(session, self.database), spool)

    def run(self) -> None:
        with self.session.within_deadline():
            giving_way(self.session, self._attempt)

    def _attempt(self) -> None:
        with self.transaction() as capture:
            tables = [self._table(capture.catalogue, *known) for known in self.record.manifest["shapes"]]
            restorer = Restorer(capture, tables, in_doubt=self.in_doubt)
            restorer.undo(self.record, parts_of(self.record.manifest))
            self.check_references(restorer, capture.catalogue, {})
            self.record.begin_undo("")
            self.session.commit()

    def _table(self, catalogue: Catalogue, schema: str, name: str, shape: Sequence[object]) -> Table:
        table, label = catalogue.table((schema, name)), catalogue.label((schema, name))
        if table is None:
            raise UndoConflict(f"the table {label} is gone", (label,))
        if table.shape != shape:
            raise conflict(table, "the table {} has been altered since")
        try:
            require_harmless_triggers(self.session, table)
        except NotCaptured as reason:
            raise UndoConflict(str(reason), (label,)) from None
        return table

    def check_references(
        self, restorer: Restorer, catalogue: Catalogue, real_names: Mapping[TableName, TableName]
    ) -> None:
        known, shared = set(self.record.manifest["orphans"]), "LOCK IN SHARE MODE NOWAIT"
        if not self.session.is_mariadb:
            shared = "FOR SHARE NOWAIT"
        try:
            found = list(
                restorer.references.orphans(self.session, shared, shared if self._locks_gaps else "")
            )
        except StatementFailed as failure:
            if failure.code != _NO_SUCH_TABLE:
                raise
            raise UndoConflict(
                "a table that its rows refer to is gone", tuple(c.table for c in self.record.counts)
            ) from None
        for reference, digest in found:
            if digest not in known:
                child = catalogue.label(real_names.get(reference.child, reference.child))
                parent = catalogue.label(reference.parent)
                raise UndoConflict(
                    f"a row of {child} would be left without its row in {parent}", (child, parent)
                )
