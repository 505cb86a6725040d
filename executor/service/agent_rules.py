"""A coding agent's own rules for commands. It applies them after the hook, to a command that is no longer the model's.

So the hook applies the rules that deny or ask to the original. Where it cannot tell, it takes a rule to match.
"""

from __future__ import annotations

import json
import os
import re

from executor.model.errors import InputError, explained
from executor.service.agents import AGENTS
from executor.util.system import IS_LINUX

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

ALLOW, ASK, DENY = range(3)
_SHELLS = ("sh", "bash", "dash", "zsh")
_WORD_ENDS = r"(\s.*)?"
_GEMINI_SHELL = ("run_shell_command", "ShellTool", "Shell")
_GEMINI_DECISIONS = {"allow": ALLOW, "ask_user": ASK, "deny": DENY}
_CODEX_DECISIONS = {"allow": ALLOW, "prompt": ASK, "forbidden": DENY}


class AgentRule:
    """`pattern` matches a whole command, or with `access`, is a gitignore pattern for paths from the root.

    Of the rules that match, the highest `priority` decides, and among equals the strictest.
    """

    def __init__(
        self, decision: int, text: str, source: str, pattern: str, access: str = "", priority: float = 0
    ) -> None:
        self.decision, self.text, self.source = decision, text, source
        self.pattern, self.access, self.priority = pattern, access, priority


