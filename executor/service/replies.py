"""Answering one HTTP request, whole or as a stream of events. A caller that leaves cancels its work."""

import asyncio
import base64
import codecs
import json
import math
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Send

from executor.model.result import OutputListener

NDJSON = "application/x-ndjson"
_CHUNKS_IN_FLIGHT = 16
_POLL_SECONDS = 0.05


def json_line(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json_line(value), status, headers, "application/json")


class EventStream:
    """The queue between a call's work and its connection. A slow reader slows the command, as a pipe would."""

    def __init__(self) -> None:
        self.encoding: str | None = None
        self.started = False
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
        self._room = threading.Semaphore(_CHUNKS_IN_FLIGHT)
        self._decoders: dict[str, codecs.IncrementalDecoder] = {}
        self._task: asyncio.Task[Any] | None = None
        self._deadline = math.inf

    def _event(self, stream: str, data: bytes, final: bool = False) -> dict[str, Any]:
        if self.encoding == "base64":
            return {"event": stream, "data": base64.b64encode(data).decode()}
        decoder = self._decoders.setdefault(stream, codecs.getincrementaldecoder("utf-8")("replace"))
        return {"event": stream, "data": decoder.decode(data, final)}

    def listener(self, timeout: float) -> OutputListener:
        """The `on_output` of an action with this timeout. It is called on a thread other than the loop's.

        It waits for the reader only until the action's time is up. The little output that is left then goes
        into the queue at once, so that a reader who has paused cannot keep the sandbox from other callers.
        """

        def on_output(stream: str, data: bytes) -> None:
            # Counted from the first output, so that it never comes before the sandbox's own deadline.
            self._deadline = min(self._deadline, time.monotonic() + timeout)
            while time.monotonic() < self._deadline and not self._room.acquire(timeout=_POLL_SECONDS):
                if self._task is None or self._task.cancelling() or self._task.done():
                    return
            self._loop.call_soon_threadsafe(self._queue.put_nowait, self._event(stream, data))

        return on_output

    def stop_waiting(self) -> None:
        """The action has been killed. One that has given no output yet is not waiting, and may not have started."""
        if self._deadline < math.inf:
            self._deadline = 0

    async def put(self, stream: str, data: bytes) -> None:
        """Waits for the reader on the loop: paused readers must not use up the threads that other calls need."""
        while not self._room.acquire(blocking=False):
            await asyncio.sleep(_POLL_SECONDS)
        self._queue.put_nowait(self._event(stream, data))

    def progress(self, line: str) -> None:
        if self.encoding:
            self._queue.put_nowait({"event": "progress", "data": line})

    async def _write(self, send: Send, body: bytes, more: bool = True) -> None:
        if not self.started:
            self.started = True
            headers = [(b"content-type", NDJSON.encode()), (b"cache-control", b"no-store")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body, "more_body": more})

    async def finish(self, send: Send, event: dict[str, Any]) -> None:
        rests = (self._event(stream, b"", final=True) for stream in list(self._decoders))
        lines = [json_line(rest) for rest in rests if rest["data"]]
        await self._write(send, b"".join([*lines, json_line(event)]), more=False)

    async def relay(
        self, work: Callable[[], Awaitable[Any]], receive: Receive, send: Send
    ) -> asyncio.Task[Any]:
        """Run `work` in a task, and pass its events on until that is done."""

        async def perform() -> Any:
            return await work()

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not task.cancelling():
                task.cancel()

        task = self._task = asyncio.create_task(perform())
        task.add_done_callback(lambda _: self._queue.put_nowait(None))
        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            while event := await self._queue.get():
                await self._write(send, json_line(event))
                if event["event"] != "progress":
                    self._room.release()
        finally:
            watcher.cancel()
            task.cancel()
        return task
