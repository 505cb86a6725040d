"""What a sandbox does for a coding agent's file tools, which run on the host and are known only from its hooks."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from executor.core.call import SessionCall
from executor.core.lifecycle import Lifecycle
from executor.evidence.writer import new_id
from executor.model.changes import LogEntry
from executor.model.plan import Decision
from executor.model.result import Action
from executor.shell import transfer
from executor.shell.provider import ShellProvider
from executor.shell.tracking import WritableWorkspace
from executor.workspace.edits import EditNotes, FileEdit
from executor.workspace.hiding import CoverKind
from executor.workspace.state import workspace_state

# A running command has the index, and keeps the list of secrets up to date itself.
_PATIENCE_SECONDS = 0.2
# A person who writes the next prompt has answered any question about an edit, but a subagent may be in mid-call.
_UNANSWERED_SECONDS = 10


class Ruling(NamedTuple):
    """The gate's decision on an edit."""

    decision: Decision = Decision.RUN
    reason: str = ""


class FileTools:
    """Paths are absolute, with no link in them. `call` is whatever tells one call of a tool from the others."""

    def __init__(
        self,
        provider: ShellProvider,
        lifecycle: Lifecycle,
        in_turn: Callable[[Callable[[SessionCall], Any]], Any],
    ) -> None:
        self._provider = provider
        self._lifecycle = lifecycle
        self._in_turn = in_turn
        self._hider = provider.hider
        self._tree = tree = provider.hider.tree
        self._notes = EditNotes(tree.root, workspace_state(tree.root, create=False))

    def hidden(self) -> list[str]:
        """The files that the sandbox may not read. It does not wait for a running command."""
        lock = self._provider.watcher.lock
        if lock.acquire(timeout=_PATIENCE_SECONDS):
            try:
                self._provider.workspace.hide_secrets()
            finally:
                lock.release()
        return [
            os.path.normpath(os.path.join(self._tree.root, os.fsdecode(path)))
            for path, cover in self._hider.covers.items()
            if cover.kind in (CoverKind.SECRET, CoverKind.GIT_CONFIG)
        ]

    def _journalled(self, edits: Iterable[FileEdit]) -> list[FileEdit]:
        """Those in the workspace, spelled as in its tree."""
        relative = (replace(edit, path=os.path.relpath(edit.path, self._tree.root)) for edit in edits)
        return [edit for edit in relative if self._tree.root_of(os.fsencode(edit.path)) is not None]

    def begin_edit(self, call: str, edits: list[FileEdit], must_be_inside: Iterable[str] = ()) -> Ruling:
        """Put the edits to the gate, and unless it denies one, save the files as they are.

        `must_be_inside` are those of their paths that the agent named as if they were in the workspace.
        """
        provider, inside = self._provider, self._journalled(edits)
        for path in must_be_inside:
            if not self._journalled([FileEdit(path)]):
                return Ruling(Decision.DENY, f"A link in the workspace leads out of it, to {path}.")

        def begin(turn: SessionCall) -> Ruling:
            with provider.locked(turn):
                rulings = [self._rule_on(edit, turn) for edit in inside]
                ruling = max(rulings, key=lambda each: list(Decision).index(each.decision), default=Ruling())
                if not isinstance(provider.workspace, WritableWorkspace):
                    return Ruling(Decision.DENY, "The policy keeps the workspace read-only.")
                if ruling.decision is not Decision.DENY:
                    self._notes.begin(call, inside, provider.workspace.journal.last_position)
                return ruling

        return self._in_turn(begin) if inside else Ruling()

    def _rule_on(self, edit: FileEdit, turn: SessionCall) -> Ruling:
        text = transfer.text_of(transfer.WRITE, os.path.normpath(os.path.join(self._tree.root, edit.path)))
        classified = self._provider.classify(Action(new_id(), transfer.LANGUAGE, text, 1), turn)
        plan = self._lifecycle.planner.plan(classified).plan
        return Ruling(plan.decision, plan.reason)

    def finish_edit(self, call: str, tool: str, edits: list[FileEdit]) -> list[str]:
        """For a call that was carried out: judge what it wrote, and log that as an action. Gives the notices."""
        provider, workspace, inside = self._provider, self._provider.workspace, self._journalled(edits)
        note = self._notes.mark_done(call)
        if note is None or not isinstance(workspace, WritableWorkspace):
            return []
        text = f"{tool} {' '.join(edit.path for edit in inside)}"

        def finish(turn: SessionCall) -> list[str]:
            with provider.locked(turn):
                held, provider.outbox.quarantined = provider.outbox.quarantined, []
                put_back = {os.fsencode(item.path) for item in held}
                entry = workspace.journal.adopt(text, inside, note.position, put_back)
                self._notes.forget(call)
                self._record(entry, put_back)
                return list(dict.fromkeys(item.notice for item in held))

        notices: list[str] = self._in_turn(finish)
        return notices

    def _record(self, entry: LogEntry, put_back: set[bytes]) -> None:
        recorder = self._lifecycle.recorder
        about = {
            "target": self._tree.root,
            "text": entry.text,
            "quarantined": sorted(map(os.fsdecode, put_back)),
        }
        fields = {
            **recorder.redactor().value(about),
            "executed": True,
            **recorder.fields.changes(entry.changes),
        }
        recorder.note("edit", fields, entry.id)

    def unexpected_changes(self, call: str, known: dict[str, object]) -> dict[str, object] | None:
        """The stamps of a waiting call's files that someone else has saved. None once the call is over."""
        return self._notes.unexpected(call, known)

    def save_files(self) -> None:
        """Take in the workspace as it is now, so that an edit which overwrites a person's save loses nothing."""

        def save(turn: SessionCall) -> None:
            with self._provider.locked(turn):
                pass

        self._in_turn(save)

    def abandon_edit(self, call: str) -> None:
        """For a call that failed. Whatever changed meanwhile is not put down to it."""
        self._notes.forget(call)

    def mark_prompt(self, name: str, note: str) -> None:
        """Make the checkpoint of a person's prompt."""
        provider = self._provider

        def mark(turn: SessionCall) -> None:
            with provider.locked(turn):
                provider.workspace.checkpoint(name, note)
                self._notes.forget_unanswered(_UNANSWERED_SECONDS)

        if isinstance(provider.workspace, WritableWorkspace):
            self._in_turn(mark)
