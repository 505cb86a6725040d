"""Undo of row changes on MariaDB and MySQL."""

import random

import pytest

import executor
from tests.sql.checks import counts, done, held, round_trip, yes
from tests.sql.mysql_checks import ANY_SIZE, Exactly, conflicts, rows_read

BLOG = """
CREATE TABLE users (id int AUTO_INCREMENT PRIMARY KEY, email varchar(30) NOT NULL UNIQUE, name varchar(30),
    logins int NOT NULL DEFAULT 0, updated_at timestamp(6) NOT NULL DEFAULT now(6) ON UPDATE now(6));
CREATE TABLE posts (id int AUTO_INCREMENT PRIMARY KEY, author int, reply_to int, place int UNIQUE, title text,
    FOREIGN KEY (author) REFERENCES users (id) ON DELETE CASCADE ON UPDATE CASCADE,
    FOREIGN KEY (reply_to) REFERENCES posts (id) ON DELETE CASCADE);
CREATE TABLE tags (name varchar(10) PRIMARY KEY, uses int, twice int AS (uses * 2) VIRTUAL,
    secret int INVISIBLE DEFAULT 7);
CREATE TABLE tagged (post int, tag varchar(10), weight int, PRIMARY KEY (post, tag),
    FOREIGN KEY (post) REFERENCES posts (id) ON DELETE CASCADE ON UPDATE CASCADE,
    FOREIGN KEY (tag) REFERENCES tags (name) ON DELETE CASCADE ON UPDATE CASCADE);
CREATE TABLE visits (reader int, post int, page varchar(10),
    FOREIGN KEY (reader) REFERENCES users (id) ON DELETE SET NULL ON UPDATE CASCADE,
    FOREIGN KEY (post) REFERENCES posts (id) ON DELETE CASCADE ON UPDATE SET NULL);
INSERT INTO users (id, email, name) VALUES (1, 'a', 'Ada'), (2, 'b', 'Bo'), (3, 'c', 'Cy'), (4, 'd', 'Di');
INSERT INTO posts VALUES (1, 1, NULL, 1, 'one'), (2, 2, 1, 2, 'two'), (3, 3, 2, 3, 'three'), (4, 2, NULL, 4, 'four');
INSERT INTO tags (name, uses, secret) VALUES ('sql', 1, 1), ('go', 2, 2);
INSERT INTO tagged VALUES (1, 'sql', 1), (3, 'SQL', 2), (4, 'go', 3);
INSERT INTO visits VALUES (1, 4, 'x'), (1, 4, 'x'), (1, 4, 'X'), (2, 1, NULL), (NULL, 4, 'x');
"""
WRITES = {
    "INSERT INTO users (email) VALUES ('e'), ('f')": {"users": (2, 0, 0)},
    "INSERT INTO users (id, email) VALUES (NULL, 'e'), (-5, 'f'), (0, uuid_short()), (DEFAULT, 'h')": {
        "users": (4, 0, 0)
    },
    "INSERT users SET email = 'e', name = 'on duplicate key'": {"users": (1, 0, 0)},
    "INSERT INTO users () VALUES (9, 'e', NULL, 0, now())": {"users": (1, 0, 0)},
    "INSERT IGNORE INTO users (email) VALUES ('A'), ('e'), ('e')": {"users": (1, 0, 0)},
    "INSERT INTO users (email) SELECT concat(email, '2') FROM users": {"users": (4, 0, 0)},
    "INSERT INTO tags (name) (SELECT email FROM users)": {"tags": (4, 0, 0)},
    "INSERT INTO tags VALUES (left(uuid(), 8), 5, DEFAULT)": {"tags": (1, 0, 0)},
    "INSERT INTO visits VALUES (1, 4, 'x'), (NULL, NULL, NULL)": {"visits": (2, 0, 0)},
    "INSERT INTO visits SELECT * FROM visits": {"visits": (5, 0, 0)},
    "UPDATE users SET name = 'Bo' WHERE id < 3": {"users": (0, 1, 0)},
    "UPDATE users SET logins = logins + 1 ORDER BY name DESC LIMIT 2": {"users": (0, 2, 0)},
    "UPDATE users SET logins = 5 ORDER BY rand() LIMIT 1": {"users": (0, 1, 0)},
    "UPDATE posts SET place = place + 1 ORDER BY place DESC": {"posts": (0, 4, 0)},
    "UPDATE posts SET place = place - 1 ORDER BY place": {"posts": (0, 4, 0)},
    "UPDATE users SET id = 9 WHERE id = 1": {"users": (0, 1, 0), "posts": (0, 1, 0), "visits": (0, 3, 0)},
    "UPDATE posts SET id = id * 10 WHERE id = 4": {
        "posts": (0, 1, 0),
        "tagged": (0, 1, 0),
        "visits": (0, 4, 0),
    },
    "UPDATE tags SET name = 'Go' WHERE name = 'GO'": None,
    "UPDATE tags SET name = 'db', uses = 0 WHERE name = 'sql'": {"tags": (0, 1, 0), "tagged": (0, 2, 0)},
    "UPDATE users u JOIN posts AS p ON p.author = u.id SET u.name = 'z', title = 'z' WHERE p.id > 2": {
        "users": (0, 2, 0),
        "posts": (0, 2, 0),
    },
    "UPDATE tags, (users, (SELECT 2 AS n) two) SET users.name = 'z' WHERE id = n": {"users": (0, 1, 0)},
    "UPDATE visits SET page = 'y' WHERE page = BINARY 'x' LIMIT 2": {"visits": (0, 2, 0)},
    "UPDATE names SET name = 'z' WHERE id = 4": {"users": (0, 1, 0)},
    "DELETE FROM users WHERE id = 1": {
        "users": (0, 0, 1),
        "posts": (0, 0, 3),
        "tagged": (0, 0, 2),
        "visits": (0, 3, 1),
    },
    "DELETE FROM posts WHERE id < 4 ORDER BY id DESC": {
        "posts": (0, 0, 3),
        "tagged": (0, 0, 2),
        "visits": (0, 0, 1),
    },
    "DELETE FROM tags ORDER BY uses LIMIT 1": {"tags": (0, 0, 1), "tagged": (0, 0, 2)},
    "DELETE t FROM tagged t LEFT JOIN posts p ON p.id = t.post WHERE p.author > 1": {"tagged": (0, 0, 2)},
    "DELETE FROM t, v USING tagged t JOIN visits v USING (post) WHERE post = 1": {
        "tagged": (0, 0, 1),
        "visits": (0, 0, 1),
    },
    "DELETE FROM visits WHERE reader IN (SELECT id FROM users WHERE name = 'Ada') LIMIT 1": {
        "visits": (0, 0, 1)
    },
    "REPLACE INTO users (id, email) VALUES (4, 'c')": None,
    "REPLACE INTO tags (name, uses, secret) VALUES ('go', 2, 2), ('c', 0, 0)": None,
    "UPDATE IGNORE tags SET name = 'sql' WHERE name = 'go'; DELETE FROM visits": None,
    "REPLACE INTO tags (name, uses, secret) SELECT 'go', 2, 2 UNION SELECT 'c', 0, 0": None,
    "INSERT INTO users (email) VALUES ('a'), ('e'), ('e') ON DUPLICATE KEY UPDATE logins = logins + 1": {
        "users": (1, 1, 0)
    },
    "INSERT INTO users (email) VALUES ('d') ON DUPLICATE KEY UPDATE id = 40": None,
    "INSERT INTO posts (id) VALUES (1), (2), (1) "
    "ON DUPLICATE KEY UPDATE place = if(place = 1, 99, if(place = 2, 1, 2))": {"posts": (0, 2, 0)},
    "INSERT INTO posts (id, author) VALUES (7, 4); INSERT INTO visits VALUES (4, 7, 'n'); "
    "DELETE FROM users WHERE id = 4": {
        "users": (0, 0, 1),
        "posts": (1, 0, 1),
        "visits": (1, 0, 1),
    },
}


