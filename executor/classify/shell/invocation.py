"""Turns one command's flags and operands into effects, as its rule says."""

from __future__ import annotations

import re
from collections.abc import Callable

from executor.classify.shell import languages
from executor.classify.shell.analysis import Command, ShellAnalysis
from executor.classify.shell.argv import GivenFlag, ParsedWords, assign_roles
from executor.classify.shell.report import (
    CHANGE,
    CONTROL,
    CREATE,
    FETCH,
    OVERWRITE,
    PATH_KINDS,
    PRIVILEGE,
    READ,
    SEND,
    UNKNOWN,
)
from executor.classify.shell.rules import (
    CODE_ROLES,
    LANGUAGES,
    REST_ROLES,
    EffectTemplate,
    Modifier,
    ProgramRule,
    Role,
)
from executor.classify.shell.state import EXPORTED, ON, KnownState
from executor.classify.shell.syntax import Span
from executor.classify.shell.values import ANYTHING, HOME, MARKS, START, Argument, host_of, is_remote, shown
from executor.model.effects import Call, EffectKind, Reversibility

_OFF = frozenset({"false", "none", "no", "off", "0", "f", "n", ""})
_MOST_CALLS = 200
_MOST_HOSTS = 8


def _told(words: list[Argument]) -> tuple[str | None, ...]:
    return tuple(w.text if w.literal and HOME not in w.text and START not in w.text else None for w in words)


def _is_on(switch: GivenFlag) -> bool:
    return all(value.literal and value.text.lower() not in _OFF for value in switch.values)


