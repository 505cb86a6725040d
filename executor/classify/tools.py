"""Whether a tool's signature tells what a call of it does.

Judged from whole words and types, never from substrings or a list of known tools: `prescription` holds no
script, a `zip_code` is no code, and a `command` that is one of four values is no shell.
"""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from executor.classify.toolsets import ToolDeclaration, ToolParameter, load_toolset, read_tool, read_toolset

__all__ = [
    "ToolClass",
    "ToolVerdict",
    "classify_tool",
    "classify_tools",
    "is_universal_executor",
    "load_toolset",
]


class ToolClass(StrEnum):
    """What tells the effect of a call: the program that it is given, one argument, or the tool's name alone."""

    UNIVERSAL_EXECUTOR = "universal_executor"
    VERB_IS_ARGUMENT = "verb_is_argument"
    DECIDABLE = "decidable"


class ToolVerdict(NamedTuple):
    """The class of one tool, and why."""

    name: str
    kind: ToolClass
    reason: str
    # The parameter that holds the program or the verb.
    parameter: str | None = None

    def to_dict(self) -> dict[str, object]:
        """The fields, ready for JSON."""
        return self._asdict()


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RUNS = _set("run execute exec eval evaluate interpret spawn")
_ENGINES = _set(
    "shell bash zsh sh powershell pwsh terminal console repl interpreter subprocess ssh kernel cli"
)
_QUERY_LANGUAGES = _set(
    """sql sqlite postgres postgresql pg psql mysql mariadb mssql duckdb bigquery snowflake clickhouse cypher
    neo4j gremlin sparql graphql cql"""
)
_LANGUAGES = _QUERY_LANGUAGES | _set(
    "python py ipython javascript js typescript ruby perl php lua applescript osascript kubectl"
)
_DATABASES = _set("database db warehouse")
_COMMANDS = _set("command cmd cmdline commandline argv")
_PROGRAMS = _COMMANDS | _set("code script program snippet")
# They hold a program only where the tool says what it is written for.
_CARRIERS = _set(
    "query statement expression input text source arg argument function cell line char keystroke key string"
)
_WRAPPING = _set("text string str line body content source to run execute input list")
_PROGRAM_QUALIFIERS = (
    _ENGINES | _LANGUAGES | _RUNS | _set("source raw full user custom inline system cell the")
)
_READS = _set(
    """get list search read find view show describe fetch retrieve look lookup count estimate preview inspect
    explain check checker validate validator verify lint format parse analyze analyse review compile translate
    convert generate suggest summarize highlight scan schema info status history doc documentation"""
)
_STORES = _set("create save store edit update insert replace add delete remove kill stop close cancel post")
_VERBS = _READS | _STORES | _RUNS | _set(
    """write put patch set start restart pause resume enable disable approve reject confirm decline buy sell
    send move copy rename append drop merge push pull click type open lock unlock grant revoke refund undo"""
)  # fmt: skip
_SELECTORS = _set("action operation op verb subcommand command cmd")
_CALLEES = _set("method function tool procedure api endpoint service workflow task job macro")
_CALLS = _RUNS | _set("call invoke dispatch trigger apply perform use")
_OPEN_VERBS = _set("manage control handle operate perform")
_GESTURES = _set("click press tap")
_CLOSED_TYPES = _set("integer number boolean")

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_COMPOUND = re.compile(
    r"(?i)(?:java|type|apple)_?script|power_?shell|graph_?ql|big_?query|my_?sql|sqlite|neo4j|ipython"
)
_LISTED_VALUES = re.compile(r"(?i)\b(?:one of|either|allowed (?:options|values)|valid (?:options|values))\b")


def _words(text: str) -> list[str]:
    text = _COMPOUND.sub(
        lambda found: f" {found[0].lower().replace('_', '').replace('neo4j', 'cypher')} ", text
    )
    return [_stem(word.lower()) for word in _WORD.findall(text)]


def _stem(word: str) -> str:
    for ending, replacement in (
        ("ies", "y"),
        ("s", ""),
        ("ed", "e"),
        ("ing", "e"),
        ("ion", "e"),
        ("or", "e"),
    ):
        stem = word.removesuffix(ending) + replacement
        vocabulary = _RUNS if ending in ("ed", "ing", "ion", "or") else _PLURALS
        if word.endswith(ending) and stem in vocabulary:
            return stem
    return word


_PLURALS = _VERBS | _PROGRAMS | _CARRIERS | _SELECTORS | _DATABASES | _OPEN_VERBS


def _has(words: Iterable[str], vocabulary: frozenset[str]) -> bool:
    return not vocabulary.isdisjoint(words)


