"""Walks a syntax tree in the order that bash would run it, down to the alias, function or rule of each command."""

from __future__ import annotations

import re
from functools import lru_cache

from executor.classify.shell import languages
from executor.classify.shell.analysis import Command, ShellAnalysis
from executor.classify.shell.environment import BUILTINS, inherited_risk
from executor.classify.shell.expander import as_value
from executor.classify.shell.handlers import handler_named
from executor.classify.shell.invocation import Invocation
from executor.classify.shell.parser import Parser
from executor.classify.shell.redirects import apply_redirects
from executor.classify.shell.report import UNKNOWN
from executor.classify.shell.rules import ProgramRule
from executor.classify.shell.state import (
    ALIAS,
    ERREXIT,
    EXPORTED,
    FUNCTION,
    LASTPIPE,
    ON,
    POSITIONAL,
    Definition,
    Definitions,
    either,
)
from executor.classify.shell.syntax import (
    MAX_BYTES,
    AndOrList,
    Arithmetic,
    Backticks,
    Branching,
    Condition,
    For,
    Function,
    Group,
    LimitReached,
    LiteralText,
    Loop,
    Node,
    PipelineCommand,
    Redirected,
    ShellSyntaxError,
    SimpleCommand,
    Span,
    Substitution,
    too_deep,
)
from executor.classify.shell.values import ANYTHING, MARKS, NUMBER, Argument, as_text, shown
from executor.model.effects import Classification

_MOST_TURNS = 256
_COMPARISONS = frozenset({"-eq", "-ne", "-lt", "-le", "-gt", "-ge"})
_SYSTEM_FOLDERS = frozenset(
    {"/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin", "/opt/homebrew/bin"}
)
# Projects carry their own copies of these, so they are nearly always run by path.
_LAUNCHERS = frozenset({"gradlew", "mvnw", "manage.py", "artisan"})
# A line continuation inside an operator or keyword is valid bash, which the parser does not follow.
_SPLIT_TOKEN = r"[<>&|;()\[\]=\w](?>(?:\\\n)+)[<>&|;()\[\]=\w-]"


def _ends_in_exit(node: Node) -> bool:
    while isinstance(node, Group) and node.body and not node.subshell:
        node = node.body[-1]
    return isinstance(node, SimpleCommand) and bool(node.words) and node.words[0].text == "exit"


@lru_cache(maxsize=8)
def _earlier_definitions(functions: str, aliases: str) -> tuple[dict[str, Definition], bool]:
    """What `declare -f` and `alias -p` printed, parsed, and whether all of it could be."""
    found: dict[str, Definition] = {}
    is_whole = True
    for text in (functions, aliases):
        nodes, fault = Parser(text).program()
        if fault:
            is_whole = False
        for node in nodes:
            if isinstance(node, Function):
                found[FUNCTION + text[slice(*node.name.span)]] = Definition(node.body, node.name.span, None)
            elif isinstance(node, SimpleCommand) and node.words and node.words[0].text == "alias":
                word = node.words[-1]
                parts = word.parts or [LiteralText(word.text, True)]
                assignment = "".join(
                    part.text if isinstance(part, LiteralText) else ANYTHING for part in parts
                )
                name, _, value = assignment.partition("=")
                found[ALIAS + name] = Definition(value, word.span, None)
    return found, is_whole


def _refuse_unreadable(text: str) -> None:
    is_ascii = text.isascii()
    if len(text) > MAX_BYTES or (not is_ascii and len(text.encode(errors="replace")) > MAX_BYTES):
        raise LimitReached(f"a command that is longer than the limit of {MAX_BYTES >> 20} MiB")
    if "\0" in text or (not is_ascii and re.search(MARKS, text)):
        raise LimitReached("text that holds a NUL or an invalid character")


