"""The person's own git settings, as git would apply them to one repository."""

import fnmatch
import os
import subprocess

from executor.git.repository import Repository
from executor.util.programs import host_program

_MOST_INCLUDE_DEPTH = 10


def user_settings(workspace: str, repository: Repository) -> dict[str, str]:
    """The system's and the global ones. Git runs outside any repository, so the workspace's have no say."""
    git = host_program("git", workspace)
    return _read(git, [], repository, workspace, 0) if git else {}


def is_true(value: str) -> bool:
    return value.lower() not in ("", "false", "no", "off", "0")


def _matches(pattern: str, text: str) -> bool:
    """A single star passes a slash here, which it does not in git."""
    pattern = pattern + "*" if pattern.endswith("/") else pattern
    return any(fnmatch.fnmatchcase(text, form) for form in (pattern, pattern.replace("**/", "")))


def _applies(condition: str, origin: str, repository: Repository, workspace: str) -> bool:
    """Whether an `includeIf` condition in the file `origin` holds."""
    kind, _, pattern = condition.partition(":")
    if kind == "onbranch":
        return bool(repository.branch) and _matches(pattern, repository.branch)
    if kind == "hasconfig" and pattern.startswith("remote.*.url:"):
        urls = (repository.setting(f"remote.{remote}.url") for remote in repository.remotes)
        return any(_matches(pattern.removeprefix("remote.*.url:"), url) for url in urls)
    if pattern.startswith(("~/", "./")):
        start = os.path.expanduser("~") if pattern[0] == "~" else os.path.dirname(origin)
        pattern = os.path.realpath(start) + pattern[1:]
    elif not pattern.startswith("/"):
        pattern = "*/" + pattern
    places = {repository.git_folder or f"{workspace}/.git"}
    if os.path.islink(link := f"{repository.top}/.git"):
        places.add(link)
    if kind == "gitdir/i":
        return any(_matches(pattern.lower(), place.lower()) for place in places)
    return kind == "gitdir" and any(_matches(pattern, place) for place in places)


def _read(git: str, source: list[str], repository: Repository, workspace: str, depth: int) -> dict[str, str]:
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
    for source_name, entry in zip(fields[::2], fields[1::2], strict=False):
        key, has_value, value = entry.partition("\n")
        settings[key] = value if has_value else "true"
        origin = source_name.removeprefix("file:")
        is_include = key.startswith("includeif.") and key.endswith(".path") and depth < _MOST_INCLUDE_DEPTH
        if is_include and _applies(key[10:-5], origin, repository, workspace):
            path = os.path.join(os.path.dirname(origin), os.path.expanduser(value))
            settings |= _read(git, ["--file", path], repository, workspace, depth + 1)
    return settings
