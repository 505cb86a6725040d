"""Walks a syntax tree in the order that bash would run it, and keeps what is known of the shell up to date."""

from __future__ import annotations

from executor.classify.shell.commands import Call, run_command
from executor.classify.shell.expander import Expander, as_value
from executor.classify.shell.parser import Parser
from executor.classify.shell.redirects import apply_redirects
from executor.classify.shell.rulebook import Rulebook
from executor.classify.shell.state import (
    ERREXIT,
    EXPORTED,
    FUNCTION,
    LASTPIPE,
    ON,
    POSITIONAL,
    Definition,
    Folders,
    Place,
    State,
    either,
)
from executor.classify.shell.syntax import (
    Arithmetic,
    Backticks,
    Branches,
    Chain,
    Condition,
    For,
    Function,
    Group,
    LimitReached,
    Loop,
    Node,
    Pipeline,
    Redirected,
    ShellSyntaxError,
    Simple,
    Span,
    Substitution,
)
from executor.classify.shell.values import ANYTHING, NUMBER, Argument, as_text, is_exact, join_path, shown
from executor.model.shell import ShellContext

_MOST_TURNS = 256
_COMPARISONS = frozenset({"-eq", "-ne", "-lt", "-le", "-gt", "-ge"})


def _ends_in_exit(node: Node) -> bool:
    while isinstance(node, Group) and node.body and not node.subshell:
        node = node.body[-1]
    return isinstance(node, Simple) and bool(node.words) and node.words[0].text == "exit"