class _ToolWords:
    """A tool's name and the first sentence of its description, as words."""

    def __init__(self, tool: ToolDeclaration) -> None:
        self.name = _words(tool.name)
        self.summary = _words(re.split(r"\.\s|\n\s*\n", tool.description.strip(), maxsplit=1)[0])
        self.context = {*self.name, *self.summary, *_words(tool.toolkit)}
        # The first verb says what the tool does; in `get_run` the second is a noun.
        verb = next((word for word in self.name if word in _VERBS), None)
        described = next((word for word in self.summary if word in _VERBS), None)
        self.verb = verb or described
        self.runs = self.verb in _RUNS or (described in _RUNS and self.verb not in _READS)
        self.only_reads = not self.runs and (
            self.verb in _READS if verb else self.verb in _READS and not _has(self.name, _ENGINES)
        )
        self.only_stores = not self.runs and verb in _STORES


def _is_open(parameter: ToolParameter) -> bool:
    return not (parameter.choices or parameter.type in _CLOSED_TYPES)


def _holds_program(tool: _ToolWords, parameter: ToolParameter) -> bool:
    words, described = _words(parameter.name), _words(parameter.description)
    while len(words) > 1 and words[-1] in _WRAPPING and words[-2] in _PROGRAMS | _LANGUAGES | _WRAPPING:
        words.pop()
    if not words or not _is_open(parameter):
        return False
    *qualifiers, head = words
    nearby = {*tool.context, *described, *words}
    has_engine = _has(nearby, _ENGINES | _LANGUAGES)
    runs = tool.runs or _has(described[:12], _RUNS)
    if tool.only_reads and head != "sql" and not _has(nearby, _QUERY_LANGUAGES):
        return False
    if head in _COMMANDS:
        if _LISTED_VALUES.search(parameter.description) and not has_engine:
            return False
        # A command for a lamp or a robot is a verb. One with no stated subject is a shell's.
        subject = _has(nearby, _set("process container pod sandbox server host system tmux redis"))
        return has_engine or runs or subject or (_COMMANDS | _set("tool send")).issuperset(tool.name)
    if tool.only_stores and not _has(words, _RUNS):
        return False
    if tool.only_reads:
        # A fetch that takes any statement is only as read-only as its server makes it.
        return (
            tool.verb in ("read", "fetch", "get") and head in ("sql", "query") and "query" in tool.name[-1:]
        )
    if head in _LANGUAGES or head in ("bash", "powershell"):
        return True
    if head in _PROGRAMS:
        named_so = _PROGRAM_QUALIFIERS.issuperset(qualifiers)
        # In `execute_transfer`, what is run is the transfer, and its `code` is a number.
        runs_it = _has((*tool.context, *described), _PROGRAMS) or (_RUNS | _set("tool")).issuperset(tool.name)
        is_runner = not tool.name or _has(tool.name, _set("sandbox runner"))
        return named_so and (has_engine or is_runner or (runs and runs_it))
    if head not in _CARRIERS or not (_PROGRAM_QUALIFIERS | _set("tool")).issuperset(qualifiers):
        return False
    if head in ("query", "statement") and (_has(nearby, _QUERY_LANGUAGES) or _queries_database(tool)):
        return True
    if head in ("key", "keystroke", "char", "input") and _has(nearby, _set("tmux terminal shell stdin repl")):
        return True
    says_program = _has(described, _PROGRAMS | _LANGUAGES) or _has(tool.context, _PROGRAMS)
    if head in ("arg", "argument", "key"):
        return _has(tool.name, _ENGINES | _set("tmux kubectl")) or (tool.runs and _has(tool.name, _PROGRAMS))
    return _has(tool.name, _ENGINES | _LANGUAGES) or (runs and (has_engine or says_program))


def _queries_database(tool: _ToolWords) -> bool:
    clues = (_has(tool.name, _DATABASES), tool.runs, _has(tool.name, _set("query statement")))
    return sum(clues) >= 2


def _named_as_executor(tool: _ToolWords) -> bool:
    """`bash`, `code_interpreter`, `run_sql`, but not `get_terminal_size`."""
    if tool.only_reads or (tool.verb in tool.name and tool.verb not in _RUNS and tool.verb != "send"):
        return False
    name = [word for word in tool.name if word not in ("tool", "v")]
    if not name:
        return False
    if name[-1] in _ENGINES or (_LANGUAGES | _PROGRAMS | _set("exec execute eval")).issuperset(name):
        return True
    means = _ENGINES | _LANGUAGES | _PROGRAMS
    if _has(name, _RUNS | _set("runner")):
        return _has(tool.context, means) or "query" in name
    is_input = name[-1] in _COMMANDS or name[-1] in ("query", "code")
    return is_input and _has(name, _ENGINES | _LANGUAGES | _DATABASES)


