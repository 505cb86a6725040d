"""A person, two sandboxes and their jobs change one repository in a seeded random order, with undos and kills.

Every write has content of its own, so a file's content tells who wrote it. EXECUTOR_MODEL_STEPS sets the total
number of steps, which are split over seeds. `pytest -s` shows the counts.
"""

import math
import os
import random
import select
import signal
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest

from executor import UndoConflict
from executor.workspace.journal.store import JournalStore
from executor.workspace.state import workspace_state
from tests.support import eventually, git, guest_of, replace_file, repository, write

STEPS = int(os.environ.get("EXECUTOR_MODEL_STEPS", "100"))
SEEDS = math.ceil(STEPS / 200)
PATHS = ("a", "b", "c", "d/a", "d/b", "e/a")
FOLDERS = ("d", "e")
# Any change to a path this soon after the sandbox changed it is taken for the sandbox's own.
CLOSING_SECONDS = 0.03
COMMIT = "git add -A && git -c user.name=Agent -c user.email=agent@example.com commit -qm {} --allow-empty"


class Puppet:
    """A loop in a sandbox that runs one line at a time, so that the seed alone decides the order."""

    def __init__(self, project, name):
        self.name = name
        self._pipes = [project / f"pipes/{name}.{end}" for end in ("in", "out")]
        for pipe in self._pipes:
            os.mkfifo(pipe)
        self._orders, self._replies = (os.open(pipe, os.O_RDWR) for pipe in self._pipes)
        self.loop = (
            f'(while read -r line; do eval "$line"; echo $? >&7; done < pipes/{name}.in 7> pipes/{name}.out)'
        )

    def send(self, line):
        os.write(self._orders, f"{line}\n".encode())

    def has_answered(self, seconds):
        return bool(select.select([self._replies], [], [], seconds)[0])

    def do(self, line, if_held=None):
        self.send(line)
        if if_held and not self.has_answered(0.2):
            if_held()
        assert self.has_answered(20), f"{self.name} did not answer {line}"
        assert os.read(self._replies, 64) == b"0\n", f"{self.name} failed at {line}"

    def close(self):
        os.close(self._orders)
        os.close(self._replies)


