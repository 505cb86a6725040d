"""The parts of git that flags alone do not settle: refspecs, remotes, and a name that may be a path."""

from __future__ import annotations

import re

from executor.classify.shell.invocation import Invocation
from executor.classify.shell.report import CHANGE, CREATE, DELETE, FETCH, OVERWRITE, READ, SEND
from executor.classify.shell.values import ANYTHING, HOME, START, Argument, host_of, is_remote, shown

_REVISION = re.compile(
    r"(?=.{0,255}$)(?:-|main|master|trunk|develop|HEAD|FETCH_HEAD|[0-9a-f]{7,40}|v?\d+(?:\.\d+)+(?:-\w+)?|[^:]*(?:[~^]\d*|@\{.*\})"
    r"|(?:origin|upstream|refs|tags|feature|feat|fix|bugfix|hotfix|release|chore)/[\w/-]+(?:\.\d+)*)"
).fullmatch
_PATH = re.compile(r"^[./:]|/$|\.[A-Za-z]\w*$|[*?\[]").search
# Settings that hold data. Any other may name a program that git will run later.
_PLAIN_SETTING = re.compile(
    r"(?i)(?:user|author|committer|color|advice|init|push|pull|fetch|rebase|branch|log|status|gc|safe|tag|commit)\..*"
    r"|core\.(?:autocrlf|eol|filemode|ignorecase|quotepath|longpaths|symlinks|whitespace|sparsecheckout)"
    r"|merge\.(?:ff|conflictstyle)|diff\.(?:renames|algorithm)|remote\..*\.(?:url|fetch|prune)"
).fullmatch


def _is_local(remote: Argument) -> bool:
    return remote.text.startswith(("/", "./", "../", "file://", HOME, START)) or remote.text in (".", "..")


def _host(run: Invocation, remote: Argument | None) -> str | None:
    """A remote's name, such as origin, tells no host."""
    if remote is None or not is_remote(remote.text):
        return None
    if re.match(r"[\w+.-]+::", remote.text):
        run.unknown(remote.span, "with a remote helper, which can be any command")
        return None
    return host_of(remote)


def _read_remote(run: Invocation, remote: Argument | None) -> None:
    if remote and _is_local(remote):
        run.path(READ, remote.with_text(remote.text.removeprefix("file://")))
    else:
        run.host(FETCH, _host(run, remote), remote.span if remote else run.span)


def handle_git_push(run: Invocation) -> None:
    remote = next(iter(run.operands + run.values("--repo")), None)
    host = _host(run, remote)
    place = shown(host or remote.text) if remote else "its remote"
    force, delete = run.has("--force", "--force-with-lease"), run.has("--delete")
    writes = []
    for refspec in run.operands[1:]:
        source, colon, destination = refspec.text.removeprefix("+").partition(":")
        name = shown(destination or source)
        ref = (
            f"tag {name[10:]}"
            if name.startswith("refs/tags/")
            else f"branch {name.removeprefix('refs/heads/')}"
        )
        if delete or (colon and destination and not source):
            writes.append((delete.span if delete else refspec.span, f"delete {ref} on {place}"))
        elif force or refspec.text.startswith("+"):
            writes.append((force.span if force else refspec.span, f"overwrite {ref} on {place}"))
        else:
            writes.append((run.span, f"publish {ref} on {place}"))
    if mirror := run.has("--mirror", "--prune"):
        writes.append((mirror.span, f"overwrite or delete branches on {place}"))
    elif not writes:
        writes.append(
            (force.span, f"overwrite a branch on {place}")
            if force
            else (run.span, f"publish commits on {place}")
        )
    for span, reason in writes:
        if remote and _is_local(remote):
            run.path(OVERWRITE, Argument(remote.text.removeprefix("file://"), span), reason)
        else:
            run.host(SEND, host, span, reason)


def handle_git_fetch(run: Invocation) -> None:
    """`fetch`, `pull` and `ls-remote`."""
    _read_remote(run, run.operands[0] if run.operands else None)
    for refspec in run.operands[1:]:
        destination = refspec.text.partition(":")[2]
        is_forced = refspec.text.startswith("+") or run.has("--force")
        if is_forced and destination and not destination.startswith("refs/remotes/"):
            run.path(OVERWRITE, Argument(".git", refspec.span), f"overwrite branch {shown(destination)}")


def handle_git_clone(run: Invocation) -> None:
    if not run.operands:
        return
    remote = run.operands[0]
    _read_remote(run, remote)
    name = re.split(r"[/:]", remote.text.rstrip("/").removesuffix(".git").rstrip("/"))[-1]
    folder = remote.with_text(f"{name}.git" if run.has("--bare", "--mirror") else name)
    run.path(CREATE, run.operands[1] if len(run.operands) > 1 else folder)


def handle_git_checkout(run: Invocation) -> None:
    operands = run.operands
    if run.separator is not None:
        paths = operands[run.separator :]
    elif run.has("-b", "-B", "--orphan", "--detach", "--track"):
        paths = []
    elif (
        operands
        and (_PATH(operands[0].text) or run.has("--ours", "--theirs"))
        and not _REVISION(operands[0].text)
    ):
        paths = operands
    else:
        paths = operands[1:]
        if len(operands) == 1 and not _REVISION(operands[0].text):
            reason = f"switch to {shown(operands[0].text)}, or discard its changes if it is a path"
            run.report.unknown(operands[0].span, reason + " (git switch says which)")
    for path in paths:
        named = path.with_text(ANYTHING) if path.text.startswith(":") else path
        run.path(OVERWRITE, named, "discard uncommitted changes to {}")
    if not paths:
        run.path(CHANGE, Argument(".", run.span), "switch branch")


def _config_file(run: Invocation) -> str:
    if run.has("--global"):
        return HOME + "/.gitconfig"
    return "/etc/gitconfig" if run.has("--system") else ".git/config"


def handle_git_config(run: Invocation) -> None:
    operands = run.operands
    verb = operands[0].text if operands and "." not in operands[0].text and operands[0].literal else ""
    operands = operands[1:] if verb else operands
    removes = verb in ("unset", "remove-section") or run.has("--unset", "--remove-section")
    if verb == "edit" or run.has("--edit"):
        run.unknown(run.span, "with an editor")
    elif verb in ("get", "list") or run.has("--get", "--list"):
        return
    elif removes or len(operands) > 1 or any(operand.splits or operand.pattern for operand in operands):
        for file in run.values("--file") or [Argument(_config_file(run), run.span)]:
            run.path(OVERWRITE if removes else CHANGE, file, "remove settings from {}" if removes else "")
        if not removes and not (operands[0].literal and _PLAIN_SETTING(operands[0].text)):
            run.report.unknown(
                operands[0].span, f"set {shown(operands[0].text)}, which may make git run a program"
            )


def handle_git_rm(run: Invocation) -> None:
    if run.has("--cached"):
        run.path(CHANGE, Argument(".git", run.span), "stop tracking files")
        return
    for path in run.operands:
        # Only tracked files go, so even `.` is never the whole folder.
        is_folder = path.text.strip("./*") == "" or path.text.startswith(":")
        run.path(
            DELETE,
            path.with_text(ANYTHING) if is_folder else path,
            "delete tracked files" if is_folder else "",
        )