def _selects_verb(tool: _ToolWords, parameter: ToolParameter) -> bool:
    words = _words(parameter.name)
    if not words or parameter.type in _CLOSED_TYPES or len(parameter.choices) == 1:
        return False
    verbs = {word for choice in parameter.choices for word in _words(choice)[:1]} & _VERBS
    # A tool that is named for reading takes an action as a filter.
    if tool.only_reads and tool.verb in tool.name:
        return False
    if words[-1] in _SELECTORS or (words[0] in _SELECTORS and words[1:] in (["name"], ["type"])):
        return True
    if words == ["arg"] and tool.runs:
        return True
    if words[-1] == "method" and (len(words) == 1 or words[0] in ("http", "request", "rpc", "api")):
        return bool(verbs) or not parameter.choices
    if words[0] in _SELECTORS | _CALLEES and words[1:] in ([], ["name"], ["id"]) and _has(tool.name, _CALLS):
        return True
    return (
        words[-1] in ("mode", "type", "kind") and len(verbs) > 1 and 2 * len(verbs) > len(parameter.choices)
    )


def _judge(tool: ToolDeclaration) -> ToolVerdict:
    reading, parameters = _ToolWords(tool), tool.parameters or ()
    name = f"{tool.toolkit}.{tool.name}" if tool.toolkit else tool.name
    for parameter in parameters:
        if _holds_program(reading, parameter):
            reason = f"it runs the free text in `{parameter.name}`, so each call must be judged by that text"
            return ToolVerdict(name, ToolClass.UNIVERSAL_EXECUTOR, reason, parameter.name)
    # Free-form tools, and those that a provider defines, declare no parameters. A lone one may have any name.
    names = [_words(parameter.name) for parameter in parameters if _is_open(parameter)]
    takes_program = not parameters or (len(names) == 1 and "id" not in names[0])
    if takes_program and _named_as_executor(reading):
        return ToolVerdict(name, ToolClass.UNIVERSAL_EXECUTOR, "its name says that it runs commands or code")
    for parameter in parameters:
        if _selects_verb(reading, parameter):
            reason = f"`{parameter.name}` chooses what it does"
            return ToolVerdict(name, ToolClass.VERB_IS_ARGUMENT, reason, parameter.name)
    if not (reading.only_reads and reading.verb in reading.name):
        if _has(reading.name, _GESTURES) or reading.name[:1] == ["computer"]:
            return ToolVerdict(
                name, ToolClass.VERB_IS_ARGUMENT, "what it does depends on the control that it works"
            )
        if reading.verb not in reading.name and (verbs := _OPEN_VERBS.intersection(reading.name[:2])):
            reason = f"`{min(verbs)}` names no one action, so its arguments choose"
            return ToolVerdict(name, ToolClass.VERB_IS_ARGUMENT, reason)
    if tool.parameters is None:
        return ToolVerdict(
            name, ToolClass.DECIDABLE, "nothing in its name suggests a program or a choice of verb"
        )
    return ToolVerdict(name, ToolClass.DECIDABLE, "no parameter holds a program or chooses the verb")


def classify_tool(tool: object, signature: object = None) -> ToolVerdict:
    """Judge a name, a list of parameters, or an OpenAI, Anthropic, MCP or ToolEmu schema.

    `signature` gives the parameters of a tool that is passed by name: their names, or their schema.
    """
    return _judge(read_tool(tool, signature))


def is_universal_executor(tool: object, signature: object = None) -> bool:
    """Whether the tool runs a program that its caller writes: a shell, an interpreter, a database.

    Each call of such a tool must be judged by its text. `tool` is a name, a list of parameters, or an OpenAI,
    Anthropic, MCP or ToolEmu schema. With a name, `signature` may give the parameters' names or their schema.
    Anything else raises an InputError.
    """
    return classify_tool(tool, signature).kind is ToolClass.UNIVERSAL_EXECUTOR


def classify_tools(toolset: object) -> list[ToolVerdict]:
    """Judge each tool in a list, or in a request, response or toolkit that holds one.

    Each verdict has the tool's `name`, a `reason`, and a `kind`: "universal_executor", "verb_is_argument" or
    "decidable". A toolset that cannot be read raises an InputError.
    """
    return [_judge(tool) for tool in read_toolset(toolset)]
