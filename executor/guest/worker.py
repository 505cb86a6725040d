"""Serving one handler in place of a shell. This also runs outside a sandbox, so it assumes no Linux."""

from __future__ import annotations

import resource
import sys
from types import ModuleType

from executor.guest.channel import GuestChannel


def serve(channel: GuestChannel, source: bytes, memory_bytes: int) -> None:
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    module = sys.modules["worker"] = ModuleType("worker")
    exec(compile(source, "worker", "exec", dont_inherit=True), vars(module))
    channel.send(b"reply")
    while True:
        channel.send(b"reply", *module.handle(channel.receive()[1:]))


def main(_: bytes) -> None:
    channel = GuestChannel(0, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, source, memory_bytes = channel.receive()
    serve(channel, source, int(memory_bytes))