class Walker(ShellAnalysis):
    # How many times the `for` loops around this point walk their body.
    _turns = 1

    def classify(self) -> Classification:
        text, report = self.text, self.report
        error = None
        try:
            _refuse_unreadable(text)
            nodes, fault = Parser(text).program()
            if isinstance(fault, ShellSyntaxError) and not re.search(_SPLIT_TOKEN, text):
                error = f"line {text.count(chr(10), 0, fault.position) + 1}: {fault}"
            self.run(nodes)
            if self.context is None:
                self._run_unused_definitions()
            if fault:
                start = min(fault.position, len(text) - 1) if isinstance(fault, ShellSyntaxError) else 0
                self.report_fault(fault, (start, start + 1 if start else len(text)))
        except (LimitReached, RecursionError) as limit:
            report.place = 0
            self.report_fault(limit if isinstance(limit, LimitReached) else too_deep(), (0, len(text)))
        effects = report.effects
        distinct = tuple(dict.fromkeys(effects) if len(effects) > 1 else effects)
        methods = (
            tuple([(effects[at], name) for at, name in report.methods.items()]) if report.methods else ()
        )
        erasures = frozenset([effects[at] for at in report.erasures])
        return Classification(text, distinct, error, tuple(report.calls), methods, erasures)

    def classify_apart(self, text: str) -> Classification:
        return Walker(text, self.rulebook, None).classify()

    def run(self, nodes: list[Node]) -> Command | None:
        """Returns the command that gives all of the output, if there is just one."""
        command = None
        for node in nodes:
            self.folders_on_success = None
            command = self._simple(node) if isinstance(node, SimpleCommand) else self._compound(node)
            if self.folders_on_success and not self.state.tested and self.state.table.get(ERREXIT) == ON:
                self.state.folders = self.folders_on_success
        return command if len(nodes) == 1 else None

    def run_text(self, code: str, span: Span, input_from: Command | None = None) -> Command | None:
        self.spend(20 + 4 * len(code))
        if ANYTHING in code:
            self.report.unknown(span, "run shell code that the text does not wholly show")
        self.descend()
        nodes, fault = Parser(code, self.depth).program()
        whole = self.report.locate(span)
        outer, self.report.place = self.report.place, self.place_of(code, span)
        if input_from and (input_from.input or input_from.input_file or input_from.source):
            self.report.place = whole  # the input's spans are not in this code
        outer_code, self.code = self.code, code
        if input_from and len(nodes) == 1 and isinstance(nodes[0], SimpleCommand):
            command = self._simple(nodes[0], input_from=input_from)
        else:
            command = self.run(nodes) if code != ANYTHING else None
        self.report.place, self.code = outer, outer_code
        self.depth -= 1
        if fault:
            self.report_fault(fault, span)
        return command

    def substitute(self, part: Substitution | Backticks) -> str:
        state = self.state
        mark, folders = state.mark(), state.folders
        self.state.tested += 1
        if isinstance(part, Backticks):
            command = self.run_text(part.code, part.span)
        else:
            self.descend()
            command = self.run(part.body)
            self.depth -= 1
        output = command.output().text.rstrip("\n") if command else ANYTHING
        if command and command.name == "pwd" and command.is_standard:
            output = state.working_folder()
        self.state.tested -= 1
        state.restore(mark)
        state.folders, self.folders_on_success = folders, None
        return "/dev/fd/63" if isinstance(part, Substitution) and part.process else output

    def _simple(
        self, node: SimpleCommand, source: Command | None = None, input_from: Command | None = None
    ) -> Command | None:
        words = self.arguments(node.words)
        command = input_from.inner(words) if input_from else Command(words)
        command.source = command.source or source
        prints = apply_redirects(self, node.redirects, command) if node.redirects else True
        if node.assignments or node.declared:
            self._run_with_assignments(node, command)
        elif command.words:
            self._run_command(command)
        return command if prints and command.words else None

    def _run_with_assignments(self, node: SimpleCommand, command: Command) -> None:
        state = self.state
        before = []
        self.spend(10 * (len(node.assignments) + len(node.declared)))
        command.declared = [(assignment, self.assigned_value(assignment)) for assignment in node.declared]
        for assignment in node.assignments:
            name = assignment.name
            value = self.assigned_value(assignment)
            if command.words and name == "IFS" and command.name == "read":
                continue
            before.append((name, state.table.get(name, ANYTHING)))
            self.assign(name, value, assignment.span, exported=bool(command.words))
            if command.words:
                before.append((EXPORTED + name, state.table.get(EXPORTED + name)))
                state.set(EXPORTED + name, ON)
        if command.words:
            self._run_command(command)
            for name, old in reversed(before):
                # Some builtins keep such an assignment, so the old value cannot be relied on either.
                state.set(name, old if name.startswith(EXPORTED) else ANYTHING)

    def _compound(self, node: Node) -> Command | None:
        self.spend(10)
        if isinstance(node, PipelineCommand):
            return self._pipeline(node)
        if isinstance(node, AndOrList):
            self._chain(node)
            return None
        self.descend()
        state = self.state
        if isinstance(node, Group):
            mark, folders = state.mark(), state.folders
            self.run(node.body)
            if node.subshell:
                state.restore(mark)
                state.folders = folders
        elif isinstance(node, Branching):
            for word in node.words:
                self.scalar(word)
            self.state.tested += 1
            for body in node.bodies:
                self._maybe(body)
            self.state.tested -= 1
        elif isinstance(node, Loop):
            while self._maybe(node.body):
                pass
        elif isinstance(node, For):
            self._for(node)
        elif isinstance(node, Condition):
            self._condition(node)
        elif isinstance(node, Arithmetic):
            self.arithmetic(self.joined(node.parts, node.span), node.span)
        elif isinstance(node, Function):
            self.define(FUNCTION + node.name.text, node.body, node.name.span)
            if node.name.parts is not None:
                self.report.unknown(node.name.span, "define a function whose name is not a plain word")
        elif isinstance(node, Redirected):
            apply_redirects(self, node.redirects, Command([]))
            self.run([node.command])
        self.depth -= 1
        self.folders_on_success = None
        return None

    def _maybe(self, body: list[Node], binding: tuple[str, str, Span] | None = None) -> bool:
        """Walk code that may not run, or not to its end. True if less is known afterwards."""
        state = self.state
        mark, folders = state.mark(), state.folders
        if binding:
            self.assign(*binding)
        self.run(body)
        state.folders = either(folders, state.folders)
        self.spend(state.mark() - mark)
        return state.merge_branch(mark) or state.folders != folders

    def _pipeline(self, node: PipelineCommand) -> Command | None:
        state = self.state
        folders, command = state.folders, None
        for stage in node.stages:
            mark = state.mark()
            command = (
                self._simple(stage, command) if isinstance(stage, SimpleCommand) else self._compound(stage)
            )
            if stage is node.stages[-1] and LASTPIPE in state.table:
                state.merge_branch(mark)
                folders = either(folders, state.folders)
            else:
                state.restore(mark)
            state.folders = folders
        self.folders_on_success = None
        return command

    def _chain(self, node: AndOrList) -> None:
        state = self.state
        self.state.tested += 1
        self.run([node.first])
        succeeded, failed = self.folders_on_success or state.folders, state.folders
        mark, was_on_success = state.mark(), True
        for on_success, link in node.links:
            if not (on_success and was_on_success):
                state.merge_branch(mark)
                mark = state.mark()
            was_on_success = on_success
            state.folders = (succeeded if on_success else failed) or state.folders
            self.run([link])
            after = (
                () if _ends_in_exit(link) and not any(state.definitions(FUNCTION + "exit")) else state.folders
            )
            if on_success:
                succeeded, failed = self.folders_on_success or after, either(failed, after)
            else:
                succeeded, failed = either(succeeded, self.folders_on_success or after), after
        self.state.tested -= 1
        state.merge_branch(mark)
        state.folders = either(succeeded, failed) or state.folders
        self.folders_on_success = None

    def _for(self, node: For) -> None:
        name, span, turns = node.name.text, node.name.span, self._turns
        items = self.state.elements(POSITIONAL) if node.words is None else self.arguments(node.words)
        if not items or len(items) * turns > _MOST_TURNS:
            are_numbers = items and all(item.text == NUMBER or item.text.isdigit() for item in items)
            items = [Argument(NUMBER if are_numbers else ANYTHING, span)]
        self._turns *= len(items)
        self.state.set(name, ANYTHING)
        for item in items:
            # A glob stands for any number of turns.
            while self._maybe(node.body, (name, ANYTHING if item.splits else as_value(item), span)):
                if item.literal:
                    break
        self._turns = turns

    def _condition(self, node: Condition) -> None:
        mark = self.state.mark()
        values = [as_text(self.scalar(word)) for word in node.words]
        for index, word in enumerate(node.words):
            if word.text in _COMPARISONS:
                for side in (index - 1, index + 1):
                    if 0 <= side < len(values):
                        self.arithmetic(values[side], node.words[side].span)
            elif word.text == "-v" and index + 1 < len(values):
                self.check_name(Argument(values[index + 1], node.words[index + 1].span))
        self.state.merge_branch(mark)

    def _run_command(self, command: Command) -> None:
        """Run a command as the shell does, which looks for an alias and a function first."""
        if not (self.may_have_definitions and command.words[0].literal):
            self.run_program(command)
            return
        # Whether an alias is expanded depends on options and on when the line was read, so both readings count.
        aliases = [alias for alias in self._definitions(ALIAS + command.name, command) if alias]
        aliases = [alias for alias in aliases if alias not in self.running]
        functions = self._definitions(FUNCTION + command.name, command)
        for definition in (*aliases, *functions):
            if definition:
                self._call_definition(definition, command)
        if None in functions:
            is_plain = not aliases and len(functions) == 1
            if is_plain:
                self.run_program(command)
            elif not aliases or self.rulebook.rule(command.name):
                mark = self.state.mark()
                self.run_program(command)
                self.state.merge_branch(mark)
                command.is_standard, self.folders_on_success = False, None

    def _definitions(self, key: str, command: Command) -> Definitions:
        definitions = self.state.definitions(key)
        context = self.context
        if None not in definitions or not context or not (context.functions or context.aliases):
            return definitions
        earlier, is_whole = _earlier_definitions(context.functions, context.aliases)
        if not is_whole:
            self.report.unknown(
                command.words[0].span, "run in a shell whose functions could not all be analysed"
            )
        if key not in earlier:
            return definitions
        is_certain = key not in self.state.table and self.state.parent is None
        return (earlier[key],) if is_certain else (*definitions, earlier[key])

    def run_program(self, command: Command) -> None:
        word, name = command.words[0], command.name
        self.spend(20 + 4 * len(command.words))
        if not word.literal:
            self.report.unknown(word.span, "run a command whose name the text does not tell")
            return
        if "/" in name:
            folder, _, command.name = name.rpartition("/")
            if folder not in _SYSTEM_FOLDERS:
                is_tool = folder.rpartition("/")[2] in ("bin", ".bin") or command.name in _LAUNCHERS
                self._run_file(command, word, is_tool and command.name not in BUILTINS)
                return
            if command.name in BUILTINS:  # a program of that name cannot change the shell
                mark, folders = self.state.mark(), self.state.folders
                self._run_by_rule(command)
                self.state.restore(mark)
                self.state.folders, self.folders_on_success = folders, None
                return
        elif self.context and name not in BUILTINS and (path := self.context.find_on_path(name)):
            self._run_file(command, word.with_text(path), True)
            return
        self._run_by_rule(command)

    def _run_by_rule(self, command: Command) -> None:
        rule = self.rulebook.rule(command.name)
        span = command.words[0].span
        if rule is None:
            self.report.unknown(span, f"run {shown(command.name)}, which no rule covers")
            return
        command.is_standard = True
        first = len(self.report.effects)
        Invocation(self, rule, command).apply(handler_named)
        if self.context and self.context.variables:
            variable = inherited_risk(self.context.variables, command.name)
            if variable and not self.report.is_settled(first):
                self.report.unknown(
                    span, f"run {command.name} with {shown(variable)} set, which can change what it does"
                )

    def _run_file(self, command: Command, path: Argument, may_be_tool: bool) -> None:
        """A file is whatever it holds. If it is likely a known tool, that tool's effects count as well."""
        rule = self.rulebook.rule(command.name) if may_be_tool else None
        report = self.report
        first = len(report.effects)
        if rule:
            self.apply_rule(rule, command)
        if not any(effect.kind is UNKNOWN for effect in report.effects[first:]):
            languages.run_executable(self, path, command.words[1:])

    def apply_rule(self, rule: ProgramRule, command: Command) -> None:
        Invocation(self, rule, command).apply(handler_named)

    def _call_definition(self, definition: Definition, command: Command) -> None:
        """Walk a function's body, or an alias's text, with this call's arguments."""
        span = command.words[0].span
        if definition in self.running:
            self.report.unknown(span, f"run {shown(command.name)}, which calls itself")
            return
        state, report = self.state, self.report
        outer_place, outer_positional = report.place, state.table.get(POSITIONAL)
        # Spans of the arguments and of the body are comparable only if both are in the same text.
        if definition.place != outer_place:
            report.place = report.locate(span)
        # One that takes a program's name will be called again, with other arguments, by what looks harmless.
        definition.used = definition.used or self.rulebook.rule(command.name) is None
        self.running.append(definition)
        self.spend(20)
        self.descend()
        state.set(POSITIONAL, command.words[1:])
        if isinstance(definition.body, str):
            mark = state.mark()
            if definition.body.endswith((" ", "\t")):
                report.unknown(span, "run an alias that expands further aliases")
            self.run_text(definition.body + ' "$@"', span)
            state.merge_branch(mark)
        else:
            self._maybe([definition.body])
        state.set(POSITIONAL, outer_positional)
        self.depth -= 1
        self.running.pop()
        report.place, self.folders_on_success = outer_place, None

    def _run_unused_definitions(self) -> None:
        """With no context, a later call would pass unseen, so what is defined counts as run."""
        while unused := [definition for definition in self.defined.values() if not definition.used]:
            for definition in unused:
                self.report.place = definition.place or 0
                name = Argument("a function", definition.span)
                anything = (
                    [] if isinstance(definition.body, str) else [Argument(ANYTHING, name.span, splits=True)]
                )
                self._call_definition(definition, Command([name, *anything]))
        self.report.place = 0
