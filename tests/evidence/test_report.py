"""The report, as a real browser sees it, and agent text on the terminal."""

import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from executor import Answer, Evidence

MARKUP = '</pre></code><img src=x onerror="document.body.dataset.owned=1">'
MARKUP += "<script>document.write('<b id=owned>')</script>"
CONTROLS = "\x1b]0;title\x07\x1b[2J\u202etxt.exe\u2066"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def records(self):
        return [a["id"] for _, a in self.elements if "record" in (a.get("class") or "") and "hidden" not in a]


def in_browser(path, query=""):
    chromium = shutil.which("chromium")
    assert chromium, "this test needs chromium on PATH"
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    profile = f"--user-data-dir={path.parent / 'profile'}"
    command = [
        chromium,
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        profile,
        path.as_uri() + query,
    ]
    return Page(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def evidence(*arguments):
    command = [sys.executable, "-m", "executor", "evidence", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def hostile(open_box, project):
    """Records with markup and control characters in every place that an agent can fill."""
    (project / "notes").write_text("old line\n")
    box = open_box(
        settings='extends = "strict"\n[evidence]\noutput = true',
        approver=lambda request: Answer(True, by=MARKUP, note=CONTROLS),
        task_id=f'"><svg onload=1>{CONTROLS}',
    )
    box.run(f"tee notes '<i>{CONTROLS}' # {MARKUP}", stdin=f"{MARKUP}{CONTROLS}\n")
    box.run(f"sudo rm '{CONTROLS}'")
    box.run("echo plain", task_id="other")
    return box


def test_the_page_shows_agent_text_as_text_and_its_filters_work(hostile, tmp_path):
    report = tmp_path / "report.html"
    assert evidence("report", "-o", report).returncode == 0
    assert not re.search("[\x1b\x07\u202e\u2066]", report.read_text())
    page = in_browser(report, "?tone=good&severity=L2&search=OLD+line")
    tags = [tag for tag, _ in page.elements]
    assert (tags.count("script"), {"img", "svg", "i", "link"} & set(tags)) == (1, set())
    assert not [a for _, a in page.elements if {"src", "data-owned"} & a.keys() or a.get("id") == "owned"]
    assert all(a["href"].startswith("#") for _, a in page.elements if "href" in a)
    for words in (f"+{MARKUP}", "-old line", "\\u202etxt.exe", "Chain verified", "Nothing ran.", "seccomp"):
        assert words in page.text
    assert page.records() == ["r1"] and "1 of 3" in page.text


def test_a_broken_chain_is_reported_on_the_page_and_by_status(hostile, tmp_path):
    export, key, report = (tmp_path / name for name in ("export.jsonl", "key.pem", "report.html"))
    key.write_text(evidence("key").stdout)
    export.write_text(evidence("export").stdout)
    assert evidence("verify", export, "--key", key).stdout.startswith("VERIFIED")
    export.write_text(export.read_text().replace('"outcome":"denied"', '"outcome":"completed"'))
    verdict = evidence("verify", export, "--key", key, "--json")
    assert (verdict.returncode, json.loads(verdict.stdout)["record"]) == (1, 2)
    assert evidence("summary", export, "--key", key, "-o", tmp_path / "summary.json").returncode == 1
    assert json.loads((tmp_path / "summary.json").read_text())["chain"]["valid"] is False
    Evidence(export, key).report(report)
    text = Page(report.read_text()).text
    assert ("Chain broken" in text, "Record 2 was edited" in text, text.count("not verified")) == (
        True,
        True,
        1,
    )


def test_a_mangled_record_breaks_no_reader(hostile, tmp_path):
    export, key = tmp_path / "export.jsonl", tmp_path / "key.pem"
    key.write_text(Evidence().key.pem)
    record = Evidence().latest()[-1]
    mangled = [record | {name: value} for name in record for value in (None, 7, "x", [7])]
    export.write_text("\n".join(map(json.dumps, [*mangled, [], 7])))
    assert Evidence(export, key).report(tmp_path / "report.html")["chain"]["record"] == 1


def test_the_terminal_gets_no_control_characters(hostile):
    shown = evidence("log").stdout + evidence("show", Evidence().latest()[-1]["id"][:6]).stdout
    assert "\\x1b[2J\\u202e" in shown and "Approved by" in shown
    assert not re.search("[\x1b\x07\u202e\u2066]", shown)
