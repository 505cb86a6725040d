"""Keeping a sandbox's copy of the workspace in step with the real one.

`replica` and the modules that it imports also run in the sandbox, so they keep to Python 3.8 and the standard library.
"""

from executor.workspace.mirror.kept import KeptVolumes
from executor.workspace.mirror.mirror import Mirror
from executor.workspace.mirror.original import BeforeChange

__all__ = ["BeforeChange", "KeptVolumes", "Mirror"]
