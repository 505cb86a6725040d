"""Callers that pause or leave, against stand-ins for the connection and the database."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from executor.service import databases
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
        transaction_id = None

        def __init__(self, url, policy, runtime):
            self.url = url

        async def open(self):
            openings.append(self.url)
            await asyncio.sleep(60 if "slow" in self.url else 0.01)
            return self

    async def main():
        named = databases.NamedDatabases(["slow=sqlite:///slow", "shop=sqlite:///shop"], "default", "auto")

        async def use(name):
            async with named.find(name).use(databases.Caller(None)):
                pass

        slow = asyncio.create_task(use("slow"))
        await asyncio.wait_for(asyncio.gather(use("shop"), use("shop")), 10)
        assert (openings, slow.done()) == (["sqlite:///slow", "sqlite:///shop"], False)

    monkeypatch.setattr(databases, "AsyncDatabase", Database)
    asyncio.run(main())
