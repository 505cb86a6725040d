"""The sandbox's git configuration: the few settings of the user's own that ordinary work needs, and no others."""

import fnmatch
import os
import re
import subprocess

from executor.git.config import Setting, with_settings
from executor.guest import files
from executor.util.programs import host_program

_CARRIED_OVER = ("user.name", "user.email", "init.defaultbranch", "core.autocrlf", "pull.rebase")
_FALLBACK = {"user.name": "Sandbox", "user.email": "sandbox@localhost"}
_FIXED = {
    "safe.directory": "*",
    # The host's other worktrees are out of sight, and gc would take them for deleted.
    "gc.worktreePruneExpire": "never",
    # A detached gc would change the repository after its command has been recorded.
    "gc.autoDetach": "false",
    "maintenance.autoDetach": "false",
}
# A copy keeps each file's size and mtime and no more, so git would read every file for every status.
_FOR_A_COPY = {"core.checkStat": "minimal", "core.trustctime": "false"}


def _applies(condition: str, workspace: str) -> bool:
    """Whether an `includeIf` condition on the repository's place holds."""
    kind, _, pattern = condition.partition(":")
    pattern = os.path.expanduser(pattern)
    if pattern.endswith("/"):
        pattern += "*"
    if not pattern.startswith("/"):
        pattern = "*/" + pattern
    place = f"{workspace}/.git"
    if kind == "gitdir/i":
        return fnmatch.fnmatchcase(place.lower(), pattern.lower())
    return kind == "gitdir" and fnmatch.fnmatchcase(place, pattern)


def _read(git: str, source: list[str], workspace: str) -> dict[str, str]:
    """The user's own settings. Git runs outside any repository, so the workspace's have no say."""
    environment = {name: value for name, value in os.environ.items() if name != "GIT_DIR"}
    command = [git, "config", *source, "--includes", "--show-origin", "--null", "--list"]
    try:
        listing = subprocess.run(
            command, cwd="/", env=environment, capture_output=True, timeout=5, check=False
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    fields = os.fsdecode(listing).split("\0")
    settings = {}
    for origin, entry in zip(fields[::2], fields[1::2], strict=False):
        key, has_value, value = entry.partition("\n")
        settings[key] = value if has_value else "true"
        if (
            not source
            and key.startswith("includeif.")
            and _applies(key[10:].removesuffix(".path"), workspace)
        ):
            path = os.path.join(os.path.dirname(origin.removeprefix("file:")), os.path.expanduser(value))
            settings |= _read(git, ["--file", path], workspace)
    return settings


def git_settings(workspace: str, excludes_path: str, is_copy: bool) -> tuple[bytes, bytes]:
    """The text of the sandbox's /etc/gitconfig, and the user's own global ignore patterns."""
    git = host_program("git", workspace)
    own = _read(git, [], workspace) if git else {}
    for key, variable in (("user.name", "GIT_AUTHOR_NAME"), ("user.email", "GIT_AUTHOR_EMAIL")):
        own[key] = os.environ.get(variable) or own.get(key) or _FALLBACK[key]
    settings = (
        {key: own[key] for key in _CARRIED_OVER if key in own} | _FIXED | {"core.excludesFile": excludes_path}
    )
    if is_copy:
        settings |= _FOR_A_COPY
    text = with_settings(b"", (Setting(key.encode(), os.fsencode(value)) for key, value in settings.items()))
    default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    patterns = files.read_or_empty(os.path.expanduser(own.get("core.excludesfile", default)), 1 << 20)
    return text, patterns


def ignore_pattern(path: bytes) -> bytes:
    """The line that ignores exactly this path, given from its repository's top."""
    return b"/" + re.sub(rb"([\\*?\[\] ])", rb"\\\1", path).replace(b"\n", b"?").replace(b"\r", b"?")