class Shell(Expander):
    def __init__(self, text: str, rulebook: Rulebook, context: ShellContext | None) -> None:
        super().__init__(State(context.variables if context else {}), budget=400_000 + 30 * len(text))
        self.text = self._code = text
        self.rulebook = rulebook
        self.context = context
        self.may_have_definitions = bool(context and (context.functions or context.aliases))
        self.defined: dict[tuple[str, Span, Place, str], Definition] = {}
        self.running: list[Definition] = []
        # What this command has written to a file, where the text shows all of it.
        self.written: dict[str | None, Argument] = {}
        # Set by a command whose success tells more than its having run: `cd`.
        self.folders_on_success: Folders | None = None
        self._turns = 1

    def run(self, nodes: list[Node]) -> Call | None:
        """Returns the command that gives all of the output, if there is just one."""
        call = None
        for node in nodes:
            self.folders_on_success = None
            call = self._simple(node) if isinstance(node, Simple) else self._compound(node)
            if self.folders_on_success and not self.state.tested and self.state.table.get(ERREXIT) == ON:
                self.state.folders = self.folders_on_success
        return call if len(nodes) == 1 else None

    def place_of(self, code: str, span: Span) -> Place:
        """Code that stands word for word in the command keeps its own spans."""
        start, end = outer = self.report.locate(span)
        self.spend((end - start) // 64)
        offset = self.text.find(code, start, end) if isinstance(self.report.place, int) else -1
        return outer if offset < 0 else offset

    def run_text(self, code: str, span: Span, feeder: Call | None = None) -> Call | None:
        """Classify shell code that was a value: the text of `eval`, of `sh -c`, or of a script.

        If it is one simple command, it reads the input of `feeder`.
        """
        self.spend(20 + 4 * len(code))
        if ANYTHING in code:
            self.report.unknown(span, "run shell code that the text does not wholly show")
        self.descend()
        nodes, fault = Parser(code, self.depth).program()
        whole = self.report.locate(span)
        outer, self.report.place = self.report.place, self.place_of(code, span)
        if feeder and (feeder.input or feeder.input_file or feeder.source):
            self.report.place = whole  # the input's spans are not in this code
        outer_code, self._code = self._code, code
        if feeder and len(nodes) == 1 and isinstance(nodes[0], Simple):
            call = self._simple(nodes[0], feeder=feeder)
        else:
            call = self.run(nodes) if code != ANYTHING else None
        self.report.place, self._code = outer, outer_code
        self.depth -= 1
        if fault:
            self.report_fault(fault, span)
        return call

    def report_fault(self, fault: ShellSyntaxError | LimitReached, span: Span) -> None:
        what = (
            f"text that is not valid shell: {shown(str(fault))}"
            if isinstance(fault, ShellSyntaxError)
            else fault
        )
        self.report.unknown(span, f"run {what}")

    def substitute(self, part: Substitution | Backticks) -> str:
        state = self.state
        mark, folders = state.mark(), state.folders
        self.state.tested += 1
        if isinstance(part, Backticks):
            call = self.run_text(part.code, part.span)
        else:
            self.descend()
            call = self.run(part.body)
            self.depth -= 1
        output = call.output().text.rstrip("\n") if call else ANYTHING
        if call and call.name == "pwd" and call.is_standard:
            output = state.working_folder()
        self.state.tested -= 1
        state.restore(mark)
        state.folders, self.folders_on_success = folders, None
        return "/dev/fd/63" if isinstance(part, Substitution) and part.process else output

    def folders_after(self, folders: Folders, target: Argument) -> Folders:
        if not target.literal:
            return (None,)
        return tuple(dict.fromkeys(join_path(folder, target.text or ".") for folder in folders))

    def _simple(self, node: Simple, source: Call | None = None, feeder: Call | None = None) -> Call | None:
        words = self.arguments(node.words)
        call = feeder.inner(words) if feeder else Call(words)
        call.source = call.source or source
        prints = apply_redirects(self, node.redirects, call) if node.redirects else True
        if node.assignments or node.declared:
            self._run_with_assignments(node, call)
        elif call.words:
            run_command(self, call)
        return call if prints and call.words else None

    def _run_with_assignments(self, node: Simple, call: Call) -> None:
        state = self.state
        before = []
        self.spend(10 * (len(node.assignments) + len(node.declared)))
        call.declared = [(assignment, self.assigned_value(assignment)) for assignment in node.declared]
        for assignment in node.assignments:
            name = assignment.name
            value = self.assigned_value(assignment)
            if call.words and name == "IFS" and call.name == "read":
                continue
            before.append((name, state.table.get(name, ANYTHING)))
            self.assign(name, value, assignment.span, exported=bool(call.words))
            if call.words:
                before.append((EXPORTED + name, state.table.get(EXPORTED + name)))
                state.set(EXPORTED + name, ON)
        if call.words:
            run_command(self, call)
            for name, old in reversed(before):
                # Some builtins keep such an assignment, so the old value cannot be relied on either.
                state.set(name, old if name.startswith(EXPORTED) else ANYTHING)

    def _compound(self, node: Node) -> Call | None:
        self.spend(10)
        if isinstance(node, Pipeline):
            return self._pipeline(node)
        if isinstance(node, Chain):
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
        elif isinstance(node, Branches):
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
            apply_redirects(self, node.redirects, Call([]))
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
        return state.blur(mark) or state.folders != folders

    def _pipeline(self, node: Pipeline) -> Call | None:
        state = self.state
        folders, call = state.folders, None
        for stage in node.stages:
            mark = state.mark()
            call = self._simple(stage, call) if isinstance(stage, Simple) else self._compound(stage)
            if stage is node.stages[-1] and LASTPIPE in state.table:
                state.blur(mark)
                folders = either(folders, state.folders)
            else:
                state.restore(mark)
            state.folders = folders
        self.folders_on_success = None
        return call

    def _chain(self, node: Chain) -> None:
        state = self.state
        self.state.tested += 1
        self.run([node.first])
        succeeded, failed = self.folders_on_success or state.folders, state.folders
        mark, was_on_success = state.mark(), True
        for on_success, link in node.links:
            if not (on_success and was_on_success):
                state.blur(mark)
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
        state.blur(mark)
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
        self.state.blur(mark)

    def check_name(self, argument: Argument) -> str:
        """A builtin is given a variable's name, and evaluates any subscript in it. Returns the bare name."""
        name, bracket, subscript = argument.text.partition("[")
        if (
            argument.splits
            or not is_exact(name)
            or (argument.pattern and not (bracket and name.isidentifier()))
        ):
            self.report.unknown(argument.span, "use a variable whose name the text does not tell")
        elif bracket:
            self.arithmetic(subscript, argument.span)
        return name

    def define(self, key: str, body: Node | str, span: Span) -> None:
        # A loop that meets the same definition again must see no change, or it would never settle.
        place = self.report.place
        identity = (key, span, place, body if isinstance(body, str) else self._code)
        self.state.set(key, (self.defined.setdefault(identity, Definition(body, span, place)),))
        self.may_have_definitions = True

    def call_definition(self, definition: Definition, call: Call) -> None:
        """Walk a function's body, or an alias's text, with this call's arguments."""
        span = call.words[0].span
        if definition in self.running:
            self.report.unknown(span, f"run {shown(call.name)}, which calls itself")
            return
        state, report = self.state, self.report
        outer_place, outer_positional = report.place, state.table.get(POSITIONAL)
        # Spans of the arguments and of the body are comparable only if both are in the same text.
        if definition.place != outer_place:
            report.place = report.locate(span)
        # One that takes a program's name will be called again, with other arguments, by what looks harmless.
        definition.used = definition.used or self.rulebook.rule(call.name) is None
        self.running.append(definition)
        self.spend(20)
        self.descend()
        state.set(POSITIONAL, call.words[1:])
        if isinstance(definition.body, str):
            mark = state.mark()
            if definition.body.endswith((" ", "\t")):
                report.unknown(span, "run an alias that expands further aliases")
            self.run_text(definition.body + ' "$@"', span)
            state.blur(mark)
        else:
            self._maybe([definition.body])
        state.set(POSITIONAL, outer_positional)
        self.depth -= 1
        self.running.pop()
        report.place, self.folders_on_success = outer_place, None

    def defer(self, code: Argument) -> None:
        """A trap may run at any later point, so no variable or folder that is known now can be relied on."""
        outer = self.state
        self.state = State({})
        self.state.folders = either(outer.folders, (None,))
        self.state.table = {key: value for key, value in outer.table.items() if key.startswith(FUNCTION)}
        self.spend(len(outer.table))
        self.run_text(code.code, code.span)
        changed = [name for name in self.state.table if not name.startswith(FUNCTION)]
        self.state, self.folders_on_success = outer, None
        for name in changed:
            outer.altered.add(name)
            outer.set(name, ANYTHING)

    def run_unused_definitions(self) -> None:
        """With no context, a later call would pass unseen, so what is defined counts as run."""
        while unused := [definition for definition in self.defined.values() if not definition.used]:
            for definition in unused:
                self.report.place = definition.place or 0
                name = Argument("a function", definition.span)
                anything = (
                    [] if isinstance(definition.body, str) else [Argument(ANYTHING, name.span, splits=True)]
                )
                self.call_definition(definition, Call([name, *anything]))
        self.report.place = 0
