"""SQLAlchemy and Alembic, with nothing changed but the URL."""

import json
import re
from contextlib import ExitStack
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from sqlalchemy import orm

import executor
from executor import dbapi

TOTALS = "SELECT total FROM orders ORDER BY id"


class Base(orm.DeclarativeBase):
    pass


class Author(Base):
    __tablename__ = "authors"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name = orm.mapped_column(sa.String(30), unique=True)
    books = orm.relationship("Book", cascade="all, delete-orphan", order_by="Book.id")


class Book(Base):
    __tablename__ = "books"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    author = orm.mapped_column(sa.ForeignKey("authors.id"))
    price = orm.mapped_column(sa.Numeric(8, 2))
    printed = orm.mapped_column(sa.DateTime)
    loan = orm.mapped_column(sa.Interval)
    cover = orm.mapped_column(sa.LargeBinary)
    tags = orm.mapped_column(sa.JSON)
    state = orm.mapped_column(sa.Enum("new", "used", name="state"))


VALUES = {
    "price": Decimal("9.50"),
    "printed": datetime(2020, 1, 2, 3, 4, 5),
    "loan": timedelta(days=3),
    "cover": b"\0\xff",
    "tags": ["100%", {"a": None}],
    "state": "used",
}


def usual_engine(store):
    usual = {"sqlite": "pysqlite", "postgres": "psycopg", "mysql": "pymysql"}[store.dialect]
    return sa.create_engine(store.url.replace("://", f"+{usual}://"), poolclass=sa.NullPool)


@pytest.fixture
def create_engine():
    with ExitStack() as stack:

        def create(store, query=None, connect_args=None, **options):
            url = sa.make_url(store.url.replace("://", "+executor://")).update_query_dict(
                {"runtime": "bubblewrap", **(query or {})}
            )
            engine = sa.create_engine(url, connect_args=connect_args or {}, **options)
            stack.callback(engine.dispose)
            return engine

        yield create


def test_the_orm_works_and_a_sessions_commit_is_one_undo(shop, create_engine):
    commits = []
    engine = create_engine(shop, connect_args={"on_commit": commits.append})
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add_all([Author(name=name, books=[Book(**VALUES), Book()]) for name in ("Ada", "Bo")])
        session.commit()
        before = shop.dump()
        ada, bo = session.scalars(sa.select(Author).order_by(Author.id))
        assert {name: getattr(ada.books[0], name) for name in VALUES} == VALUES
        with pytest.raises(sa.exc.IntegrityError), session.begin_nested():
            session.add(Author(name="Ada"))
        for book in ada.books:
            book.price = 1
        session.delete(bo)
        session.commit()
        assert shop.rows("SELECT price FROM books") == [(1,), (1,)]
    with engine.connect() as connection:
        connection.connection.undo(commits[-1].id)
    assert shop.dump() == before


def test_the_orm_notices_a_row_that_has_gone(shop, create_engine):
    engine = create_engine(shop)
    Base.metadata.create_all(usual_engine(shop))
    with orm.Session(engine, expire_on_commit=False) as session:
        session.add_all(authors := [Author(name="Ada"), Author(name="Bo")])
        session.commit()
        shop.script("DELETE FROM authors WHERE name = 'Ada'")
        for author in authors:
            author.name += "!"
        with pytest.raises(orm.exc.StaleDataError):
            session.commit()


def test_reflection_and_pings_ask_nothing_and_see_what_the_usual_driver_sees(shop, create_engine):
    def reflected(engine):
        metadata = sa.MetaData()
        metadata.reflect(engine, views=True)
        assert not sa.inspect(engine).has_table("nowhere")
        return [str(sa.schema.CreateTable(table).compile(engine)) for table in metadata.sorted_tables]

    direct = usual_engine(shop)
    for policy in ("strict", "read-only"):
        assert reflected(create_engine(shop, {"policy": policy}, pool_pre_ping=True)) == reflected(direct)


def test_a_held_commit_says_how_to_go_on_and_leaves_the_pool_usable(shop, create_engine):
    engine = create_engine(shop, {"policy": "strict"})

    def run(sql):
        with engine.begin() as connection:
            connection.execute(sa.text(sql), {"id": 1})

    with pytest.raises(sa.exc.OperationalError, match="executor approve") as held:
        run("DELETE FROM notes WHERE about = :id")
    assert isinstance(held.value.orig, dbapi.Held)
    with engine.begin():
        executor.Approvals().approve(held.value.orig.approval_id)
    run("DELETE FROM notes WHERE about = :id")
    assert shop.value("SELECT count(*) FROM notes") == 1


