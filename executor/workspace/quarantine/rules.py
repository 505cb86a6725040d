"""The files that the host acts on by their name alone, and the git settings that cannot make it run anything.

Git's own files are found in watchlist.py.
"""

import re
import unicodedata
from enum import StrEnum

from executor.git.config import Setting


class FileKind(StrEnum):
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
RESTRICTIONS = frozenset({FileKind.AGENT_LIMITS, FileKind.POLICY})

# (kind, names in any folder, pattern for the names inside it). No pattern: the file, or all of the folder.
_TABLE = (
    (FileKind.POLICY, "executor.toml", None),
    (FileKind.HOOK, ".husky .githooks", None),
    (FileKind.SHELL, ".envrc .envrc.local .envrc.private", None),
    (FileKind.SHELL, "mise.toml .mise.toml mise.local.toml .mise.local.toml", None),
    (FileKind.EDITOR, ".vscode .zed .helix .devcontainer.json", None),
    (FileKind.EDITOR, ".exrc .nvimrc .nvim.lua .lazy.lua .dir-locals.el .dir-locals-2.el", None),
    (FileKind.EDITOR, ".devcontainer", r"devcontainer\.json"),
    (FileKind.EDITOR, ".idea", r"runconfigurations|tools|(watchertasks|startup|externaldependencies)\.xml"),
    (FileKind.IDE_STATE, ".idea", r"workspace\.xml"),
    (FileKind.AGENT_LIMITS, ".claude .gemini .qwen", r"settings.*\.json"),
    (FileKind.AGENT_LIMITS, ".codex", r"config\.toml|hooks\.json|rules"),
    (FileKind.AGENT_LIMITS, ".cursor .windsurf", r"(cli|hooks|sandbox)\.json"),
    (FileKind.AGENT_LIMITS, "opencode.json opencode.jsonc", None),
    (FileKind.AGENT, ".mcp.json .aider.conf.yml", None),
    (FileKind.AGENT, ".claude .gemini .qwen .codex", r"hooks|commands|agents|skills|extensions"),
    (FileKind.AGENT, ".cursor .roo .amazonq", r"(mcp|environment|worktrees)\.json|hooks"),
    (FileKind.AGENT, ".opencode", r"(plugin|tool|command)s?|opencode\.jsonc?"),
    (FileKind.AGENT, ".kiro .continue .github .clinerules", r"hooks|settings|mcpservers"),
)
_EDITOR_SUFFIXES = (b".code-workspace", b".sublime-project", b".run.xml")

# What an installed hook mentions -> the files beside `.git` that tell it what to run.
HOOK_LISTS = {
    b".pre-commit-config": rb"\.pre-commit-config\.ya?ml",
    b"lefthook": rb"\.?lefthook(-local)?(\.(ya?ml|toml|jsonc?))?",
}

_LONGEST_KEY = 1024
_ANY = rb".*"
_WORD = rb"\w[\w-]*"
# No `helper::address`, no unknown scheme (both run git-remote-NAME), and nothing that ssh takes for an option.
_URL = rb"(?!.*::)(?!(?:.*[@/\[])?(?:-|%2d))(?:(?:https?|ssh|git|file)://.*|(?!.*://).*)"
_HARMLESS_SETTINGS = {
    rb"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks"
    rb"|autocrlf|eol|safecrlf|quotepath|sparsecheckout(cone)?|abbrev|whitespace|longpaths|compression"
    rb"|commentchar|untrackedcache|preloadindex|commitgraph|multipackindex|splitindex|trustctime"
    rb"|sharedrepository|excludesfile)": _ANY,
    rb"(core|sequence)\.editor|core\.pager": rb"true|cat|:|",
    rb"core\.fsmonitor|pager\.[\w-]+": rb"false",
    rb"(user|author|committer)\.(name|email|useconfigonly)": _ANY,
    rb"extensions\.(worktreeconfig|objectformat|relativeworktrees)|extensions\.partialclone": _WORD,
    rb"extensions\.refstorage": rb"files|reftable",
    rb"branch\..*\.(merge|rebase|description|vscode-merge-base|gh-merge-base|github-pr-[\w-]+)": _ANY,
    rb"branch\.(autosetupmerge|autosetuprebase|sort)": _ANY,
    rb"branch\..*\.(push)?remote|remote\.pushdefault|(remote|submodule)\..*\.(push)?url": _URL,
    rb"remote\..*\.(fetch|push|mirror|prune|prunetags|promisor|partialclonefilter|gh-resolved)": _ANY,
    rb"remote\..*\.tagopt": rb"--(no-)?tags",
    rb"submodule\.(.*\.)?(active|branch|ignore|shallow|recurse|fetchrecursesubmodules)": _ANY,
    rb"submodule\..*\.update": rb"checkout|rebase|merge|none",
    rb"(advice|color|column|i18n|index|pack|rerere|status|feature)\..*|safe\.directory": _ANY,
    rb"(commit|tag)\.(gpgsign|verbose|cleanup|sort)|init\.defaultbranch|log\.(date|decorate|follow)": _ANY,
    rb"pull\.(rebase|ff)|push\.(default|autosetupremote|followtags)|fetch\.(prune|prunetags)": _ANY,
    rb"merge\.(ff|conflictstyle|renames|renamelimit|log)|rebase\.(autosquash|autostash|updaterefs)": _ANY,
    rb"diff\.(algorithm|renames|renamelimit|colormoved|noprefix|mnemonicprefix|context)": _ANY,
    rb"gc\.(auto|autodetach|autopacklimit|\w*expire\w*)|maintenance\.(auto|autodetach)": _ANY,
    rb"receive\.deny(currentbranch|deletes|nonfastforwards)|lfs\.repositoryformatversion": _ANY,
    rb"http\.postbuffer|worktree\.(guessremote|userelativepaths)": _ANY,
}

Rule = tuple[FileKind, re.Pattern[bytes] | None]
_RULES: dict[bytes, list[Rule]] = {}
for _kind, _names, _inside in _TABLE:
    for _name in _names.encode().split():
        _RULES.setdefault(_name, []).append((_kind, re.compile(_inside.encode(), re.S) if _inside else None))


def is_harmless(setting: Setting) -> bool:
    value = b"true" if setting.value is None else setting.value
    return len(setting.key) <= _LONGEST_KEY and any(
        re.fullmatch(key, setting.key, re.S) and re.fullmatch(values, value, re.S | re.I)
        for key, values in _HARMLESS_SETTINGS.items()
    )


def fold(name: bytes) -> bytes:
    """One spelling for all the names that macOS or Windows would take for the same file."""
    if not name.isascii():
        text = unicodedata.normalize("NFD", name.decode(errors="surrogateescape")).casefold()
        name = "".join(c for c in text if unicodedata.category(c) != "Cf").encode(errors="surrogateescape")
    return name.lower().rstrip(b". ")


def rules_for(folded: bytes) -> list[Rule]:
    return [(FileKind.EDITOR, None)] if folded.endswith(_EDITOR_SUFFIXES) else _RULES.get(folded, [])


def is_anchor(folded: bytes) -> bool:
    """Whether the search for watched files starts at this name. Every git folder has a HEAD, whatever it is called."""
    return folded in _RULES or folded in (b".git", b"head") or folded.endswith(_EDITOR_SUFFIXES)
