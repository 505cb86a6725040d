"""`doctor --full` can fail and can be sent, and its advice follows the machine's state."""

import json
import math
import os
import socket
import subprocess
import sys

from click.testing import CliRunner

from executor.cli import doctor_advice as advice
from executor.cli.doctor import doctor_command
from executor.cli.doctor_report import Anonymizer
from executor.model.verification import Check, Status
from executor.runtimes import cgroups, systemd
from executor.workspace.layout import Layout


def doctor(*arguments):
    done = CliRunner().invoke(
        doctor_command, ["--json", *arguments], catch_exceptions=False, standalone_mode=False
    )
    return done.return_value, json.loads(done.stdout)


def test_a_promise_that_does_not_hold_is_a_problem(monkeypatch):
    monkeypatch.setattr(Layout, "_cover_mounts", lambda *_: ())
    monkeypatch.setattr(cgroups, "_folders", lambda name: {})
    monkeypatch.setattr(systemd, "has_manager", lambda: False)
    status, report = doctor("--full", "--runtime", "bubblewrap")
    levels = {each["observed"].partition(":")[0]: each["level"] for each in report["findings"]}
    assert (status, levels["hidden secret"], levels["undo"]) == (1, "problem", "ok")
    assert levels["memory limit"] == levels["CPU limit"] == "warning"


def test_the_report_has_versions_and_nothing_personal(outside, state_home):
    (outside / "tools of mine").mkdir()
    bwrap = outside / "tools of mine/bwrap"
    bwrap.write_text('#!/bin/sh\necho "cannot open $HOME/plans for $USER: $API_TOKEN" >&2; exit 1\n')
    bwrap.chmod(0o755)
    variables = {"HOME": f"{outside}/my home", "USER": "ada", "LOGNAME": "ada", "API_TOKEN": "s3cret-value"}
    variables |= {"PATH": str(bwrap.parent), "DOCKER_HOST": f"unix://{outside}/none.sock"}
    command = [sys.executable, "-m", "executor", "doctor", "--full"]
    report = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True).stdout
    assert os.uname().release in report and "cannot open <private> for <private>" in report
    assert not [text for text in (outside.name, str(state_home), "home", "ada", "s3cret") if text in report]


def test_system_paths_stay_in_a_report():
    kept = "mount at /run/.containerenv, /tmp and /dev/shm; sudo tee /etc/apparmor.d/x; 1/2 of linux/amd64"
    assert Anonymizer()(kept) == kept
    text = f"/srv/client/app at ssh://me@builder.example, /usrs/x, 'team/image:1' on {socket.gethostname()}"
    hidden = Anonymizer("team/image:1")(text)
    assert not [word for word in ("client", "builder", "usrs", "team") if word in hidden]


def test_the_step_for_a_limit_is_never_one_that_was_taken(outside, monkeypatch):
    def step():
        return advice.for_unenforced(Check("kernel", "CPU limit", Status.NOT_ENFORCED, ""), "bubblewrap")

    monkeypatch.setattr(advice, "in_container", lambda: False)
    monkeypatch.setattr(advice, "_DELEGATION", str(outside / "drop-in"))
    monkeypatch.setattr(cgroups, "is_version_2", lambda: True)
    monkeypatch.setattr(cgroups, "of_the_kernel", lambda: ["cpu"])
    monkeypatch.setattr(cgroups, "undelegated", lambda: ["cpu"])
    monkeypatch.setattr(systemd, "is_running", lambda: True)
    monkeypatch.setattr(systemd, "has_manager", lambda: False)
    monkeypatch.setattr(systemd, "manager_started", lambda: 0)
    assert "enable-linger" in step()
    monkeypatch.setattr(systemd, "has_manager", lambda: True)
    assert "Delegate=cpu" in step()
    (outside / "drop-in").touch()
    assert "when you reboot" in step()
    monkeypatch.setattr(systemd, "manager_started", lambda: math.inf)
    assert step() == advice.NO_STEP


def test_apparmor_is_blamed_only_while_it_is_the_cause(outside, monkeypatch):
    settings = {"kernel/apparmor_restrict_unprivileged_userns": b"1"}
    monkeypatch.setattr(advice, "_kernel_setting", lambda name: settings.get(name, b""))
    monkeypatch.setattr(advice, "in_container", lambda: False)
    assert advice.for_bubblewrap("/usr/bin/bwrap") == advice.NO_STEP
    (refused := outside / "bwrap").write_text("#!/bin/sh\nexit 1\n")
    refused.chmod(0o755)
    for profile, words in [("unconfined", f'profile bwrap "{refused}"'), ("bwrap (enforce)", "journalctl")]:
        monkeypatch.setattr(advice, "_apparmor_profile_of", lambda _, profile=profile: profile)
        assert words in advice.for_bubblewrap(str(refused))


def test_where_no_step_helps_the_doctor_says_so():
    assert "no step helps" in advice.for_cluster("[denied by autogke-pod-limit-constraints]")


def test_podman_is_not_sent_to_dockers_settings():
    check = Check("kernel", "mounts", Status.FAILED, "unexpected ext4 mount at /mnt")
    assert "daemon.json" not in advice.for_failed_check(check, is_podman=True, image=None)
    assert "daemon.json" in advice.for_failed_check(check, is_podman=False, image=None)
