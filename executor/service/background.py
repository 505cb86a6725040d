"""A command that runs beside later ones, as a job, for as long as its caller waits for it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Unpack

from executor import ExecutorError, InputError, Job, Outcome, Result
from executor.service.pool import Slot
from executor.shell.sandbox import StreamOptions

_POLL_SECONDS = 0.2

Emit = Callable[[bytes], Awaitable[None]]
# After a restart, another job may have the same number.
Jobs = dict[tuple[int, int], Job]


async def _jobs(slot: Slot) -> Jobs:
    return {(job.id, job.pid): job for job in await slot.box.jobs()}


async def _kill(slot: Slot, chosen: Callable[[tuple[int, int]], bool]) -> None:
    with suppress(ExecutorError):
        for id, _ in filter(chosen, await _jobs(slot)):
            await slot.box.kill_job(id)


async def _start(slot: Slot, command: str, options: StreamOptions) -> tuple[Result, list[tuple[int, int]]]:
    async with slot.turn:
        earlier = await _jobs(slot)
        try:
            result = await slot.box.run(f"( {command}\n) &", **options)
            started = [key for key in await _jobs(slot) if key not in earlier]
        except asyncio.CancelledError:
            await _kill(slot, lambda key: key not in earlier)
            raise
        if not started and not result.status:
            # It was over before the command that started it.
            result = replace(result, exit_code=(await slot.box.run("wait $!")).status)
    return result, started


async def _follow(slot: Slot, key: tuple[int, int], emit: Emit) -> int | None:
    """Its exit code, if that can be learned."""
    while True:
        async with slot.turn:
            job = (await _jobs(slot)).get(key)
            output = await slot.box.read_job(job.id) if job else ""
        if output:
            await emit(output.encode())
        if job is None or not job.running:
            return job.exit_code if job else None
        await asyncio.sleep(_POLL_SECONDS)


async def run_in_background(slot: Slot, command: str, emit: Emit, **options: Unpack[StreamOptions]) -> Result:
    """The result of starting it, with the job's exit code. `emit` gets the job's output."""
    if options.get("stdin"):
        raise InputError("a command in the background takes no stdin.")
    result, started = await _start(slot, command, options)
    if not started:
        return result
    try:
        exit_code = await _follow(slot, started[0], emit)
    except asyncio.CancelledError:
        await _kill(slot, started.__contains__)
        raise
    if exit_code is None:
        reason = "lost: the job has ended, and its exit code is not known."
        return replace(result, outcome=Outcome.LOST, exit_code=None, reason=reason)
    return replace(result, exit_code=exit_code)
