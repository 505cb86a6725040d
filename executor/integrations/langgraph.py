"""Tools for LangGraph's ToolNode. A held action becomes an `interrupt()`, and no call ever runs twice.

On a resume, LangGraph starts the node again: the calls that were done, too, and it hands the answers to
whichever call asks first. So each call's result is kept, and an answer names its question.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any
from weakref import WeakValueDictionary

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool
from langgraph.types import interrupt

from executor import Approvals, Database, InputError, Outcome, Result, Sandbox, SqlResult
from executor.integrations.call_store import CallStore
from executor.integrations.conversations import Conversations
from executor.model.wording import MAX_CHARACTERS, marked, report, row_summary
from executor.util.forks import no_fork

CallId = Annotated[str, InjectedToolCallId]
Fields = dict[str, Any]

_UNKNOWN = "lost: this call was started before, and its result is not known. It was not run again."
_NOT_KEPT = "this ran inside a transaction that was later rolled back. Nothing of it was kept."
_HOW = 'Resume with {"approve": id}, or {"reject": id, "note": "why"}.'

# The calls of one node share its count of interrupts, so they take turns.
_turns: WeakValueDictionary[object, threading.Lock] = WeakValueDictionary()
_turns_lock = threading.Lock()
# The threads that hold them are not in a forked child.
os.register_at_fork(after_in_child=_turns.clear)


def _apply(answer: object) -> None:
    """Put a decision in the queue. Answers from earlier resumes come again, and must change nothing."""
    if not isinstance(answer, dict):
        return
    queue = Approvals()
    waiting = [ticket.id for ticket in queue.pending()]
    for verb, decide in (("reject", queue.reject), ("approve", queue.approve)):
        if answer.get(verb) in waiting:
            waiting.remove(answer[verb])
            with suppress(InputError):
                decide(answer[verb], by=answer.get("by"), note=answer.get("note") or "")


class _ToolCalls:
    """The calls of one tool. `recall` brings a result that is given again up to date."""

    def __init__(
        self, name: str, render: Callable[[Any], str], recall: Callable[[Fields], Fields] = dict
    ) -> None:
        self._name = name
        self._render, self._recall = render, recall
        self._store = CallStore()

    def _try(self, perform: Callable[[], Result]) -> dict[str, Any]:
        try:
            result = perform()
        except InputError as error:
            return {"content": marked(str(error)), "status": "error"}
        names = ("id", "exit_code", "reason", "verified", "contained", "approval_id")
        artifact = {name: getattr(result, name) for name in names} | {"outcome": str(result.outcome)}
        if isinstance(result, SqlResult):
            artifact |= {"state": result.state.value, "transaction_id": result.transaction_id}
        if result.outcome is Outcome.HELD:
            artifact["reason"] = result.plan.reason
        status = "error" if result.status else "success"
        return {"content": self._render(result), "status": status, "artifact": artifact}

    def _once(self, key: object, text: str, call_id: str, perform: Callable[[], Result]) -> dict[str, Any]:
        while self._store.claim(key):
            fields = self._try(perform)
            about = fields.get("artifact", {})
            if about.get("outcome") != Outcome.HELD or not about["approval_id"]:
                self._store.put(key, fields)
                return fields
            self._store.release(key)
            question = {"id": about["approval_id"], "tool": self._name, "tool_call_id": call_id, "text": text}
            _apply(interrupt({**question, "reason": about["reason"], "how": _HOW}))
        kept = self._store.get(key)
        return self._recall(kept) if kept else {"content": marked(_UNKNOWN), "status": "error"}

    def answer(
        self, text: str, call_id: str, config: RunnableConfig, perform: Callable[[], Result]
    ) -> ToolMessage:
        place = config.get("configurable", {})
        if place.get("thread_id") is None or not place.get("checkpoint_ns"):
            # Such a run cannot be resumed, so a held action is only reported.
            return ToolMessage(**self._try(perform), name=self._name, tool_call_id=call_id)
        node = (str(place["thread_id"]), place["checkpoint_ns"])
        with no_fork, _turns_lock:
            turn = _turns.setdefault(node, threading.Lock())
        with turn:
            fields = self._once([*node, call_id, self._name, text], text, call_id, perform)
        return ToolMessage(**fields, name=self._name, tool_call_id=call_id)


def shell_tool(
    box: Sandbox,
    *,
    name: str = "shell",
    timeout: float | None = None,
    max_characters: int | None = MAX_CHARACTERS,
) -> BaseTool:
    """A tool that runs bash in `box`. A held command becomes an `interrupt()`, and no call runs twice.

    `timeout` is in seconds. The model sees the start and end of long output, `max_characters` in all.
    """
    calls = _ToolCalls(name, lambda result: report(result, max_characters))

    def shell(
        command: Annotated[str, "The bash command."], call_id: CallId, config: RunnableConfig
    ) -> ToolMessage:
        return calls.answer(command, call_id, config, lambda: box.run(command, timeout, merge_stderr=True))

    description = (
        "Run a bash command in the project's sandbox. The folder and variables carry over between calls."
    )
    return StructuredTool.from_function(shell, name=name, description=description)


def python_tool(
    box: Sandbox,
    *,
    name: str = "python",
    timeout: float | None = None,
    max_characters: int | None = MAX_CHARACTERS,
) -> BaseTool:
    """Like `shell_tool`, for Python in a session that keeps its names."""
    calls = _ToolCalls(name, lambda result: report(result, max_characters))

    def python(
        code: Annotated[str, "The Python code."], call_id: CallId, config: RunnableConfig
    ) -> ToolMessage:
        return calls.answer(code, call_id, config, lambda: box.run_python(code, timeout, merge_stderr=True))

    description = (
        "Run Python in the project's sandbox. Names carry over, and the last expression's value is shown."
    )
    return StructuredTool.from_function(python, name=name, description=description)


def sql_tool(
    db: Database,
    *,
    name: str = "sql",
    timeout: float | None = None,
    max_characters: int | None = MAX_CHARACTERS,
) -> BaseTool:
    """Like `shell_tool`, for SQL on `db`. Put `str(db.schema())` in the prompt.

    Each thread has its own settings and its own transaction. A transaction does not outlast the process.
    """
    conversations = Conversations(db)

    def recall(fields: Fields) -> Fields:
        about = fields.get("artifact", {})
        if about.get("state") != "open" or not conversations.was_rolled_back(about["transaction_id"]):
            return fields
        return {"content": marked(_NOT_KEPT), "status": "error", "artifact": about | {"state": "rolled_back"}}

    calls = _ToolCalls(name, lambda result: report(result, max_characters, row_summary(result)), recall)

    def sql(
        query: Annotated[str, "One statement, or several."], call_id: CallId, config: RunnableConfig
    ) -> ToolMessage:
        thread = config.get("configurable", {}).get("thread_id")
        return calls.answer(query, call_id, config, lambda: conversations.run(thread, query, timeout))

    description = (
        f"Run SQL on a {db.dialect} database. Each call is one transaction, and is committed if it succeeds. "
        "For a transaction over several calls, send BEGIN, then one call at a time, then COMMIT or ROLLBACK."
    )
    return StructuredTool.from_function(sql, name=name, description=description)
