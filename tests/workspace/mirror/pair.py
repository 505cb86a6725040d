"""Both ends of a mirror in one process."""

import os
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from executor.workspace.mirror import records
from executor.workspace.mirror.original import HostEnd
from executor.workspace.mirror.replica import SandboxEnd
from executor.workspace.scratch import remove_tree
from executor.workspace.tree import Tree

OWNER = (os.geteuid(), os.getegid())
ROUNDS = 4


class Pair:
    def __init__(self, stack, top, watch, here):
        self.top, self.here, self.there = top, here or top / "here", top / "there"
        for folder in (self.here, self.there, top / "notes"):
            folder.mkdir(exist_ok=True)
        trees = [stack.enter_context(Tree(str(folder), watch=watch)) for folder in (self.here, self.there)]
        self.original = HostEnd(0, trees[0], (), OWNER, str(top), (str(self.here),))
        self.copy = SandboxEnd(0, trees[1], (), OWNER, str(top / "notes"))
        self.sent = []

    def _carry(self, changes, receiver):
        for record in changes:
            self.sent.append(record)
            receiver.apply(records.decode(record.encode()))

    def push(self):
        self.original.tree.refresh()
        for round_ in range(ROUNDS):
            self._carry(self.original.outgoing(bool(round_)), self.copy)
            self.copy.finish()
            self.copy.settle()
            wanted = self.copy.take_wanted()
            for item in (*wanted, *self.copy.take_declined()):
                self.original.take_back(item[1:])
            self.original.note_delivered()
            if not wanted:
                break
        self.original.settle()

    def pull(self):
        self.original.tree.refresh()
        for round_ in range(1, ROUNDS + 1):
            self._carry(self.copy.changes(reread=False), self.original)
            self.original.finish(is_last=round_ == ROUNDS)
            if not (wanted := self.original.take_wanted()):
                break
            self.copy.resend.update(item[1:] for item in wanted)
        self.original.settle()

    def sync(self):
        self.pull()
        self.push()

    def receive(self, *forged):
        for record in forged:
            self.original.apply(record)
        self.original.finish()
        self.original.settle()

    def told(self, why):
        return sorted({os.fsdecode(path) for reason, path in self.original.refusals if reason == why})


@contextmanager
def paired(watch=True, here=None):
    top = Path(tempfile.mkdtemp()).resolve()
    with ExitStack() as stack:
        stack.callback(remove_tree, str(top))
        yield Pair(stack, top, watch, here)
