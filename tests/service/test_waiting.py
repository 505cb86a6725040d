"""Callers that pause or leave, against stand-ins for the connection and the database."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from executor.service import pool
from executor.service.replies import EventStream


def test_paused_readers_of_jobs_use_no_threads():
    async def flood():
        events = EventStream()
        while True:
            await events.put("stdout", b"y\n")

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        jobs = [asyncio.create_task(flood()) for _ in range(3)]
        await asyncio.sleep(0.1)
        assert await asyncio.wait_for(asyncio.to_thread(int, "1"), 10) == 1
        assert not any(job.done() for job in jobs)

    asyncio.run(main())


def test_a_database_opens_once_and_a_slow_one_holds_up_no_other(monkeypatch):
    openings = []

    class Database:
        def __init__(self, url, policy, runtime):
            self.url = url

        async def open(self):
            openings.append(self.url)
            await asyncio.sleep(60 if "slow" in self.url else 0.01)

    async def main():
        databases = pool.NamedDatabases(["slow=sqlite:///slow", "shop=sqlite:///shop"], "default", "auto")
        slow = asyncio.create_task(databases.get("slow"))
        await asyncio.wait_for(asyncio.gather(databases.get("shop"), databases.get("shop")), 10)
        assert (openings, slow.done()) == (["sqlite:///slow", "sqlite:///shop"], False)

    monkeypatch.setattr(pool, "AsyncDatabase", Database)
    asyncio.run(main())
