"""The databases that a server's operator named. Callers know them by name, and never see or give a URL."""

import asyncio
import re
from collections.abc import Iterable

from executor import AsyncDatabase, InputError
from executor.service.places import NAME_PATTERN
from executor.service.pool import NotFound
from executor.sql.address import parse_address


class Databases:
    """Each of `settings` is NAME=URL, or a URL, which is then called `main`. Each connects at its first use."""

    def __init__(self, settings: Iterable[str], policy: str, runtime: str) -> None:
        self._fronts: dict[str, AsyncDatabase] = {}
        self.dialects: dict[str, str] = {}
        self._opened: set[str] = set()
        self._opening = asyncio.Lock()
        for setting in settings:
            named = re.fullmatch(f"({NAME_PATTERN})=(.*)", setting, re.S)
            name, url = named.groups() if named else ("main", setting)
            if name in self._fronts:
                raise InputError(f"two databases are called {name}. Give each as NAME=URL.")
            self.dialects[name] = parse_address(url).dialect
            self._fronts[name] = AsyncDatabase(url, policy, runtime)

    async def get(self, name: str | None) -> AsyncDatabase:
        """With one database, None names it."""
        if name is None and len(self._fronts) == 1:
            (name,) = self._fronts
        if name not in self._fronts:
            raise NotFound(
                f"name one of this server's databases: {', '.join(self._fronts) or 'it has none'}."
            )
        if name not in self._opened:
            async with self._opening:
                await self._fronts[name].open()
            self._opened.add(name)
        return self._fronts[name]

    async def close(self) -> None:
        await asyncio.gather(*(front.close() for front in self._fronts.values()))
