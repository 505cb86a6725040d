"""A command that runs beside later ones, as a job, for as long as its caller waits for it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Unpack

from executor import ExecutorError, InputError, Job, Outcome, Result
from executor.sandbox import StreamOptions
from executor.service.pool import Slot

_POLL_SECONDS = 0.2


async def _follow(slot: Slot, started: Job, emit: Callable[[bytes], Awaitable[None]]) -> int | None:
    """Its exit code, if that can be learned."""
    while True:
        async with slot.turn:
            # After a restart, another job may have its number.
            jobs = [job for job in await slot.box.jobs() if (job.id, job.pid) == (started.id, started.pid)]
            output = await slot.box.read_job(started.id) if jobs else ""
        if output:
            await emit(output.encode())
        if not jobs or not jobs[0].running:
            return jobs[0].exit_code if jobs else None
        await asyncio.sleep(_POLL_SECONDS)


async def run_in_background(
    slot: Slot, command: str, emit: Callable[[bytes], Awaitable[None]], **options: Unpack[StreamOptions]
) -> Result:
    """The result of starting it, with the job's exit code. `emit` gets the job's output."""
    if options.get("stdin"):
        raise InputError("a command in the background takes no stdin.")
    async with slot.turn:
        earlier = {(job.id, job.pid) for job in await slot.box.jobs()}
        result = await slot.box.run(f"( {command}\n) &", **options)
        started = [job for job in await slot.box.jobs() if (job.id, job.pid) not in earlier]
        if result.status:
            return result
        if not started:
            # It was over before the command that started it.
            return replace(result, exit_code=(await slot.box.run("wait $!")).status)
    try:
        exit_code = await _follow(slot, started[0], emit)
    except asyncio.CancelledError:
        with suppress(ExecutorError):
            await slot.box.kill_job(started[0].id)
        raise
    if exit_code is None:
        reason = "lost: the job has ended, and its exit code is not known."
        return replace(result, outcome=Outcome.LOST, exit_code=None, reason=reason)
    return replace(result, exit_code=exit_code)
