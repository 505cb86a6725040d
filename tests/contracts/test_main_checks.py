"""What `executor doctor --full` tries passes on each runtime, with every limit in force."""

import os

from executor.cli.doctor_checks import run_checks
from executor.runtimes import cgroups, systemd


def test_the_main_promises_hold(runtime, outside):
    checks = {
        check.name: check for check in run_checks(str(outside), 'extends = "default"', {"runtime": runtime})
    }
    assert [check for check in checks.values() if check.status == "failed"] == []
    unenforced = {name for name, check in checks.items() if check.status == "not_enforced"}
    # Only root can have a cgroup of version 1, and an engine's seccomp profile may keep Landlock out.
    excused = {"Landlock", *(("memory limit", "CPU limit") if has_no_cgroup(runtime) else ())}
    assert unenforced <= excused
    assert {"undo", "proxy", "memory limit"} <= set(checks)


def has_no_cgroup(runtime):
    return runtime == "bubblewrap" and os.geteuid() and not (cgroups.is_version_2() and systemd.has_manager())
