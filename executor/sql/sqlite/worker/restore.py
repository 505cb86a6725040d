"""Taking back an action, inside a transaction that the caller ends.

What cascades and triggers did is among the captured rows, so neither runs again: foreign keys are off and are
checked at the end, and the triggers are dropped and made anew. A table whose columns or constraints differ from the
old ones is made anew from its old text.
"""

from __future__ import annotations

import sqlite3
from typing import Any

from executor.sql.sqlite.worker import internals, virtual
from executor.sql.sqlite.worker.codec import unpack
from executor.sql.sqlite.worker.connection import Connection
from executor.sql.sqlite.worker.foreign_keys import ForeignKeys, Written
from executor.sql.sqlite.worker.log import Log
from executor.sql.sqlite.worker.manifest import KEEP, REMAKE, RENAME, TableChange, fingerprint, from_version_1
from executor.sql.sqlite.worker.rows import Spool, TableRows
from executor.sql.sqlite.worker.tables import (
    Obstacle,
    SchemaObject,
    column_names,
    in_main,
    layout,
    objects,
    own_name,
    table_texts,
)
from executor.sql.sqlite.worker.tokens import fold, names_in, quote

_ALTERED = "was altered or dropped later"
_KINDS = ("index", "view", "trigger")


class Undo:
    """Add each table's chunks to `pairs`, which takes no lock, and then `run`."""

    def __init__(self, connection: Connection, manifest: dict[str, Any], version: int) -> None:
        # No reference in another object follows a table that is renamed under these.
        connection.apply({"foreign_keys": "OFF", "legacy_alter_table": "ON"})
        self._connection = connection
        self._manifest = from_version_1(manifest) if version == 1 else manifest
        self.pairs = [Spool(connection) for _ in self._manifest["tables"]]

    def run(self, strict: bool) -> None:
        """Raises Obstacle."""
        connection = self._connection
        connection.execute("BEGIN IMMEDIATE")
        connection.execute("SAVEPOINT undoing")
        attempt = _Restore(connection, self._manifest, self.pairs, strict)
        attempt.run()
        allowed = dict(self._manifest["orphans"])
        excess = {name: count - allowed.get(name, 0) for name, count in attempt.orphans().items()}
        if max(excess.values(), default=0) <= 0:
            return
        # The orphans that are there anyway are counted only now, since most files have none.
        connection.execute("ROLLBACK TO undoing")
        keys = ForeignKeys(connection, table_texts(objects(connection)))
        names = {change.before: change.after for change in attempt.changes}
        for name in (name for name, count in excess.items() if count > 0):
            after = names.get(name, name)
            before = 0 if after is None else keys.orphans(after)
            if before is not None and excess[name] > before:
                raise Obstacle(name, "would be left with rows that refer to nothing")
        _Restore(connection, self._manifest, self.pairs, strict).run()


