"""The kernel's tables of sockets. The host reads its own with this too."""

from __future__ import annotations

import _socket as socket
import os
import sys

from executor.guest import files, lockdown

_LISTENING = b"0A"


def family_of(address: str) -> int:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _in_table(address: str, port: int) -> bytes:
    packed = socket.inet_pton(family_of(address), address)
    words = [int.from_bytes(packed[at : at + 4], sys.byteorder) for at in range(0, len(packed), 4)]
    return b"%s:%04X" % (b"".join([b"%08X" % word for word in words]), port)


def _rows(tables: tuple[str, ...], having: bytes) -> list[list[bytes]]:
    lines = (line for table in tables for line in files.read_or_empty(f"/proc/net/{table}").splitlines()[1:])
    return [line.split() for line in lines if having in line]


def tcp_clients(server: tuple[str, int], clients: list[tuple[str, int]]) -> list[bytes]:
    """Each client's socket, as a descriptor's link names it. Empty for one that has been closed."""
    remote = _in_table(*server)
    wanted = [_in_table(*client) for client in clients]
    found: dict[bytes, bytes] = {}
    # An IPv6 socket can reach an IPv4 address too. Each table takes milliseconds to read.
    for table in ("tcp6",) if ":" in server[0] else ("tcp", "tcp6"):
        for row in _rows((table,), remote):
            if row[2].endswith(remote) and row[9] != b"0":
                found.setdefault(row[1][-len(remote) :], b"socket:[%s]" % row[9])
        if all(client in found for client in wanted):
            break
    return [found.get(client, b"") for client in wanted]


def udp_client(port: int) -> bytes:
    """The socket that sends from this port. Empty unless there is just one."""
    ending = b":%04X" % port
    found = [row[9] for row in _rows(("udp", "udp6"), ending) if row[1].endswith(ending)]
    return b"socket:[%s]" % found[0] if len(found) == 1 else b""


def held_by(pid: int) -> set[bytes]:
    folder = b"/proc/%d/fd/" % pid
    found = set()
    try:
        for name in os.listdir(folder):
            try:  # noqa: SIM105 - it may have been closed meanwhile
                found.add(os.readlink(folder + name))
            except FileNotFoundError:
                pass
    except OSError:
        pass
    return found


def listening() -> dict[int, int]:
    """The inode and port of each TCP socket that a connection to localhost would reach."""
    addresses = ("127.0.0.1", "0.0.0.0", "::1", "::", "::ffff:127.0.0.1")
    local = {_in_table(address, 0)[:-5] for address in addresses}
    return {
        int(row[9]): int(row[1][-4:], 16)
        for row in _rows(("tcp", "tcp6"), b" %s " % _LISTENING)
        if row[3] == _LISTENING and row[1][:-5] in local
    }


def tcp_counts() -> list[bytes]:
    """How many TCP sockets are in use. It is far cheaper than the tables. Empty where the kernel does not say."""
    text = files.read_or_empty("/proc/net/sockstat") + files.read_or_empty("/proc/net/sockstat6")
    return [line.split()[2] for line in text.splitlines() if line.startswith(b"TCP")]


def failed_connections() -> int:
    """How many attempts to connect have failed so far. With nothing but loopback, each was refused."""
    rows = [
        line.split() for line in files.read_or_empty("/proc/net/snmp").splitlines() if line[:4] == b"Tcp:"
    ]
    counts = dict(zip(*rows)) if len(rows) == 2 else {}
    if lockdown.is_on_gvisor():
        # It does not count them.
        return int(counts.get(b"ActiveOpens", 0)) - int(counts.get(b"PassiveOpens", 0))
    return int(counts.get(b"AttemptFails", 0))
