"""The user's toolchains and package caches in a sandbox: read-only, and without the credentials beside them."""

from executor.workspace.tools.python import Python
from executor.workspace.tools.tools import UserTools

__all__ = ["Python", "UserTools"]
