"""A throwaway database on each engine, reached directly: to apply steps, and to dump what it holds."""

import re
import sqlite3
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import psycopg
import pymysql

from benchmarks.sql_workload.steps import Statement, Step
from tests.sql import servers

ERRORS = (sqlite3.Error, psycopg.Error, pymysql.Error)
_numbers = count()


class Column(NamedTuple):
    table: str  # quoted, as are `name`, `parent` and `parent_column`
    name: str
    type: str
    required: bool
    key: bool
    parent: str | None
    parent_column: str | None
    # SQL in which its allowed values may be found: an enum's labels, or the table's checks.
    checks: str


class Target:
    """`counters` are the last values of sequences and auto-increment columns, which no undo sets back."""

    engine: str
    url: str
    address: dict[str, str]

    def prepare_for(self, steps: list[Step]) -> None:
        """What an administrator does before the application is installed."""

    def query(self, sql: str) -> list[tuple]:
        return self.execute(Statement(sql, []))

    def apply(self, statements: list[Statement]) -> None:
        if len(statements) == 1:
            self.execute(statements[0])
            return
        self.query("BEGIN")
        try:
            for statement in statements:
                self.execute(statement)
            self.query("COMMIT")
        except ERRORS:
            self._connection.rollback()
            raise

    def execute_checked(self, statement: Statement) -> None:
        """With foreign keys enforced, whatever the history has set."""
        self.execute(statement)

    def rows(self) -> dict[str, list[str]]:
        return {table: sorted(map(repr, self.query(f"SELECT * FROM {table}"))) for table in self.tables()}

    def set_counters(self, counters: dict[str, int]) -> None:
        """Later steps name the keys that the application was given, so each attempt must get the same ones."""
        for name, value in self.counters().items():
            if value != counters.get(name, value):
                self._set_counter(name, counters[name])

    def close(self) -> None:
        self._connection.close()


class Sqlite(Target):
    engine = "sqlite"

    def __init__(self, folder: str) -> None:
        path = Path(tempfile.mkdtemp(dir=folder), "app.db")
        self.url, self.address = f"sqlite:///{path}", {"name": str(path)}
        self._connection = sqlite3.connect(path, isolation_level=None)
        self._connection.executescript("PRAGMA synchronous = OFF; PRAGMA user_version = 0")

    def execute(self, statement: Statement) -> list[tuple]:
        return self._connection.execute(*statement).fetchall()

    def execute_checked(self, statement: Statement) -> None:
        ((was,),) = self.query("PRAGMA foreign_keys")
        self.query("PRAGMA foreign_keys = ON")
        try:
            self.execute(statement)
        finally:
            self.query(f"PRAGMA foreign_keys = {was}")

    def tables(self) -> list[str]:
        listed = "SELECT name FROM pragma_table_list WHERE schema = 'main' AND type IN ('table', 'virtual')"
        return [f'"{name}"' for (name,) in self.query(f"{listed} AND name NOT LIKE 'sqlite%'")]

    def rows(self) -> dict[str, list[str]]:
        """A full-text index is compared by its words, since the same words can be stored in many ways."""
        self.query("SELECT 1 FROM sqlite_master LIMIT 1")
        rows = super().rows()
        for (name,) in self.query("SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE VIRTUAL%fts5%'"):
            self.query(f'CREATE VIRTUAL TABLE temp.words USING fts5vocab(main, "{name}", instance)')
            rows[f'"{name}"'] += map(repr, self.query("SELECT * FROM temp.words"))
            self.query("DROP TABLE temp.words")
        return rows

    def definitions(self) -> list[str]:
        found = self.query("SELECT sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%' ORDER BY type, name")
        return [sql for (sql,) in found]

    def counters(self) -> dict[str, int]:
        if not self.query("SELECT 1 FROM sqlite_master WHERE name = 'sqlite_sequence'"):
            return {}
        return dict.fromkeys((table[1:-1] for table in self.tables()), 0) | dict(
            self.query("SELECT name, seq FROM sqlite_sequence")
        )

    def _set_counter(self, name: str, value: int) -> None:
        self.execute(Statement("UPDATE sqlite_sequence SET seq = ? WHERE name = ?", [value, name]))

    def columns(self) -> list[Column]:
        found = self.query("""
            SELECT '"' || t.name || '"', '"' || c.name || '"', c.type, c."notnull" AND c.dflt_value IS NULL, c.pk,
              '"' || f."table" || '"', '"' || coalesce(f."to", 'rowid') || '"',
              CASE WHEN t.sql LIKE '%CHECK%' THEN substr(t.sql, instr(t.sql, 'CHECK')) ELSE '' END
            FROM pragma_table_list l JOIN sqlite_master t USING (name) JOIN pragma_table_info(t.name) c
            LEFT JOIN pragma_foreign_key_list(t.name) f ON f."from" = c.name
            WHERE l.type = 'table' AND t.name NOT LIKE 'sqlite%' GROUP BY t.name, c.cid""")
        return [Column(*row) for row in found]


