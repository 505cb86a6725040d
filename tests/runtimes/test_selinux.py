"""What an engine is asked on a host with SELinux. `scripts/test --vm` runs it on one that enforces."""

import pytest

import executor
from executor.runtimes import docker, selinux


def other_settings(project):
    with executor.Sandbox(project, runtime="docker") as box:
        return next(check.observed for check in box.verify().checks if check.name == "other settings")


def test_the_record_says_that_a_container_has_no_label(project, monkeypatch):
    monkeypatch.setattr(selinux, "mode", lambda: "enforcing")
    assert "no SELinux label" in other_settings(project)


@pytest.mark.parametrize(("mode", "option"), [(None, "label=disable"), ("enforcing", "label=type:spc_t")])
def test_a_label_that_was_not_asked_for_is_refused(project, monkeypatch, mode, option):
    sound = docker.container_options

    def with_option(*arguments):
        (options := sound(*arguments))["HostConfig"]["SecurityOpt"].append(option)
        return options

    monkeypatch.setattr(selinux, "mode", lambda: mode)
    monkeypatch.setattr(docker, "container_options", with_option)
    with pytest.raises(executor.VerificationError, match="label="):
        other_settings(project)
