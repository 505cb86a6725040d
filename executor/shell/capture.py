"""Keeping the start and the end of a stream in bounded memory."""

from executor.model.result import NO_OUTPUT, Output


class Capture:
    def __init__(self, limit: int) -> None:
        self._head_limit = limit // 2
        self._tail_limit = limit - self._head_limit
        self._head = bytearray()
        self._tail = bytearray()
        self._size = 0

    def add(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if room := self._head_limit - len(self._head):
            self._head += chunk[:room]
            chunk = chunk[room:]
        self._tail += chunk
        del self._tail[: -self._tail_limit]

    def output(self) -> Output:
        return Output(bytes(self._head), bytes(self._tail), self._size) if self._size else NO_OUTPUT
