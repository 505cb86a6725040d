"""Turns one command's flags and operands into effects, as its rule says."""

from __future__ import annotations

from typing import TYPE_CHECKING

from executor.classify.shell import languages
from executor.classify.shell.argv import Argv, Given, assign_roles
from executor.classify.shell.handlers import handler_named
from executor.classify.shell.report import (
    CONTROL,
    FETCH,
    OVERWRITE,
    PATH_KINDS,
    PRIVILEGE,
    READ,
    SEND,
    UNKNOWN,
)
from executor.classify.shell.rules import CODE_ROLES, LANGUAGES, REST_ROLES, Outcome, Role, Rule, Template
from executor.classify.shell.state import EXPORTED, ON, State
from executor.classify.shell.syntax import Span
from executor.classify.shell.values import ANYTHING, HOME, START, Argument, host_of, is_remote, shown
from executor.model.effects import EffectKind, Reversibility

if TYPE_CHECKING:
    from executor.classify.shell.commands import Call
    from executor.classify.shell.walker import Shell

_OFF = frozenset({"false", "none", "no", "off", "0", "f", "n", ""})
_MOST_CALLS = 200
_MOST_HOSTS = 8


def _told(words: list[Argument]) -> tuple[str | None, ...]:
    return tuple(w.text if w.literal and HOME not in w.text and START not in w.text else None for w in words)


def _is_on(switch: Given) -> bool:
    return all(value.literal and value.text.lower() not in _OFF for value in switch.values)


