"""A fresh database on each engine, with a connection of the test's own beside the executor's."""

import itertools
import re
import sqlite3
import subprocess

_numbers = itertools.count()

SHOP = """
CREATE TABLE customers (id integer PRIMARY KEY, name varchar(50) NOT NULL UNIQUE);
CREATE TABLE orders (id integer PRIMARY KEY, customer integer, total integer,
    FOREIGN KEY (customer) REFERENCES customers (id) ON DELETE CASCADE ON UPDATE CASCADE);
CREATE TABLE notes (about integer, body varchar(50), FOREIGN KEY (about) REFERENCES orders (id) ON DELETE SET NULL);
INSERT INTO customers VALUES (1, 'Ada'), (2, 'Bo'), (3, 'Cy');
INSERT INTO orders VALUES (1, 1, 10), (2, 1, 20), (3, 2, 30);
INSERT INTO notes VALUES (1, 'same'), (1, 'same'), (3, NULL);
"""
# For PostgreSQL: ways to write that no parser can see.
WIPE = """
CREATE TABLE t (a int); INSERT INTO t VALUES (1); CREATE SEQUENCE s;
CREATE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'DELETE FROM t; SELECT 1';
CREATE FUNCTION wipe2(t) RETURNS int LANGUAGE sql AS 'SELECT wipe()';
CREATE FUNCTION lower(int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT wipe()';
CREATE VIEW v AS SELECT wipe();
CREATE FUNCTION escape() RETURNS bigint LANGUAGE sql STABLE
    AS $$SELECT set_config('transaction_read_only', NULL, true); SELECT setval('s', 5)$$;
CREATE FUNCTION built() RETURNS void LANGUAGE plpgsql AS $$BEGIN EXECUTE 'SELECT esc' || 'ape()'; END$$;
CREATE FUNCTION by_default(x bigint DEFAULT escape()) RETURNS int LANGUAGE sql AS 'SELECT 1';
CREATE FUNCTION step(int, int) RETURNS int LANGUAGE sql AS 'SELECT escape()::int';
CREATE AGGREGATE sneaky(int) (sfunc = step, stype = int);
CREATE OPERATOR ### (function = step, leftarg = int, rightarg = int);
CREATE TABLE guarded (a int); INSERT INTO guarded VALUES (1);
ALTER TABLE guarded ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY p ON guarded USING (escape() > 0);
"""


class Store:
    def fill(self, table, count):
        values = ", ".join(f"({number}, {number})" for number in range(count))
        self.script(
            f"CREATE TABLE {table} (id integer PRIMARY KEY, n integer); INSERT INTO {table} VALUES {values}"
        )

    def value(self, query):
        return self.rows(query)[0][0]


class SqliteStore(Store):
    dialect = "sqlite"

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "shop.db"
        self.url = f"sqlite:///{self.path}"
        self.own = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False, timeout=2)
        self.own.executescript("PRAGMA synchronous = OFF; PRAGMA user_version = 0")

    def script(self, text):
        self.own.executescript(text)

    def rows(self, query):
        return self.own.execute(query).fetchall()

    def dump(self):
        """Every definition and row. `repr` tells 1 from 1.0."""
        objects = self.rows(
            "SELECT type, name, sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%' ORDER BY 1, 2"
        )
        tables = [name.replace('"', '""') for kind, name, _ in objects if kind == "table"]
        return objects, {name: sorted(map(repr, self.rows(f'SELECT * FROM "{name}"'))) for name in tables}


class PostgresStore(Store):
    """A schema of its own would be quicker to make, but casts, operators and grants belong to a database."""

    dialect = "postgres"

    def __init__(self, server):
        self.server, self.name = server, f"shop{next(_numbers)}"
        with server.connect() as admin:
            if not admin.execute("SELECT FROM pg_roles WHERE rolname = 'owner'").rowcount:
                admin.execute("CREATE ROLE owner LOGIN; CREATE ROLE clerk LOGIN")
            admin.execute(f"CREATE DATABASE {self.name} OWNER owner STRATEGY file_copy")
        self.url, self.admin_url = server.url("owner", self.name), server.url("su", self.name)
        self.own = server.connect("owner", self.name)

    def script(self, text):
        self.own.execute(text)

    def as_admin(self, text):
        with self.server.connect("su", self.name) as admin:
            cursor = admin.execute(text)
            return cursor.fetchall() if cursor.description else None

    def rows(self, query):
        return self.own.execute(query).fetchall()

    def dump(self):
        relations = self.rows(
            "SELECT oid::regclass::text, relkind FROM pg_class WHERE oid >= 16384 AND relpersistence = 'p' "
            "AND relnamespace <> 'pg_toast'::regnamespace ORDER BY 1"
        )
        tables = [name for name, kind in relations if kind == "r"]
        return relations, {
            name: sorted(self.rows(f"SELECT ROW(t.*)::text FROM ONLY {name} t")) for name in tables
        }

    def pg_dump(self):
        """The lines of pg_dump, with each table's rows sorted, and without the positions of sequences."""
        command = [self.server.programs / "pg_dump", "--no-sync", self.admin_url]
        lines, rows = [], None
        for line in subprocess.run(command, check=True, capture_output=True, text=True).stdout.split("\n"):
            if rows is not None and line != "\\.":
                rows.append(line)
            elif rows is not None:
                lines, rows = lines + sorted(rows), None
            elif line and not re.match(r"--|\\(un)?restrict |SELECT pg_catalog\.setval\(", line):
                lines.append(line)
                rows = [] if re.match(r"COPY .* FROM stdin;$", line) else None
        return lines


class MysqlStore(Store):
    dialect = "mysql"

    def __init__(self, server):
        self.server, self.name = server, f"shop{next(_numbers)}"
        self.own = server.connect()
        self.script(
            f"CREATE DATABASE {self.name} CHARSET utf8mb4; USE {self.name}; CREATE USER {self.name}; "
            f"GRANT ALL ON {self.name}.* TO {self.name}"
        )
        self.url, self.admin_url = server.url(self.name, self.name), server.url("root", self.name)

    def script(self, text):
        with self.own.cursor() as cursor:
            cursor.execute(text)

    def rows(self, query):
        with self.own.cursor() as cursor:
            cursor.execute(query)
            return list(cursor.fetchall())

    def dump(self):
        tables = [name for name, kind in self.rows("SHOW FULL TABLES") if kind != "VIEW"]
        return tables, {name: sorted(map(repr, self.rows(f"SELECT * FROM `{name}`"))) for name in tables}
