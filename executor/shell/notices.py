"""What an agent is told besides its command's output, so that it can act on it."""

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatch

from executor.model.changes import Coverage
from executor.model.plan import Plan, Rule
from executor.model.result import Job
from executor.policy.schema import Policy
from executor.shell.execution import Execution, GuestEvent
from executor.workspace.hiding import CoverKind, Hider
from executor.workspace.mirror import original
from executor.workspace.quarantine import Quarantined

_NAMES_SHOWN = 8
_BYTES_SEARCHED = 16 << 10
_SEARCHES_FOLDERS = re.compile(r"\brg\s|grep\s[^|;&\n]{0,200}?(?<!\S)-(?:[A-Za-z]{0,9}[rR]|-recursive)")

WAITING = "Waiting for another executor, which is running a command in this workspace."
MOUNT_LOST = "A hidden or protected file was replaced on the host, so the command was stopped. Run it again."
NOT_HEARD = (
    "The executor could not hear which files this wrote, so its undo takes back only the paths that its text names. "
    "Any other change has an entry of its own in `executor log`."
)
COPY_LOST = (
    "The sandbox is gone, with what it had not sent back: its unfinished changes to the workspace, "
    "and what was new in /tmp and $HOME."
)


def listed(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:_NAMES_SHOWN])
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN:,} more"


class StandingNotice(str):
    """About how things are, and not what a command did. So it is said once, with the first command that it matters to.

    `paths` are the files that it is about. One that `is_urgent` matters to every command.
    """

    paths: Collection[str] = ()
    is_urgent = False

    def __new__(cls, text: str, paths: Collection[str] = (), is_urgent: bool = False) -> "StandingNotice":
        notice = super().__new__(cls, text)
        notice.paths, notice.is_urgent = paths, is_urgent
        return notice


def matters(notice: str, plan: Plan, execution: Execution, lost_changes: bool) -> bool:
    """Whether the command may have met what the notice is about."""
    if not isinstance(notice, StandingNotice) or notice.is_urgent or plan.facts_under(Rule.UNKNOWN_CODE):
        return True
    if not notice.paths:
        return bool(execution.status) or lost_changes
    if _SEARCHES_FOLDERS.search(plan.classification.text[:_BYTES_SEARCHED]):
        return True
    names = {os.path.basename(path) for path in notice.paths}
    globs = [os.path.basename(each.target or "") for each in plan.classification.effects if each.pattern]
    if any(fnmatch(name, glob) and (name[0] != "." or glob[:1] == ".") for glob in globs for name in names):
        return True
    streams = (os.fsdecode(stream.head[:_BYTES_SEARCHED]) for stream in (execution.out, execution.err))
    text = "\n".join((plan.classification.text[:_BYTES_SEARCHED], *streams))
    return any(name in text for name in names) or (
        bool(execution.status) and "git" in text and "config" in names
    )


@dataclass(slots=True)
class Outbox:
    """What has happened since the last result, perhaps between commands, for the next one to tell."""

    notices: list[str] = field(default_factory=list)
    quarantined: list[Quarantined] = field(default_factory=list)
    # (why, path) for each change in a remote sandbox that the workspace did not take as it was.
    not_taken: set[tuple[str, str]] = field(default_factory=set)

    def add_standing(self, text: str) -> None:
        self.notices.append(StandingNotice(text))

    def take(self) -> "Outbox":
        taken = Outbox(self.notices, self.quarantined, self.not_taken)
        self.notices, self.quarantined, self.not_taken = [], [], set()
        return taken


def about_restart(why: str, jobs: list[Job], had_python: bool) -> str:
    sentences = [f"The sandbox restarted because {why}; the shell's state is kept."]
    if jobs:
        sentences.append(f"These jobs ended: {listed([f'[{job.id}] {job.command}' for job in jobs])}.")
    if had_python:
        sentences.append("The Python session's names are gone.")
    return " ".join(sentences)


def about_new_secrets(paths: Collection[str]) -> str:
    return (
        f"The command was stopped, because {listed(paths)} appeared and must be hidden from it. Run it again."
    )


def about_workspace(hider: Hider, coverage: Coverage) -> list[str]:
    sentences = {
        CoverKind.SECRET: "Hidden from the sandbox as secrets (the policy's workspace.reveal shows one): {}.",
        CoverKind.GIT_CONFIG: (
            "Shown without its credentials, and read-only until they move to a credential helper: {}."
        ),
        CoverKind.SOCKET: "Host sockets, out of the sandbox's reach: {}.",
        CoverKind.FOLDER: "Shown as empty, because they cannot be listed: {}.",
    }
    groups = [
        (sentence, [os.fsdecode(path) for path, cover in hider.covers.items() if cover.kind == kind])
        for kind, sentence in sentences.items()
    ]
    tracked = [os.fsdecode(path) for path in hider.tracked]
    groups.append(("These look like secrets, but git tracks them, so they cannot be hidden: {}.", tracked))
    told: list[str] = [
        StandingNotice(sentence.format(listed(paths)), paths) for sentence, paths in groups if paths
    ]
    if gaps := () if coverage.full else coverage.uncovered:
        text = f"Read-only until a write is approved, because undo cannot cover them: {listed(list(map(str, gaps)))}."
        told.append(StandingNotice(text, [gap.path for gap in gaps]))
    return told


