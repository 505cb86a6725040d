"""Name lookups, for programs that ignore proxy variables. No query leaves the host.

A name that a command may reach gets an address on the sandbox's loopback, where the guest then listens.
"""

import re
import socket
import struct
import threading
from typing import NamedTuple

from executor.model.network import Listener

_HEADER = struct.Struct("!2sHHHHH")
_ADDRESS_TYPE, _INTERNET = 1, 1
# A response from a server that recurses, to a query that asked it to.
_RESPONSE, _NO_SUCH_NAME = 0x8180, 3
_IS_NO_PLAIN_QUERY = 0xF800
_NAME_OF_QUESTION = b"\xc0\x0c"
_LABEL = re.compile(rb"[a-z0-9_-]{1,63}")
_MAX_NAME = 253
_PER_BLOCK = 250
MAX_NAMES = 10_000


class Query(NamedTuple):
    id: bytes
    name: str
    wants_ipv4: bool
    question: bytes

    def answer(self, address: str | None) -> bytes:
        """With no address, there is no such name. Nothing may be cached: the next command may have no grant."""
        record = b""
        if address and self.wants_ipv4:
            fields = struct.pack("!HHIH", _ADDRESS_TYPE, _INTERNET, 0, 4)
            record = _NAME_OF_QUESTION + fields + socket.inet_aton(address)
        flags = _RESPONSE if address else _RESPONSE | _NO_SUCH_NAME
        return _HEADER.pack(self.id, flags, 1, 1 if record else 0, 0, 0) + self.question + record


def parse_query(packet: bytes) -> Query | None:
    """None for anything but one question. The name is empty if it could not be a host's."""
    if len(packet) <= _HEADER.size:
        return None
    id, flags, questions, *_ = _HEADER.unpack_from(packet)
    labels, at = [], _HEADER.size
    while at < len(packet) and packet[at]:
        labels.append(packet[at + 1 : at + 1 + packet[at]].lower())
        at += 1 + packet[at]
    if flags & _IS_NO_PLAIN_QUERY or questions != 1 or at + 5 > len(packet):
        return None
    name = b".".join(labels)
    is_host = len(name) <= _MAX_NAME and all(map(_LABEL.fullmatch, labels))
    wants_ipv4 = struct.unpack_from("!HH", packet, at + 1) == (_ADDRESS_TYPE, _INTERNET)
    return Query(id, name.decode() if is_host else "", wants_ipv4, packet[_HEADER.size : at + 5])


class AddressBook:
    """A name keeps its address for the whole session, since programs cache it. `fixed` are those of /etc/hosts."""

    def __init__(self, fixed: dict[str, str]) -> None:
        self._lock = threading.Lock()
        self._addresses = dict(fixed)
        self._names = {address: name for name, address in fixed.items()}

    def address_of(self, name: str) -> str | None:
        """None once there are too many names."""
        with self._lock:
            if name not in self._addresses and (number := len(self._addresses)) < MAX_NAMES:
                address = self._addresses[name] = f"127.78.{number // _PER_BLOCK}.{number % _PER_BLOCK + 1}"
                self._names[address] = name
            return self._addresses.get(name)

    def name_at(self, listener: Listener) -> str | None:
        return self._names.get(listener[0])
