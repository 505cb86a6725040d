"""Records what each action changed in the workspace, and takes it back."""

from executor.workspace.journal.history import History
from executor.workspace.journal.jobs import Jobs
from executor.workspace.journal.journal import Journal

__all__ = ["History", "Jobs", "Journal"]
