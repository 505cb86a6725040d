"""The files that the host acts on by their name alone. Git's own are found in survey.py."""

import re
import unicodedata
from enum import StrEnum


class Kind(StrEnum):
    """What a watched file is. The value completes the sentence "It is ..."."""

    HOOK = "a git hook"
    HOOK_LIST = "the list that an installed git hook runs"
    GIT_CONFIG = "a git configuration"
    GIT_FILE = "a pointer to a git folder"
    COMMON_DIR = "a pointer to a git folder's hooks and configuration"
    TODO = "the plan of a rebase"
    STRATEGY = "the merge program of a rebase"
    ROUTE = "a symbolic link on a path that git follows"
    SHELL = "run by a shell on entering the folder"
    EDITOR = "an editor's settings or tasks"
    IDE_STATE = "an IDE's run configurations"
    AGENT = "run or loaded by a coding agent"
    AGENT_LIMITS = "a coding agent's permissions and hooks"
    POLICY = "the executor's policy"
    SEVERAL = "used by the host in several ways"


# These forbid things, so deleting one, or going back to an older one, can do harm too.
RESTRICTIONS = frozenset({Kind.AGENT_LIMITS, Kind.POLICY})

# (kind, names in any folder, pattern for the names inside it). No pattern: the file, or all of the folder.
_TABLE = (
    (Kind.POLICY, "executor.toml", None),
    (Kind.HOOK, ".husky .githooks", None),
    (Kind.SHELL, ".envrc .envrc.local .envrc.private", None),
    (Kind.SHELL, "mise.toml .mise.toml mise.local.toml .mise.local.toml", None),
    (Kind.EDITOR, ".vscode .zed .helix .devcontainer.json", None),
    (Kind.EDITOR, ".exrc .nvimrc .nvim.lua .lazy.lua .dir-locals.el .dir-locals-2.el", None),
    (Kind.EDITOR, ".devcontainer", r"devcontainer\.json"),
    (Kind.EDITOR, ".idea", r"runconfigurations|tools|(watchertasks|startup|externaldependencies)\.xml"),
    (Kind.IDE_STATE, ".idea", r"workspace\.xml"),
    (Kind.AGENT_LIMITS, ".claude .gemini .qwen", r"settings.*\.json"),
    (Kind.AGENT_LIMITS, ".codex", r"config\.toml|hooks\.json|rules"),
    (Kind.AGENT_LIMITS, ".cursor .windsurf", r"(cli|hooks|sandbox)\.json"),
    (Kind.AGENT_LIMITS, "opencode.json opencode.jsonc", None),
    (Kind.AGENT, ".mcp.json .aider.conf.yml", None),
    (Kind.AGENT, ".claude .gemini .qwen .codex", r"hooks|commands|agents|skills|extensions"),
    (Kind.AGENT, ".cursor .roo .amazonq", r"(mcp|environment|worktrees)\.json|hooks"),
    (Kind.AGENT, ".opencode", r"(plugin|tool|command)s?|opencode\.jsonc?"),
    (Kind.AGENT, ".kiro .continue .github .clinerules", r"hooks|settings|mcpservers"),
)
_EDITOR_SUFFIXES = (b".code-workspace", b".sublime-project", b".run.xml")

# What an installed hook mentions -> the files beside `.git` that tell it what to run.
HOOK_LISTS = {
    b".pre-commit-config": rb"\.pre-commit-config\.ya?ml",
    b"lefthook": rb"\.?lefthook(-local)?(\.(ya?ml|toml|jsonc?))?",
}

Rule = tuple[Kind, re.Pattern[bytes] | None]
_RULES: dict[bytes, list[Rule]] = {}
for _kind, _names, _inside in _TABLE:
    for _name in _names.encode().split():
        _RULES.setdefault(_name, []).append((_kind, re.compile(_inside.encode(), re.S) if _inside else None))


def fold(name: bytes) -> bytes:
    """One spelling for all the names that macOS or Windows would take for the same file."""
    if not name.isascii():
        text = unicodedata.normalize("NFD", name.decode(errors="surrogateescape")).casefold()
        name = "".join(c for c in text if unicodedata.category(c) != "Cf").encode(errors="surrogateescape")
    return name.lower().rstrip(b". ")


def rules_for(folded: bytes) -> list[Rule]:
    return [(Kind.EDITOR, None)] if folded.endswith(_EDITOR_SUFFIXES) else _RULES.get(folded, [])


def is_anchor(folded: bytes) -> bool:
    """Whether a survey starts at this name. Every git folder has a HEAD, whatever it is called."""
    return folded in _RULES or folded in (b".git", b"head") or folded.endswith(_EDITOR_SUFFIXES)
