"""A command that runs beside later ones, as a job, for as long as its caller waits for it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Unpack

from executor import ExecutorError, InputError, Job, Outcome, Result
from executor.service.pool import NamedSandbox
from executor.shell.sandbox import StreamOptions

_POLL_SECONDS = 0.2

Emit = Callable[[bytes], Awaitable[None]]
# After a restart, another job may have the same number.
Jobs = dict[tuple[int, int], Job]


class JobResult(NamedTuple):
    """The result of starting a job, with the job's exit code. `lost_reason` is set if that cannot be learned."""

    result: Result
    lost_reason: str = ""


async def _jobs(sandbox: NamedSandbox) -> Jobs:
    return {(job.id, job.pid): job for job in await sandbox.box.jobs()}


async def _kill(sandbox: NamedSandbox, chosen: Callable[[tuple[int, int]], bool]) -> None:
    with suppress(ExecutorError):
        for id, _ in filter(chosen, await _jobs(sandbox)):
            await sandbox.box.kill_job(id)


async def _start(
    sandbox: NamedSandbox, command: str, options: StreamOptions
) -> tuple[Result, list[tuple[int, int]]]:
    async with sandbox.turn():
        earlier = await _jobs(sandbox)
        try:
            result = await sandbox.box.run(f"( {command}\n) &", **options)
            started = [key for key in await _jobs(sandbox) if key not in earlier]
        except asyncio.CancelledError:
            await _kill(sandbox, lambda key: key not in earlier)
            raise
        if not started and not result.status:
            # It was over before the command that started it.
            result = replace(result, exit_code=(await sandbox.box.run("wait $!")).status)
    return result, started


async def _follow(sandbox: NamedSandbox, key: tuple[int, int], emit: Emit) -> int | None:
    """Its exit code, if that can be learned."""
    while True:
        async with sandbox.turn():
            job = (await _jobs(sandbox)).get(key)
            output = await sandbox.box.read_job(job.id) if job else ""
        if output:
            await emit(output.encode())
        if job is None or not job.running:
            return job.exit_code if job else None
        await asyncio.sleep(_POLL_SECONDS)


async def run_in_background(
    sandbox: NamedSandbox, command: str, emit: Emit, **options: Unpack[StreamOptions]
) -> JobResult:
    """`emit` gets the job's output."""
    if options.get("stdin"):
        raise InputError("a command in the background takes no stdin.")
    result, started = await _start(sandbox, command, options)
    if not started:
        return JobResult(result)
    try:
        exit_code = await _follow(sandbox, started[0], emit)
    except asyncio.CancelledError:
        await _kill(sandbox, started.__contains__)
        raise
    if exit_code is None:
        reason = "lost: the job has ended, and its exit code is not known."
        return JobResult(replace(result, outcome=Outcome.LOST, exit_code=None), reason)
    return JobResult(replace(result, exit_code=exit_code))
