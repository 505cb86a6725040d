"""Who may use the way out of a sandbox, on both transports."""

import hashlib
import os

import pytest

from tests.proxy.fixtures import company_ca, entry, names, own_settings, serve  # noqa: F401
from tests.support import ok, write

# ruff: noqa: F811

BODY = os.urandom(8 << 20)
TRANSPORTS = {"socket": "", "attach stream": '[sandbox]\nobserver = "guest"\n'}


@pytest.fixture
def api(serve):
    return serve(
        lambda arrival: (200, {}, BODY if arrival.headers.get("x-large") else b"ok"), names=["api.test"]
    )


@pytest.fixture(params=[pytest.param("socket", marks=pytest.mark.local), "attach stream"])
def box(request, open_box, entry, api):
    # Under strict, unknown code has no network.
    settings = 'extends = "strict"\n' + TRANSPORTS[request.param] + entry("https://api.test", api)
    return open_box(settings=settings, approver=lambda request: True)


def test_an_isolated_job_never_gets_through_on_a_later_grant(box, api, project):
    attempt = ". ./variables; curl -sS https://api.test/job 2>refusal; touch tried"
    write(project, {"Makefile": f"all:\n\tuntil [ -e go ]; do sleep 0.01; done; {attempt}\n"})
    assert box.run("make >/dev/null 2>&1 &").contained
    granted = "export -p > all; sed 's/^declare -x/export/' all > variables; touch go; "
    assert ok(box, granted + "until [ -e tried ]; do sleep 0.01; done; curl -sS https://api.test/own") == "ok"
    assert api.seen == ["GET /own"]
    assert "403" in (project / "refusal").read_text()
    assert ok(box, "ls /opt/executor/settings | grep -c sock; echo $https_proxy") == "0\n\n"


def test_large_and_parallel_transfers_arrive_whole(box):
    fetch = "curl -sS -H 'X-Large: 1' https://api.test/large | sha256sum"
    digests = ok(box, f"for n in 1 2 3 4; do {fetch} & done; wait").split()[::2]
    assert digests == [hashlib.sha256(BODY).hexdigest()] * 4