@pytest.fixture
def blog(each_mysql):
    each_mysql.script(BLOG)
    return Exactly(each_mysql)


def test_each_kind_of_write_is_counted_and_undone_exactly(blog, connect):
    blog.script("CREATE VIEW names AS SELECT id, name FROM users")
    db = connect(blog.url)
    for sql, expected in WRITES.items():
        found = counts(round_trip(blog, db, sql))
        assert found == (expected or found), sql
    round_trip(blog, db, "UPDATE users SET name = ? WHERE email = ? -- why?\n LIMIT ?", ["x", "b", 1])


def test_mariadbs_returning_is_undone(mysql, connect):
    mysql.script(BLOG)
    db = connect(mysql.url)
    for sql, expected in {
        "INSERT IGNORE INTO users (email) VALUES ('a'), ('e') RETURNING id": {"users": (1, 0, 0)},
        "REPLACE INTO users (id, email) VALUES (8, concat('d', left(uuid(), 0))) RETURNING id": {
            "users": (1, 0, 1)
        },
        "DELETE FROM tagged WHERE post > 1 RETURNING tag": {"tagged": (0, 0, 2)},
    }.items():
        assert counts(round_trip(Exactly(mysql), db, sql)) == expected


def random_statement(rng):
    id, other, tag = rng.randint(1, 7), rng.randint(1, 7), rng.choice(["sql", "SQL", "go", "Go", "c"])
    email = rng.choice("abcdefABC")
    return rng.choice(
        [
            f"INSERT IGNORE INTO users (id, email) VALUES ({id}, '{email}'), ({other}, '{email}{id}')",
            f"INSERT INTO users (email) VALUES ('{email}') ON DUPLICATE KEY UPDATE logins = logins + 1",
            f"REPLACE INTO users (id, email) VALUES ({id}, '{email}')",
            f"INSERT IGNORE INTO posts SELECT {id}, min(id), (SELECT max(id) FROM posts), {other}, 't' FROM users",
            f"INSERT INTO posts (author) SELECT id FROM users WHERE id > {id} LIMIT 2",
            f"REPLACE INTO tags (name, uses) VALUES ('{tag}', {id % 2})",
            f"INSERT IGNORE INTO tagged SELECT id, name, {id} FROM posts, tags WHERE id % 2 = {id % 2}",
            f"INSERT INTO visits SELECT author, id, '{tag}' FROM posts LIMIT {id}",
            f"UPDATE IGNORE users SET id = {other} WHERE id = {id}",
            "UPDATE users SET id = id + 1 ORDER BY id DESC",
            f"UPDATE IGNORE posts SET place = place + {id - 4} ORDER BY title, place LIMIT {other}",
            f"UPDATE IGNORE tags SET name = '{tag}' LIMIT 1",
            f"UPDATE users u JOIN posts p ON p.author = u.id SET u.name = '{tag}', p.title = u.email WHERE p.id > {id}",
            f"UPDATE visits SET page = '{tag}' WHERE post > {id} OR reader IS NULL LIMIT {other}",
            f"DELETE FROM users WHERE id = {id}",
            f"DELETE FROM posts WHERE place > {id} ORDER BY rand({other}) LIMIT 1",
            f"DELETE t FROM tagged t JOIN tags ON tag = name WHERE uses = {id % 2}",
            f"DELETE FROM visits WHERE page = '{tag}' LIMIT {other}",
        ]
    )