class Postgres(Target):
    engine = "postgres"

    def __init__(self, server: servers.PostgresServer) -> None:
        self._server, name = server, f"app{next(_numbers)}"
        with server.connect() as admin:
            admin.execute(f"CREATE DATABASE {name} OWNER owner STRATEGY file_copy")
        self.url = server.url("owner", name)
        self.address = {"name": name, "user": "owner", "host": server.folder}
        self._connection = psycopg.connect(
            self.url, autocommit=True, cursor_factory=psycopg.RawCursor, prepare_threshold=None
        )

    def execute(self, statement: Statement) -> list[tuple]:
        cursor = self._connection.execute(statement.sql, statement.parameters or None)
        return cursor.fetchall() if cursor.description else []

    def prepare_for(self, steps: list[Step]) -> None:
        """Only a superuser may install pgvector, so a managed service does it for the owner."""
        if not any("EXTENSION IF NOT EXISTS vector" in step.file for step in steps):
            return
        with self._server.connect("su", self.address["name"]) as admin:
            admin.execute("CREATE EXTENSION IF NOT EXISTS vector")

    def tables(self) -> list[str]:
        found = self.query("SELECT oid::regclass::text FROM pg_class WHERE oid >= 16384 AND relkind = 'r'")
        return [name for (name,) in found]

    def rows(self) -> dict[str, list[str]]:
        tables = self.tables()
        reads = [
            f"SELECT {n}, ARRAY(SELECT ROW(t.*)::text FROM ONLY {name} t)" for n, name in enumerate(tables)
        ]
        found = self.query(" UNION ALL ".join(reads)) if reads else []
        return {tables[number]: sorted(rows) for number, rows in found}

    def definitions(self) -> list[str]:
        command = [self._server.programs / "pg_dump", "--schema-only", "--no-sync", self.url]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split("\n")
        return [line for line in lines if line and not re.match(r"--|\\(un)?restrict ", line)]

    def counters(self) -> dict[str, int]:
        last = "coalesce(pg_sequence_last_value(seqrelid), 0)"
        return dict(self.query(f"SELECT seqrelid::regclass::text, {last} FROM pg_sequence"))

    def _set_counter(self, name: str, value: int) -> None:
        self.execute(Statement("SELECT setval($1, $2, $3)", [name, value or 1, value > 0]))

    def columns(self) -> list[Column]:
        found = self.query("""
            SELECT DISTINCT ON (c.oid, a.attnum) c.oid::regclass::text, quote_ident(a.attname),
              format_type(a.atttypid, a.atttypmod), a.attnotnull AND NOT a.atthasdef,
              EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND a.attnum = ANY (indkey)),
              f.confrelid::regclass::text, quote_ident(p.attname),
              coalesce((SELECT a.attname || ' IN (' || string_agg(quote_literal(enumlabel), ', ') || ')'
                        FROM pg_enum WHERE enumtypid = a.atttypid),
                       (SELECT string_agg(pg_get_constraintdef(oid), ' ') FROM pg_constraint
                        WHERE conrelid = c.oid AND contype = 'c' AND conkey = ARRAY[a.attnum]), '')
            FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid
            LEFT JOIN pg_constraint f ON f.conrelid = c.oid AND f.contype = 'f' AND a.attnum = ANY (f.conkey)
            LEFT JOIN pg_attribute p
              ON p.attrelid = f.confrelid AND p.attnum = f.confkey[array_position(f.conkey, a.attnum)]
            WHERE c.oid >= 16384 AND c.relkind IN ('r', 'p') AND a.attnum > 0 AND NOT a.attisdropped
              AND a.attgenerated = '' AND a.attidentity <> 'a'""")
        return [Column(*row) for row in found]

    def close(self) -> None:
        super().close()
        with self._server.connect() as admin:
            admin.execute(f"DROP DATABASE {self.address['name']} WITH (FORCE)")


