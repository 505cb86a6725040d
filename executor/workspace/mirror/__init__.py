"""Keeping a remote sandbox's copy of the workspace in step with the real one.

`records`, `end` and `replica` also run in the sandbox, so they keep to Python 3.8 and the standard library.
"""

from executor.workspace.mirror.mirror import Mirror

__all__ = ["Mirror"]
