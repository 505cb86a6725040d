"""Answering one HTTP request, whole or as a stream of events. A caller that leaves cancels its work."""

import asyncio
import base64
import codecs
import json
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Send

NDJSON = "application/x-ndjson"
_CHUNKS_IN_FLIGHT = 16


def json_line(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json_line(value), status, headers, "application/json")


class Events:
    """The queue between a call's work and its connection. A slow reader slows the command, as a pipe would."""

    def __init__(self) -> None:
        self.encoding: str | None = None
        self.started = False
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
        self._room = threading.Semaphore(_CHUNKS_IN_FLIGHT)
        self._decoders: dict[str, codecs.IncrementalDecoder] = {}
        self._task: asyncio.Task[Any] | None = None

    def _event(self, stream: str, data: bytes, final: bool = False) -> dict[str, Any]:
        if self.encoding == "base64":
            return {"event": stream, "data": base64.b64encode(data).decode()}
        decoder = self._decoders.setdefault(stream, codecs.getincrementaldecoder("utf-8")("replace"))
        return {"event": stream, "data": decoder.decode(data, final)}

    def on_output(self, stream: str, data: bytes) -> None:
        """Called on a thread other than the loop's."""
        while not self._room.acquire(timeout=0.05):
            if self._task is None or self._task.cancelling() or self._task.done():
                return
        self._loop.call_soon_threadsafe(self._queue.put_nowait, self._event(stream, data))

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
