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
    VERSIONS = "a list of tool versions that names a path, a source or a template"
    EDITOR = "an editor's settings or tasks"
    IDE_STATE = "an IDE's run configurations"
    AGENT = "run or loaded by a coding agent"
    AGENT_LIMITS = "a coding agent's permissions and hooks"
    AGENT_IGNORES = "the list of files that a coding agent must not read"
    POLICY = "the executor's policy"
    SEVERAL = "used by the host in several ways"


# These forbid things, so deleting one, or going back to an older one, can do harm too.
RESTRICTIONS = frozenset({FileKind.AGENT_LIMITS, FileKind.AGENT_IGNORES, FileKind.POLICY})

# (kind, names in any folder, pattern for the names inside it). No pattern: the file, or all of the folder.
_TABLE = (
    (FileKind.POLICY, "executor.toml", None),
    (FileKind.HOOK, ".husky .githooks", None),
    (FileKind.SHELL, ".envrc .envrc.local .envrc.private", None),
    (FileKind.SHELL, ".direnv", r".*\.rc|bin"),
    (FileKind.SHELL, ".miserc.toml miserc.toml mise-tasks .mise-tasks .prototools devbox.json", None),
    (FileKind.SHELL, "mise .mise", r"config(\..*)?\.toml|conf\.d|tasks"),
    (FileKind.SHELL, ".devbox", r"gen|bin"),
    (FileKind.SHELL, ".flox", r"env|env\.json"),
    (FileKind.SHELL, ".autoenv .autoenv.zsh .autoenv_leave.zsh .rvmrc .rbenv-vars", None),
    (
        FileKind.VERSIONS,
        ".tool-versions .python-version .node-version .nvmrc .ruby-version .go-version",
        None,
    ),
    (FileKind.EDITOR, ".vscode .zed .helix .devcontainer.json", None),
    (FileKind.EDITOR, ".exrc .nvimrc .nvim.lua .lazy.lua .dir-locals.el .dir-locals-2.el", None),
    (FileKind.EDITOR, ".lvimrc .neoconf.json", None),
    (FileKind.EDITOR, ".vim", r"coc-settings\.json"),
    (FileKind.EDITOR, ".devcontainer", r"devcontainer\.json"),
    (FileKind.EDITOR, ".idea", r"runconfigurations|tools|(watchertasks|startup|externaldependencies)\.xml"),
    (FileKind.IDE_STATE, ".idea", r"workspace\.xml"),
    (FileKind.AGENT_LIMITS, ".claude .gemini .qwen .amp .factory .augment", r"settings.*\.jsonc?"),
    (FileKind.AGENT_LIMITS, ".gemini .qwen", r"policies|sandbox.*"),
    (FileKind.AGENT_LIMITS, ".codex", r"config\.toml|hooks\.json|rules"),
    (
        FileKind.AGENT_LIMITS,
        ".cursor .windsurf .devin",
        r"(cli|config|hooks|permissions|sandbox)(\..*)?\.json",
    ),
    (FileKind.AGENT_LIMITS, ".github", r"copilot"),
    (
        FileKind.AGENT_LIMITS,
        "opencode.json opencode.jsonc kilo.json kilo.jsonc .roomodes .kilocodemodes",
        None,
    ),
    (FileKind.AGENT_IGNORES, ".cursorignore .geminiignore .aiexclude .aiderignore .codeiumignore", None),
    (FileKind.AGENT_IGNORES, ".clineignore .rooignore .kiroignore .continueignore .gooseignore", None),
    (FileKind.AGENT, ".mcp.json .aider.conf.yml .continuerc.json crush.json .crush.json", None),
    (FileKind.AGENT, ".gemini .qwen .codex", r"\.env"),
    (FileKind.AGENT, ".claude", r"(launch|scheduled_tasks)\.json|workflows"),
    (FileKind.AGENT, ".claude .gemini .qwen .opencode .kilo", r"commands?"),
    (FileKind.AGENT, ".codex", r"commands|environments"),
    (FileKind.AGENT, ".cursor", r"(environment|worktrees)\.json"),
    (FileKind.AGENT, ".opencode .kilo", r"modes?|package\.json"),
    (FileKind.AGENT, ".kiro .continue .clinerules", r"settings|mcpservers"),
    (FileKind.AGENT, ".agents", r"settings.*\.json|setup|resume"),
    (FileKind.AGENT, ".config", r"goose"),
    (FileKind.AGENT, ".github", r"hooks|agents|skills|extensions|(mcp|lsp)\.json"),
    # The agents copy each other's layout. Skills and subagents can bring hooks, servers and permissions.
    (
        FileKind.AGENT,
        ".agents .claude .gemini .qwen .codex .cursor .windsurf .devin .cline .clinerules .roo .kilo .kilocode"
        " .kiro .amazonq .opencode .amp .continue .goose .factory .augment .junie .trae",
        r"(hook|plugin|extension|tool|skill|(cli-)?agent|droid)s?|mcp|(mcp(_config)?|hooks)\.json",
    ),
)
_EDITOR_SUFFIXES = (b".code-workspace", b".sublime-project", b".run.xml")
# With an environment's name in them, as in mise.production.local.toml.
_SHELL_PREFIXES = (b"mise.", b".mise.", b".prototools.")