def about_copy(not_taken: Iterable[tuple[str, str]]) -> list[str]:
    """What a remote sandbox changed in its copy, and the workspace did not take."""
    sentences = {
        original.PROTECTED: "Read-only, so the changes were discarded: {}.",
        original.OUTWARD_LINK: "These links lead out of the workspace, so they exist only in the sandbox: {}.",
        original.CONFLICT: (
            "Someone changed the same files meanwhile. Theirs stay, and the sandbox's are beside them: {}."
        ),
        original.REF_CONFLICT: (
            "Someone moved the same branch meanwhile. Theirs stays, and the sandbox's commits are on these refs, "
            "to merge or cherry-pick: {}."
        ),
        original.CHECKOUT_KEPT: "Someone committed or switched branches meanwhile, so their checkout stays: {}.",
        original.GIT_LOCKED: "A git outside the sandbox holds these locks, so the files were left alone: {}.",
        original.SAME_NAME: (
            "The workspace's disk ignores letter case or Unicode form, and has these names in another spelling. "
            "The sandbox's were renamed: {}."
        ),
    }
    paths: dict[str, set[str]] = {}
    for why, path in sorted(not_taken):
        paths.setdefault(why, set()).add(path)
    return [
        sentences[why].format(listed(names)) if why in sentences else f"Discarded ({why}): {listed(names)}."
        for why, names in paths.items()
    ]


def discarded(not_taken: Iterable[tuple[str, str]]) -> tuple[str, ...]:
    return tuple(sorted({path for why, path in not_taken if why not in original.SET_ASIDE}))


def about_execution(execution: Execution, policy: Policy) -> list[str]:
    limits = policy.limits
    memory = f"the sandbox's limit of {limits.memory_bytes / (1 << 20):,.0f} MiB (limits.memory_bytes)"
    table = f"the sandbox's limit of {limits.processes:,} processes (limits.processes)"
    sentences = {
        GuestEvent.OUT_OF_MEMORY: f"Out of memory: a process was killed at {memory}.",
        GuestEvent.JOB_OUT_OF_MEMORY: f"Out of memory: a background job was killed at {memory}.",
        GuestEvent.SHARED_MEMORY_FULL: f"/dev/shm is full: its files may take half of {memory}.",
        GuestEvent.JOB_FILLED_SHARED_MEMORY: f"A background job filled /dev/shm, which may take half of {memory}.",
        GuestEvent.OUT_OF_PROCESSES: f"The process table was full: the command reached {table}.",
        GuestEvent.JOBS_OUT_OF_PROCESSES: f"The process table was full: background jobs reached {table}.",
        GuestEvent.LEFTOVERS_KILLED: (
            "The processes that it left behind were killed, so that the next command can run."
        ),
        GuestEvent.JOBS_KILLED: (
            "The process table was full, so the background jobs with the most processes were killed."
        ),
        GuestEvent.STATE_LOST: (
            "The shell ended before it could save its state: folder and variables are as they were before."
        ),
        GuestEvent.FOLDER_GONE: (
            "The working folder no longer exists; the shell is now in the nearest one above it."
        ),
        GuestEvent.PYTHON_ENDED: (
            "The Python session ended, and its names are gone. The next call starts a new one."
        ),
        GuestEvent.GRANT_WITHHELD: (
            "The network stayed closed: threads or processes of earlier Python calls are still running."
        ),
        GuestEvent.NO_VENV: "The sandbox's own venv could not be set up; the system's Python is on PATH.",
    }
    told = [sentences[event] for event in dict.fromkeys(execution.events) if event in sentences]
    return [*told, execution.stopped_because] if execution.stopped_because else told


def about_failure(plan: Plan, policy: Policy) -> list[str]:
    """What the sandbox refuses that this action was expected to try."""
    told = []
    if writes := plan.facts_under(Rule.OUTSIDE_WRITE):
        paths = listed({fact.effect.target or "" for fact in writes})
        told.append(f"Only the workspace, /tmp and $HOME can be written, so this could not change {paths}.")
    if policy.workspace.read_only and plan.facts_under(Rule.UNKNOWN_CODE):
        told.append(f"Under policy {policy.name} the workspace is read-only. /tmp and $HOME can be written.")
    return told
