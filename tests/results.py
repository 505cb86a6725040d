"""A pytest plugin for scripts/lib/vm: it reports each test as it ends, and leaves out those that have passed."""

import json
import os
from pathlib import Path

import pytest

MARK = "@result "
_failures = {}


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    passed = set(json.loads(Path(os.environ["EXECUTOR_TEST_PASSED"]).read_text()))
    items[:] = [item for item in items if item.nodeid not in passed]


def pytest_runtest_logreport(report):
    if not report.passed:
        _failures.setdefault(report.nodeid, report.longreprtext)
    if report.when == "teardown":
        row = {"test": report.nodeid, "failure": _failures.pop(report.nodeid, None)}
        print(f"\n{MARK}{json.dumps(row)}", flush=True)
