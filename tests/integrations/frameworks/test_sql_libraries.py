"""pandas and LangChain's SQL tools, with nothing changed but the URL."""

import re
import sqlite3
from contextlib import closing

import pandas
import pytest
import sqlalchemy
from langchain_community.tools import QuerySQLDatabaseTool
from langchain_community.utilities import SQLDatabase

import executor


@pytest.fixture
def url(project):
    with closing(sqlite3.connect(project / "shop.db")) as own:
        own.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, note TEXT)")
        own.executemany("INSERT INTO orders VALUES (?, 'a')", [(id,) for id in range(12_000)])
        own.commit()
    return f"sqlite+executor:///{project}/shop.db?runtime=bubblewrap"


def test_pandas_reads_every_row_and_a_replaced_table_comes_back(url):
    engine = sqlalchemy.create_engine(url)
    assert len(pandas.read_sql("SELECT * FROM orders", engine)) == 12_000
    times = pandas.to_datetime(["2020-01-02 03:04:05", None, "2021-01-01 00:00:00"])
    frame = pandas.DataFrame({"n": [1, 2, 3], "x": [0.5, None, 1e300], "s": ["100%", "é", None], "at": times})
    assert frame.to_sql("frame", engine, index=False) == 3
    frame.head(1).to_sql("frame", engine, index=False, if_exists="replace", method="multi")
    assert len(pandas.read_sql_table("frame", engine)) == 1
    with engine.connect() as connection:
        connection.connection.undo()
    pandas.testing.assert_frame_equal(pandas.read_sql_table("frame", engine), frame, check_dtype=False)
    engine.dispose()


def test_a_langchain_agent_is_told_what_is_held_and_its_retry_passes(url):
    engine = sqlalchemy.create_engine(url)
    database = SQLDatabase(engine)
    tool = QuerySQLDatabaseTool(db=database)
    assert "CREATE TABLE orders" in database.get_table_info()
    answer = tool.invoke("DELETE FROM orders WHERE id >= 10")
    assert "11,990" in answer
    assert tool.invoke("SELECT count(*) FROM orders") == "[(12000,)]"
    executor.Approvals().approve(re.search(r"executor approve (\w+)", answer)[1])
    assert tool.invoke("DELETE FROM orders WHERE id >= 10") == ""
    assert tool.invoke("SELECT count(*) FROM orders WHERE note LIKE '%a%'") == "[(10,)]"
    engine.dispose()
