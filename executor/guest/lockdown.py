"""Restrictions that the guest puts on itself, and so on every command. None can be lifted."""

from __future__ import annotations

import ctypes
import errno
import os
import struct

from executor.guest import files, system_calls

_libc = ctypes.CDLL(None, use_errno=True)

_PR_SET_DUMPABLE = 4
_PR_SET_SECCOMP = 22
_PR_SET_CHILD_SUBREAPER = 36
_PR_GET_NO_NEW_PRIVS = 39
_ATTACH, _SEIZE = 16, 0x4206

# Columns: x86_64, aarch64.
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)
_SOCKET, _CLONE, _UNSHARE = (41, 198), (56, 220), (272, 97)
_EXECVE, _EXECVEAT = (59, 221), (322, 281)
_PRCTL, _SECCOMP = (157, 167), (317, 277)
_MEMFD_CREATE, _MFD_CLOEXEC, _MFD_ALLOW_SEALING = (319, 279), 1, 2
_F_ADD_SEALS, _ALL_SEALS = 1033, 0xF
_DENIED = {
    "acct": (163, 89),
    "add_key": (248, 217),
    "bpf": (321, 280),
    "delete_module": (176, 106),
    "finit_module": (313, 273),
    "init_module": (175, 105),
    "kexec_file_load": (320, 294),
    "kexec_load": (246, 104),
    "keyctl": (250, 219),
    "mount": (165, 40),
    "open_by_handle_at": (304, 265),
    "perf_event_open": (298, 241),
    "pivot_root": (155, 41),
    "quotactl": (179, 60),
    "reboot": (169, 142),
    "request_key": (249, 218),
    "setns": (308, 268),
    "swapoff": (168, 225),
    "swapon": (167, 224),
    "syslog": (103, 116),
    "umount2": (166, 39),
    "userfaultfd": (323, 282),
}
# io_uring, the new mount calls and clone3: a filter cannot see their arguments, and programs fall back.
_ABSENT = (425, 426, 427, 428, 429, 430, 431, 432, 433, 435, 442, 467)
# Unix, IPv4, IPv6 and netlink stay inside a network namespace. Others, such as vsock, do not.
_SOCKET_FAMILIES = (1, 2, 10, 16)
_NEW_NAMESPACE_FLAGS = 0x7E020000
_X32_BIT = 0x40000000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCH, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL, _NOTIFY = 0x7FFF0000, 0x00050000, 0x7FC00000
# Once a call has been heard, only SIGKILL interrupts its wait. That flag needs Linux 5.19.
_NEW_LISTENER, _WAIT_KILLABLE = 1 << 3, 1 << 5
# The guest's own way to become unreadable. See _listening.
_GUEST_ONLY = 0x6775

_LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 444, 445, 446
_LANDLOCK_GET_VERSION = 1
_LANDLOCK_REFER, _LANDLOCK_RESOLVE_UNIX = 1 << 13, 1 << 16


def _prctl(option: int, *arguments: int) -> None:
    padded = (*arguments, 0, 0, 0, 0)[:4]
    if _libc.prctl(option, *map(ctypes.c_ulong, padded)):
        raise OSError(ctypes.get_errno(), f"prctl option {option} failed")


def _listening(column: int) -> list[tuple[int, int, int, int]]:
    """The steps that hand each call which can change a file to the listener."""
    allow, notify = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)

    def argument(number: int, high_half: bool = False) -> tuple[int, int, int, int]:
        return _LOAD, 0, 0, _FIRST_ARGUMENT + 8 * number + (4 if high_half else 0)

    conditions = {
        "open": [argument(1), (_IF_ANY_BIT, 0, 1, system_calls.WRITING_FLAGS), notify, allow],
        "openat": [argument(2), (_IF_ANY_BIT, 0, 1, system_calls.WRITING_FLAGS), notify, allow],
        "unlinkat": [argument(2), (_IF_ANY_BIT, 1, 0, system_calls.AT_REMOVEDIR), notify, allow],
        "ptrace": [argument(0), (_IF_EQUAL, 1, 0, _ATTACH), (_IF_EQUAL, 0, 1, _SEIZE), notify, allow],
        # With no path it works on an open file, whose opening was heard.
        "utimensat": [
            argument(1),
            (_IF_EQUAL, 0, 2, 0),
            argument(1, True),
            (_IF_EQUAL, 1, 0, 0),
            notify,
            allow,
        ],
    }
    steps = []
    for name, (numbers, _) in system_calls.CALLS.items():
        if (number := numbers[column]) is not None:
            body = conditions.get(name, [notify])
            steps += [(_IF_EQUAL, 0, len(body), number), *body]
    # The paths that an unreadable process names could not be heard. It has no secret here, so it stays readable.
    stay_readable = [argument(0), (_IF_EQUAL, 0, 5, _PR_SET_DUMPABLE), argument(1), (_IF_EQUAL, 0, 3, 0)]
    stay_readable += [argument(2), (_IF_EQUAL, 1, 0, _GUEST_ONLY), (_RETURN, 0, 0, _FAIL), allow]
    return [*steps, (_IF_EQUAL, 0, len(stay_readable), _PRCTL[column]), *stay_readable]