class Invocation(ParsedWords):
    """A parsed command, and the means to state its effects. Handlers are given one."""

    def __init__(self, shell: ShellAnalysis, rule: ProgramRule, command: Command) -> None:
        super().__init__(rule, command.name, command.words)
        self.shell = shell
        self.report = shell.report
        self.command = command
        self.folders = shell.state.folders
        self.dry_run = False
        self.hosts: list[str | None] = []
        self.assignments: list[Argument] = []
        self._ran_code = False

    def apply(self, handler_named: Callable[[str], Handler]) -> None:
        """State all of the command's effects."""
        if self.only_help:
            return
        rule, report = self.rule, self.report
        first = len(report.effects)
        for span, reason in self.uncovered:
            report.unknown(span, reason)
        modifiers: list[tuple[Modifier, GivenFlag]] = []
        arguments: list[tuple[Role, list[Argument]]] = []
        for given in self.flags:
            self._read_flag(given, modifiers, arguments)
        from_flags = len(arguments)
        is_bare = not self.operands
        if not self.unmatched:
            self._read_operands(modifiers, arguments)
        for role, values in arguments:
            if role.name in ("host", "directory", "assignment"):
                self._take_setting(role, values)
        for modifier, given in modifiers:
            subjects = given.values if given.flag.roles else self.operands
            self._state(modifier.effects, given.span, subjects)
        for role, values in arguments[:from_flags]:
            self.apply_role(role.name, values, role.reason)
        if self.unmatched:
            return
        if rule.elevates:
            report.elevation(
                self.span, wraps=any(role.name in CODE_ROLES and values for role, values in arguments)
            )
        self.dry_run = bool(modifiers) and self._is_dry_run(modifiers)
        if modifiers or rule.effects or rule.bare:
            self._state_own_effects(modifiers, is_bare)
        for role, values in arguments[from_flags:]:
            self.apply_role(role.name, values, role.reason)
        if rule.handler:
            handler_named(rule.handler)(self)
        # A flag that changes the operands, or what the command does, starts a mode that reads no code.
        if (
            rule.stdin
            and not self._ran_code
            and all(m.operands is None and m.instead is None for m, _ in modifiers)
        ):
            self.run_input(rule.stdin)
        if self.possible_flag and not self._covers_any_flag(first):
            report.unknown(self.possible_flag.span, f"run {self.title} with a word that could be any flag")

    def _covers_any_flag(self, first: int) -> bool:
        worst = Reversibility.UNKNOWN if self.may_hide_subcommand else self.rule.worst_flag
        if worst is Reversibility.READ_ONLY or self.report.is_settled(first):
            return True
        return worst is Reversibility.REVERSIBLE and self.report.has_changed(first)

    def _read_flag(
        self,
        given: GivenFlag,
        modifiers: list[tuple[Modifier, GivenFlag]],
        arguments: list[tuple[Role, list[Argument]]],
    ) -> None:
        flag = given.flag
        if flag.modifier:
            modifiers.append((flag.modifier, given))
            if not flag.roles and flag.modifier.instead is not None and not _is_on(given):
                self.unknown(given.span, f"with {flag.names[-1]} switched off, which no rule covers")
        for index, role in enumerate(flag.roles):
            if role.name != "text":
                arguments.append((role, given.values[index : None if role.name in REST_ROLES else index + 1]))
        if flag.values:
            from fnmatch import fnmatchcase

            value = given.values[0] if given.values else Argument("", given.span)
            text = value.text.lower()
            for patterns, modifier in flag.values:
                if "*" in patterns or (value.literal and any(fnmatchcase(text, glob) for glob in patterns)):
                    modifiers.append((modifier, given))
                    return
            self.unknown(given.span, f"with {flag.names[-1]} {shown(value.text)}, which no rule covers")

    def _read_operands(
        self,
        modifiers: list[tuple[Modifier, GivenFlag]],
        arguments: list[tuple[Role, list[Argument]]],
    ) -> None:
        rule = self.rule
        if not self.operands and rule.default_operand:
            self.operands = [Argument(rule.default_operand, self.span)]
        choices = [modifier.operands for modifier, _ in modifiers if modifier.operands is not None]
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

    def _is_dry_run(self, modifiers: list[tuple[Modifier, GivenFlag]]) -> bool:
        """Only if nothing can have switched it off again: the last of two settings usually wins."""
        asking = {given for modifier, given in modifiers if modifier.dry_run}
        flags = {given.flag for given in asking}
        if (
            not asking
            or self.possible_flag
            or any(word.text.startswith("--no-dry") for word in self.command.words)
        ):
            return False
        repeats = [given for given in self.flags if given.flag in flags]
        return all(given in asking and (given.flag.values or _is_on(given)) for given in repeats)

    def _take_setting(self, role: Role, values: list[Argument]) -> None:
        for value in values:
            if role.name == "host":
                self.hosts.append(host_of(value))
            elif role.name == "directory":
                self.folders = self.shell.folders_after(self.folders, value)
            else:
                self.assignments.append(value)

    def _state_own_effects(self, modifiers: list[tuple[Modifier, GivenFlag]], is_bare: bool) -> None:
        replaced = False
        for modifier, given in modifiers:
            if modifier.instead is not None:
                replaced = True
                self._state(modifier.instead, given.span, given.values if given.flag.roles else self.operands)
        if not replaced:
            rule = self.rule
            effects = rule.bare if is_bare and rule.bare is not None else rule.effects
            self._state(effects, self.span, self.operands)

    def _state(self, templates: list[EffectTemplate], span: Span, subjects: list[Argument]) -> None:
        for template in templates:
            first = len(self.report.effects)
            self._state_one(template, span, subjects)
            if template.erases:
                self._mark_erasures(first)

    def _state_one(self, template: EffectTemplate, span: Span, subjects: list[Argument]) -> None:
        kind, target, reason = template.kind, template.target, template.reason
        if "{}" in target:
            self.shell.spend(len(subjects))
            for subject in subjects or [Argument(ANYTHING, span)]:
                named = subject.with_text(target.replace("{}", subject.text))
                named.pattern |= "*" in target
                self._effect(kind, named, reason.replace("{}", shown(subject.text)))
            return
        if "{}" in reason:
            reason = reason.replace("{}", shown(" ".join(s.text for s in subjects[:20]) or "..."))
        if target == "{host}":
            for host in self.named_hosts():
                self.host(kind, host, span, reason)
        else:
            target = HOME + target[1:] if target.startswith("~") else target or ANYTHING
            self._effect(kind, Argument(target, span, pattern="*" in target or "?" in target), reason)

    def _mark_erasures(self, first: int) -> None:
        """A server's client has a default host. Where its host is untold, that is a server all the same."""
        for index, effect in enumerate(self.report.effects[first:], first):
            if effect.kind is SEND and (effect.target or not self.rule.default_host):
                self.report.erasures.append(index)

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
        if len(self.report.calls) < _MOST_CALLS and len(self.command.words) <= _MOST_CALLS:
            self._record_call()

    def _record_call(self) -> None:
        """Keep the words behind the latest effect, from which the request that it makes can be predicted."""
        flags = tuple((tuple(given.flag.names), _told(given.values)) for given in self.flags)
        words, operands = _told(self.command.words), _told(self.operands)
        self.report.calls.append(
            Call(self.report.effects[-1], self.title, words, operands, flags, self.folders)
        )

    def apply_role(self, role: str, values: list[Argument], reason: str = "") -> None:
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
                self._apply_other_role(role, value, reason.replace("{}", shown(value.text)))

    def _apply_other_role(self, role: str, value: Argument, reason: str) -> None:
        if role in ("fetch", "send"):
            self.host(FETCH if role == "fetch" else SEND, host_of(value), value.span, reason)
        elif role in ("source", "destination"):
            outward = role == "destination"
            if is_remote(value.text) or value.text.startswith(ANYTHING):
                self.host(SEND if outward else FETCH, host_of(value), value.span, reason)
            else:
                local = value.with_text(value.text.removeprefix("file://"))
                self.apply_role("overwrite" if outward else "read", [local], reason)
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
        if code := self.command.input_text():
            self.run_code(language, [code])
        elif self.command.input_file and language != "sql":
            self.run_code(f"{language}_file", [self.command.input_file])
        else:
            self.unknown(self.span, "on code from its input, which the text does not show")

    def run_code(self, role: str, values: list[Argument], positional: list[Argument] | None = None) -> None:
        """Classify an inner command or program. It runs in a process of its own, so no state comes back."""
        self._ran_code = True
        if role == "sql":
            for statement in values:
                self._run_sql(statement)
            return
        shell, runs_on = self.shell, self.rule.runs_on
        outer, context, first = shell.state, shell.context, len(self.report.effects)
        shell.descend()
        shell.state = KnownState({}, outer if runs_on == "here" else None)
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
            for code in values:
                languages.run(shell, role, code, positional)
        else:
            languages.run_words(shell, role, values, self.command)
        shell.state, shell.context, shell.folders_on_success = outer, context, None
        shell.depth -= 1
        if runs_on == "host":
            hosts = self.named_hosts()
            self.report.move_to_host(first, hosts[0] if len(hosts) == 1 else None)
        elif runs_on == "container":
            self.report.move_to_container(first)

    def _run_sql(self, code: Argument) -> None:
        """A statement's targets are tables. To the shell they are the database's file, or its server."""
        shell, report, dialect = self.shell, self.report, self.rule.dialect
        if dialect is None:
            self.unknown(code.span, "with SQL in a dialect that is not analysed")
            return
        if not code.literal or re.search(MARKS, code.text):
            self.unknown(code.span, "with SQL that the text does not wholly show")
        from executor.classify.sql import classify_client_input

        shell.spend_on_foreign(code.text)
        result = classify_client_input(re.sub(MARKS, "x", code.code), dialect)
        outer, report.place = report.place, shell.place_of(code.text, code.span)
        for kind, _, span, reason, *_ in result.effects:
            is_reversible = kind in (CREATE, CHANGE)
            if kind is UNKNOWN:
                report.unknown(span, reason)
            elif dialect != "sqlite":
                first = len(report.effects)
                for host in self.named_hosts():
                    if is_reversible and host == "localhost":
                        report.add(kind, None, span, reason)
                    else:
                        report.add(
                            FETCH if kind is READ else SEND,
                            host,
                            span,
                            f"{reason}, on {host or 'a remote host'}",
                        )
                if not is_reversible:
                    self._mark_erasures(first)
            elif kind is not READ:
                is_database = self.operands and kind not in (FETCH, SEND)
                file = self.operands[0].text if is_database else ANYTHING
                if file != ":memory:":
                    path = Argument(ANYTHING if file.startswith("file:") else file, span)
                    self.path(CHANGE if is_reversible else OVERWRITE, path, reason)
        report.place = outer


Handler = Callable[[Invocation], None]
