def yes(request):
    return True


def done(result):
    assert (result.outcome, result.exit_code) == ("completed", 0), result
    return result


def counts(result):
    return {count.table: (count.inserted, count.updated, count.deleted) for count in result.counts}


def round_trip(store, db, sql, parameters=()):
    """The write runs with no question, changes something, and is undone exactly."""
    before = store.dump()
    result = done(db.run(sql, parameters))
    assert result.undoable and store.dump() != before, sql
    db.undo(result.id)
    assert store.dump() == before, sql
    return result


def held(db, sql, saying=""):
    result = db.run(sql)
    assert result.outcome == "held" and saying in result.reason, (sql, result)
    return result
