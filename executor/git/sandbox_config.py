"""The sandbox's git configuration: those of the person's settings that shape their commits, and no others."""

import os
import re
from collections.abc import Mapping

from executor.git.config import Setting, with_settings
from executor.git.repository import Repository
from executor.git.user_config import is_true

# Nothing for credentials, the network, signing, or a terminal.
_CARRIED_OVER = re.compile(
    r"(?s)(user|author|committer)\.(name|email)|init\.defaultbranch|alias\..*|i18n\..*"
    r"|core\.(autocrlf|eol|safecrlf|whitespace|quotepath|commentchar|commentstring|hookspath)"
    r"|filter\..*\.(clean|smudge|process|required)|merge\..*\.(name|driver|recursive)"
    r"|diff\..*\.(textconv|xfuncname|binary)|diff\.(algorithm|renames)|hook\..*\.(command|event|enabled)"
    r"|pull\.(rebase|ff)|push\.(default|autosetupremote|followtags)|fetch\.prune|submodule\.recurse"
    r"|merge\.(ff|conflictstyle|renormalize|log)|rebase\.(autosquash|autostash|updaterefs)"
    r"|rerere\.(enabled|autoupdate)|branch\.autosetup(merge|rebase)|commit\.cleanup|apply\.whitespace"
)
_IDENTITY = {
    "user.name": ("GIT_AUTHOR_NAME", "Sandbox"),
    "user.email": ("GIT_AUTHOR_EMAIL", "sandbox@localhost"),
}
SIGNS_COMMITS, SIGNS_TAGS = ("commit.gpgSign",), ("tag.gpgSign", "tag.forceSignAnnotated")
# These hold whatever the repository sets.
_FIXED = {
    # The host's other worktrees are out of sight, and gc would take them for deleted.
    "gc.worktreePruneExpire": "never",
    # A detached gc would change the repository after its command has been recorded.
    "gc.autoDetach": "false",
    "maintenance.autoDetach": "false",
}
# These are off unless the repository sets them. The sandbox has no key, and cannot reach the host's monitor.
_TURNED_OFF = dict.fromkeys((*SIGNS_COMMITS, *SIGNS_TAGS, "push.gpgSign", "core.fsmonitor"), "false")
# A copy keeps each file's size and mtime and no more, so git would read every file for every status.
_FOR_A_COPY = {"core.checkStat": "minimal", "core.trustctime": "false"}


def carried_over(own: Mapping[str, str]) -> dict[str, str]:
    """The person's settings that the sandbox gets, with an identity even if they have none."""
    settings = {key: value for key, value in own.items() if _CARRIED_OVER.fullmatch(key)}
    for key, (variable, fallback) in _IDENTITY.items():
        settings[key] = os.environ.get(variable) or own.get(key) or fallback
    return settings


def config_text(settings: Mapping[str, str], has_copies: bool) -> bytes:
    """Of the sandbox's system-wide configuration."""
    settings = {**settings, "safe.directory": "*", **_FIXED, **(_FOR_A_COPY if has_copies else {})}
    return with_settings(
        b"", (Setting(os.fsencode(key), os.fsencode(value)) for key, value in settings.items())
    )


def overriding_variables(repositories: list[Repository]) -> dict[str, str]:
    """Only the environment outranks a repository's own settings. It reaches every repository, so it says little."""
    settings = [
        (key, value)
        for key, value in (_FIXED | _TURNED_OFF).items()
        if any(repository.setting(key.lower()) not in ("", value) for repository in repositories)
    ]
    variables = {"GIT_CONFIG_COUNT": str(len(settings))} if settings else {}
    for number, (key, value) in enumerate(settings):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def is_on(keys: tuple[str, ...], repository: Repository, own: Mapping[str, str]) -> bool:
    """Whether the host's git has any of these on, in that repository."""
    return any(is_true(repository.setting(key) or own.get(key, "")) for key in map(str.lower, keys))


def ignore_pattern(path: bytes) -> bytes:
    """The line that ignores exactly this path, given from its repository's top."""
    return b"/" + re.sub(rb"([\\*?\[\] ])", rb"\\\1", path).replace(b"\n", b"?").replace(b"\r", b"?")