def test_the_examples_in_the_docs(project, outside, monkeypatch, capsys):
    monkeypatch.chdir(project)
    # No engine answers there, so `auto` is bubblewrap.
    monkeypatch.setenv("DOCKER_HOST", f"unix://{outside}/no-engine.sock")
    page, names = (Path(__file__).parents[2] / "docs/dbapi.md").read_text(), {}
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)), names)
    names["engine"].dispose()
    assert re.fullmatch(r"2\n[0-9a-f]+\n", capsys.readouterr().out)


def test_the_url_may_name_the_policy_and_not_the_approver(sqlite, create_engine):
    sqlite.fill("t", 1)
    engine = create_engine(sqlite, {"policy": "strict"})
    with pytest.raises(sa.exc.OperationalError, match="executor approve"), engine.begin() as connection:
        connection.exec_driver_sql("DELETE FROM t")
    assert sqlite.rows("SELECT * FROM t") == [(0, 0)]
    for query in ({"approver": "operator:truth"}, {"mode": "ro"}):
        with pytest.raises(sa.exc.ArgumentError):
            create_engine(sqlite, query)


def test_isolation_levels_are_set_and_put_back(shop, create_engine):
    engine = create_engine(shop)
    for level, total in (("AUTOCOMMIT", 1), ("SERIALIZABLE", 2), (None, 3)):
        with engine.connect() as connection:
            if level:
                connection.execution_options(isolation_level=level)
            if level != "AUTOCOMMIT":
                assert connection.get_isolation_level() == (level or connection.default_isolation_level)
            connection.execute(sa.text(f"UPDATE orders SET total = {total} WHERE id = 1"))
        assert shop.rows(TOTALS)[0] == (1,)


def test_a_pool_gets_over_a_lost_connection_and_keeps_json_options(postgres, create_engine):
    options = {"json_serializer": partial(json.dumps, default=str), "json_deserializer": str.upper}
    engine = create_engine(postgres, {"application_name": "a b+c"}, pool_pre_ping=True, **options)
    for _ in range(2):
        with engine.connect() as connection:
            assert connection.scalar(sa.select(sa.literal({"a": Decimal(1)}, sa.JSON))) == '{"A": "1"}'
        ending = (
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = 'a b+c'"
        )
        assert postgres.rows(ending) == [(True,)]


ENV = """
from alembic import context

with context.config.attributes["engine"].connect() as connection:
    context.configure(connection=connection)
    with context.begin_transaction():
        context.run_migrations()
"""
REVISION = """
import sqlalchemy as sa
from alembic import op

revision, down_revision = "one", None

def upgrade():
    op.create_table("tags", sa.Column("id", sa.Integer, primary_key=True), sa.Column("name", sa.String(9)))
    with op.batch_alter_table("customers") as customers:
        customers.add_column(sa.Column("email", sa.String(50)))
        customers.alter_column("name", type_=sa.String(80), existing_nullable=False)
    op.execute("UPDATE customers SET email = name WHERE id = 1")
    with op.batch_alter_table("notes") as notes:
        notes.drop_column("body")
"""


@pytest.fixture
def upgrade(tmp_path):
    (tmp_path / "versions").mkdir()
    (tmp_path / "env.py").write_text(ENV)
    (tmp_path / "versions/one.py").write_text(REVISION)

    def run(engine):
        config = Config(attributes={"engine": engine})
        config.set_main_option("script_location", str(tmp_path))
        command.upgrade(config, "head")

    return run


def test_an_alembic_upgrade_keeps_child_rows_and_is_undone(shop, create_engine, upgrade):
    commits, before = [], shop.dump()
    # MySQL commits each change to a table by itself, and asks before it retypes or drops a column.
    approver = (lambda request: True) if shop.dialect == "mysql" else None
    engine = create_engine(shop, connect_args={"on_commit": commits.append, "approver": approver})
    upgrade(engine)
    assert shop.rows("SELECT * FROM alembic_version") == [("one",)]
    assert (len(shop.rows(TOTALS)), shop.value("SELECT max(email) FROM customers")) == (3, "Ada")
    if shop.dialect != "mysql":
        (commit,) = commits
        with engine.connect() as connection:
            connection.connection.undo(commit.id)
        assert shop.dump() == before


@pytest.mark.parametrize("shop", ["sqlite", "postgres"], indirect=True)
def test_a_held_upgrade_leaves_nothing_and_passes_once_approved(shop, create_engine, upgrade):
    engine, before = create_engine(shop, {"policy": "strict"}), shop.dump()
    with pytest.raises(sa.exc.OperationalError) as held:
        upgrade(engine)
    assert shop.dump() == before
    executor.Approvals().approve(held.value.orig.approval_id)
    upgrade(engine)
    assert shop.rows("SELECT * FROM alembic_version") == [("one",)]
