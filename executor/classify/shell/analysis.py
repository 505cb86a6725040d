"""One classification under way: what redirections, rules and handlers read, change and call.

Shell code nests, so a rule may meet more of it. It hands that back through the four methods that `Walker` fills in.
"""

from __future__ import annotations

from collections.abc import Sequence

from executor.classify.shell.expander import Expander
from executor.classify.shell.rulebook import Rulebook
from executor.classify.shell.rules import ProgramRule
from executor.classify.shell.state import FUNCTION, Definition, Folders, KnownState, Place, Value, either
from executor.classify.shell.syntax import Assignment, LimitReached, Node, ShellSyntaxError, Span
from executor.classify.shell.values import ANYTHING, Argument, is_exact, join_path, shown
from executor.model.effects import Classification
from executor.model.shell import ShellContext


class Command:
    """A command about to run, with what is known of its standard input and output."""

    __slots__ = ("declared", "found", "input", "input_file", "is_standard", "name", "source", "words")

    def __init__(self, words: list[Argument]) -> None:
        self.words = words
        self.name = words[0].text if words else ""
        # The assignments that `export` and its kin are given, each with its value.
        self.declared: Sequence[tuple[Assignment, Value]] = ()
        self.input: Argument | None = None
        self.input_file: Argument | None = None
        # The command that pipes into this one.
        self.source: Command | None = None
        # Whether the name means the program that its rule describes, and nothing else.
        self.is_standard = False
        # The paths that a `find` prints.
        self.found: list[Argument] | None = None

    def inner(self, words: list[Argument]) -> Command:
        """A command that this one runs, with the same input."""
        command = Command(words)
        command.input, command.input_file, command.source = self.input, self.input_file, self.source
        return command

    def input_text(self) -> Argument | None:
        if self.input or not self.source:
            return self.input
        output = self.source.output()
        return None if output.text == ANYTHING else output

    def output(self) -> Argument:
        """What it prints, as far as the text tells."""
        from executor.classify.shell.outputs import predict_output

        span = (self.words[0].span[0], self.words[-1].span[1])
        if not self.is_standard:
            return Argument(ANYTHING, span)
        if self.name == "cat" and len(self.words) == 1 and self.input:
            return self.input
        return Argument(predict_output(self.name, self.words[1:]), span)


class ShellAnalysis(Expander):
    def __init__(self, text: str, rulebook: Rulebook, context: ShellContext | None) -> None:
        # A long text is mostly data, so it earns less for each character.
        budget = 400_000 + 22 * min(len(text), 100_000) + 8 * len(text)
        super().__init__(KnownState(context.variables if context else {}), budget)
        self._foreign_budget = 400_000 + 30 * min(len(text), 10_000) + len(text)
        self.text = text
        # The text that is being walked: the command's, or that of an `eval` or a script inside it.
        self.code = text
        self.rulebook = rulebook
        self.context = context
        self.may_have_definitions = bool(context and (context.functions or context.aliases))
        self.defined: dict[tuple[str, Span, Place, str], Definition] = {}
        self.running: list[Definition] = []
        # What this command has written to a file, where the text shows all of it.
        self.written: dict[str | None, Argument] = {}
        # Set by a command whose success tells more than its having run: `cd`.
        self.folders_on_success: Folders | None = None

    def run_text(self, code: str, span: Span, input_from: Command | None = None) -> Command | None:
        """Classify shell code that was a value: the text of `eval`, of `sh -c`, or of a script.

        If it is one simple command, it reads the input of `input_from`.
        """
        raise NotImplementedError

    def run_program(self, command: Command) -> None:
        """Run a builtin or a file, passing over aliases and functions as `command` and `env` do."""
        raise NotImplementedError

    def apply_rule(self, rule: ProgramRule, command: Command) -> None:
        """State the effects that this rule, and its handler, give to the command."""
        raise NotImplementedError

    def classify_apart(self, text: str) -> Classification:
        """Classify a command that knows nothing of this shell, such as one that Python code starts."""
        raise NotImplementedError

    def spend_on_foreign(self, code: str) -> None:
        """Python and SQL cost far more for each character than shell does, so a loop may repeat less of them."""
        self.spend(20 + len(code))
        self._foreign_budget -= len(code)
        if self._foreign_budget < 0:
            raise LimitReached("code that expands past the limit on analysis")

    def place_of(self, code: str, span: Span) -> Place:
        """Code that stands word for word in the command keeps its own spans."""
        start, end = outer = self.report.locate(span)
        self.spend((end - start) // 64)
        offset = self.text.find(code, start, end) if isinstance(self.report.place, int) else -1
        return outer if offset < 0 else offset

    def report_fault(self, fault: ShellSyntaxError | LimitReached, span: Span) -> None:
        what = (
            f"text that is not valid shell: {shown(str(fault))}"
            if isinstance(fault, ShellSyntaxError)
            else fault
        )
        self.report.unknown(span, f"run {what}")

    def folders_after(self, folders: Folders, target: Argument) -> Folders:
        if not target.literal:
            return (None,)
        return tuple(dict.fromkeys(join_path(folder, target.text or ".") for folder in folders))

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
        identity = (key, span, place, body if isinstance(body, str) else self.code)
        self.state.set(key, (self.defined.setdefault(identity, Definition(body, span, place)),))
        self.may_have_definitions = True

    def run_trap(self, code: Argument) -> None:
        """A trap may run at any later point, so no variable or folder that is known now can be relied on."""
        outer = self.state
        self.state = KnownState({})
        self.state.folders = either(outer.folders, (None,))
        self.state.table = {key: value for key, value in outer.table.items() if key.startswith(FUNCTION)}
        self.spend(len(outer.table))
        self.run_text(code.code, code.span)
        changed = [name for name in self.state.table if not name.startswith(FUNCTION)]
        self.state, self.folders_on_success = outer, None
        for name in changed:
            outer.altered.add(name)
            outer.set(name, ANYTHING)
