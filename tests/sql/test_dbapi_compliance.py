"""The DB-API 2.0 compliance suite, on every engine."""

import unittest

import dbapi20
import pytest

from executor import dbapi

EXCLUDED = {
    "test_nextset": "the suite leaves it to each driver; test_dbapi.py has ours",
    "test_setoutputsize": "the suite leaves it to each driver, and ours does nothing",
    "test_non_idempotent_close": "a second close() does nothing, as in sqlite3 and psycopg",
}
_NO_ERROR = "fetching where there is no result gives no rows, as in the usual driver"
_LENIENT = dict.fromkeys(("test_fetchone", "test_fetchmany", "test_fetchall"), _NO_ERROR)
AS_THE_USUAL_DRIVER = {
    "sqlite": _LENIENT | {"test_description": "a column has no type, as in sqlite3"},
    "mysql": _LENIENT,
    "postgres": {},
}


@pytest.mark.parametrize("engine", ["sqlite", "postgres", "mysql"])
def test_the_suite_fails_only_where_it_is_known_to(engine, request):
    store = request.getfixturevalue(engine)
    opened = []

    class Suite(dbapi20.DatabaseAPI20Test):
        driver = dbapi
        connect_args = (store.url,)
        connect_kw_args = {"runtime": "bubblewrap", "approver": lambda request: True}  # noqa: RUF012

        def tearDown(self):
            for connection in opened:
                connection.close()
            store.script("DROP TABLE IF EXISTS dbapi20test_booze; DROP TABLE IF EXISTS dbapi20test_barflys")

        def _connect(self):
            opened.append(super()._connect())
            return opened[-1]

    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(Suite).run(result)
    failed = {test.id().rpartition(".")[2]: trace for test, trace in result.errors + result.failures}
    expected = EXCLUDED | AS_THE_USUAL_DRIVER[engine]
    assert result.testsRun >= 36
    assert failed.keys() == expected.keys(), "\n".join(
        failed[name] for name in failed.keys() - expected.keys()
    )
