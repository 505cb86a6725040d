import datetime
from decimal import Decimal

import pytest

import executor
from tests.sql.checks import counts, done, held, yes
from tests.sql.stores import SHOP

WIPE = "CREATE FUNCTION wipe() RETURNS int BEGIN DELETE FROM notes; RETURN 1; END; CREATE VIEW v AS SELECT wipe() AS a"


def test_every_write_asks_and_cannot_be_undone(mysql, connect):
    mysql.script(SHOP)
    held(connect(mysql.url), "INSERT INTO notes VALUES (1, 'x')", "undo does not cover MySQL")
    db = connect(mysql.url, approver=yes)
    result = done(db.run("REPLACE INTO customers VALUES (3, 'Di'), (4, 'Ed')"))
    assert counts(result) == {"customers": (1, 1, 0)} and not result.undoable
    with pytest.raises(executor.JournalError, match="cannot be undone"):
        db.undo(result.id)


def test_a_dry_run_never_runs_what_would_commit_or_last(mysql, connect):
    mysql.script(f"""{SHOP} CREATE TABLE plain (a int) ENGINE MyISAM; INSERT INTO plain VALUES (1);
        CREATE TRIGGER spill AFTER DELETE ON notes FOR EACH ROW DELETE FROM plain""")
    db, before = connect(mysql.url, approver=yes), mysql.dump()
    for sql in ["DROP TABLE notes", "TRUNCATE notes", "DELETE FROM plain", "DELETE FROM notes", "CALL p()"]:
        assert db.dry_run(sql).outcome == "denied", sql
    assert db.run("DELETE FROM orders; DROP TABLE plain").outcome == "denied"
    assert mysql.dump() == before
    assert done(db.run("DROP TABLE plain")).state == "committed"


def test_a_preview_counts_what_triggers_write(mysql, connect):
    mysql.script(f"""{SHOP} CREATE TABLE audit (id int AUTO_INCREMENT PRIMARY KEY);
        CREATE TRIGGER seen AFTER UPDATE ON notes FOR EACH ROW INSERT INTO audit VALUES (NULL)""")
    preview = done(connect(mysql.url).dry_run("UPDATE notes SET body = 'x'"))
    assert (
        counts(preview) == {"audit": (3, 0, 0), "notes": (0, 3, 0)} and "auto-increment" in preview.notices[0]
    )


def test_what_only_the_catalogue_shows_is_stopped(mysql, connect):
    mysql.script(
        f"{SHOP}{WIPE}; CREATE DEFINER = {mysql.name} FUNCTION twice(a int) RETURNS int RETURN a * 2"
    )
    db = connect(mysql.url, "read-only")
    for sql in ["SELECT WIPE()", "SELECT * FROM v", "SHOW TABLES WHERE wipe()", "SELECT 1 /*!, wipe() */"]:
        assert db.run(sql).outcome == "denied", sql
    for sql in [
        "SELECT twice(2)",
        "SHOW TABLES",
        "DESCRIBE notes",
        "EXPLAIN SELECT 1",
        "(SELECT 1) UNION (SELECT 2)",
    ]:
        assert done(db.run(sql)).contained
    administrator = connect(mysql.admin_url)
    assert not done(administrator.run("SELECT count(*) FROM notes")).contained
    for sql in [
        "SELECT twice(2)",
        "SELECT * FROM mysql.global_priv",
        "SELECT load_file('log')",
        "SHOW GRANTS",
    ]:
        held(administrator, sql)


def test_the_roles_from_setup_are_contained(mysql, connect):
    mysql.script(f"{SHOP}{WIPE}")
    script = executor.Database.setup_sql(mysql.url).replace("'%'", "localhost")
    mysql.script(script)
    passwords = dict(zip(["agent_reader", "agent_writer"], script.split("'")[1:4:2], strict=True))
    reader, writer = (
        connect(mysql.server.url(user, mysql.name, word), approver=yes) for user, word in passwords.items()
    )
    assert reader.run("DELETE FROM notes").exit_code == 1 and reader.plan("SELECT * FROM v").decision == "ask"
    assert done(reader.run("SELECT * FROM notes")).contained
    assert counts(done(writer.dry_run("DELETE FROM orders"))) == {"notes": (0, 3, 0), "orders": (0, 0, 3)}


def test_parameters_keep_their_types(mysql, connect):
    values = [None, -7, 0.1, Decimal("1.50"), b"\0\xff", datetime.date(2020, 1, 2)]
    assert done(connect(mysql.url).run("SELECT ?, ?, ?, ?, ?, date(?)", values)).rows == [tuple(values)]


def test_a_role_that_cannot_see_triggers_gets_no_preview(mysql, connect):
    mysql.script(f"{SHOP} REVOKE TRIGGER ON {mysql.name}.* FROM {mysql.name}")
    db = connect(mysql.url)
    assert "TRIGGER privilege" in db.dry_run("DELETE FROM notes").reason
    held(db, "SELECT maybe_loadable(1)", "neither built in nor readable")
    done(
        db.run("SELECT json_extract('[1]', '$[0]'), date_format(now(), '%Y'), group_concat(body) FROM notes")
    )
