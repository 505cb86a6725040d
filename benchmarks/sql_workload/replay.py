"""Takes recorded steps through a `Database`, undoes each that wrote, and compares dumps."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

import executor
from benchmarks.sql_workload.dumps import Dump
from benchmarks.sql_workload.report import Event, Fault, Mode, Outcome
from benchmarks.sql_workload.seeding import Seeder, size
from benchmarks.sql_workload.steps import Kind, Role, Statement, Step
from benchmarks.sql_workload.targets import ERRORS, Target

_LATER_ROW = 7


class Attempt(NamedTuple):
    outcome: Outcome
    detail: str = ""
    # The action to undo, if it said that it can be.
    id: str | None = None


class Kept(NamedTuple):
    """A step that is in effect through the runner."""

    index: int
    id: str
    before: Dump


def _cause(result: executor.SqlResult) -> str:
    facts = [finding.fact for finding in result.plan.findings if finding.decision != "run"]
    return "\n".join(f"{fact.effect.reason}: {fact.detail}" for fact in facts[:1]) or result.reason


def _later_values(rows: dict[str, list[str]]) -> Counter[str]:
    """Counted over all tables, since an undo may rename one."""
    return Counter(
        re.findall(rf"5eed{_LATER_ROW}\w*|-900{_LATER_ROW}", " ".join(map(" ".join, rows.values())))
    )


class Replay:
    """`start` is applied directly first. Of `steps`, those that `chosen` matches go through the runner."""

    def __init__(
        self,
        new_target: Callable[[], Target],
        start: list[Step],
        steps: list[Step],
        modes: list[Mode],
        chosen: str,
        runtime: str,
    ) -> None:
        self._new_target, self._start, self._steps = new_target, start, steps
        self._modes, self._chosen, self._runtime = modes, chosen, runtime
        self._opened = ExitStack()
        self._kept: list[Kept] = []
        self._dump: Dump | None = None
        self._events: list[Event] = []

    def run(self) -> list[Event]:
        with self._opened:
            self._rebuild(0)
            for index, step in enumerate(self._steps):
                if step.kind is Kind.SETTING:
                    self._setting(step)
                elif step.role is Role.SETUP or not re.search(self._chosen, step.name):
                    self._go_on_directly(index)
                elif step.kind is Kind.READ:
                    self._read(index)
                else:
                    self._change(index)
            self._undo_backwards()
        return self._events

    def _note(self, step: Step, mode: Mode, what: Outcome | Fault, detail: str = "") -> None:
        definitions = sum(statement.kind is Kind.SCHEMA for statement in step.statements)
        sql = step.as_script().sql if what not in (Outcome.RAN, Outcome.UNDONE) else ""
        self._events.append(Event(step.name, step.role, step.kind, definitions, mode, what, detail, sql))

    def _rebuild(self, upto: int) -> None:
        """A new database, with the steps before `upto` applied directly."""
        self._opened.close()
        self._target = self._opened.enter_context(closing(self._new_target()))
        self._target.prepare_for(self._start + self._steps)
        for step in self._start:
            self._target.apply(step.statements)
        if self._start and self._target.engine == "sqlite":
            self._target.query("PRAGMA foreign_keys = ON")
        self._db = self._opened.enter_context(executor.Database(self._target.url, runtime=self._runtime))
        self._kept = []
        for step in self._steps[:upto]:
            self._directly(step)
            if step.kind is Kind.SETTING:
                self._send(step.statements)

    def _directly(self, step: Step) -> bool:
        self._dump = None
        try:
            self._target.apply(step.statements)
        except ERRORS:
            if step.role is Role.MIGRATION:
                raise
            return False
        return True

    def _go_on_directly(self, index: int) -> bool:
        """No undo could get back past this step, so those before it are undone first, and applied again."""
        if self._kept:
            first = self._kept[0]
            if self._undo_backwards():
                self._target.set_counters(first.before.counters)
                for step in self._steps[first.index : index]:
                    self._directly(step)
            else:
                self._rebuild(index)
        return self._directly(self._steps[index])

    def _undo_backwards(self) -> bool:
        while self._kept:
            index, id, before = self._kept.pop()
            if not self._undo(self._steps[index], Mode.BACKWARDS, id, before):
                return False
        return True

    def _send(self, statements: list[Statement]) -> Attempt:
        for statement in statements:
            try:
                result = self._db.run(*statement)
            except Exception as error:
                return Attempt(Outcome.FAILED, f"{type(error).__name__}: {error}")
            if result.outcome in ("held", "denied"):
                return Attempt(Outcome.HELD, _cause(result))
            if result.exit_code != 0:
                return Attempt(Outcome.FAILED, result.stderr or result.reason)
        return Attempt(Outcome.RAN, id=result.id if result.undoable else None)

    def _attempt(self, step: Step, mode: Mode) -> Attempt:
        if mode is not Mode.TRANSACTION:
            return self._send([step.as_script()])
        attempt = self._send([Statement("BEGIN", []), *step.statements, Statement("COMMIT", [])])
        if attempt.outcome is not Outcome.RAN:
            self._send([Statement("ROLLBACK", [])])
        return attempt

    def _setting(self, step: Step) -> None:
        self._target.apply(step.statements)
        attempt = self._send(step.statements)
        if step.role is not Role.SETUP:
            self._note(step, Mode.SCRIPT, attempt.outcome, attempt.detail)

    def _read(self, index: int) -> None:
        step = self._steps[index]
        outcome, detail, id = self._attempt(step, Mode.SCRIPT)
        if id:
            # It wrote through a function, so it is checked as a write is.
            self._db.undo(id)
            self._change(index)
            return
        if outcome is not Outcome.RAN and not self._directly(step):
            outcome = Outcome.INVALID
        self._note(step, Mode.SCRIPT, outcome, detail)

    def _take_dump(self, step: Step, before: Dump) -> Dump:
        return Dump.of(self._target, None if step.kind is Kind.SCHEMA else before.definitions)

    def _undo(self, step: Step, mode: Mode, id: str, before: Dump) -> bool:
        try:
            self._db.undo(id)
        except Exception as error:
            self._note(step, mode, Fault.UNDO_FAILED, f"{type(error).__name__}: {error}")
            return False
        difference = self._take_dump(step, before).differs_from(before)
        self._note(step, mode, Fault.INEXACT if difference else Outcome.UNDONE, difference)
        return not difference

    def _undo_after_later_rows(self, step: Step, id: str, before: Dump) -> bool:
        """The application adds a row to each table. The undo must keep its values, or refuse and change nothing."""
        seeder = Seeder(self._target)
        tables = [table for table in seeder.named_by(step) if seeder.insert(table, _LATER_ROW)]
        later = self._take_dump(step, before)
        try:
            self._db.undo(id)
        except executor.UndoConflict as conflict:
            changed = self._take_dump(step, before).differs_from(later)
            self._note(
                step, Mode.LATER, Fault.LOST if changed else Outcome.CONFLICT, changed or str(conflict)
            )
            seeder.clear(tables, _LATER_ROW)
            with suppress(executor.ExecutorError):
                self._db.undo(id)
        except Exception as error:
            self._note(step, Mode.LATER, Fault.UNDO_FAILED, f"{type(error).__name__}: {error}")
        else:
            lost = _later_values(later.rows) - _later_values(self._target.rows())
            self._note(step, Mode.LATER, Fault.LOST if lost else Outcome.SURVIVED, ", ".join(lost))
            Seeder(self._target).clear(self._target.tables(), _LATER_ROW)
        return not self._take_dump(step, before).differs_from(before)

    def _check(
        self, step: Step, mode: Mode, attempt: Attempt, before: Dump, after: dict[str, list[str]]
    ) -> None:
        """That a step which ran did what it does directly, and can be undone."""
        growth = size(after) - size(before.rows)
        if step.growth not in (None, growth):
            self._note(step, mode, Fault.WRONG, f"{growth:+} rows, and {step.growth:+} when applied directly")
        if not attempt.id and (changed := self._take_dump(step, before).differs_from(before)):
            self._note(step, mode, Fault.NO_UNDO, changed)

    def _take_back(self, step: Step, mode: Mode, attempt: Attempt, before: Dump) -> bool:
        """Whether the database is as it was before the attempt."""
        if attempt.outcome is Outcome.RAN:
            self._check(step, mode, attempt, before, self._target.rows())
            if attempt.id and mode is Mode.LATER:
                return self._undo_after_later_rows(step, attempt.id, before)
            if attempt.id:
                return self._undo(step, mode, attempt.id, before)
            return not self._take_dump(step, before).differs_from(before)
        if changed := Dump.of(self._target, before.definitions).differs_from(before):
            self._note(step, mode, Fault.WRONG, f"it did not run, and yet:\n{changed}")
        return not changed

    def _modes_for(self, step: Step) -> list[Mode]:
        """MySQL's migrations, and those that no transaction can hold, are recorded a statement a step."""
        if step.role is not Role.MIGRATION:
            return [Mode.SCRIPT]
        alone = self._target.engine == "mysql" or (len(step.statements) == 1 and not step.file)
        return [mode for mode in self._modes if not alone or mode is not Mode.TRANSACTION] or [Mode.SCRIPT]

    def _change(self, index: int) -> None:
        """Runs and undoes the step in each mode, and leaves it applied."""
        step = self._steps[index]
        before = self._dump or Dump.of(self._target)
        modes, attempts = self._modes_for(step), {}
        ran = Mode.SCRIPT if step.role is Role.SEED else None
        for mode in [] if ran else modes:
            if ran and mode is modes[-1] is Mode.TRANSACTION:
                # To save time, this run is the one that stays. It is undone on the way back.
                ran = mode
                break
            attempts[mode] = self._attempt(step, mode)
            if not self._take_back(step, mode, attempts[mode], before):
                self._rebuild(index)
                before, ran = Dump.of(self._target), None
                continue
            self._target.set_counters(before.counters)
            ran = mode if attempts[mode].outcome is Outcome.RAN else ran
        again = self._attempt(step, ran) if ran else None
        if again and (ran not in attempts or again.outcome is not Outcome.RAN):
            attempts[ran] = again
        valid = True
        if again and again.outcome is Outcome.RAN:
            self._dump = self._take_dump(step, before)
            self._check(step, ran, again, before, self._dump.rows)
            if again.id:
                self._kept.append(Kept(index, again.id, before))
        else:
            self._target.set_counters(before.counters)
            valid = self._go_on_directly(index)
        for mode, attempt in attempts.items():
            self._note(step, mode, attempt.outcome if valid else Outcome.INVALID, attempt.detail)
