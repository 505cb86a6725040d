"""What some runtimes cannot do for the guest. It is put in front of the guest's bootstrap, and so imports none of it.

Verification checks the outcome, and not that this ran.
"""

from __future__ import annotations

import ctypes
import os
import struct

_libc = ctypes.CDLL(None, use_errno=True)

_PR_SET_DUMPABLE, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 4, 24, 38
_CAPABILITY_VERSION = 0x20080522


def _prctl(option: int, argument: int) -> int:
    return int(_libc.prctl(option, *map(ctypes.c_ulong, (argument, 0, 0, 0))))


def forbid_new_privileges() -> None:
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def take_own_user(guest_uid: int, uid: int, gid: int) -> None:
    """From root, become two users at once, and give up every capability.

    gVisor lets a process signal PID 1 and open its descriptors, if they have the same user. With a real user of its
    own the guest is out of the commands' reach. With theirs as its effective one, it can use their files and kill them.
    """
    for capability in range(64):
        _prctl(_PR_CAPBSET_DROP, capability)
    os.setgroups([])
    os.setresgid(gid, gid, gid)  # type: ignore[attr-defined, unused-ignore]
    os.setresuid(guest_uid, uid, guest_uid)  # type: ignore[attr-defined, unused-ignore]
    _libc.capset(ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0)), bytes(24))
    # A change of user closes a process's files in /proc, and verification has yet to read them.
    _prctl(_PR_SET_DUMPABLE, 1)

    def leave_the_guests_user() -> None:
        try:
            os.setresuid(uid, uid, uid)  # type: ignore[attr-defined, unused-ignore]
        except BaseException:
            # Python would print the error, and go on.
            os._exit(127)

    # So the guest starts processes only with os.fork.
    os.register_at_fork(after_in_child=leave_the_guests_user)
