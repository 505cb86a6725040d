import datetime
import struct
from decimal import Decimal

import executor
from executor.model.json_values import JSON_NULL
from tests.sql.checks import counts, done, held, round_trip, yes
from tests.sql.stores import SHOP

WIPE = "CREATE FUNCTION wipe() RETURNS int BEGIN DELETE FROM notes; RETURN 1; END; CREATE VIEW v AS SELECT wipe() AS a"


def test_a_dry_run_never_runs_what_would_commit_or_last(each_mysql, connect):
    each_mysql.script(f"""{SHOP} CREATE TABLE plain (a int) ENGINE MyISAM; INSERT INTO plain VALUES (1);
        CREATE TRIGGER spill AFTER DELETE ON notes FOR EACH ROW DELETE FROM plain""")
    db, before = connect(each_mysql.url, approver=yes), each_mysql.dump()
    for sql in ["ALTER TABLE notes DROP body", "DELETE FROM plain", "DELETE FROM notes", "CALL p()"]:
        assert db.dry_run(sql).outcome == "denied", sql
    for sql in ["DROP TABLE notes", "TRUNCATE notes"]:
        assert counts(done(db.dry_run(sql))) == {"notes": (0, 0, 3)}
    assert db.run("DELETE FROM orders; DROP TABLE plain").outcome == "denied"
    assert each_mysql.dump() == before
    assert done(db.run("DROP TABLE plain")).state == "committed"


def test_a_preview_counts_what_triggers_write(each_mysql, connect):
    each_mysql.script(f"""{SHOP} CREATE TABLE audit (id int AUTO_INCREMENT PRIMARY KEY);
        CREATE TRIGGER seen AFTER UPDATE ON notes FOR EACH ROW INSERT INTO audit VALUES (NULL)""")
    preview = done(connect(each_mysql.url).dry_run("UPDATE notes SET body = 'x'"))
    assert (
        counts(preview) == {"audit": (3, 0, 0), "notes": (0, 3, 0)} and "auto-increment" in preview.notices[0]
    )


def test_what_only_the_catalogue_shows_is_stopped(each_mysql, connect):
    each_mysql.script(
        f"{SHOP}{WIPE}; CREATE DEFINER = {each_mysql.name} FUNCTION twice(a int) RETURNS int RETURN a * 2"
    )
    db = connect(each_mysql.url, "read-only")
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
    administrator = connect(each_mysql.admin_url)
    assert not done(administrator.run("SELECT count(*) FROM notes")).contained
    for sql in [
        "SELECT twice(2)",
        "SELECT * FROM mysql.user",
        "SELECT load_file('log')",
        "SHOW GRANTS",
    ]:
        held(administrator, sql)


def test_the_roles_from_setup_are_contained(each_mysql, connect):
    each_mysql.script(f"{SHOP}{WIPE}")
    script = executor.Database.setup_sql(each_mysql.url).replace("'%'", "localhost")
    each_mysql.script(script)
    passwords = dict(zip(["agent_reader", "agent_writer"], script.split("'")[1:4:2], strict=True))
    reader, writer = (
        connect(each_mysql.server.url(user, each_mysql.name, word), approver=yes)
        for user, word in passwords.items()
    )
    assert reader.run("DELETE FROM notes").exit_code == 1 and reader.plan("SELECT * FROM v").decision == "ask"
    assert done(reader.run("SELECT * FROM notes")).contained
    assert counts(done(writer.dry_run("DELETE FROM orders"))) == {"notes": (0, 3, 0), "orders": (0, 0, 3)}
    round_trip(each_mysql, writer, "DELETE FROM customers WHERE id = 1; INSERT INTO notes VALUES (3, 'x')")
    each_mysql.script("DROP USER agent_reader@localhost, agent_writer@localhost")


def test_parameters_keep_their_types(each_mysql, connect):
    values = [None, -7, 0.1, Decimal("1.50"), b"\0\xff", datetime.date(2020, 1, 2)]
    assert done(connect(each_mysql.url).run("SELECT ?, ?, ?, ?, ?, date(?)", values)).rows == [tuple(values)]


def test_a_role_that_cannot_see_triggers_gets_no_preview(each_mysql, connect):
    each_mysql.script(f"{SHOP} REVOKE TRIGGER ON {each_mysql.name}.* FROM {each_mysql.name}")
    db = connect(each_mysql.url)
    assert "TRIGGER privilege" in db.dry_run("DELETE FROM notes").reason
    held(db, "SELECT maybe_loadable(1)", "neither built in nor readable")
    done(
        db.run("SELECT json_extract('[1]', '$[0]'), date_format(now(), '%Y'), group_concat(body) FROM notes")
    )


def test_values_come_back_exactly_and_go_back_in_as_parameters(each_mysql, connect):
    document = '{"big": 18446744073709551615, "none": null}'
    each_mysql.script(f"""SET sql_mode = '';
        CREATE TABLE t (id int, long_time time(6), below time(6), zero date, huge bigint unsigned,
            exact decimal(40, 20), bits bit(12), raw varbinary(4), doc json, nothing json, fine double);
        INSERT INTO t VALUES (1, '837:00:01.5', '-00:00:00.25', '0000-00-00', 18446744073709551615,
            12345678901234567890.12345678901234567890, b'100000000001', X'00ff', '{document}', 'null',
            -1.2345678901234567e-100)""")
    db = connect(each_mysql.url)
    result = done(db.run("SELECT * FROM t"))
    (row,) = result.rows
    assert row[1:] == (
        datetime.timedelta(hours=837, seconds=1.5),
        datetime.timedelta(seconds=-0.25),
        "0000-00-00",
        2**64 - 1,
        Decimal("12345678901234567890.12345678901234567890"),
        b"\x08\x01",
        b"\0\xff",
        document,
        "null",
        -1.2345678901234567e-100,
    )
    assert result.to_dict()["rows"][0][1:3] == ["837:00:01.5", "-00:00:00.25"]
    # MySQL's default mode refuses a zero date, however it is sent.
    values = [*row[1:3], *row[4:8], {"big": 2**64 - 1, "none": None}, JSON_NULL, row[10]]
    done(db.run("INSERT INTO t VALUES (2, ?, ?, NULL, ?, ?, ?, ?, ?, ?, ?)", values))
    assert done(db.run("SELECT * FROM t WHERE id = 2")).rows == [(2, *row[1:3], None, *row[4:])]


def test_a_vector_comes_back_as_its_bytes(mysql9, connect):
    mysql9.script("CREATE TABLE t (v vector(1)); INSERT INTO t VALUES (to_vector('[0.1]'))")
    assert done(connect(mysql9.url).run("SELECT v FROM t")).rows == [(struct.pack("<f", 0.1),)]
