"""One index of the workspace, shared by everything that must know what is in it.

A remote sandbox runs this package too, to follow its copy. So it keeps to Python 3.8 and the standard library.
"""

from executor.workspace.tree.entry import ROOT, Entry, ancestors, child_of, parent_of
from executor.workspace.tree.folders import Folders
from executor.workspace.tree.index import Cursor, Tree

__all__ = ["ROOT", "Cursor", "Entry", "Folders", "Tree", "ancestors", "child_of", "parent_of"]