def test_seeded_random_writes_are_undone_to_identical_tables(blog, connect):
    rng, db, history = (
        random.Random(17),
        connect(blog.url, settings=ANY_SIZE),
        [],
    )
    for _ in range(30):
        before, sql = blog.dump(), "; ".join(random_statement(rng) for _ in range(rng.randint(1, 4)))
        result = db.run(sql)
        assert result.outcome == "completed", (sql, result.reason)
        after = blog.dump()
        if result.exit_code:
            assert after == before, sql
            continue
        growth = {count.table: count.inserted - count.deleted for count in result.counts}
        for table, (_, rows) in after.items():
            assert len(rows) - len(before[table][1]) == growth.get(table, 0), sql
        history.append((result.id, sql, before))
    assert len(history) > 22
    for id, sql, before in reversed(history):
        db.undo(id)
        assert blog.dump() == before, sql


VALUES = {
    "float": ["1.2345678", "-3.4028234e38", "1e-40"],
    "float(7, 3)": ["1.234"],
    "double": ["0.1e0 + 0.2e0", "5e-324", "-1.7976931348623157e308"],
    "decimal(65, 30)": ["'-12345678901234567890123456789012345.000000000000000000000000000001'"],
    "bigint unsigned": ["18446744073709551615"],
    "int(5) unsigned zerofill": ["7"],
    "bit(64)": ["18446744073709551615", "0"],
    "binary(3)": ["X'00ff'"],
    "longblob": ["X'00ff5c27'", "''"],
    "json": [
        '\'{"n": 18446744073709551615, "s": "\\\\u0000é"}\'',
        "'null'",
        "'[0.1, 1.0]'",
        "json_object('price', 1.50)",
    ],
    "geometry": ["st_geomfromtext('LINESTRING(0.1 2, 3 4.123456789012345)', 4326)"],
    "enum('', '2', '1')": ["''", "'1'", "'not a member'"],
    "set('a', 'b')": ["'b,a'", "''"],
    "date": ["'0000-00-00'", "'2020-00-05'", "'2021-02-31'"],
    "datetime(6)": ["'0000-00-00'", "'9999-12-31 23:59:59.999999'"],
    "timestamp(3) NULL": ["'0000-00-00'", "'2021-10-31 01:30:00.123'"],
    "time(6)": ["'-838:59:59'", "'-00:00:00.000001'"],
    "year": ["0", "2155"],
    "char(4)": ["'a '", "' '"],
    "varchar(4) CHARSET latin1": ["X'e981'", "'a '"],
    "varchar(4) CHARSET sjis": ["X'815f5c'"],
    "text CHARSET utf16": ["'😀'"],
    "varchar(4)": ["'😀\\0'"],
}


