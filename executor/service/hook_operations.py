"""What a hook asks of the service that it started. They name files of the host's, so no other service has them."""

import asyncio
from contextlib import suppress

from executor import ExecutorError
from executor.service import schemas
from executor.service.operations import ApiCall, ApiOperation
from executor.service.pool import NamedSandbox
from executor.workspace.edits import FileEdit, Replacement

_POLL_SECONDS = 0.1
# The event loop keeps only weak references to its tasks.
_watching: set[asyncio.Task[None]] = set()


class HookBody(schemas.StrictModel):
    open: schemas.OpeningBody


class PromptBody(HookBody):
    name: str
    note: str


class EditBody(schemas.WireModel):
    path: str
    content: str | None = None
    replacements: tuple[Replacement, ...] = ()
    by_lines: bool = False
    deletes: bool = False
    changes_one_cell: bool = False


class CallBody(HookBody):
    call: str
    tool: str
    edits: list[EditBody]
    must_be_inside: list[str] = []  # noqa: RUF012
    failed: bool = False

    @property
    def file_edits(self) -> list[FileEdit]:
        return [FileEdit(**dict(edit)) for edit in self.edits]


async def prompt(call: ApiCall) -> object:
    found = call.service.pool.sandboxes.get(call.values["name"])
    if not (found and found.opened.done()):
        return {"marked": False}
    async with call.sandbox() as sandbox:
        await asyncio.to_thread(sandbox.box.file_tools.mark_prompt, call.body.name, call.body.note)
    return {"marked": True}


async def hidden(call: ApiCall) -> object:
    async with call.sandbox(call.body.open) as sandbox:
        return {"paths": await asyncio.to_thread(sandbox.box.file_tools.hidden)}


async def begin_edit(call: ApiCall) -> object:
    body: CallBody = call.body
    # In the sandbox's turn, so that a hook which has given up on the wait leaves nothing behind.
    async with call.sandbox(body.open) as sandbox, sandbox.turn():
        tools = sandbox.box.file_tools
        ruling = await asyncio.to_thread(tools.begin_edit, body.call, body.file_edits, body.must_be_inside)
    _watching.add(task := asyncio.create_task(_keep_persons_saves(sandbox, body.call)))
    task.add_done_callback(_watching.discard)
    return ruling._asdict()


async def _keep_persons_saves(sandbox: NamedSandbox, call: str) -> None:
    """The agent may wait long for permission. A save counts once it has stood still, so none is taken half written."""
    seen: dict[str, object] = {}
    saved = seen
    # That is raised once the sandbox has closed.
    with suppress(ExecutorError):
        while (now := sandbox.box.file_tools.unexpected_changes(call, seen)) is not None:
            if now and now == seen != saved:
                await asyncio.to_thread(sandbox.box.file_tools.save_files)
                saved = now
            seen = now
            await asyncio.sleep(_POLL_SECONDS)


async def end_edit(call: ApiCall) -> object:
    body: CallBody = call.body
    async with call.sandbox(body.open) as sandbox:
        tools = sandbox.box.file_tools
        if body.failed:
            tools.abandon_edit(body.call)
            return {"notices": []}
        return {"notices": await asyncio.to_thread(tools.finish_edit, body.call, body.tool, body.file_edits)}


HOOK_OPERATIONS = [
    ApiOperation("POST", f"/v1/sandboxes/{{name}}/hook/{name}", takes, schemas.DoneBody, {}, perform)
    for name, takes, perform in (
        ("prompt", PromptBody, prompt),
        ("hidden", HookBody, hidden),
        ("begin-edit", CallBody, begin_edit),
        ("end-edit", CallBody, end_edit),
    )
]