class Model:
    def __init__(self, project, boxes, seed, stack):
        self.project, self.boxes = project, boxes
        self.random = random.Random(seed)
        self.thread = ThreadPoolExecutor(1)
        stack.callback(self.thread.shutdown, wait=False)
        self.counts = Counter()
        self.trace = []
        self.puppets = {
            (box, role): stack.enter_context(closing(Puppet(project, f"{role}{number}")))
            for number, box in enumerate(boxes)
            for role in ("command", "job")
        }
        self.jobs = {}
        self.actions = []
        self.commits = []
        # A version is a path and its content. These say who put which where.
        self.by_person = set(self.files().items())
        self.by_sandbox = set()
        self.destroyed = {}
        self.closed_at = defaultdict(float)

    def files(self):
        return {path: (self.project / path).read_text() for path in PATHS if (self.project / path).exists()}

    def persons(self, files):
        return (files.items() & self.by_person) - self.by_sandbox

    def step(self, text):
        self.counts["steps"] += 1
        self.trace.append(f"{len(self.trace)}: {text}")

    def choose(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def operands(self):
        """A file, another path, and new content."""
        return *self.random.sample(PATHS, 2), f"v{len(self.trace)}"

    # The person

    def person(self, new_folders=()):
        """An empty folder that appears during a command is taken for the command's, so `new_folders` keep a file."""
        path, other, text = self.operands()
        before = self.files()
        ways = {"write": 3, "replace": 3, "commit": 1}
        if path in before:
            ways["append"] = 1
            folder = os.path.dirname(path)
            if folder not in new_folders or len(os.listdir(self.project / folder)) > 1:
                ways |= {"delete": 1, "move": 1}
        way = self.choose(ways)
        self.step(f"person: {way} {path} {other if way == 'move' else text}")
        file = self.project / path
        paths = {"commit": [".git"], "move": [path, other]}.get(way, [path])
        closed_at = max(self.closed_at[each] for each in paths)
        time.sleep(max(0, closed_at + CLOSING_SECONDS - time.monotonic()))
        if way == "commit":
            git(self.project, "add", "-A")
            git(self.project, "commit", "-qm", text, "--allow-empty")
            self.commits.append(text)
            self.counts["person's commits"] += 1
        elif way == "delete":
            file.unlink()
        elif way == "move":
            (self.project / other).parent.mkdir(exist_ok=True)
            file.rename(self.project / other)
        else:
            file.parent.mkdir(exist_ok=True)
            if way == "replace":
                replace_file(file, f"{text}\n")
            else:
                with file.open("a" if way == "append" else "w") as opened:
                    opened.write(f"{text}\n")
        self.by_person |= self.files().items() - before.items()

    # The sandboxes

    def change(self, who, run):
        """Have `run` make one change in a sandbox. Gives the paths that it may have changed."""
        path, other, text = self.operands()
        before = self.files()
        folder, other_folder = os.path.dirname(path) or ".", os.path.dirname(other) or "."
        lines = [
            (f"mkdir -p {folder}; echo {text} > {path}", {path, folder}),
            (f"mkdir -p {folder}; echo {text} >> {path}", {path, folder}),
            (f"mkdir -p {folder}; echo {text} > {path}.new; mv {path}.new {path}", {path, folder}),
            (COMMIT.format(text), {".git"}),
        ]
        if path in before:
            lines += [
                (f"rm {path}", {path}),
                (f"sed -i 1i{text} {path}", {path}),
                (f"mkdir -p {other_folder}; mv {path} {other}", {path, other, other_folder}),
            ]
            if folder != ".":
                lines.append(
                    (f"rm -r {folder}", {folder, *(p for p in before if p.startswith(f"{folder}/"))})
                )
        line, touched = self.random.choice(lines)
        self.step(f"{who}: {line}")
        run(line)
        after = self.files()
        self.closed_at.update(dict.fromkeys(touched, time.monotonic()))
        self.destroyed.update(dict.fromkeys(self.persons(before) - after.items(), self.trace[-1]))
        self.by_sandbox |= after.items() - before.items()
        self.counts["sandbox's commits"] += ".git" in touched
        return touched

    def finished(self, result, touched):
        self.counts["commands"] += 1
        self.actions.append(result.id)
        self.trace[-1] += f"  [{result.id} ends]"
        named = {path for change in result.changes for path in (change.path, change.old_path) if path}
        named = {".git" if path.startswith(".git/") else path for path in named}
        assert named <= touched, f"{result.id} was given changes that it did not make"

    def name(self, box):
        return f"box{self.boxes.index(box)}"

    def short_command(self, box):
        before, results = self.files(), []
        touched = self.change(self.name(box), lambda line: results.append(box.run(line)))
        (result,) = results
        assert result.exit_code == 0, result
        self.finished(result, touched)
        if self.random.random() < 0.2:
            assert self.undo(box, result.id, skip_conflicts=False), "nothing came after it"
            assert self.files() == before

    def long_command(self, box):
        puppet, touched = self.puppets[box, "command"], set()
        self.step(f"{self.name(box)}: a command begins")
        running = self.thread.submit(box.run, puppet.loop, 120)
        puppet.do("true")
        ending = self.choose({"exit": 18, "interrupt": 1, "kill": 1})

        new_folders = set()

        def end():
            if running.done():
                return
            self.trace[-1] += f"  [{ending}]"
            if ending == "exit":
                puppet.send("exit 0")
            elif ending == "interrupt":
                self.counts["interrupts"] += 1
                box.interrupt()
            else:
                self.kill(box)
            running.result(60)

        # No `mkdir` is heard, so a folder that a job makes meanwhile may go to the command.
        for _ in range(self.random.randint(1, 6)):
            actor = self.choose({"person": 3, "command": 3, "job": len(self.jobs)})
            if actor == "person":
                new_folders |= {name for name in FOLDERS if not (self.project / name).exists()}
                self.person(new_folders)
                self.counts["person's steps during commands"] += 1
            elif actor == "command":
                touched |= self.change(puppet.name, puppet.do)
            elif (owner := self.random.choice(list(self.jobs))) is box:
                touched |= self.job(box) & set(FOLDERS)
            else:
                # Another sandbox's job may have to wait for the journal, which this command holds.
                touched |= self.job(owner, if_held=end) & set(FOLDERS)
                break
        end()
        self.finished(running.result(), touched)
        if ending == "kill":
            box.run("true")

    def job(self, box, if_held=None):
        puppet = self.puppets[box, "job"]
        if box in self.jobs:
            self.counts["jobs' steps"] += 1
            return self.change(puppet.name, lambda line: puppet.do(line, if_held))
        self.step(f"{self.name(box)}: a job begins")
        self.jobs[box] = box.run(f"{puppet.loop} >/dev/null 2>&1 &")
        puppet.do("true")
        self.finished(self.jobs[box], set())
        return set()

    def kill(self, box):
        self.counts["kills"] += 1
        guest = psutil.Process(guest_of(box))
        processes = [guest, *guest.children(recursive=True)]
        guest.send_signal(signal.SIGKILL)
        eventually(lambda: not any(process.is_running() for process in processes))
        self.jobs.pop(box, None)

    def stop(self, box):
        way = self.choose({"restart": 1, "kill": 1})
        self.step(f"{self.name(box)}: {way}")
        if way == "kill":
            self.kill(box)
            # The first command finds the sandbox dead, and the next gets a new one.
            box.run("true")
        else:
            self.counts["restarts"] += 1
            box.restart()
            self.jobs.pop(box, None)
        assert box.run("true").changes == ()

    # Undo

    def undo(self, box, action, skip_conflicts):
        self.step(f"{self.name(box)}: undo {action} {skip_conflicts=}")
        self.counts["undos"] += 1
        before = self.files()
        try:
            box.undo(action, skip_conflicts=skip_conflicts)
        except UndoConflict:
            self.counts["refused undos"] += 1
            self.trace[-1] += "  [refused]"
            assert self.files() == before
            return False
        after = self.files()
        self.counts["undos that changed files"] += after != before
        assert self.persons(before) <= after.items(), "the undo took a version of the person's"
        self.check_commits()
        assert not list(self.project.glob("**/*.new")), "the undo brought back a temporary file"
        return True

    def undo_any(self, box):
        recent = self.actions[-self.choose({3: 3, 30: 1}) :] + [job.id for job in self.jobs.values()]
        if recent:
            self.undo(box, self.random.choice(recent), skip_conflicts=self.random.random() < 0.5)

    def check_commits(self):
        assert set(self.commits) <= set(git(self.project, "log", "--format=%s").split())

    def check_journal(self):
        kept, given = set(), {}
        with closing(JournalStore(workspace_state(str(self.project)))) as store:
            for position, entry in store.entries():
                for path, before, after in store.deltas(position):
                    if before and before.entry.is_file and path.decode() in PATHS:
                        kept.add(store.read(before, before.entry.size).decode())
                    is_sandboxes = entry.kind in ("action", "background")
                    if is_sandboxes and after and after.entry.is_file and path.decode() in PATHS:
                        given[path.decode(), store.read(after, after.entry.size).decode()] = (
                            entry.started_by or entry.id
                        )
        taken = {version: given[version] for version in given.keys() & self.by_person - self.by_sandbox}
        assert not taken, f"versions of the person's are in these actions: {taken}"
        kept.update(self.files().values())
        lost = {version: step for version, step in self.destroyed.items() if version[1] not in kept}
        assert not lost, f"versions of the person's are gone: {lost}"
        self.counts["destroyed versions kept"] = len(self.destroyed)

    def run(self, steps):
        moves = {
            lambda box: self.person(): 25,
            self.short_command: 15,
            self.long_command: 20,
            self.job: 15,
            self.undo_any: 23,
            self.stop: 2,
        }
        while self.counts["steps"] < steps:
            self.choose(moves)(self.random.choice(self.boxes))
        for box in self.boxes:
            box.close()
        self.check_journal()
        self.check_commits()
        assert git(self.project, "fsck", "--no-dangling") == ""


@pytest.mark.local
@pytest.mark.parametrize("runtime", ["bubblewrap"], indirect=True)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_order_of_changes_undos_and_kills_costs_the_person_anything(open_box, project, seed):
    repository(project, {".gitignore": "pipes\n", **{path: f"first {path}\n" for path in PATHS}})
    write(project, {"pipes/kept": ""})
    with ExitStack() as stack:
        model = Model(project, [open_box(), open_box()], seed, stack)
        try:
            model.run(math.ceil(STEPS / SEEDS))
        except BaseException:
            print("\n".join(model.trace))
            raise
    print(f"seed {seed}: {dict(model.counts)}")
