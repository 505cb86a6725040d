"""A scratch repository, and the calls that the pipeline makes around a command."""

import os
import subprocess

from executor.workspace.folders import host_folders
from executor.workspace.quarantine import Quarantine
from executor.workspace.quarantine.review import Review
from executor.workspace.state import workspace_state
from executor.workspace.tree import Tree

# `plant FILE` writes a program that leaves evidence if anything runs it.
_PRELUDE = """
plant() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\\ntouch %s\\n' "$RAN" >"$1"; chmod +x "$1"; }
put() { mkdir -p "$(dirname "$1")"; echo "$2" >"$1"; }
"""


class Project:
    def __init__(self, root, extra_paths=(), also=()):
        root.mkdir(exist_ok=True)
        self.root = root
        self.ran = root.parent / "ran"
        self.extra_paths = extra_paths
        self.also = list(map(str, also))
        self.tree = self.quarantine = None

    def shell(self, script, check=True):
        settings = {"user.name": "T", "user.email": "t@example.com", "protocol.file.allow": "always"}
        home = self.root.parent
        (home / ".gitconfig").write_text(
            "".join("[{}]\n{} = {}\n".format(*_split(key), value) for key, value in settings.items())
        )
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "RAN": str(self.ran),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_EDITOR": "true",
        }
        command = ["bash", "-ec" if check else "-c", _PRELUDE + script]
        done = subprocess.run(
            command, cwd=self.root, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def open(self):
        if self.quarantine is None:
            self.tree = Tree(str(self.root), host_folders(str(self.root), self.also).writable[1:])
            self.quarantine = Quarantine(self.tree, workspace_state(str(self.root)), self.extra_paths)
        return self.quarantine

    def close(self):
        if self.quarantine:
            self.quarantine.close()
            self.tree.close()
            self.quarantine = None

    def begin(self):
        assert self.open().accept_outside_edits() == ()
        self.quarantine.arm()

    def agent(self, script):
        """Run as a sandbox's command. Returns the paths that were held."""
        self.begin()
        self.shell(script)
        held = self.quarantine.sweep()
        self.quarantine.disarm()
        return sorted(item.path for item in held)

    def read(self, path):
        return (self.root / path).read_text()

    @property
    def review(self):
        return Review(self.root)


def _split(key):
    section, *subsection, name = key.split(".")
    return " ".join([section, *(f'"{part}"' for part in subsection)]), name
