"""Reaching a Docker engine on another machine. The contract suite has the rest, under --kubernetes."""

import json
import os
import subprocess

import pytest

import executor
from tests.runtimes.remote import make_certificate, sshd_in_front_of_the_engine
from tests.support import ok


@pytest.fixture
def use(monkeypatch):
    return lambda variables: [monkeypatch.setenv(name, value) for name, value in variables.items()]


@pytest.fixture
def ssh_engine(tmp_path):
    with sshd_in_front_of_the_engine(tmp_path) as variables:
        yield variables


@pytest.mark.parametrize("way", ["tls_engine", "ssh_engine"])
def test_a_remote_engine_works_on_a_copy(project, use, request, way):
    use(request.getfixturevalue(way))
    content = os.urandom(3 << 20)
    (project / "a").write_bytes(content)
    with executor.Sandbox(project) as box:
        assert ok(box, "stat -c %i a") != f"{(project / 'a').stat().st_ino}\n"
        result = box.run("cp a b; rm a; cat b")
        assert (box.runtime, result.contained, result.verification.observer) == ("docker", True, "guest")
        assert (result.stdout_size, (project / "b").read_bytes()) == (len(content), content)
        box.undo(result.id)
        assert ok(box, "ls") == "a\n"


def test_a_docker_context_brings_its_own_certificates(project, tls_engine, tmp_path, monkeypatch):
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    files = ",".join(f"{name}={tls_engine['DOCKER_CERT_PATH']}/{name}.pem" for name in ("ca", "cert", "key"))
    create = ["docker", "context", "create", "far", "--docker", f"host={tls_engine['DOCKER_HOST']},{files}"]
    subprocess.run(create, check=True, capture_output=True)
    (tmp_path / "config.json").write_text(json.dumps({"currentContext": "far"}))
    with executor.Sandbox(project, runtime="docker") as box:
        assert box.verify().observer == "guest"


def test_an_engine_that_is_not_verified_gets_nothing(project, use, tls_engine, tmp_path):
    use(tls_engine | {"DOCKER_TLS_VERIFY": ""})
    with pytest.raises(executor.RuntimeUnavailable, match="not verified"):
        executor.Sandbox(project)
    make_certificate(tmp_path)
    use(
        tls_engine
        | {
            "DOCKER_CERT_PATH": str(tmp_path),
            "REQUESTS_CA_BUNDLE": f"{tls_engine['DOCKER_CERT_PATH']}/ca.pem",
        }
    )
    with pytest.raises(executor.RuntimeUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
        executor.Sandbox(project)


def test_a_failed_login_is_told_in_sshs_words(project, use, ssh_engine, tmp_path):
    use(ssh_engine)
    (tmp_path / "user.pub").write_text("")
    with pytest.raises(executor.RuntimeUnavailable, match="Permission denied"):
        executor.Sandbox(project)


def test_a_sqlite_file_stays_on_this_machine(project, use, tls_engine):
    use(tls_engine)
    (project / "a.db").touch()
    with executor.Database(f"sqlite:///{project}/a.db") as db:
        result = db.run("SELECT 1")
    assert (result.outcome, result.verification.runtime) == ("completed", "bubblewrap")
