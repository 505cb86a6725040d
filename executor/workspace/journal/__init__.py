"""Records what each action changed in the workspace, and takes it back."""

from executor.workspace.journal.history import JournalHistory
from executor.workspace.journal.journal import Journal, LiveJobs

__all__ = ["Journal", "JournalHistory", "LiveJobs"]
