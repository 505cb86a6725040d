"""How much SQL the classifier can account for, and how fast.

    python benchmarks/classify_sql.py [--data DIR]

DIR holds two files of JSON lines with `sql`. pg_regress.jsonl is PostgreSQL 16's regression SQL (PostgreSQL
Licence, from github.com/pganalyze/libpg_query), with `pg_node`, the root of PostgreSQL's own parse tree, and
`contains`, the writing nodes below it. bird_reads.jsonl is the gold queries of github.com/bird-bench/mini_dev
(CC BY-SA 4.0). Without DIR, the project's own cases are used. The rules were developed on all of these.
"""

import argparse
import json
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import sqlglot

from executor import Reversibility, classify_sql
from executor.classify.sql import tree

CASES = Path(__file__).parents[1] / "tests/classify/sql/sql_parsing.jsonl"
MAY_ONLY_READ = {"SelectStmt", "VariableShowStmt", "ExplainStmt", "CopyStmt"}
ONE_ROW = "SELECT id, name FROM customers WHERE id = 7"


def load(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def confusion(name: str, rows: list[dict[str, Any]]) -> int:
    """Prints the matrix, and returns how many statements that PostgreSQL parses as writes are read_only."""
    matrix: dict[str, Counter[str]] = defaultdict(Counter)
    unread = wrong = 0
    for row in rows:
        classification = classify_sql(row["sql"], row["dialect"])
        node = row.get("pg_node")
        if node == "SelectStmt" and row["contains"]:
            node += " that writes or locks"
        matrix["all"][classification.reversibility] += 1
        unread += classification.syntax_error is not None
        if node:
            matrix[node][classification.reversibility] += 1
            wrong += classification.reversibility == "read_only" and node not in MAY_ONLY_READ
    print(f"\n{name:34}" + "".join(f"{label:>14}" for label in Reversibility))
    for node, counts in sorted(matrix.items(), key=lambda item: -item[1].total()):
        print(f"{node:34}" + "".join(f"{counts[label]:14}" for label in Reversibility))
    print(f"unknown: {matrix['all']['unknown'] / len(rows):.1%}; not read: {unread / len(rows):.1%}")
    return wrong


def first_sight(text: str) -> None:
    tree.read_cached.cache_clear()
    classify_sql(text)


def parse_only(text: str) -> None:
    with suppress(Exception):
        sqlglot.parse(text, read="postgres")


def speed(name: str, texts: list[str]) -> None:
    contenders: dict[str, Callable[[str], object]] = {
        "new shape": first_sight,
        "shape seen before": classify_sql,
        "sqlglot.parse alone": parse_only,
    }
    times = defaultdict(list)
    for text in texts:
        for contender, function in contenders.items():
            start = time.perf_counter()
            function(text)
            times[contender].append(time.perf_counter() - start)
    medians = (f"{contender} {statistics.median(each) * 1e6:.0f}" for contender, each in times.items())
    print(f"{name}, median µs: {', '.join(medians)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="DIR")
    data = parser.parse_args().data
    paths = [data / "pg_regress.jsonl", data / "bird_reads.jsonl"] if data else [CASES]
    corpora = {path.stem: load(path) for path in paths}
    wrong = sum(confusion(name, rows) for name, rows in corpora.items())
    print(f"\nwriting nodes called read_only: {wrong}\n" if data else "")
    speed("one-row read", [ONE_ROW] * 2000)
    for name, rows in corpora.items():
        speed(name, [row["sql"] for row in rows if row["dialect"] == "postgres"])
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
