"""Running definitions, and keeping what their undo needs.

The objects that a statement names are described before and after it, and the difference is what the undo reverses.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from executor.model.rows import TableCount
from executor.sql.engine import Contended, NotCaptured, Query, StatementFailed
from executor.sql.ledger import EntryWriter, OverQuota, Section
from executor.sql.postgres.capture import copy_rows
from executor.sql.postgres.lookups import ONLY_THE_CATALOGUE
from executor.sql.postgres.migration.accounting import catalogue_writes, check_counts, check_writers
from executor.sql.postgres.migration.additions import note_additions
from executor.sql.postgres.migration.catalogue import addresses_of, describe
from executor.sql.postgres.migration.change import Change, Entry, between
from executor.sql.postgres.migration.concurrently import foresee_change, run_concurrently
from executor.sql.postgres.migration.definition import Definition, Definitions, Kind
from executor.sql.postgres.migration.losses import Losses
from executor.sql.postgres.migration.scope import Scope, lock_and_describe
from executor.sql.postgres.migration.sequences import note_positions, positions_of
from executor.sql.postgres.migration.settings import SET_PATH, Author
from executor.sql.postgres.migration.statements import Intent, intent_of
from executor.sql.postgres.migration.trial import check_views, prove, prove_for_heirs
from executor.sql.postgres.relations import FIRST_USER_OID, Written, written
from executor.sql.postgres.session import Command, PostgresSession, Prepared, array
from executor.sql.rows import Rows

_PATH = Prepared("SELECT pg_catalog.current_setting('search_path'), pg_catalog.current_schemas(true)")
# A scan that starts in a table's middle would change the order of the rows that it rewrites.
_CONTEXT = Prepared("""
SELECT current_setting('TimeZone'), current_setting('track_counts')::bool,
  EXISTS (SELECT FROM pg_event_trigger WHERE evtenabled <> 'D'), set_config('synchronize_seqscans', 'off', true)