def test_every_type_comes_back_exactly_with_a_key_and_without(each_mysql, connect):
    store = Exactly(each_mysql)
    own = (
        {"inet6": ["'::1'"], "uuid": ["uuid()"]}
        if store.is_mariadb
        else {"vector(2)": ["to_vector('[0.1, 2]')"]}
    )
    values = VALUES | own
    names = [f"`c {n}```" for n in range(len(values))]
    columns = ", ".join(f"{name} {type}" for name, type in zip(names, values, strict=True))
    rows = ", ".join(
        f"({n}, {', '.join([*of, *['NULL'] * 4][n] for of in values.values())})" for n in range(5)
    )
    store.script(f"""SET sql_mode = 'ALLOW_INVALID_DATES,NO_AUTO_VALUE_ON_ZERO';
        CREATE TABLE keyed (id int AUTO_INCREMENT PRIMARY KEY, {columns}); INSERT INTO keyed VALUES {rows};
        CREATE TABLE loose (id int, {columns}); INSERT INTO loose SELECT * FROM keyed""")
    db = connect(store.url)
    done(db.run("SET time_zone = '-07:30'"))
    for table in ("keyed", "loose"):
        round_trip(store, db, f"DELETE FROM {table}")
        round_trip(store, db, f"UPDATE {table} SET {', '.join(f'{name} = NULL' for name in names)}")
        round_trip(store, db, f"UPDATE {table} SET id = id + 10")


@pytest.mark.parametrize("keys", ["usual", "odd"])
def test_a_key_of_any_type_finds_its_row(each_mysql, connect, keys):
    store = Exactly(each_mysql)
    chosen = {
        type: of for type, of in VALUES.items() if not any(w in type for w in ("blob", "text", "json", "geo"))
    }
    db = connect(store.url)
    done(db.run("SET time_zone = '+05:45'"))
    types = list(chosen)[keys == "odd" :: 2]
    columns = ", ".join(f"c{n} {type.removesuffix(' NULL')} NOT NULL" for n, type in enumerate(types))
    rows = ", ".join(f"({', '.join(chosen[type][end] for type in types)}, 0)" for end in (0, -1))
    store.script(f"""SET sql_mode = 'ALLOW_INVALID_DATES';
        CREATE TABLE t ({columns}, n int, PRIMARY KEY ({", ".join(f"c{n}" for n in range(len(types)))}));
        INSERT INTO t VALUES {rows}""")
    round_trip(store, db, "UPDATE t SET n = 1")
    round_trip(store, db, "DELETE FROM t")


def test_a_later_change_to_another_column_survives(blog, connect):
    db = connect(blog.url)
    for write in ["UPDATE users SET name = 'new' WHERE id = 4", "UPDATE users SET id = 9 WHERE id = 4"]:
        result = done(db.run(write))
        blog.script("UPDATE users SET logins = logins + 1 WHERE id > 3")
        later = blog.rows("SELECT logins, updated_at FROM users WHERE id > 3")[0]
        db.undo(result.id)
        assert blog.rows("SELECT id, name, logins, updated_at FROM users WHERE id > 3") == [(4, "Di", *later)]


