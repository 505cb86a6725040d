"""Holds back, for a person's review, the sandbox's changes to files that the host runs by itself."""

from executor.workspace.quarantine.mounts import GitMounts, git_mounts
from executor.workspace.quarantine.quarantine import Quarantine
from executor.workspace.quarantine.store import Quarantined
from executor.workspace.quarantine.unseen import notice_of_unseen

__all__ = ["GitMounts", "Quarantine", "Quarantined", "git_mounts", "notice_of_unseen"]