class Mysql(Target):
    engine = "mysql"
    _COUNTER = r" AUTO_INCREMENT=(\d+)"

    def __init__(self, server: servers.MysqlServer) -> None:
        name, self._connection = f"app{next(_numbers)}", server.connect()
        for sql in (
            "CREATE DATABASE {0} CHARSET utf8mb4",
            "CREATE USER {0}",
            "GRANT ALL ON {0}.* TO {0}",
            "USE {0}",
        ):
            self.query(sql.format(name))
        self.url = server.url(name, name)
        self.address = {"name": name, "user": name, "host": f"{server.folder}/socket"}

    def execute(self, statement: Statement) -> list[tuple]:
        sql, parameters = statement
        with self._connection.cursor() as cursor:
            cursor.execute(
                sql.replace("%", "%%").replace("?", "%s") if parameters else sql, parameters or None
            )
            return list(cursor.fetchall())

    def tables(self) -> list[str]:
        return [f"`{name}`" for name, kind in self.query("SHOW FULL TABLES") if kind != "VIEW"]

    def _created(self) -> dict[str, str]:
        return {table: self.query(f"SHOW CREATE TABLE {table}")[0][1] for table in self.tables()}

    def definitions(self) -> list[str]:
        return re.sub(self._COUNTER, "", "\n".join(self._created().values())).split("\n")

    def counters(self) -> dict[str, int]:
        found = {table: re.search(self._COUNTER, sql) for table, sql in self._created().items()}
        return {table: int(counter[1]) - 1 if counter else 0 for table, counter in found.items()}

    def _set_counter(self, name: str, value: int) -> None:
        self.query(f"ALTER TABLE {name} AUTO_INCREMENT = {value + 1}")

    def columns(self) -> list[Column]:
        found = self.query("""
            SELECT concat('`', c.table_name, '`'), concat('`', c.column_name, '`'), c.column_type,
              c.is_nullable = 'NO', c.column_key = 'PRI', concat('`', k.referenced_table_name, '`'),
              concat('`', k.referenced_column_name, '`'), ''
            FROM information_schema.columns c LEFT JOIN information_schema.key_column_usage k
              ON k.table_schema = database() AND k.table_name = c.table_name AND k.column_name = c.column_name
              AND k.referenced_table_name IS NOT NULL
            WHERE c.table_schema = database() ORDER BY c.table_name, c.ordinal_position""")
        return [Column(*row) for row in found]


@contextmanager
def targets_on(engine: str, older: bool = False) -> Iterator[Callable[[], Target]]:
    """What makes empty databases on PostgreSQL 18 or MySQL; with `older`, on the system's PostgreSQL or MariaDB."""
    with ExitStack() as stack:
        if engine == "sqlite":
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            yield lambda: Sqlite(folder)
        elif engine == "postgres":
            cluster = stack.enter_context(servers.postgres_server(newest=not older))
            with cluster.connect() as admin:
                admin.execute("CREATE ROLE owner LOGIN")
            yield lambda: Postgres(cluster)
        else:
            server = stack.enter_context(servers.mariadb_server() if older else servers.mysql_server())
            yield lambda: Mysql(server)