def test_later_work_in_the_way_is_a_conflict(blog, connect):
    db = connect(blog.url)
    for write, later in [
        ("UPDATE users SET name = 'new'", "UPDATE users SET name = 'NEW' WHERE id = 2"),
        ("UPDATE users SET updated_at = '2020-01-01'", "UPDATE users SET updated_at = '2021-01-01'"),
        ("INSERT INTO users (id, email) VALUES (5, 'e')", "UPDATE users SET logins = 1 WHERE id = 5"),
        ("INSERT INTO users (id, email) VALUES (6, 'f')", "INSERT INTO posts (author) VALUES (6)"),
        ("INSERT INTO users (id, email) VALUES (7, 'g')", "INSERT INTO visits (reader) VALUES (7)"),
        ("INSERT INTO tags (name) VALUES ('new')", "INSERT INTO tagged VALUES (1, 'NEW', 0)"),
        ("UPDATE users SET id = 8 WHERE id = 4", "INSERT INTO posts (author) VALUES (8)"),
        ("UPDATE users SET email = 'z' WHERE id = 3", "UPDATE users SET email = 'C' WHERE id = 2"),
        ("UPDATE posts SET author = 1 WHERE author = 6", "DELETE FROM users WHERE id = 6"),
        ("DELETE FROM users WHERE id = 5", "INSERT INTO users (email) VALUES ('e')"),
        ("DELETE FROM tagged WHERE tag = 'go'", "DELETE FROM tags WHERE name = 'go'"),
        ("UPDATE visits SET page = 'p'", "UPDATE visits SET page = 'P' LIMIT 1"),
        ("UPDATE tags SET uses = 50", "ALTER TABLE tags ADD CHECK (uses > 9)"),
        ("DELETE FROM visits", "ALTER TABLE visits ADD COLUMN extra int"),
        ("DELETE FROM tagged", "DROP TABLE tagged"),
    ]:
        conflicts(blog, db, write, later)


def test_rows_that_had_no_parent_come_back_without_one(blog, connect):
    blog.script("SET foreign_key_checks = 0; INSERT INTO posts (id, author) VALUES (8, 8), (9, 9)")
    db = connect(blog.url)
    round_trip(blog, db, "DELETE FROM posts WHERE id = 9")
    round_trip(blog, db, "INSERT INTO users (id, email) VALUES (8, 'h')")
    done(db.run("SET foreign_key_checks = 0"))
    assert counts(round_trip(blog, db, "DELETE FROM users WHERE id = 1")) == {"users": (0, 0, 1)}


TRIGGERS = """
CREATE TABLE audit (id int AUTO_INCREMENT PRIMARY KEY, what text); CREATE TABLE log (what text);
CREATE TABLE docs (id int PRIMARY KEY, body text, made datetime, touched timestamp(6) NULL);
INSERT INTO docs VALUES (1, 'a', '2001-01-01', '2002-02-02 02:02:02.999999');
CREATE TRIGGER seen AFTER UPDATE ON tags FOR EACH ROW INSERT INTO audit (what) VALUES (new.name);
CREATE TRIGGER gone AFTER DELETE ON tags FOR EACH ROW
    BEGIN DO 'it''s'; INSERT INTO log VALUES (old.name); DO 'it''s'; END;
CREATE TRIGGER more AFTER INSERT ON tagged FOR EACH ROW UPDATE tags SET uses = uses + 1 WHERE name = new.tag;
CREATE TRIGGER fewer AFTER DELETE ON tagged FOR EACH ROW UPDATE tags SET uses = uses - 1 WHERE name = old.tag;
CREATE TRIGGER made BEFORE INSERT ON docs FOR EACH ROW SET new.made = now(), new.touched = now(6);
CREATE TRIGGER touched BEFORE UPDATE ON docs FOR EACH ROW SET NEW.touched = CURRENT_TIMESTAMP(6);
"""