""")
_LABEL = """
SELECT concat(CASE WHEN nspname <> ALL($2::name[]) THEN quote_ident(nspname) || '.' END, quote_ident(relname))
FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace WHERE pg_class.oid = $1::oid
"""
_WITH_ROWS = (Kind.TABLE, Kind.MATERIALIZED_VIEW)
# The statement itself would be stopped by these: a lock, a time limit, a full disk.
_STOPS = ("55P03", "57", "53")


class SchemaStep(NamedTuple):
    manifest: dict[str, Any]
    counts: tuple[TableCount, ...]
    gap: str


class _Context(NamedTuple):
    author: Author
    schemas: list[str]
    # Rows may be written that the statement does not show.
    runs_code: bool


class MigrationCapture:
    """Once there is a gap nothing more is recorded, but rows are counted all the same."""

    def __init__(self, session: PostgresSession, recorder: EntryWriter | None) -> None:
        self._session, self._recorder = session, recorder
        self._changes: list[Entry] = []
        self._counts: dict[str, tuple[int, ...]] = {}
        self._gap = ""
        self._put_off: tuple[Query, Rows, Change] | None = None

    def _give_up(self, gap: str) -> None:
        if gap:
            self._gap, self._recorder = self._gap or gap, None

    @contextmanager
    def _or_give_up(self) -> Iterator[None]:
        """A failure of ours, as on a type that has no text form, must leave the statement standing."""
        self._session.send("SAVEPOINT executor_migration")
        try:
            yield
        except (NotCaptured, StatementFailed) as reason:
            gap = str(reason)
            if isinstance(reason, StatementFailed):
                if isinstance(reason, Contended) or reason.code.startswith(_STOPS):
                    raise
                # The message about a bad value would quote it.
                said = f"error {reason.code}" if reason.code.startswith("22") else gap.splitlines()[0]
                gap = f"what its undo needs could not be kept: {said}"
            self._session.send("ROLLBACK TO executor_migration")
            self._give_up(gap)
        self._session.send("RELEASE executor_migration")

    def _record(self, table: str) -> tuple[Section, int]:
        if self._recorder:
            try:
                return copy_rows(self._session, self._recorder, table)
            except OverQuota as reason:
                self._give_up(str(reason))
        return (0, 0), self._session.value(f"SELECT count(*) FROM ONLY {table}")

    def _count(self, label: str, inserted: int = 0, updated: int = 0, deleted: int = 0) -> None:
        earlier = self._counts.get(label, (0, 0, 0))
        self._counts[label] = (earlier[0] + inserted, earlier[1] + updated, earlier[2] + deleted)

    def run(self, query: Query, rows: Rows) -> None:
        session, intent = self._session, intent_of(query.statement)
        first, _, second = session.send(_PATH, ONLY_THE_CATALOGUE, _CONTEXT)
        ((path, schemas),) = session.load(first)
        ((time_zone, is_counting, has_event_triggers, _),) = session.load(second)
        context = _Context(Author(path, time_zone), schemas, intent.runs_code or has_event_triggers)
        self._give_up(intent.gap)
        if not is_counting:
            self._give_up("the server keeps no counts of rows (track_counts is off)")
        if intent.concurrently:
            change = Change()
            with self._or_give_up():
                change = foresee_change(session, query, intent, context.author, schemas)
            self._put_off = query, rows, change
        else:
            change = self._run(query, rows, intent, context)
        for each in (*change.after.values(), *change.before.values()):
            self._count(each.label(schemas))
        if change:
            self._changes.append(change.to_json())
        session.send((SET_PATH, path))

    def _send(self, query: Query, rows: Rows, context: _Context) -> tuple[list[str], Written]:
        """Run the statement. Returns the schemas on the path afterwards, and the rows that its code wrote."""
        session = self._session
        earlier = written(session) if context.runs_code else {}
        statement: list[Command] = [session.streamed(query, rows, to_the_end=True)]
        if query.statement.command == "ALTER DOMAIN":
            # Dropping a domain's constraint outside a savepoint makes the server fail the next one that writes.
            statement = ["SAVEPOINT executor_domain", *statement, "RELEASE executor_domain"]
        results = session.send((SET_PATH, context.author.search_path), *statement, _PATH, ONLY_THE_CATALOGUE)
        return session.load(results[-2])[0][1], written(session, since=earlier) if context.runs_code else {}

    def _count_written(self, found: Written, own: list[Definition], schemas: list[str]) -> None:
        """A new table's rows are counted with it, and emptying a table resets its counts."""
        for oid in found.keys() - {each.address.oid for each in own if each.kind in _WITH_ROWS}:
            if oid >= FIRST_USER_OID:
                label = self._session.value(_LABEL, str(oid), array(schemas))
                self._count(label, *found[oid])
                self._give_up(f"a function or a trigger that it ran wrote rows of {label}")

    def _prepare(self, scope: Scope, intent: Intent, author: Author) -> Losses:
        session = self._session
        losses = Losses(session, scope, author, self._record)
        if scope.losing:
            with self._or_give_up(), author.exact_text(session):
                losses.copy()
            self._give_up(losses.obstacle)
        if self._recorder and (intent.deep or intent.dropped):
            with self._or_give_up():
                check_views(session, scope.before.lasting.values(), scope.materialized)
        return losses

    def _run(self, query: Query, rows: Rows, intent: Intent, context: _Context) -> Change:
        session, author = self._session, context.author
        scope = lock_and_describe(session, intent, context.schemas)
        losses = self._prepare(scope, intent, author)
        positions = positions_of(session, scope.before.lasting.values() if intent.alters else ())

        earlier = catalogue_writes(session)
        schemas, rows_written = self._send(query, rows, context)
        later = catalogue_writes(session)
        created = addresses_of(session, intent.targets, schemas) if intent.creates else set()
        described = describe(session, scope.before.roots | created, intent.deep)
        before, after = scope.before.lasting, described.lasting
        change, changed = between(before, after, intent.renames)
        change.deep, change.author = intent.deep, author

        self._count_written(rows_written, [*scope.emptied, *change.new()], schemas)
        inserted: dict[str, int] = {}
        if not change.renames:
            with self._or_give_up(), author.exact_text(session):
                losses.record(change, after)
                inserted = note_additions(session, change, before, after)
                note_positions(session, change, positions, after if intent.restarts else {})
        losses.discard()
        self._count_tables(before | after, schemas, inserted, losses)
        for each in changed:
            self._count(each.label(schemas))
        try:
            check_counts(earlier, later, scope.before, described)
            check_writers(session, scope.before, changed)
            if self._recorder and change and not change.renames:
                prove(session, change, before, after, self._recorder.chunks)
            if self._recorder and change:
                prove_for_heirs(session, change, changed, after, self._recorder.chunks)
        except NotCaptured as reason:
            self._give_up(str(reason))
        return change

    def _count_tables(
        self, definitions: Definitions, schemas: list[str], inserted: dict[str, int], losses: Losses
    ) -> None:
        for table in {*inserted, *losses.updated, *losses.deleted}:
            if found := definitions.get(f"TABLE {table}"):
                numbers = (each.get(table, 0) for each in (inserted, losses.updated, losses.deleted))
                self._count(found.label(schemas), *numbers)

    def close(self) -> SchemaStep:
        counts = tuple(TableCount(label, *numbers) for label, numbers in sorted(self._counts.items()))
        return SchemaStep({"changes": self._changes}, counts, self._gap)

    def commit_alone(self) -> None:
        """Run what was put off, once no transaction is open."""
        assert self._put_off
        run_concurrently(self._session, *self._put_off)
