"""Real programs in a real sandbox, seen from the servers' side: what was refused never arrived."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import executor
from tests.proxy.fixtures import BEARER, NETWORKED, company_ca, entry, names, own_settings, serve  # noqa: F401
from tests.proxy.servers import TOKEN, Echo, company_proxy, forge, packages
from tests.support import eventually, git, ok, repository, told, write

# ruff: noqa: F811

# These use the host's own programs, which an image need not have.
on_the_host = pytest.mark.parametrize("runtime", ["bubblewrap"])


class Person:
    def __init__(self):
        self.questions = []

    def __call__(self, request):
        self.questions.append(request.reason)
        return True


@pytest.fixture
def person():
    return Person()


@pytest.fixture
def api(serve):
    return serve(lambda arrival: (200, {}, json.dumps(arrival.headers).encode()), names=["api.test"])


@pytest.fixture
def api_box(open_box, entry, api, person):
    return open_box(settings=NETWORKED + entry("https://api.test", api, BEARER), approver=person)


def test_curl_gets_the_credential_and_the_sandbox_never_does(api_box, api):
    result = api_box.run('curl -sS -H "Authorization: Bearer $API_TOKEN" https://api.test/me')
    assert (result.exit_code, result.verified, result.contained) == (0, True, False), result
    assert api.log[0].headers["authorization"] == f"Bearer {TOKEN}"
    assert json.loads(result.stdout)["authorization"] == "Bearer " + "*" * len(TOKEN)
    assert [(r.url, r.status, r.credential) for r in result.requests] == [("https://api.test/me", 200, True)]
    assert {"broker refuses unlisted hosts", "no configured secret inside"} <= {
        check.name for check in result.verification.checks
    }
    search = "curl -so /tmp/me https://api.test/me; env; cat /proc/*/environ /proc/*/cmdline; "
    search += "find /opt/executor/settings /tmp ~ /etc/hosts /etc/gitconfig . -type f -exec cat {} +"
    everything = api_box.run(search)
    assert "API_TOKEN=executor-placeholder" in everything.stdout and not everything.truncated
    assert TOKEN not in json.dumps([everything.to_dict(), result.to_dict()])
    assert api_box.run("echo $API_TOKEN$https_proxy").contained


@on_the_host
def test_one_approval_sends_one_request(api_box, api, person):
    result = api_box.run("curl -sf --retry 2 --retry-all-errors -d name=x https://api.test/items")
    assert (result.exit_code, api.seen) == (0, ["POST /items"])
    assert len(person.questions) == 1 and "POST https://api.test/items" in person.questions[0]


@on_the_host
def test_a_script_gets_reads_without_the_credential_and_its_write_comes_back(api_box, api, project, person):
    write(
        project,
        {"Makefile": "all:\n\tcurl -sf https://api.test/a\n\tcurl -sf -X DELETE https://api.test/b\n"},
    )
    first = api_box.run("make -s")
    assert first.exit_code and api.seen == ["GET /a"] and "authorization" not in api.log[0].headers
    assert "DELETE https://api.test/b" in told(first)
    api_box.approve(first.requests[-1])
    assert [api_box.run("make -s").exit_code == 0 for _ in range(2)] == [True, False]
    assert api.seen.count("DELETE /b") == 1 and not person.questions
    with pytest.raises(executor.InputError):
        api_box.approve(first.requests[0])


@on_the_host
def test_an_unlisted_host_gets_the_line_that_lists_it(api_box, outside):
    result = api_box.run("curl -sS https://other.test/x")
    assert result.exit_code and result.contained
    assert f"executor policy allow https://other.test --policy {outside}/policy.toml" in told(result)


@on_the_host
def test_nobody_is_asked_about_a_write_that_could_not_be_sent(api_box, person):
    result = api_box.run("curl -d x https://other.test/x")
    assert (result.outcome, result.approval_id, person.questions) == ("held", None, [])
    assert "executor policy allow https://other.test" in result.reason
    # Here a yes lets the rest run.
    assert api_box.run("touch a; false && curl -d x https://other.test/x").changes
    assert len(person.questions) == 1


@on_the_host
def test_python_requests(api_box, api, project, person):
    for name in ("requests", "urllib3", "idna", "certifi"):
        shutil.copytree(Path(__import__(name).__file__).parent, project / "lib" / name)
    ok(api_box, "export PYTHONPATH=$PWD/lib PYTHONWARNINGS=ignore")
    code = "import requests; requests.get('https://api.test/me'); "
    code += "print(requests.post('https://api.test/p', json={'a': 1}).status_code)"
    assert ok(api_box, f'python3 -c "{code}"') == "200\n"
    assert (api.seen, len(person.questions)) == (["GET /me", "POST /p"], 1)
    assert {arrival.headers["authorization"] for arrival in api.log} == {f"Bearer {TOKEN}"}


@on_the_host
def test_run_python_reads_with_the_credential(api_box, api):
    result = api_box.run_python("import urllib.request\nurllib.request.urlopen('https://api.test/me').status")
    assert (result.stdout, api.log[0].headers["authorization"]) == ("200\n", f"Bearer {TOKEN}")


@pytest.fixture
def remote(outside, project):
    """A bare repository with main and keep, and a project whose feature branch is one commit ahead."""
    repository(project, {"a": "1\n"})
    git(project, "branch", "keep")
    git(outside, "clone", "-q", "--bare", project, "forge/app.git")
    git(project, "remote", "add", "origin", "git@git.test:app.git")
    git(project, "switch", "-qc", "feature")
    git(project, "commit", "-qm", "Work", "--allow-empty")
    return outside / "forge/app.git"


@pytest.fixture
def git_box(open_box, entry, serve, remote, person):
    server = serve(forge(remote.parent), names=["git.test"])
    settings = NETWORKED + entry("https://git.test/app", server, 'preset = "git-forge"', BEARER)
    return open_box(settings=settings, approver=person)


def branches(remote):
    return git(remote, "for-each-ref", "--format=%(refname:short)").split()


def test_git_fetches_unasked_and_pushes_with_one_question(git_box, remote, project, person):
    ok(git_box, "git fetch -q && git clone -q https://git.test/app.git /tmp/copy")
    assert not person.questions
    ok(git_box, "git push origin feature")
    assert len(person.questions) == 1 and "fast-forward refs/heads/feature" in person.questions[0]
    # Past git's 1 MiB buffer, a push is probed for first, and then sent in chunks.
    ok(
        git_box,
        "head -c 1500000 /dev/urandom > big && git add big && git commit -qm Big && git push -u origin HEAD",
    )
    assert git(remote, "rev-parse", "feature") == git(project, "rev-parse", "feature")
    assert len(person.questions) == 2


@on_the_host
def test_an_approved_push_touches_no_other_ref(git_box, remote, project):
    # The project's config, which the sandbox can write, sends the branch somewhere else.
    git(project, "config", "remote.origin.push", "refs/heads/feature:refs/heads/keep")
    before = git(remote, "for-each-ref")
    result = git_box.run("git push origin feature")
    assert result.exit_code and "executor: this write is not approved" in result.stderr
    assert git(remote, "for-each-ref") == before


@on_the_host
def test_a_job_or_a_redefined_git_cannot_use_the_approval(open_box, entry, serve, remote, project, person):
    server = serve(forge(remote.parent), names=["git.test"])
    login = 'credential = { env = "API_TOKEN", unknown_code = true }'
    box = open_box(settings=NETWORKED + entry("https://git.test", server, login), approver=person)
    job = (
        "while [ ! -e go ]; do sleep 0.02; done; git push origin :keep; git push origin feature; touch tried"
    )
    write(project, {"Makefile": f"all:\n\t{job}\n", "Other": "all:\n\t/usr/bin/git push origin :keep\n"})
    ok(box, "make >/dev/null 2>&1 &")
    result = box.run("touch go; while [ ! -e tried ]; do sleep 0.02; done; git push origin feature")
    assert sorted(r.allowed for r in result.requests if r.writes) == [False, False, True]
    ok(
        box,
        "mkdir bin; printf '#!/bin/sh\\nexec make -f Other' > bin/git; chmod +x bin/git; PATH=$PWD/bin:$PATH",
    )
    result = box.run("git push origin feature")
    assert "delete refs/heads/keep" in told(result)
    assert branches(remote) == ["feature", "keep", "main"]


@on_the_host
def test_a_rewritten_branch_needs_its_own_approval(git_box, remote, project, person):
    ok(git_box, "git push -q origin feature && git commit -q --amend --allow-empty -m Reworded")
    write(project, {"Makefile": "all:\n\tgit push -f origin feature\n"})
    result = git_box.run("make; git push origin feature")
    [refused] = [request for request in result.requests if request.approvable]
    assert "overwrite refs/heads/feature" in str(refused.permit)
    assert git(remote, "log", "-1", "--format=%s", "feature") == "Work\n"
    git_box.approve(refused)
    ok(git_box, "make")
    assert git(remote, "log", "-1", "--format=%s", "feature") == "Reworded\n"


@pytest.fixture
def indexes(serve, own_settings, company_ca, monkeypatch):
    """The user's pip and npm name an index behind the company's proxy, whose files lie on another host."""
    index = serve(packages("https://files.test"), names=["index.test"])
    files = serve(packages(), names=["files.test"])
    proxy = serve(company_proxy({"index.test:443": index, "files.test:443": files}))
    monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy.address}")
    pip = f"[install]\nindex-url = https://me:hunter2@index.test/simple\nextra-index-url =\ncert = {company_ca}\n"
    npm = f"registry=https://index.test/npm/\n//index.test/npm/:_authToken=hunter2\ncafile={company_ca}\n"
    write(own_settings, {"pip.conf": pip, ".npmrc": npm})
    return index, files


@pytest.mark.parametrize("runtime", ["docker"])
def test_pip_installs_under_the_shipped_policy(open_box, indexes):
    box = open_box(policy="networked")
    result = box.run("pip install -q alpha && python -c 'import alpha' && env")
    assert result.exit_code == 0 and "hunter2" not in result.stdout, result
    assert indexes[1].seen == ["GET /files/alpha-1.0-py3-none-any.whl"]
    assert not any("authorization" in arrival.headers for server in indexes for arrival in server.log)


@on_the_host
def test_uv_and_npm_install_under_the_shipped_policy(open_box, indexes, project):
    shutil.copy(Path(sys.executable).parent / "uv", project / "uv")
    write(project, {"package.json": "{}"})
    box = open_box(policy="networked")
    ok(box, "./uv pip install -q beta && python -c 'import beta'")
    result = box.run("npm install @acme/answer && node -p 'require(\"@acme/answer\")'")
    assert result.stdout.endswith("42\n") and all(request.allowed for request in result.requests), result
    assert "POST /npm/-/npm/v1/security/advisories/bulk" in indexes[0].seen


@on_the_host
def test_an_index_on_the_hosts_loopback(open_box, serve, monkeypatch):
    index = serve(packages())
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{index.address}/simple/")
    ok(open_box(policy="networked"), "pip install -q alpha")
    assert index.seen[-1] == "GET /files/alpha-1.0-py3-none-any.whl"


@on_the_host
def test_a_failed_install_names_the_flag(box, indexes):
    result = box.run("pip install alpha")
    assert result.exit_code and result.contained and "--policy networked" in told(result)
    assert not indexes[0].log


@on_the_host
def test_npm_publishes_with_one_question(open_box, serve, entry, project, person):
    registry = serve(packages(), names=["npm.test"])
    write(project, {"package.json": '{"name": "@acme/new", "version": "1.0.0"}'})
    settings = NETWORKED + entry("https://npm.test/npm", registry, 'preset = "npm-registry"', BEARER)
    ok(open_box(settings=settings, approver=person), "npm publish")
    assert (registry.seen[-1], len(person.questions)) == ("PUT /npm/@acme%2fnew", 1)
    assert registry.log[-1].headers["authorization"] == f"Bearer {TOKEN}"


def test_plain_tcp_is_a_write(open_box, serve, entry, person):
    database = serve(kind=Echo)
    box = open_box(settings=NETWORKED + entry("tcp://db.test:5432", database), approver=person)
    code = "import socket\nprint(socket.create_connection(('db.test', 5432)).recv(6))"
    assert box.run_python(code).stdout == "b'hello\\n'\n"
    assert (database.connections, len(person.questions)) == (1, 1)


@on_the_host
def test_the_attach_stream_carries_requests_too(open_box, entry, api):
    box = open_box(
        settings=NETWORKED + '[sandbox]\nobserver = "guest"\n' + entry("https://api.test", api, BEARER)
    )
    assert "authorization" in ok(box, "curl -sS https://api.test/me")


@on_the_host
def test_a_granted_job_leaves_later_commands_uncontained(api_box, api):
    ok(api_box, "(while [ ! -e go ]; do sleep 0.02; done; curl -s https://api.test/late) &")
    assert not api_box.run("touch go").contained
    eventually(lambda: api.seen == ["GET /late"] and api_box.run("true").contained)


def test_an_isolated_command_loads_nothing_of_the_proxy(project, outside):
    code = (
        "import executor, sys, threading\n"
        f"with executor.Sandbox({str(project)!r}, 'networked', 'bubblewrap') as box:\n"
        "    assert box.run('echo hi').contained\n"
        "print([name for name in sys.modules if name.startswith(('executor.proxy', 'h11'))])"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    # That module only decides whether the rest is needed.
    assert loaded == "['executor.proxy', 'executor.proxy.network']\n"