# A command in `.envrc` -> the files beside it that it loads.
_ENVRC_LOADS = {
    rb"use[ _]flake": (b"flake.nix",),
    rb"use[ _]nix|lorri": (b"shell.nix", b"default.nix"),
    rb"use[ _]devenv": (b"devenv.nix", b"devenv.local.nix", b"devenv.yaml"),
    rb"use[ _]guix": (b"manifest.scm", b"guix.scm"),
}
_SOURCED = re.compile(
    rb"""(?:^|[\s;&])(?:source(?:_env(?:_if_exists)?)?|\.)[ \t]+["']?(?:\$PWD/)?([\w./-]+)"""
)
# A virtual environment is rebuilt in ordinary work, so a change to it is named and not held.
_ACTIVATE = b"bin/activate"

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
# What `git lfs install --local` writes.
_LFS_FILTER = rb"git-lfs (?:(?:clean|smudge)(?: --skip)? -- %f|filter-process(?: --skip)?)"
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
    rb"filter\.lfs\.(clean|smudge|process)": _LFS_FILTER,
    rb"filter\.lfs\.required": rb"true",
    rb"lfs\.(.*\.)?(access|locksverify)": _WORD,
    rb"http\.postbuffer|worktree\.(guessremote|userelativepaths)": _ANY,
}

Rule = tuple[FileKind, re.Pattern[bytes] | None]
_RULES: dict[bytes, list[Rule]] = {}
for _kind, _names, _inside in _TABLE:
    for _name in _names.encode().split():
        _RULES.setdefault(_name, []).append((_kind, re.compile(_inside.encode(), re.S) if _inside else None))
_ANCHORS = frozenset({*_RULES, b".git", b"head"})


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


def _is_for_a_shell(folded: bytes) -> bool:
    return folded.startswith(_SHELL_PREFIXES) and (folded.endswith(b".toml") or folded.startswith(b".proto"))


def rules_for(folded: bytes) -> list[Rule]:
    if _is_for_a_shell(folded):
        return [(FileKind.SHELL, None)]
    return [(FileKind.EDITOR, None)] if folded.endswith(_EDITOR_SUFFIXES) else _RULES.get(folded, [])


def is_anchor(folded: bytes) -> bool:
    """Whether the search for watched files starts at this name. Every git folder has a HEAD, whatever it is called."""
    return folded in _ANCHORS or folded.endswith(_EDITOR_SUFFIXES) or folded.startswith(_SHELL_PREFIXES)


def loaded_by_envrc(content: bytes) -> list[bytes]:
    """The paths, from its folder, that a `.envrc` plainly runs."""
    code = re.sub(rb"(?m)^\s*#.*", b"", content)
    named = [name for command, names in _ENVRC_LOADS.items() if re.search(command, code) for name in names]
    return named + [path for path in _SOURCED.findall(code) if not path.endswith(_ACTIVATE)]


def names_only_versions(content: bytes) -> bool:
    """A path, a git ref, a backend or a template would make a version manager's shim run other code."""
    if b"{" in content:
        return False
    words = re.sub(rb"#.*", b"", content).split()
    return all(re.fullmatch(rb"(lts/|latest:|prefix:)?[\w*<>=^~][\w.*+@<>=,-]*", word) for word in words)


def only_adds_patterns(trusted: bytes, content: bytes) -> bool:
    """Whether an ignore file still hides all that it did."""
    before, after = trusted.splitlines(), content.splitlines()
    return after[: len(before)] == before and not any(b"!" in line for line in after[len(before) :])
