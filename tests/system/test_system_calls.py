"""The numbers by which the guest knows system calls, against the kernel's own headers for each machine."""

import re
import subprocess
from functools import cache

import pytest

from executor.guest import listener, lockdown, system_calls
from executor.util import system

# Newer than the headers. Since Linux 5.1, a new call has one number on every machine.
NEWER = {"fchmodat2", "open_tree_attr"}
MACHINES = pytest.mark.parametrize(("column", "machine"), list(enumerate(system_calls.MACHINES)))


def preprocessed(machine, text, *options):
    command = [
        "cpp",
        "-nostdinc",
        "-undef",
        f"-D__{machine}__",
        f"-I/usr/{machine}-linux-gnu/include",
        *options,
    ]
    return subprocess.run(command, input=text, text=True, capture_output=True, check=True).stdout


@cache
def numbers_on(machine):
    include = "#include <asm/unistd.h>\n"
    names = re.findall(r"#define __NR_(\w+) ", preprocessed(machine, include, "-dM"))
    text = preprocessed(machine, include + "".join(f'"{name}" __NR_{name}\n' for name in names), "-P")
    return {name: int(number) for name, number in re.findall(r'"(\w+)" (\d+)\n', text)}


def named_numbers():
    """Each pair in the guest's filter that is named after its call, such as `_SOCKET`."""
    pairs = {
        name.lstrip("_").lower(): value
        for name, value in vars(lockdown).items()
        if re.fullmatch("_?[A-Z_]+", name)
        and isinstance(value, tuple)
        and len(value) == 2
        and name != "_AUDIT_ARCH"
    }
    return pairs | lockdown._DENIED | {name: numbers for name, (numbers, _) in system_calls.CALLS.items()}


@MACHINES
def test_each_call_has_the_kernels_number(column, machine):
    kernel = numbers_on(machine)
    ours = {name: numbers[column] for name, numbers in named_numbers().items() if name not in NEWER}
    assert {"socket", "openat", "mount", "memfd_create"} <= set(ours)
    assert ours == {name: kernel.get(name) for name in ours}


@MACHINES
def test_calls_with_one_number_have_it_on_each_machine(column, machine):
    kernel = numbers_on(machine)
    assert (kernel["pidfd_open"], kernel["pidfd_send_signal"]) == (
        system.SYS_PIDFD_OPEN,
        system.SYS_PIDFD_SEND_SIGNAL,
    )
    landlock = [kernel[f"landlock_{name}"] for name in ("create_ruleset", "add_rule", "restrict_self")]
    assert landlock == [lockdown._LANDLOCK_CREATE, lockdown._LANDLOCK_ADD_RULE, lockdown._LANDLOCK_RESTRICT]
    absent = (
        "io_uring_setup io_uring_enter io_uring_register open_tree move_mount fsopen fsconfig fsmount fspick"
    )
    assert {kernel[name] for name in f"{absent} clone3 mount_setattr".split()} <= set(lockdown._ABSENT)


@MACHINES
def test_other_constants_are_the_kernels(column, machine):
    wanted = {
        f"AUDIT_ARCH_{machine.upper()}": lockdown._AUDIT_ARCH[column],
        "O_PATH": system_calls._HOLD_ONLY,
        "__O_TMPFILE": system_calls._NAMELESS,
        "F_OFD_GETLK": system._GET_LOCK,
        "SECCOMP_IOCTL_NOTIF_RECV": listener._RECEIVE,
        "SECCOMP_IOCTL_NOTIF_SEND": listener._SEND,
    }
    text = "".join(f"#include <linux/{header}.h>\n" for header in ("audit", "fcntl", "ioctl", "seccomp"))
    text += "".join(f'_Static_assert(({name}) == {value}U, "{name}");\n' for name, value in wanted.items())
    compiled = subprocess.run(
        ["gcc", "-fsyntax-only", "-x", "cpp-output", "-"],
        input=preprocessed(machine, text),
        text=True,
        capture_output=True,
    )
    assert compiled.returncode == 0, compiled.stderr
