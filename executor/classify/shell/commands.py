"""Decides what a command's name means: an alias, a function, a script, or a program with a rule."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from executor.classify.shell import languages
from executor.classify.shell.environment import BUILTINS, inherited_risk
from executor.classify.shell.invocation import Invocation
from executor.classify.shell.parser import Parser
from executor.classify.shell.report import UNKNOWN
from executor.classify.shell.state import ALIAS, FUNCTION, Definition, Definitions, Value
from executor.classify.shell.syntax import Assignment, Function, Simple, Text
from executor.classify.shell.values import ANYTHING, Argument, shown

if TYPE_CHECKING:
    from executor.classify.shell.walker import Shell

_SYSTEM_FOLDERS = frozenset(
    {"/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin", "/opt/homebrew/bin"}
)
# Projects carry their own copies of these, so they are nearly always run by path.
_LAUNCHERS = frozenset({"gradlew", "mvnw", "manage.py", "artisan"})
_UNREADABLE = "unreadable"


class Call:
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
        self.source: Call | None = None
        # Whether the name means the program that its rule describes, and nothing else.
        self.is_standard = False
        # The paths that a `find` prints.
        self.found: list[Argument] | None = None

    def inner(self, words: list[Argument]) -> Call:
        """A command that this one runs, with the same input."""
        call = Call(words)
        call.input, call.input_file, call.source = self.input, self.input_file, self.source
        return call

    def input_text(self) -> Argument | None:
        if self.input or not self.source:
            return self.input
        output = self.source.output()
        return None if output.text == ANYTHING else output

    def output(self) -> Argument:
        from executor.classify.shell.outputs import predict_output

        return predict_output(self)


@lru_cache(maxsize=8)
def _earlier_definitions(functions: str, aliases: str) -> dict[str, Definition | None]:
    """What `declare -f` and `alias -p` printed, parsed."""
    found: dict[str, Definition | None] = {}
    for text in (functions, aliases):
        nodes, fault = Parser(text).program()
        if fault:
            found[_UNREADABLE] = None
        for node in nodes:
            if isinstance(node, Function):
                found[FUNCTION + text[slice(*node.name.span)]] = Definition(node.body, node.name.span, None)
            elif isinstance(node, Simple) and node.words and node.words[0].text == "alias":
                word = node.words[-1]
                parts = word.parts or [Text(word.text, True)]
                name, _, value = "".join(
                    p.text if isinstance(p, Text) else ANYTHING for p in parts
                ).partition("=")
                found[ALIAS + name] = Definition(value, word.span, None)
    return found


def _definitions(shell: Shell, key: str, call: Call) -> Definitions:
    definitions = shell.state.definitions(key)
    context = shell.context
    if None not in definitions or not context or not (context.functions or context.aliases):
        return definitions
    earlier = _earlier_definitions(context.functions, context.aliases)
    if _UNREADABLE in earlier:
        shell.report.unknown(call.words[0].span, "run in a shell whose functions could not all be analysed")
    if key not in earlier:
        return definitions
    is_certain = key not in shell.state.table and shell.state.parent is None
    return (earlier[key],) if is_certain else (*definitions, earlier[key])


def run_command(shell: Shell, call: Call) -> None:
    """Run a command as the shell does, which looks for an alias and a function first."""
    if not (shell.may_have_definitions and call.words[0].literal):
        run_program(shell, call)
        return
    # Whether an alias is expanded depends on options and on when the line was read, so both readings count.
    aliases = [alias for alias in _definitions(shell, ALIAS + call.name, call) if alias]
    aliases = [alias for alias in aliases if alias not in shell.running]
    functions = _definitions(shell, FUNCTION + call.name, call)
    for definition in (*aliases, *functions):
        if definition:
            shell.call_definition(definition, call)
    if None in functions:
        is_plain = not aliases and len(functions) == 1
        if is_plain:
            run_program(shell, call)
        elif not aliases or shell.rulebook.rule(call.name):
            mark = shell.state.mark()
            run_program(shell, call)
            shell.state.blur(mark)
            call.is_standard, shell.folders_on_success = False, None


def run_program(shell: Shell, call: Call) -> None:
    """Run a builtin or a file, as `command`, `env` and the other wrappers do."""
    word, name = call.words[0], call.name
    shell.spend(20 + 4 * len(call.words))
    if not word.literal:
        shell.report.unknown(word.span, "run a command whose name the text does not tell")
        return
    if "/" in name:
        folder, _, call.name = name.rpartition("/")
        if folder not in _SYSTEM_FOLDERS:
            is_tool = folder.rpartition("/")[2] in ("bin", ".bin") or call.name in _LAUNCHERS
            _run_file(shell, call, word, is_tool and call.name not in BUILTINS)
            return
        if call.name in BUILTINS:  # a program of that name cannot change the shell
            mark, folders = shell.state.mark(), shell.state.folders
            _run_by_rule(shell, call)
            shell.state.restore(mark)
            shell.state.folders, shell.folders_on_success = folders, None
            return
    elif shell.context and name not in BUILTINS and (path := shell.context.find_on_path(name)):
        _run_file(shell, call, word.with_text(path), True)
        return
    _run_by_rule(shell, call)


def _run_by_rule(shell: Shell, call: Call) -> None:
    rule = shell.rulebook.rule(call.name)
    span = call.words[0].span
    if rule is None:
        shell.report.unknown(span, f"run {shown(call.name)}, which no rule covers")
        return
    call.is_standard = True
    first = len(shell.report.effects)
    Invocation(shell, rule, call).apply()
    if shell.context and shell.context.variables:
        variable = inherited_risk(shell.context.variables, call.name)
        if variable and not shell.report.is_settled(first):
            shell.report.unknown(
                span, f"run {call.name} with {shown(variable)} set, which can change what it does"
            )


def _run_file(shell: Shell, call: Call, path: Argument, may_be_tool: bool) -> None:
    """A file is whatever it holds. If it is likely a known tool, that tool's effects count as well."""
    rule = shell.rulebook.rule(call.name) if may_be_tool else None
    report = shell.report
    first = len(report.effects)
    if rule:
        Invocation(shell, rule, call).apply()
    if not any(effect.kind is UNKNOWN for effect in report.effects[first:]):
        languages.run_executable(shell, path, call.words[1:])