def _read(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with explained(f"read {path}"), open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read()


def _unreadable(path: str, error: object) -> InputError:
    return InputError(
        f"{path}: cannot be read ({error}), so its rules for commands cannot be applied. Mend it."
    )


def _json(source: str, text: str | None = None) -> dict[str, Any]:
    text = _read(source) if text is None else text
    try:
        try:
            table = json.loads(text.strip() or "{}")
        except ValueError:
            extras = r'("(?:[^"\\]|\\.)*")|//[^\n]*|/\*.*?\*/|,(?=\s*[\]}])'
            table = json.loads(re.sub(extras, lambda found: found[1] or "", text, flags=re.S))
    except ValueError as error:
        raise _unreadable(source, error) from None
    return table if isinstance(table, dict) else {}


def _toml(path: str) -> dict[str, Any]:
    if not (text := _read(path)):
        return {}
    import tomllib

    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise _unreadable(path, error) from None


def _listed(table: object, *keys: str) -> list[Any]:
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table if isinstance(table, list) else [] if table is None else [table]


def _files_in(folder: str, ending: str) -> list[str]:
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    return [os.path.join(folder, name) for name in names if name.endswith(ending)]


def _up_to_repository(project: str) -> list[str]:
    """An agent that was started in a subfolder reads the repository's settings too."""
    folders = [project]
    while not os.path.lexists(f"{folders[-1]}/.git"):
        if folders[-1] == "/":
            return [project]
        folders.append(os.path.dirname(folders[-1]))
    return folders


def _agents_arguments() -> list[str]:
    """The command line of the program that called the hook. Only Linux shows it."""
    pid = os.getppid()
    try:
        while True:
            with open(f"/proc/{pid}/cmdline", "rb") as file:
                words = os.fsdecode(file.read()).split("\0")
            if os.path.basename(words[0]) not in _SHELLS or not any(
                " executor hook " in word for word in words
            ):
                return words
            with open(f"/proc/{pid}/stat", "rb") as file:
                pid = int(file.read().rpartition(b")")[2].split()[1])
    except OSError:
        return []


def _option_values(*names: str) -> Iterator[str]:
    is_wanted = False
    for word in _agents_arguments():
        if word.startswith("-"):
            name, equals, word = word.partition("=")
            is_wanted = name in names
            if not equals:
                continue
        if is_wanted and word:
            yield word


def _split_rules(values: Iterable[str]) -> list[str]:
    return [rule for value in values for rule in re.findall(r"[^\s,(]+(?:\(.*?\)(?=[\s,]|$))?", value)]


def _parts(rule: object) -> tuple[str, str]:
    """Of `Tool(what)`."""
    tool, _, rest = str(rule).strip().partition("(")
    return tool, rest.removesuffix(")").replace("\\(", "(").replace("\\)", ")").strip()


def _wildcards(text: str) -> str:
    return ".*".join(r"\s+".join(map(re.escape, re.split(r"\s+", part))) for part in text.split("*"))


def _prefix(text: str) -> str:
    return _wildcards(text.removesuffix(":*").removesuffix(" *")) + _WORD_ENDS if text else ".*"


def _path_pattern(text: str, project: str, base: str) -> str:
    """`//a` is absolute, `~/a` is in the home folder, `/a` is in `base`, and a bare name is in any folder."""
    folders = {"//": "", "~/": os.path.expanduser("~"), "/": base, "./": project, "": project}
    start = next(start for start in folders if text.startswith(start))
    folder = folders[start]
    text = text.removeprefix(start) if start or "/" in text.rstrip("/") else f"**/{text}"
    return re.sub(r"[*?\[\\]", r"\\\g<0>", folder.rstrip("/")) + "/" + text


def _claude_code(project: str) -> Iterator[AgentRule]:
    managed = "/etc/claude-code" if IS_LINUX else "/Library/Application Support/ClaudeCode"
    user = AGENTS["claude-code"].user_folder()
    files = {f"{user}/settings.json": user, f"{managed}/managed-settings.json": project}
    files |= dict.fromkeys(_files_in(f"{managed}/managed-settings.d", ".json"), project)
    for folder in _up_to_repository(project):
        files |= dict.fromkeys((f"{folder}/.claude/settings{kind}.json" for kind in ("", ".local")), folder)
    sources = [(path, base, _json(path)) for path, base in files.items()]
    for value in list(_option_values("--settings"))[:1]:
        is_inline = value.lstrip().startswith("{")
        table = _json("--settings", value) if is_inline else _json(os.path.join(project, value))
        sources.append(("--settings", project, table))
    denied = _split_rules(_option_values("--disallowedTools", "--disallowed-tools"))
    sources.append(("--disallowedTools", project, {"permissions": {"deny": denied}}))
    for source, base, table in sources:
        for key, decision in (("deny", DENY), ("ask", ASK)):
            for rule in _listed(table, "permissions", key):
                tool, text = _parts(rule)
                if tool in ("Bash", "*"):
                    is_prefix = not text or text.endswith((":*", " *"))
                    yield AgentRule(decision, rule, source, _prefix(text) if is_prefix else _wildcards(text))
                elif tool in ("Read", "Edit") and text:
                    access = "read" if tool == "Read" else "write"
                    yield AgentRule(decision, rule, source, _path_pattern(text, project, base), access)


def _gemini(project: str) -> Iterator[AgentRule]:
    system = "/etc/gemini-cli" if IS_LINUX else "/Library/Application Support/GeminiCli"
    user, own = AGENTS["gemini"].user_folder(), f"{project}/.gemini"
    policies = dict.fromkeys(_files_in(f"{user}/policies", ".toml"), 4)
    policies |= dict.fromkeys(_files_in(f"{system}/policies", ".toml"), 5)
    extra = {path: 4 for value in _option_values("--policy") for path in value.split(",")}
    extra |= {path: 5 for value in _option_values("--admin-policy") for path in value.split(",")}
    for path in (f"{folder}/settings.json" for folder in (system, user, own)):
        table = _json(path)
        extra |= dict.fromkeys(_listed(table, "policyPaths"), 4)
        for decision, keys in (
            (DENY, ("tools", "exclude")),
            (DENY, ("excludeTools",)),
            (ASK, ("tools", "confirmationRequired")),
        ):
            for rule in _listed(table, *keys):
                tool, text = _parts(rule)
                if tool in _GEMINI_SHELL:
                    yield AgentRule(decision, rule, path, _prefix(text), priority=4.9995)
    for given, tier in extra.items():
        path = os.path.join(project, os.path.expanduser(given))
        policies |= dict.fromkeys(_files_in(path, ".toml") or [path], tier)
    for path, tier in policies.items():
        for table in _listed(_toml(path), "rule"):
            yield from _gemini_rules(table, path, tier)


def _gemini_rules(table: dict[str, Any], path: str, tier: int) -> Iterator[AgentRule]:
    decision = _GEMINI_DECISIONS.get(table.get("decision", ""), DENY)
    tools = _listed(table, "toolName") or ["*"]
    if not {"*", *_GEMINI_SHELL}.intersection(tools) or table.get("mcpName") or table.get("toolAnnotations"):
        return
    # The hook is not told the mode, so an allowance that depends on it lifts nothing.
    if decision == ALLOW and {"modes", "interactive", "subagent"}.intersection(table):
        return
    patterns = {prefix: _prefix(prefix) for prefix in _listed(table, "commandPrefix")}
    patterns |= {regex: f"(?:{regex}).*" for regex in _listed(table, "commandRegex")}
    priority = tier + table.get("priority", 0) / 1000
    for regex in _listed(table, "argsPattern"):
        yield AgentRule(decision, regex, path, f".*(?:{regex}).*", "arguments", priority)
    # One for every command is still applied by the agent. It may only lift a stricter one here.
    if not (patterns or "argsPattern" in table) and decision == ALLOW:
        patterns = {"": ".*"}
    for text, pattern in patterns.items():
        yield AgentRule(decision, text, path, pattern, priority=priority)


def _words_rule(decision: object, words: Iterable[object], path: str) -> AgentRule:
    """Each word is one text, or a list of those that may stand there."""
    choices = [[str(each) for each in word] if isinstance(word, list) else [str(word)] for word in words]
    pattern = r"\s+".join(f"(?:{'|'.join(map(re.escape, choice))})" for choice in choices)
    text = " ".join(map("|".join, choices))
    return AgentRule(_CODEX_DECISIONS.get(str(decision), DENY), text, path, pattern + _WORD_ENDS)


def _codex(project: str) -> Iterator[AgentRule]:
    folders = [
        "/etc/codex",
        AGENTS["codex"].user_folder(),
        *(f"{each}/.codex" for each in _up_to_repository(project)),
    ]
    for path in (path for folder in folders for path in _files_in(f"{folder}/rules", ".rules")):
        if re.search("forbidden|prompt", text := _read(path)):
            yield from _starlark_rules(text, path)
    path = "/etc/codex/requirements.toml"
    for table in _listed(_toml(path), "rules", "prefix_rules"):
        words = (word.get("any_of") or word.get("token") for word in _listed(table, "pattern"))
        yield _words_rule(table.get("decision"), words, path)


def _starlark_rules(text: str, path: str) -> Iterator[AgentRule]:
    import ast

    try:
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "prefix_rule":
                given = dict(zip(("pattern", "decision"), node.args, strict=False))
                given |= {str(keyword.arg): keyword.value for keyword in node.keywords}
                if "decision" in given and (decision := ast.literal_eval(given["decision"])) != "allow":
                    yield _words_rule(decision, ast.literal_eval(given["pattern"]), path)
    except (SyntaxError, ValueError, KeyError, TypeError):
        raise _unreadable(path, "the hook takes only a pattern and a decision that are written out") from None


def _copilot(project: str) -> Iterator[AgentRule]:
    for rule in _split_rules(_option_values("--deny-tool")):
        tool, text = _parts(rule)
        if tool == "shell":
            yield AgentRule(DENY, rule, "--deny-tool", _prefix(text))


def _cursor(project: str) -> Iterator[AgentRule]:
    user = os.environ.get("CURSOR_CONFIG_DIR") or AGENTS["cursor"].user_folder()
    for path in (f"{user}/cli-config.json", f"{project}/.cursor/cli.json"):
        for rule in _listed(_json(path), "permissions", "deny"):
            tool, text = _parts(rule)
            if tool == "Shell":
                yield AgentRule(DENY, rule, path, _prefix(text.replace(":", " ", 1)))


_READERS = {
    "claude-code": _claude_code,
    "gemini": _gemini,
    "codex": _codex,
    "copilot": _copilot,
    "cursor": _cursor,
}


def objection(agent: str, command: str, project: str, folder: str) -> AgentRule | None:
    """The strictest of the agent's rules that denies the command, or asks about it."""
    rules = list(_READERS[agent](project))
    if all(rule.decision == ALLOW for rule in rules):
        return None
    # Not at the top: most people have no such rule, and need not wait for the shell's parser.
    from executor.service.rule_matching import deciding_rules

    found = [rule for rule in deciding_rules(rules, command, folder) if rule.decision != ALLOW]
    return max(found, key=lambda rule: rule.decision, default=None)
