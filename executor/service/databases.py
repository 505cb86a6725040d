"""A server's databases, and what each caller has on them. All of it runs on the event loop.

Invariant: a call runs under its own caller's settings, and in no transaction but that caller's. Callers take turns
on one connection, and one that begins a transaction keeps that connection to itself until the transaction ends.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Unpack

from executor import AsyncDatabase, InputError, Outcome, SqlResult
from executor.core.session import PathLike
from executor.model.tagged import unpack_parameters
from executor.policy.load import load_policy
from executor.service.client import NAME_PATTERN
from executor.service.pool import Conflict, NotFound, Overloaded, Retired
from executor.sql.address import parse_address
from executor.sql.database import RunOptions
from executor.sql.script import ROLLBACK, read_script

# Each has a connection, and the application needs most of its server's.
_MOST_TRANSACTIONS = 16
_MOST_CALLERS = 100_000
_ABANDONED = (
    "this caller's transaction was left idle (limits.sql_idle_seconds) and was rolled back. Nothing ran. "
    "Send ROLLBACK, and begin again."
)


class Caller(NamedTuple):
    """With no `name`, nothing lasts beyond a call, and `how_to_be_known` tells the caller what to do about it."""

    name: str | None
    task_id: str | None = None
    how_to_be_known: str = ""


@dataclass(slots=True)
class _CallerState:
    settings: Mapping[str, str] = field(default_factory=dict)
    # While it has a transaction.
    database: AsyncDatabase | None = None
    expiry: asyncio.TimerHandle | None = None
    was_abandoned: bool = False
    # Of the transaction that was last held for approval.
    held_id: str | None = None
    calls: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class NamedDatabase:
    """It connects at its first use."""

    def __init__(self, url: str, policy: PathLike, runtime: str, check_trust: Callable[[], object]) -> None:
        self.dialect = parse_address(url).dialect
        self._new = partial(AsyncDatabase, url, policy, runtime)
        self._policy, self._check_trust = policy, check_trust
        self._shared: AsyncDatabase | None = None
        self._turn = asyncio.Lock()
        self._callers: dict[str, _CallerState] = {}
        self._open: set[AsyncDatabase] = set()
        self._closing: set[asyncio.Task[None]] = set()
        self._is_closed = False

    async def run(
        self, caller: Caller, sql: str, parameters: object, dry_run: bool, **options: Unpack[RunOptions]
    ) -> SqlResult:
        """`parameters` are as JSON gave them."""
        values = unpack_parameters(parameters, self.dialect)
        async with self._as(caller) as state, self._connection(caller, state) as database:
            # The database itself refuses a longer text.
            if state.database is None and len(sql) <= self._limits.text_bytes:
                await self._admit(caller, state, sql, dry_run)
            result = await (database.dry_run if dry_run else database.run)(sql, values, **options)
            if result.outcome is Outcome.HELD:
                state.held_id = database.transaction_id
        if caller.name is None and state.settings:
            notice = f"The settings lasted only for this call. To keep them, {caller.how_to_be_known}."
            return replace(result, notices=(*result.notices, notice))
        return result

    async def _admit(self, caller: Caller, state: _CallerState, sql: str, dry_run: bool) -> None:
        if dry_run and not state.was_abandoned:
            return
        script = await asyncio.to_thread(read_script, sql.removeprefix("\ufeff"), self.dialect)
        if state.was_abandoned:
            if dry_run or not (script.has_begin or script.ends_with == ROLLBACK):
                raise Conflict(_ABANDONED)
            state.was_abandoned = False
        if not script.opens or script.ends_with:
            return
        if caller.name is None:
            raise InputError(
                "this leaves a transaction open, and the server could not tell which later calls belong to it. "
                f"Nothing ran. Send it as one script that ends with COMMIT, or {caller.how_to_be_known}."
            )
        if len(self._open) > _MOST_TRANSACTIONS:
            raise Overloaded(f"{_MOST_TRANSACTIONS} transactions are open on this database. Nothing ran.")

    @asynccontextmanager
    async def use(self, caller: Caller) -> AsyncIterator[AsyncDatabase]:
        async with self._as(caller) as state, self._connection(caller, state) as database:
            yield database

    @asynccontextmanager
    async def _as(self, caller: Caller) -> AsyncIterator[_CallerState]:
        """A caller's calls run in order. Of those that have only settings, the longest unused are forgotten."""
        if caller.name is None:
            yield _CallerState()
            return
        state = self._callers.pop(caller.name, _CallerState())
        self._callers[caller.name] = state
        if len(self._callers) > _MOST_CALLERS:
            unused = (name for name, each in self._callers.items() if not (each.calls or each.database))
            del self._callers[next(unused)]
        state.calls += 1
        try:
            async with state.turn:
                yield state
        finally:
            state.calls -= 1
            has_nothing = not (state.settings or state.database or state.was_abandoned)
            if has_nothing and not state.calls and self._callers.get(caller.name) is state:
                del self._callers[caller.name]

    @asynccontextmanager
    async def _connection(self, caller: Caller, state: _CallerState) -> AsyncIterator[AsyncDatabase]:
        if database := state.database:
            if state.expiry:
                state.expiry.cancel()
            try:
                yield database
            finally:
                self._take_stock(state, database)
            return
        async with self._turn:
            database = self._shared = self._shared or await self._connect()
            database.task_id, database.settings = caller.task_id, state.settings
            try:
                yield database
            finally:
                self._take_stock(state, database)

    async def _connect(self) -> AsyncDatabase:
        if self._is_closed:
            raise Retired("the service is ending. Nothing ran.")
        self._check_trust()
        self._limits = load_policy(self._policy).limits
        database = await self._new().open()
        self._open.add(database)
        return database

    def _take_stock(self, state: _CallerState, database: AsyncDatabase) -> None:
        if database not in self._open:
            return
        state.settings = database.settings
        if database.transaction_id is not None:
            state.database = database
            # One that is held has no locks, and waits for a person.
            is_held = state.held_id == database.transaction_id
            seconds = self._limits.approval_seconds if is_held else self._limits.sql_idle_seconds
            state.expiry = asyncio.get_running_loop().call_later(seconds, self._abandon, state)
            if self._shared is database:
                self._shared = None
        elif state.database:
            state.database = None
            if self._shared is None and not self._turn.locked():
                self._shared = database
            else:
                self._close(database)

    def _abandon(self, state: _CallerState) -> None:
        if state.database:
            self._close(state.database)
            state.database, state.was_abandoned = None, True

    def _close(self, database: AsyncDatabase) -> None:
        self._open.discard(database)
        task = asyncio.create_task(database.close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    def forget(self, name: str) -> None:
        """The caller has gone, so its transaction is rolled back."""
        if state := self._callers.pop(name, None):
            self._abandon(state)

    async def close(self) -> None:
        self._is_closed, self._shared = True, None
        for database in list(self._open):
            self._close(database)
        await asyncio.gather(*self._closing)


class NamedDatabases:
    """The databases that a server's operator named. Callers never see or give a URL.

    Each of `settings` is NAME=URL, or a URL, which is then called `main`. Each new connection loads the
    policy again, so `check_trust` first raises if a sandbox may have rewritten it.
    """

    def __init__(
        self,
        settings: Iterable[str],
        policy: PathLike,
        runtime: str,
        check_trust: Callable[[], object] = lambda: None,
    ) -> None:
        self._databases: dict[str, NamedDatabase] = {}
        for setting in settings:
            named = re.fullmatch(f"({NAME_PATTERN})=(.*)", setting, re.S)
            name, url = named.groups() if named else ("main", setting)
            if name in self._databases:
                raise InputError(f"two databases are called {name}. Give each as NAME=URL.")
            self._databases[name] = NamedDatabase(url, policy, runtime, check_trust)
        self.dialects = {name: database.dialect for name, database in self._databases.items()}

    def find(self, name: str | None) -> NamedDatabase:
        """With one database, None names it."""
        if name is None and len(self._databases) == 1:
            (name,) = self._databases
        if name not in self._databases:
            raise NotFound(
                f"name one of this server's databases: {', '.join(self._databases) or 'it has none'}."
            )
        return self._databases[name]

    def forget(self, caller: str) -> None:
        for database in self._databases.values():
            database.forget(caller)

    async def close(self) -> None:
        await asyncio.gather(*(database.close() for database in self._databases.values()))