class _Restore:
    def __init__(
        self, connection: sqlite3.Connection, manifest: dict[str, Any], pairs: list[Spool], strict: bool
    ) -> None:
        self._connection, self._manifest, self._strict = connection, manifest, strict
        self.changes = [TableChange.read(fields) for fields in manifest["tables"]]
        self._added = [SchemaObject(*entry) for entry in manifest.get("added", ())]
        self._removed = [SchemaObject(*entry) for entry in manifest.get("removed", ())]
        self._virtual = manifest.get("virtual") or {"written": [], "made": [], "dropped": []}
        self._found = objects(connection)
        self._texts = table_texts(self._found)
        self._check_definitions()
        self._stale = self._stale_indexes()
        version = connection.execute("PRAGMA main.schema_version").fetchone()[0]
        vacuumed = version != manifest.get("schema_version")
        self._tables = [
            TableRows(connection, change, spool, strict, vacuumed)
            for change, spool in zip(self.changes, pairs)
            if self._has_rows_to_restore(change)
        ]
        self._logs: dict[str, Written] = {}

    def _check_definitions(self) -> None:
        found = set(self._found)
        for entry in self._added:
            if entry not in found:
                raise Obstacle(entry.name, _ALTERED)
        expected = [(change.after, change.new_sql) for change in self.changes if change.after is not None]
        for name, sql, *_ in expected + self._virtual["written"]:
            if name not in self._texts or (sql and self._texts[name] != sql):
                raise Obstacle(name, _ALTERED)

    def _stale_indexes(self) -> set[str]:
        """The virtual tables that were written since. Their parts cannot go back, but can be indexed anew."""
        stale = set()
        for name, sql, digest in self._virtual["written"]:
            if digest != virtual.digest(self._connection, virtual.parts(name, self._texts)):
                if self._strict or not (
                    virtual.can_reindex(sql) and virtual.is_sound(self._connection, name, sql)
                ):
                    raise Obstacle(name, "is a virtual table that was written later")
                stale.add(name)
        return stale

    def _has_rows_to_restore(self, change: TableChange) -> bool:
        if change.part_of is None or change.after is None:
            return True
        if change.part_of in self._virtual["made"]:
            return change.after.endswith("_content")
        return not (change.part_of in self._stale and virtual.is_index(change.after))

    def run(self) -> None:
        connection, manifest = self._connection, self._manifest
        counters = internals.rows_of(connection, internals.COUNTERS)
        statistics, order = internals.read_statistics(connection), internals.read_order(connection)
        known = set(manifest.get("known", ()))
        later = [entry for entry in self._found if fingerprint(entry) not in known] if known else []
        names = self._names() if later else {}
        carried = self._drop_dependants()
        self._watch_keys()
        for table in self._tables:
            table.take_out()
        asides = self._restore_tables()
        for table in self._tables:
            if table.change.before is not None:
                table.put_back(asides.get(table.change.before))
        for aside in asides.values():
            connection.execute(f"DROP TABLE main.{aside}")
        self._check_later(later, names)
        self._restore_dependants(carried)
        self._restore_indexes()
        internals.restore_counters(connection, counters, manifest["counters"])
        internals.restore_header(connection, manifest.get("header", []))
        if "statistics" in manifest:
            statistics += sorted(unpack(bytes.fromhex(manifest["statistics"])))
        internals.restore_statistics(connection, statistics)
        if (carried or known or self._removed or "order" in manifest) and internals.can_edit_catalogue(
            connection
        ):
            internals.respell(connection, self._removed + carried)
            if not any(name == internals.COUNTERS for _, name, _ in manifest.get("order", order)):
                internals.drop_unused_counters(connection)
            internals.restore_order(connection, [manifest.get("order", []), order])

    def _drop_dependants(self) -> list[SchemaObject]:
        """Drops what the action added. Returns the indexes and triggers that had to go too, and are to come back."""
        going = {
            fold(c.after) for c in self.changes if c.after and (c.way in (RENAME, REMAKE) or c.before is None)
        }
        going.update(fold(entry.name) for entry in self._added if entry.kind == "view")
        written = going | {fold(change.after) for change in self.changes if change.after}
        added, carried = set(self._added), []
        for entry in self._found:
            owners = {"index": going, "trigger": written}.get(entry.kind, ())
            if entry not in added and fold(entry.table) in owners:
                carried.append(entry)
        for entry in (*carried, *self._added):
            self._connection.execute(f"DROP {entry.kind} IF EXISTS {in_main(entry.name)}")
        return carried

    def _watch_keys(self) -> None:
        """Logs the undo's own writes to tables with foreign keys, so that only those rows need be checked."""
        keys = ForeignKeys(self._connection, self._texts)
        for change in self.changes:
            name = change.before
            if name and name == change.after and change.way == KEEP and keys.around(name):
                shape = layout(self._connection, name)
                log = Log.create(self._connection, shape)
                log.attach(self._connection, name, shape, range(len(shape.columns)))
                self._logs[name] = Written(log, 0, shape.columns[: shape.keys], shape.places())

    def _create(self, name: str, sql: str) -> None:
        try:
            self._connection.execute(sql)
        except (sqlite3.OperationalError, sqlite3.IntegrityError) as error:
            if not self._connection.in_transaction:
                raise
            raise Obstacle(name, f"cannot be made again: {error}") from error

    def _restore_tables(self) -> dict[str, str]:
        """Returns where the present rows are of each table that was made anew."""
        run, asides = self._connection.execute, {}
        for name in self._virtual["made"]:
            run(f"DROP TABLE {in_main(name)}")
        for change in self.changes:
            if change.after is None:
                continue
            if change.before is None:
                run(f"DROP TABLE IF EXISTS {in_main(change.after)}")
            elif change.way == REMAKE or change.before != change.after:
                asides[change.before] = own_name()
                run(f"ALTER TABLE {in_main(change.after)} RENAME TO {asides[change.before]}")
        for name, sql, _ in self._virtual["dropped"]:
            self._create(name, sql)
            virtual.flush(self._connection)
            for part in virtual.parts(name, table_texts(objects(self._connection))):
                run(f"DROP TABLE {in_main(part)}")
        texts = []
        for change in self.changes:
            if change.before is None or not change.old_sql:
                continue
            texts.append(SchemaObject("table", change.before, change.before, change.old_sql))
            if change.way == REMAKE or change.after is None:
                self._create(change.before, change.old_sql)
            elif change.before in asides:
                rename = f"ALTER TABLE main.{asides.pop(change.before)} RENAME TO {quote(change.before)}"
                self._create(change.before, rename)
        if texts and internals.can_edit_catalogue(self._connection):
            internals.respell(self._connection, texts)
        return asides

    def _names(self) -> dict[str, set[str]]:
        """Each table and view, with the columns of the tables whose text the undo changes."""
        changed = {name for change in self.changes if change.way != KEEP for name in change[:2]}
        return {
            fold(entry.name): set(column_names(self._connection, entry.name))
            if entry.name in changed
            else set()
            for entry in objects(self._connection)
            if entry.kind in ("table", "view")
        }

    def _check_later(self, later: list[SchemaObject], names: dict[str, set[str]]) -> None:
        """Nothing that was defined later may be left to use a table or a column that is gone."""
        if not later:
            return
        now = {
            **self._names(),
            **{fold(entry.name): set() for entry in self._removed if entry.kind == "view"},
        }
        keys = ForeignKeys(self._connection, table_texts(objects(self._connection)))
        for entry in later:
            if entry.kind == "table":
                uses = [(fold(key.parent), set(key.references)) for key in keys.declared_by(entry.name)]
            else:
                words = names_in(entry.sql)
                uses = [(table, words) for table in ([fold(entry.table)] if entry.kind == "index" else words)]
            for table, columns in uses:
                if table in names and (table not in now or (names[table] - now[table]) & columns):
                    raise Obstacle(
                        table, f"has since been given the {entry.kind} {entry.name}, which needs it"
                    )

    def _restore_dependants(self, carried: list[SchemaObject]) -> None:
        for entry in sorted(self._removed + carried, key=lambda entry: _KINDS.index(entry.kind)):
            self._create(entry.name, entry.sql)

    def _restore_indexes(self) -> None:
        stale = self._stale - set(self._virtual["made"])
        if self._virtual["dropped"]:
            internals.reread_catalogue(self._connection)
        for name, sql, was_sound in self._virtual["dropped"]:
            if was_sound and virtual.can_reindex(sql) and not virtual.is_sound(self._connection, name, sql):
                stale.add(name)
        for name in sorted(stale):
            virtual.reindex(self._connection, name)

    def orphans(self) -> dict[str, int]:
        """After `run`: how many there are in each table where it may have made some."""
        keys = ForeignKeys(self._connection, table_texts(objects(self._connection)))
        suspects: set[str] = set()
        for table in self._tables:
            name = table.change.before
            if name is None or not table.changes_rows:
                continue
            if name not in self._logs:
                suspects |= keys.with_children(name)
                continue
            for key in keys.around(name):
                child, parent = (
                    self._logs[name] if side == name else None for side in (key.child, key.parent)
                )
                if key.child not in suspects and keys.may_be_broken(key, child, parent):
                    suspects.add(key.child)
        # A foreign key that the action took away holds again, for later rows too.
        suspects.update(change.before for change in self.changes if change.before and change.way == REMAKE)
        return {name: keys.orphans(name, of_missing_tables=False) or 0 for name in sorted(suspects)}
