"""An exact picture of a SQLite file, and the rebuild that migration tools emit."""

import sqlite3
from contextlib import closing

from tests.sql.checks import done


def dump(store):
    """The catalogue in its order, every row with its rowid and types, SQLite's own tables, and the header."""
    with closing(sqlite3.connect(store.path)) as connection:
        connection.text_factory = lambda text: text.decode(errors="surrogateescape")

        def rows(query):
            return connection.execute(query).fetchall()

        catalogue = rows("SELECT type, name, tbl_name, sql FROM sqlite_master ORDER BY rowid")
        found = {"catalogue": catalogue, "sound": rows("PRAGMA integrity_check")}
        found["header"] = rows("SELECT * FROM pragma_user_version, pragma_application_id")
        for kind, name, _, sql in catalogue:
            if kind == "table" and not sql.startswith("CREATE VIRTUAL"):
                columns = "*" if "WITHOUT ROWID" in sql else "_rowid_, *"
                quoted = name.replace('"', '""')
                found[f"rows of {name}"] = sorted(map(repr, rows(f'SELECT {columns} FROM "{quoted}"')))
        return found


def undone_exactly(store, db, sql, parameters=()):
    before = dump(store)
    result = done(db.run(sql, parameters))
    assert result.undoable and dump(store) != before, sql
    db.undo(result.id)
    assert dump(store) == before, sql
    return result


def rebuild(table, definition, columns, values=None, where=""):
    """Its four statements."""
    return [
        f'CREATE TABLE "new_{table}" {definition}',
        f'INSERT INTO "new_{table}" ({columns}) SELECT {values or columns} FROM "{table}" {where}',
        f'DROP TABLE "{table}"',
        f'ALTER TABLE "new_{table}" RENAME TO "{table}"',
    ]
