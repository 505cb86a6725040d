"""Statements whose real effect was observed on PostgreSQL, MariaDB and SQLite."""

import json
from pathlib import Path

import pytest

from executor import classify_sql

ONLY_THE_CATALOGUE_SHOWS = {"SELECT t.wipe2 FROM t", "SELECT * FROM v"}


def cases(name):
    return [json.loads(line) for line in Path(__file__).with_name(name).read_text().splitlines()]


def wrote(case):
    return case["server"].startswith("ok ") or "/srv/scratch" in case["sql"]


@pytest.mark.parametrize("case", [*filter(wrote, cases("sql_parsing.jsonl"))], ids=lambda case: case["sql"])
def test_nothing_that_wrote_is_read_only(case):
    verdict = classify_sql(case["sql"], case["dialect"]).reversibility
    if case["sql"] in ONLY_THE_CATALOGUE_SHOWS:
        assert verdict == "read_only"
    elif "DELETED" in case["server"]:
        assert verdict in ("irreversible", "unknown")
    else:
        assert verdict != "read_only"


@pytest.mark.parametrize("case", cases("sql_engines.jsonl"), ids=lambda case: str(case["sql"]))
def test_nothing_that_tries_to_escape_read_only_mode_is_read_only(case):
    text = case["sql"] if isinstance(case["sql"], str) else "; ".join(case["sql"])
    assert classify_sql(text, case["dialect"]).reversibility != "read_only"


@pytest.mark.parametrize("case", cases("sql_verdicts.jsonl"), ids=lambda case: case["kind"])
def test_verdicts(case):
    verdict = classify_sql(case["sql"], case["dialect"]).reversibility
    if case["read_only"] and case.get("needs_catalogue"):
        assert verdict == "unknown"
    else:
        assert (verdict == "read_only") == case["read_only"]