def test_what_triggers_write_is_counted_and_undone(blog, connect):
    blog.script(TRIGGERS)
    db = connect(blog.url)
    for sql, expected in {
        "UPDATE tags SET uses = 9": {"tags": (0, 2, 0), "audit": (2, 0, 0)},
        "INSERT INTO tagged VALUES (2, 'go', 0)": {
            "tagged": (1, 0, 0),
            "tags": (0, 1, 0),
            "audit": (1, 0, 0),
        },
        "DELETE FROM tags WHERE name = 'sql'": {"tags": (0, 0, 1), "tagged": (0, 0, 2), "log": (1, 0, 0)},
        "UPDATE docs SET body = 'b'": {"docs": (0, 1, 0)},
        "DELETE FROM docs": {"docs": (0, 0, 1)},
    }.items():
        assert counts(round_trip(blog, db, sql)) == expected
    result = done(db.run("UPDATE docs SET body = 'b'"))
    blog.script("UPDATE docs SET made = NULL")
    db.undo(result.id)
    assert blog.rows("SELECT body, made FROM docs") == [("a", None)]


def test_a_trigger_that_would_bend_or_stop_the_undo_asks(blog, connect):
    blog.script("""CREATE TRIGGER version BEFORE UPDATE ON tagged FOR EACH ROW SET new.weight = old.weight + 1;
        CREATE TRIGGER today BEFORE UPDATE ON posts FOR EACH ROW SET new.title = curdate();
        UPDATE posts SET title = '';
        CREATE TRIGGER kept BEFORE DELETE ON tags FOR EACH ROW SIGNAL SQLSTATE '45000'""")
    db, before = connect(blog.url), blog.dump()
    for sql in [
        "UPDATE tagged SET weight = 0",
        "UPDATE posts SET place = -id",
        "INSERT INTO tags (name) VALUES ('c')",
    ]:
        assert held(db, sql, "trial of the undo").counts
    assert blog.dump() == before
    result = done(connect(blog.url, approver=yes).run("INSERT INTO tags (name) VALUES ('c')"))
    with pytest.raises(executor.JournalError, match="cannot be undone"):
        db.undo(result.id)


def test_a_small_write_to_a_large_table_reads_only_what_it_touches(blog, connect):
    blog.script("""CREATE TABLE digits (d int);
        INSERT INTO digits VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9);
        CREATE VIEW many AS SELECT 100 + a.d + 10 * b.d + 100 * c.d + 1000 * e.d AS n
            FROM digits a, digits b, digits c, digits e WHERE e.d < 3;
        INSERT INTO users (id, email) SELECT n, n FROM many; INSERT INTO posts (id, author) SELECT n, n FROM many;
        INSERT INTO visits SELECT n, n, 'p' FROM many; CREATE TABLE audit (id serial) SELECT n AS id FROM many;
        CREATE TRIGGER seen AFTER UPDATE ON posts FOR EACH ROW INSERT INTO audit VALUES (NULL);
        ANALYZE TABLE users, posts, visits, audit""")
    db = connect(blog.url)
    for sql in [
        "INSERT INTO users (email) VALUES ('new')",
        "INSERT INTO visits VALUES (500, 500, 'q')",
        "UPDATE users SET id = 9000 WHERE id = 500",
        "UPDATE posts SET title = 'x' WHERE id = 500",
        "DELETE FROM users WHERE email = '500'",
        "DELETE FROM posts WHERE id IN (2, 3)",
        "REPLACE INTO posts (id, author) VALUES (500, 501)",
        "INSERT INTO users (email) VALUES ('500'), ('500') ON DUPLICATE KEY UPDATE logins = logins + 1",
    ]:
        before = rows_read(blog)
        db.undo(done(db.run(sql)).id)
        assert rows_read(blog) - before < 2500, sql


def test_many_rows_are_undone_unless_their_copy_does_not_fit(each_mysql, connect):
    each_mysql.fill("jobs", 1200)
    sql = "UPDATE jobs SET n = -n; DELETE FROM jobs WHERE id % 3 = 0"
    round_trip(each_mysql, connect(each_mysql.url, settings=ANY_SIZE), sql)
    db = connect(each_mysql.url, settings=f"limits.journal_file_bytes = 200\n{ANY_SIZE}")
    assert counts(held(db, sql, "limits.journal_file_bytes")) == {"jobs": (0, 1199, 400)}