def _filter(column: int, listens: bool) -> list[tuple[int, int, int, int]]:
    """Classic BPF: (operation, steps to skip if true, steps to skip if false, operand)."""
    allow = (_RETURN, 0, 0, _ALLOW)
    deny = (_RETURN, 0, 0, _FAIL | errno.EPERM)
    absent = (_RETURN, 0, 0, _FAIL | errno.ENOSYS)
    argument = (_LOAD, 0, 0, _FIRST_ARGUMENT)
    steps = [(_LOAD, 0, 0, _ARCH), (_IF_EQUAL, 1, 0, _AUDIT_ARCH[column]), absent]
    steps += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_BIT), absent]
    if listens:
        steps += _listening(column)
    for numbers in _DENIED.values():
        steps += [(_IF_EQUAL, 0, 1, numbers[column]), deny]
    for number in _ABSENT:
        steps += [(_IF_EQUAL, 0, 1, number), absent]
    for numbers in (_CLONE, _UNSHARE):
        steps += [(_IF_EQUAL, 0, 4, numbers[column]), argument]
        steps += [(_IF_ANY_BIT, 0, 1, _NEW_NAMESPACE_FLAGS), deny, allow]
    count = len(_SOCKET_FAMILIES)
    steps += [(_IF_EQUAL, 0, count + 2, _SOCKET[column]), argument]
    steps += [(_IF_EQUAL, count - index, 0, family) for index, family in enumerate(_SOCKET_FAMILIES)]
    return [*steps, (_RETURN, 0, 0, _FAIL | errno.EAFNOSUPPORT), allow]


def machine_column() -> int:
    machine = os.uname().machine
    if machine not in system_calls.MACHINES:
        raise OSError(errno.ENOSYS, f"there is no seccomp filter for {machine}")
    return system_calls.MACHINES.index(machine)


def filter_system_calls(listens: bool) -> int | None:
    """With `listens`, gives the descriptor on which calls are heard. None where the kernel has none to give."""
    column = machine_column()
    # Before Linux 5.5 a listener could not let a call go on.
    is_able = tuple(int(part) for part in os.uname().release.replace("-", ".").split(".")[:2]) >= (5, 5)
    for flags in (_NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER) if listens and is_able else ():
        program, _code = _compile(_filter(column, listens=True))
        descriptor: int = _libc.syscall(_SECCOMP[column], 1, flags, program)
        if descriptor >= 0:
            return descriptor
    _install(_filter(column, listens=False))
    return None


def forbid_programs() -> None:
    """For a worker, which opens no socket and starts no program."""
    steps = [(_LOAD, 0, 0, _NUMBER)]
    for numbers in (_EXECVE, _EXECVEAT, _SOCKET):
        steps += [(_IF_EQUAL, 0, 1, numbers[machine_column()]), (_RETURN, 0, 0, _FAIL | errno.EPERM)]
    _install([*steps, (_RETURN, 0, 0, _ALLOW)])


def _compile(steps: list[tuple[int, int, int, int]]) -> tuple[ctypes.Array[ctypes.c_char], object]:
    """The program, and the code that it points at, which must be kept while it is in use."""
    code = ctypes.create_string_buffer(b"".join([struct.pack("HBBI", *step) for step in steps]))
    return ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code))), code


def _install(steps: list[tuple[int, int, int, int]]) -> None:
    program, _code = _compile(steps)
    _prctl(_PR_SET_SECCOMP, 2, ctypes.addressof(program))


def block_outside_sockets() -> bool:
    """Have Landlock refuse unix sockets that were made outside the sandbox. False if this kernel cannot."""
    return _enter_landlock_domain(_LANDLOCK_RESOLVE_UNIX)


def can_keep_apart() -> bool:
    """Landlock's first version is of no use, as it forbids moving any file to another folder."""
    return int(_libc.syscall(_LANDLOCK_CREATE, None, ctypes.c_size_t(0), _LANDLOCK_GET_VERSION)) >= 2


def keep_apart() -> None:
    """A process cannot trace, or open the descriptors of, one in a Landlock domain beside its own."""
    if can_keep_apart() and not _enter_landlock_domain(0):
        raise OSError(ctypes.get_errno(), "Landlock refused a domain")


def _enter_landlock_domain(denied: int) -> bool:
    handled = struct.pack("Q", _LANDLOCK_REFER | denied)
    ruleset = _libc.syscall(_LANDLOCK_CREATE, handled, ctypes.c_size_t(len(handled)), 0)
    if ruleset < 0:
        return False
    root = os.open("/", os.O_RDONLY)
    # Any ruleset forbids moving files between folders unless it says otherwise.
    rule = struct.pack("=Qi", _LANDLOCK_REFER, root)
    failed = _libc.syscall(_LANDLOCK_ADD_RULE, ruleset, 1, rule, 0) or _libc.syscall(
        _LANDLOCK_RESTRICT, ruleset, 0
    )
    os.close(root)
    os.close(ruleset)
    return not failed


def hide_from_commands() -> None:
    """Commands share the guest's user. This keeps them out of its memory and descriptors."""
    _prctl(_PR_SET_DUMPABLE, 0, _GUEST_ONLY)


def is_on_gvisor() -> bool:
    """Only there does the guest have a user of its own."""
    return os.getuid() != os.geteuid()


def fill_memory_file(descriptor: int, data: bytes) -> None:
    files.write_all(descriptor, data)
    os.lseek(descriptor, 0, os.SEEK_SET)
    # On gVisor no Landlock keeps a job from putting its own text in the place of a command that has a grant.
    if is_on_gvisor() and (
        _libc.fcntl(descriptor, _F_ADD_SEALS, _ALL_SEALS) or os.pread(descriptor, len(data) + 1, 0) != data
    ):
        raise SystemExit("a background job tampered with a command's text")


def forbids_new_privileges() -> bool:
    return bool(_libc.prctl(_PR_GET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (0, 0, 0, 0))) == 1)


def adopt_orphans() -> None:
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def memory_file(name: bytes) -> int:
    """conda's Pythons lack `os.memfd_create`."""
    descriptor: int = _libc.syscall(_MEMFD_CREATE[machine_column()], name, _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor
