"""Where a sequence stands. No rollback sets that back, and dropping or restarting it forgets it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from executor.sql.engine import NotCaptured
from executor.sql.postgres.migration.change import Change, Entry
from executor.sql.postgres.migration.contents import scratch_name
from executor.sql.postgres.migration.definition import Definition, Definitions
from executor.sql.postgres.session import PostgresSession


def positions_of(session: PostgresSession, definitions: Iterable[Definition]) -> dict[str, Entry]:
    """Of those definitions that are sequences, and that may be read."""
    sequences = [each for each in definitions if each.facts.get("readable")]
    if not sequences:
        return {}
    results = session.send(
        *(f"SELECT last_value, is_called FROM {each.facts['sequence']}" for each in sequences)
    )
    positions = {}
    for each, result in zip(sequences, results, strict=True):
        ((value, is_called),) = session.load(result)
        direction = 1 if each.facts["ascending"] else -1
        positions[each.name] = {"value": value, "called": is_called, "direction": direction}
    return positions


def note_positions(
    session: PostgresSession, change: Change, earlier: dict[str, Entry], restartable: Definitions
) -> None:
    """Add to the change where the sequences stood that it dropped, or that it restarted among `restartable`."""
    for each in (*change.gone(), *restartable.values()):
        if "sequence" in each.facts and each.name not in earlier and each not in change.new():
            raise NotCaptured(f"the position of {each} would be lost, since the role may not read it")
    change.positions = {each.name: earlier[each.name] for each in change.gone() if each.name in earlier}
    for name, now in positions_of(session, restartable.values()).items():
        if name in earlier and now != earlier[name] and name not in change.positions:
            change.positions[name] = {**earlier[name], "restarted": [now["value"], now["called"]]}


def set_position(session: PostgresSession, name: str, position: Entry) -> None:
    # RESTART gives it a new file, so that a rollback takes `setval` back too.
    sequence, called = name.removeprefix("SEQUENCE "), str(position["called"])
    setval = ("SELECT setval($1::regclass, $2::bigint, $3::bool)", sequence, str(position["value"]), called)
    session.send(f"ALTER {name} RESTART", setval)


@contextmanager
def stand_in(session: PostgresSession, identity: Definition, positions: dict[str, Entry]) -> Iterator[str]:
    """A default that numbers later rows, since an identity can only be added once they have values."""
    name = f"pg_temp.{scratch_name()}"
    session.send(f"CREATE TEMPORARY SEQUENCE {name} {identity.facts['parameters']}")
    set_position(session, f"SEQUENCE {name}", positions[identity.name])
    yield f"pg_catalog.nextval('{name}')"
    ((value, is_called),) = session.rows(f"SELECT last_value, is_called FROM {name}")
    positions[identity.name] = {**positions[identity.name], "value": value, "called": is_called}
    session.send(f"DROP SEQUENCE {name}")


def undo_restart(session: PostgresSession, name: str, earlier: Entry) -> None:
    """If it was used since, it goes no further back than that."""
    ((value, is_called),) = session.rows(
        f"SELECT last_value, is_called FROM {name.removeprefix('SEQUENCE ')}"
    )
    was_used = [value, is_called] != earlier["restarted"]
    direction = earlier["direction"]
    if not was_used or (value * direction, is_called) < (earlier["value"] * direction, earlier["called"]):
        set_position(session, name, earlier)
