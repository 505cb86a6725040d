"""Bad input to a database is refused, and says why."""

import pytest

from executor import Database, DatabaseUnavailable, InputError


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("sqlite:///:memory:", "must be a file"),
        ("sqlite:///a\0b", "no NUL"),
        ("mysql://ada@127.0.0.1/shop?colour=red", "has the option colour"),
        ("mysql://ada@127.0.0.1", "must end in the database's name"),
        ("mysql://ada@127.0.0.1:many/shop", "not a number"),
    ],
)
def test_a_bad_url_is_refused_before_any_connection(url, words):
    with pytest.raises(InputError, match=words):
        Database(url)


def test_a_database_that_is_not_there_is_named_without_its_password(outside):
    with pytest.raises(DatabaseUnavailable, match="cannot connect") as raised:
        Database(f"mysql://ada:made-up@localhost/shop?unix_socket={outside}/missing")
    assert "made-up" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "prefix", "words"),
    [
        ("sqlite:///shop.db", "agent", "has no roles"),
        ("postgresql://ada@localhost", "agent", "must end in the database's name"),
        ("postgresql://ada@localhost/shop", "a; b", "prefix must be"),
        ("postgresql://ada@localhost/a%0Ab", "agent", "control characters"),
    ],
)
def test_no_roles_are_made_for_names_that_cannot_be_quoted(url, prefix, words):
    with pytest.raises(InputError, match=words):
        Database.setup_sql(url, prefix=prefix)


def test_a_database_refuses_what_it_cannot_plan_bind_undo_or_find(sqlite, connect):
    sqlite.fill("t", 1)
    db = connect(sqlite.url)
    with pytest.raises(InputError, match="cannot be planned"):
        db.plan("SELECT 'unclosed")
    with pytest.raises(InputError, match="must be a list"):
        db.run("SELECT ?", {"a": 1})
    db.run("UPDATE t SET n = 5 WHERE id = 0")
    with pytest.raises(InputError, match="read-only"):
        connect(sqlite.url, "read-only").undo()
    assert sqlite.value("SELECT n FROM t") == 5
    sqlite.path.unlink()
    with pytest.raises(DatabaseUnavailable, match="cannot open"):
        db.schema()
