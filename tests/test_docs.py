"""The docs name only tests and pages that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_promise_names_tests_that_exist():
    sources = "\n".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    defined = set(re.findall(r"def (test_\w+)", sources))
    promises = re.findall(r"(?m)^\| (\d+) \|(.*)$", (ROOT / "docs/guarantees.md").read_text())
    assert [int(number) for number, _ in promises] == list(range(1, len(promises) + 1))
    assert promises
    for number, row in promises:
        named = set(re.findall(r"`(test_\w+)`", row))
        assert named, number
        assert named <= defined, number


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([\w./-]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
