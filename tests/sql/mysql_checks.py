import re

import pytest

import executor
from tests.sql.checks import done

ANY_SIZE = "[gate]\nlarge_write = 'run'"


class Exactly:
    """A MySQL store whose dump has every definition, and every bit of every column, invisible ones too."""

    def __init__(self, store, with_counters=False):
        self._store, self._with_counters = store, with_counters
        self.is_mariadb = "MariaDB" in store.value("SELECT version()")

    def __getattr__(self, name):
        return getattr(self._store, name)

    def dump(self):
        return {name: self._table(name, kind) for name, kind in self.rows("SHOW FULL TABLES")}

    def _table(self, name, kind):
        table = _quoted(name)
        definition = self.rows(f"SHOW CREATE TABLE {table}")[0][1]
        if kind == "VIEW":
            return definition, []
        if not self._with_counters:
            definition = re.sub(r" AUTO_INCREMENT=\d+", "", definition)
        triggers = [
            (*row[:3], row[3].rstrip(";"), row[4], *row[6:])
            for row in self.rows("SHOW TRIGGERS")
            if row[2] == name
        ]
        values = [
            _value(_quoted(column), type) for column, type, *_ in self.rows(f"SHOW COLUMNS FROM {table}")
        ]
        return (definition, triggers), sorted(
            map(repr, self.rows(f"SELECT {', '.join(values)} FROM {table}"))
        )


def _quoted(name):
    return "`" + name.replace("`", "``") + "`"


def _value(column, type):
    if type.startswith(("float", "enum")):
        return f"{column} * 1e0"
    return f"hex({column})" if re.search("char|text|vector", type) else column


def conflicts(store, db, write, later):
    result = done(db.run(write))
    store.script(later)
    before = store.dump()
    with pytest.raises(executor.UndoConflict, match="Nothing was changed") as caught:
        db.undo(result.id)
    assert store.dump() == before and caught.value.paths and "doubt" not in str(caught.value), write


def rows_read(store):
    """By every session of the server so far."""
    if store.is_mariadb:
        return int(store.rows("SHOW GLOBAL STATUS LIKE 'Rows_read'")[0][1])
    return int(store.rows("SHOW GLOBAL STATUS LIKE 'Innodb_rows_read'")[0][1])
