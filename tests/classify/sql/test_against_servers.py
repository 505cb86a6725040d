"""Random quotes and comments around a write: the server and the classifier must agree on whether it is code."""

import random
from contextlib import closing

import psycopg
import pymysql

from executor.classify.sql import analyze_sql
from tests.sql.servers import mariadb_server, postgres_server

COMMON = [*"''\"\" \n\r\\", "--", "-- ", "/*", "*/", "*/", ",", "1", " AS a"]
POSTGRES = [*COMMON, "E'", "$$", "$$", "$a$", "a$", "U&", "'\n'", "+"]
MYSQL = [*COMMON, "`", "`", "#", "/*!", "/*!99999 ", "/*M!", "N'", "@", "-"]


def disagreements(dialect, pieces, backslash, run):
    """`run(text)` says whether the text was valid, and whether it deleted the row."""
    chance = random.Random(3)
    seen = {True: 0, False: 0}
    for _ in range(1500):
        before, after = ("".join(chance.choices(pieces, k=chance.randrange(5))) for _ in range(2))
        text = f"SELECT 1, {chance.choice(['', '1', '1 '])}{before}; DELETE FROM t; {after}"
        valid, deleted = run(text)
        script = analyze_sql(text, dialect, backslash_escapes=backslash)
        found = any(effect.kind == "delete" for effect in script.classification.effects)
        refused = script.error is not None and "/*" in text
        if (deleted or valid) and found != deleted and not refused:
            yield text
        seen[deleted] += deleted or valid
    assert min(seen.values()) > 10


def runner(connection, errors):
    cursor = connection.cursor()
    cursor.execute("CREATE TEMPORARY TABLE t (a int)")
    cursor.execute("INSERT INTO t VALUES (1)")

    def run(text):
        try:
            cursor.execute(text)
            while cursor.nextset():
                pass
            valid = True
        except errors:
            valid = False
        cursor.execute("SELECT count(*) FROM t")
        deleted = not cursor.fetchone()[0]
        if deleted:
            cursor.execute("INSERT INTO t VALUES (1)")
        return valid, deleted

    return run


def test_postgres():
    with postgres_server() as server:
        for backslash in (False, True):
            with closing(server.connect()) as connection:
                connection.execute(f"SET standard_conforming_strings = {not backslash}")
                assert not [
                    *disagreements("postgres", POSTGRES, backslash, runner(connection, psycopg.Error))
                ]


def test_mariadb():
    with mariadb_server() as server:
        for backslash in (True, False):
            with closing(server.connect()) as connection:
                cursor = connection.cursor()
                cursor.execute("CREATE DATABASE IF NOT EXISTS scratch")
                cursor.execute("USE scratch")
                cursor.execute("SET sql_mode = %s", ["" if backslash else "NO_BACKSLASH_ESCAPES"])
                assert not [*disagreements("mysql", MYSQL, backslash, runner(connection, pymysql.Error))]
