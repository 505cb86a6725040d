"""A workspace with a journal, driven as the pipeline drives it. Commands run on scratch data only."""

import os
import stat
import subprocess
from contextlib import contextmanager
from pathlib import Path

from executor.model.changes import JournalLimits
from executor.workspace.journal import Journal, LiveJobs
from executor.workspace.tree import Tree

NO_JOBS = LiveJobs()
GIT_ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_TEMPLATE_DIR": "",
    **{f"GIT_{role}_NAME": "Test" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "test@example.com" for role in ("AUTHOR", "COMMITTER")},
}


def shell(folder, command):
    done = subprocess.run(["bash", "-ec", command], cwd=folder, env=GIT_ENVIRONMENT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def snapshot(top):
    """Path -> mode and content, read with none of the journal's code."""
    found = {}
    for folder, folders, files in os.walk(top):
        for name in folders + files if os.access(folder, os.X_OK) else ():
            path = os.path.join(folder, name)
            mode = os.lstat(path).st_mode
            content = None
            if stat.S_ISLNK(mode):
                content = os.readlink(path)
            elif stat.S_ISREG(mode) and os.access(path, os.R_OK):
                content = Path(path).read_bytes()
            found[os.path.relpath(path, top)] = (mode, content)
    return found


def kinds(changes):
    return {change.path: str(change.kind) for change in changes}


class Session:
    def __init__(self, root, *, watch=True, extra_roots=(), progress=None, **limits):
        self.root = Path(root)
        self.tree = Tree(str(root), map(str, extra_roots), watch=watch)
        self.journal = Journal(self.tree, JournalLimits(**limits), progress)
        self.undo = self.journal.undo
        self.jobs = NO_JOBS
        self.last_id = None
        self.changes = ()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.journal.close()
        self.tree.close()

    def sync(self):
        with self.journal.lock():
            return self.journal.sync(self.jobs)

    @contextmanager
    def action(self, text="an action"):
        self.last_id = os.urandom(4).hex()
        with self.journal.lock():
            self.journal.sync(self.jobs)
            self.journal.begin(self.last_id, text)
            yield self.last_id
            self.changes = self.journal.finish(self.last_id, self.jobs)

    def run(self, command):
        with self.action(command) as action_id:
            shell(self.root, command)
        return action_id