class Invocation(Argv):
    """A parsed command, and the means to state its effects. Handlers are given one."""

    def __init__(self, shell: Shell, rule: Rule, call: Call) -> None:
        super().__init__(rule, call.name, call.words)
        self.shell = shell
        self.report = shell.report
        self.call = call
        self.folders = shell.state.folders
        self.dry_run = False
        self.hosts: list[str | None] = []
        self.assignments: list[Argument] = []
        self._ran_code = False

    def apply(self) -> None:
        if self.only_help:
            return
        rule, report = self.rule, self.report
        first = len(report.effects)
        for span, reason in self.strangers:
            report.unknown(span, reason)
        outcomes: list[tuple[Outcome, Given]] = []
        arguments: list[tuple[Role, list[Argument]]] = []
        for given in self.flags:
            self._read_flag(given, outcomes, arguments)
        from_flags = len(arguments)
        if not self.unmatched:
            self._read_operands(outcomes, arguments)
        for role, values in arguments:
            if role.name in ("host", "directory", "assignment"):
                self._set_scene(role, values)
        for outcome, given in outcomes:
            subjects = given.values if given.flag.roles else self.operands
            self._state(outcome.effects, given.span, subjects)
        for role, values in arguments[:from_flags]:
            self.play(role.name, values, role.reason)
        if self.unmatched:
            return
        if rule.elevates:
            report.elevation(
                self.span, wraps=any(role.name in CODE_ROLES and values for role, values in arguments)
            )
        self.dry_run = bool(outcomes) and self._is_dry_run(outcomes)
        if outcomes or rule.effects or rule.bare:
            self._state_own_effects(outcomes)
        for role, values in arguments[from_flags:]:
            self.play(role.name, values, role.reason)
        if rule.handler:
            handler_named(rule.handler)(self)
        # A flag that changes the operands, or what the command does, starts a mode that reads no code.
        if (
            rule.stdin
            and not self._ran_code
            and all(o.operands is None and o.instead is None for o, _ in outcomes)
        ):
            self.run_input(rule.stdin)
        if self.wildcard and not self._covers_any_flag(first):
            report.unknown(self.wildcard.span, f"run {self.title} with a word that could be any flag")

    def _covers_any_flag(self, first: int) -> bool:
        worst = Reversibility.UNKNOWN if self.may_hide_subcommand else self.rule.worst_flag
        if worst is Reversibility.READ_ONLY or self.report.is_settled(first):
            return True
        return worst is Reversibility.REVERSIBLE and self.report.has_changed(first)

    def _read_flag(
        self,
        given: Given,
        outcomes: list[tuple[Outcome, Given]],
        arguments: list[tuple[Role, list[Argument]]],
    ) -> None:
        flag = given.flag
        if flag.outcome:
            outcomes.append((flag.outcome, given))
            if not flag.roles and flag.outcome.instead is not None and not _is_on(given):
                self.unknown(given.span, f"with {flag.names[-1]} switched off, which no rule covers")
        for index, role in enumerate(flag.roles):
            if role.name != "text":
                arguments.append((role, given.values[index : None if role.name in REST_ROLES else index + 1]))
        if flag.values:
            from fnmatch import fnmatchcase

            value = given.values[0] if given.values else Argument("", given.span)
            text = value.text.lower()
            for patterns, outcome in flag.values:
                if "*" in patterns or (value.literal and any(fnmatchcase(text, glob) for glob in patterns)):
                    outcomes.append((outcome, given))
                    return
            self.unknown(given.span, f"with {flag.names[-1]} {shown(value.text)}, which no rule covers")

    def _read_operands(
        self, outcomes: list[tuple[Outcome, Given]], arguments: list[tuple[Role, list[Argument]]]
    ) -> None:
        rule = self.rule
        self._is_bare = not self.operands
        if self._is_bare and rule.default_operand:
            self.operands = [Argument(rule.default_operand, self.span)]
        choices = [outcome.operands for outcome, _ in outcomes if outcome.operands is not None]
        for roles in (
            dict(zip(map(id, choices), choices, strict=True)).values() if choices else [rule.operands]
        ):
            shares, surplus = assign_roles(roles, self.operands)
            if surplus:
                self.unknown(
                    surplus[0].span, f"with the operand {shown(surplus[0].text)}, which no rule covers"
                )
            # A glob, or a word that splits, can fill the roles after its own.
            spilling: list[Argument] = []
            for role, share in zip(roles, shares, strict=True):
                if role.name != "text" and (share or spilling):
                    arguments.append((role, share or spilling))
                if len(roles) > 1:
                    spilling = [operand for operand in share if operand.pattern or operand.splits] or spilling

    def _is_dry_run(self, outcomes: list[tuple[Outcome, Given]]) -> bool:
        """Only if nothing can have switched it off again: the last of two settings usually wins."""
        asking = {given for outcome, given in outcomes if outcome.dry_run}
        flags = {given.flag for given in asking}
        if not asking or self.wildcard or any(word.text.startswith("--no-dry") for word in self.call.words):
            return False
        repeats = [given for given in self.flags if given.flag in flags]
        return all(given in asking and (given.flag.values or _is_on(given)) for given in repeats)

    def _set_scene(self, role: Role, values: list[Argument]) -> None:
        for value in values:
            if role.name == "host":
                self.hosts.append(host_of(value))
            elif role.name == "directory":
                self.folders = self.shell.folders_after(self.folders, value)
            else:
                self.assignments.append(value)

    def _state_own_effects(self, outcomes: list[tuple[Outcome, Given]]) -> None:
        replaced = False
        for outcome, given in outcomes:
            if outcome.instead is not None:
                replaced = True
                self._state(outcome.instead, given.span, given.values if given.flag.roles else self.operands)
        if not replaced:
            rule = self.rule
            effects = rule.bare if self._is_bare and rule.bare is not None else rule.effects
            self._state(effects, self.span, self.operands)

    def _state(self, templates: list[Template], span: Span, subjects: list[Argument]) -> None:
        for template in templates:
            kind, target, reason = template.kind, template.target, template.reason
            if "{}" in target:
                self.shell.spend(len(subjects))
                for subject in subjects or [Argument(ANYTHING, span)]:
                    named = subject.with_text(target.replace("{}", subject.text))
                    named.pattern |= "*" in target
                    self._effect(kind, named, reason.replace("{}", shown(subject.text)))
                continue
            if "{}" in reason:
                reason = reason.replace("{}", shown(" ".join(s.text for s in subjects[:20]) or "..."))
            if target == "{host}":
                for host in self.named_hosts():
                    self.host(kind, host, span, reason)
            else:
                target = HOME + target[1:] if target.startswith("~") else target or ANYTHING
                self._effect(kind, Argument(target, span, pattern="*" in target or "?" in target), reason)

    def _effect(self, kind: EffectKind, target: Argument, reason: str) -> None:
        if kind is FETCH or kind is SEND:
            self.host(kind, host_of(target), target.span, reason)
            return
        if "{host}" in reason:
            reason = reason.replace("{host}", self.named_hosts()[0] or "a remote host")
        if kind in PATH_KINDS:
            self.path(kind, target, reason)
        elif kind is UNKNOWN:
            self.report.unknown(
                target.span, reason or f"run {self.title}, whose effects the text does not tell"
            )
        elif kind is PRIVILEGE and not self.dry_run:
            self.report.add(kind, None, target.span, reason or f"run {self.title}, which needs root")
        elif not self.dry_run:
            self.report.add(kind, None, target.span, reason or f"alter this machine with {self.title}")

    def named_hosts(self) -> list[str | None]:
        hosts = list(dict.fromkeys(self.hosts))
        if hosts:
            self.hosts = hosts if len(hosts) <= _MOST_HOSTS else [None]
            return self.hosts
        state, variable = self.shell.state, self.rule.host_variable
        if variable and state.is_set(variable):
            return [host_of(Argument(state.variable(variable), self.span))]
        return [self.rule.default_host]

    def unknown(self, span: Span, how: str) -> None:
        self.report.unknown(span, f"run {self.title} {how}")

    def path(self, kind: EffectKind, argument: Argument, reason: str = "") -> None:
        if kind is READ or not self.dry_run:
            self.report.path(kind, argument, self.folders, reason)

    def host(self, kind: EffectKind, host: str | None, span: Span, reason: str = "") -> None:
        if self.dry_run and kind is SEND:
            kind, reason = FETCH, ""
        self.report.host(kind, host, span, reason)
        if len(self.report.calls) < _MOST_CALLS and len(self.call.words) <= _MOST_CALLS:
            self._record_call()

    def _record_call(self) -> None:
        """Keep the words behind the latest effect, from which the request that it makes can be predicted."""
        from executor.model import calls

        flags = tuple((tuple(given.flag.names), _told(given.values)) for given in self.flags)
        words, operands = _told(self.call.words), _told(self.operands)
        self.report.calls.append(
            calls.Call(self.report.effects[-1], self.title, words, operands, flags, self.folders)
        )

    def play(self, role: str, values: list[Argument], reason: str = "") -> None:
        """State the effects of arguments in this role."""
        if kind := PATH_KINDS.get(role):
            for value in values:
                if value.text != "-" or not (
                    kind is READ or (kind is OVERWRITE and not self.rule.dash_is_file)
                ):
                    self.path(kind, value, reason)
        elif role in CODE_ROLES:
            if values:
                self.run_code(role, values)
        else:
            for value in values:
                self._play_other(role, value, reason.replace("{}", shown(value.text)))

    def _play_other(self, role: str, value: Argument, reason: str) -> None:
        if role in ("fetch", "send"):
            self.host(FETCH if role == "fetch" else SEND, host_of(value), value.span, reason)
        elif role in ("source", "destination"):
            outward = role == "destination"
            if is_remote(value.text) or value.text.startswith(ANYTHING):
                self.host(SEND if outward else FETCH, host_of(value), value.span, reason)
            else:
                local = value.with_text(value.text.removeprefix("file://"))
                self.play("overwrite" if outward else "read", [local], reason)
        elif role == "control":
            self._effect(CONTROL, value, reason or f"alter {shown(value.text)} with {self.title}")
        elif role == "unknown":
            self.report.unknown(
                value.span, reason or f"run {self.title} with {shown(value.text)}, which may do anything"
            )
        elif role == "assignment" and self.rule.runs_on == "here":
            self.shell.check_assignment(value, exported=True)

    def run_input(self, language: str) -> None:
        """Classify the code that the command reads from its standard input."""
        if code := self.call.input_text():
            self.run_code(language, [code])
        elif self.call.input_file and language != "sql":
            self.run_code(f"{language}_file", [self.call.input_file])
        else:
            self.unknown(self.span, "on code from its input, which the text does not show")

    def run_code(self, role: str, values: list[Argument], positional: list[Argument] | None = None) -> None:
        """Classify an inner command or program. It runs in a process of its own, so no state comes back."""
        self._ran_code = True
        if role == "sql":
            for statement in values:
                languages.run_sql(self, statement)
            return
        shell, runs_on = self.shell, self.rule.runs_on
        outer, context, first = shell.state, shell.context, len(self.report.effects)
        shell.descend()
        shell.state = State({}, outer if runs_on == "here" else None)
        if runs_on == "here":
            shell.state.folders = self.folders
        else:
            shell.context = None
        for assignment in self.assignments:
            name, _, value = assignment.text.partition("=")
            if name.isidentifier():
                shell.state.set(name, assignment.with_text(value).code)
                shell.state.set(EXPORTED + name, ON)
        if role in LANGUAGES or role.endswith("_file"):
            for value_ in values:
                languages.run(shell, role, value_, positional)
        else:
            languages.run_words(shell, role, values, self.call)
        shell.state, shell.context, shell.folders_on_success = outer, context, None
        shell.depth -= 1
        if runs_on == "host":
            hosts = self.named_hosts()
            self.report.move_to_host(first, hosts[0] if len(hosts) == 1 else None)
        elif runs_on == "container":
            self.report.move_to_container(first)
