"""Replay real agents' commands, task by task, through `Sandbox` and through plain bash, and compare.

    python benchmarks/replay.py --data DIR [--tasks N] [--jobs 2] [--json FILE]

Each task runs under the default policy on Docker, is undone, and then runs again in the same folder in a
container of the same image with no network, no capabilities and a read-only root. The agents had a fresh
shell for each command, so both sides do. The corpus has no repositories: each task gets a git repository
with the files that its commands name, holding the text that they search for. /testbed stands for it.
"""

import json
import os
import random
import re
import shlex
import shutil
import subprocess
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from classify_corpus import options, read_rows
from replay_report import report

import executor
from executor.runtimes.engine import connect
from executor.runtimes.images import ensure_image
from executor.workspace.scratch import remove_tree

TIMEOUT = 10
OWN_TASK = (
    "ls -R",
    "grep -n 'def parse' src/app.py",
    "sed -i 's/def parse/def read/' src/app.py",
    "cat <<'EOF' > check.py\nprint(6 * 7)\nEOF",
    "python3 check.py",
    "rm check.py && git add -A && git diff --cached --stat",
)
PLAIN_SHELL = """
import json, os, signal, subprocess, sys
for line in sys.stdin:
    command, folder, variables, timeout = json.loads(line)
    with open("/dev/shm/output", "w+b") as output:
        shell = subprocess.Popen(["bash", "-c", command], cwd=folder, env=variables, stdin=subprocess.DEVNULL,
                                 stdout=output, stderr=output, start_new_session=True)
        try:
            status = shell.wait(timeout)
        except subprocess.TimeoutExpired:
            os.killpg(shell.pid, signal.SIGKILL)
            status = None
        output.seek(0)
        status = 128 - status if status and status < 0 else status
        print(json.dumps([status, output.read(1 << 20).decode(errors="replace")]), flush=True)
"""
WRITES = ("create", "change", "overwrite", "delete")


def inside(target, root):
    path = Path(os.path.normpath(root / target))
    return path if path.is_relative_to(root) and path != root and ".git" not in path.parts else None


def searched_text(commands):
    """The literal core of each pattern that grep and sed are given."""
    found = []
    for command in commands:
        with suppress(ValueError):
            if command.startswith(("grep", "sed")):
                for word in shlex.split(command)[1:4]:
                    found += re.findall(r"(?:^s?[/|]|^(?![-/.]))((?:[^/|\\]|\\[^|])+)", word)[:1]
    return [re.sub(r"\\(.)|[\^$]|\.\*", r"\1", text).replace("\n", " ") for text in dict.fromkeys(found)]


def build_fixture(root, commands):
    """A path must exist if the first thing that a command does with it needs it to."""
    lines = [f"# {text}" for text in searched_text(commands)]
    content = "\n".join([*lines, *(f"value_{n} = {n}" for n in range(600)), ""])
    seen, root_files = set(), {"README.md", "setup.py"}
    for command in commands:
        for effect in executor.classify_shell(command).effects:
            path = effect.target and not effect.pattern and inside(effect.target, root)
            if (
                not path
                or effect.kind not in ("read", *WRITES)
                or path in seen
                or not seen.isdisjoint(path.parents)
            ):
                continue
            made_by_the_task = effect.kind in ("create", "overwrite") and not command.startswith("sed")
            with suppress(OSError, ValueError):
                if effect.kind == "create" and not path.suffix:
                    seen.add(path)
                elif made_by_the_task or path.suffix:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    seen.add(path)
                    if not made_by_the_task:
                        path.write_text(content)
                else:
                    path.mkdir(parents=True, exist_ok=True)
                    (path / "module.py").write_text(content)
    for name in root_files:
        with suppress(OSError):
            (root / name).write_text(content)
    git = ["git", "-C", root, "-c", "user.name=Fixture", "-c", "user.email=fixture@example.com"]
    for step in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Fixture"]):
        subprocess.run([*git, *step], check=True)


def tree_of(root):
    def describe(path):
        return path.lstat().st_mode, os.readlink(
            path
        ) if path.is_symlink() else path.is_file() and path.read_bytes()

    return {str(path.relative_to(root)): describe(path) for path in root.rglob("*")}


def through_sandbox(root, commands, counts):
    answers, first = [], None
    with executor.Sandbox(root, runtime="docker") as box:
        variables = dict(line.split("=", 1) for line in box.run("env -0").stdout.split("\0")[:-1])
        fresh_shell = box._provider.shell.state.pack()
        for command in commands:
            result = box.run(command, TIMEOUT, merge_stderr=True)
            first = first or (result.changes and result.id)
            refused = result.outcome in ("held", "denied")
            answers.append(result.reason if refused else (result.exit_code, result.stdout))
            predicted = any(effect.kind in WRITES for effect in result.plan.classification.effects)
            counts.update(
                commands=1,
                unasked=not refused,
                exited_0=result.exit_code == 0,
                predicted_writes=predicted,
                writes_that_changed_a_file=predicted and bool(result.changes),
            )
            if box.jobs() or box._provider.shell.state.pack() != fresh_shell:
                box.restart()
        box.restart()
        if first:
            box.undo(first, back_to=True)
    variables["PATH"] = variables["PATH"].split(":", 2)[2] + ":/opt/plain"
    return answers, {name: value for name, value in variables.items() if name != "VIRTUAL_ENV"}


def through_plain_bash(root, commands, variables, image):
    isolation = ["--network=none", "--cap-drop=ALL", "--read-only", "--security-opt=no-new-privileges"]
    isolation += [
        "--pids-limit=1024",
        "--memory=4g",
        f"--user={os.getuid()}:{os.getgid()}",
        "--log-driver=none",
    ]
    scratch = [f"--tmpfs={folder}:exec,mode=1777" for folder in ("/tmp", "/home/sandbox", "/opt/plain")]
    docker = ["docker", "run", "--rm", "-i", "--init", *isolation, *scratch, f"--volume={root}:{root}", image]
    set_up = "ln -s /usr/bin/python3 /opt/plain/python; git config --global user.name Sandbox; "
    set_up += "git config --global user.email sandbox@localhost"
    lines = "".join(json.dumps([text, str(root), variables, TIMEOUT]) + "\n" for text in (set_up, *commands))
    done = subprocess.run(
        [*docker, "python3", "-c", PLAIN_SHELL], input=lines, capture_output=True, text=True, check=True
    )
    return [tuple(json.loads(line)) for line in done.stdout.split("\n")[1:-1]]


def replay(task):
    name, commands, image = task
    folder = Path(tempfile.mkdtemp(prefix="executor-replay-", dir="/var/tmp"))
    os.environ["EXECUTOR_HOME"] = str(folder / "state")
    root = folder / "testbed"
    root.mkdir()
    commands = [command.replace("/testbed", str(root)) for command in commands]
    counts, oddities = Counter(tasks=1), []
    try:
        build_fixture(root, commands)
        before = tree_of(root)
        ours, variables = through_sandbox(root, commands, counts)
        after = tree_of(root)
        added_objects = {path for path in after.keys() - before.keys() if path.startswith(".git/objects/")}
        if wrong := [
            path
            for path in before.keys() | (after.keys() - added_objects)
            if before.get(path) != after.get(path)
        ]:
            oddities.append({"task": name, "kind": "not restored", "detail": wrong[:5]})
        counts.update(restored=not wrong)
        ran = [
            (command, answer)
            for command, answer in zip(commands, ours, strict=True)
            if not isinstance(answer, str)
        ]
        oddities += [
            {"task": name, "kind": "refused", "detail": answer} for answer in ours if isinstance(answer, str)
        ]
        plain = through_plain_bash(root, [command for command, _ in ran], variables, image)
        for (command, answer), expected in zip(ran, plain, strict=True):
            if answer == expected:
                counts.update(identical=1)
            else:
                oddities.append(
                    {"task": name, "kind": "different", "command": command, "ours": answer, "plain": expected}
                )
    finally:
        remove_tree(str(folder))
    return counts, oddities


def replay_all(data, sample, jobs):
    if not shutil.which("docker"):
        raise SystemExit("the plain side needs the docker command.")
    tasks = defaultdict(list, {} if data else {"own": list(OWN_TASK)})
    for row in read_rows(data / "agent_commands.jsonl") if data else ():
        tasks[row["task"]].append(row["command"])
    names = random.Random(1).sample(sorted(tasks), min(sample or len(tasks), len(tasks)))
    with closing(connect()) as api:
        image = ensure_image(api, None, print)["Id"]
    counts, oddities = Counter(), []
    with ProcessPoolExecutor(jobs) as pool:
        for more_counts, more in pool.map(replay, [(name, tasks[name], image) for name in names]):
            counts, oddities = counts + more_counts, oddities + more
    return {"counts": counts, "oddities": oddities}


def main():
    parser = options(__doc__)
    parser.add_argument("--tasks", type=int, metavar="N", help="a seeded sample of the tasks")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep the counts and each difference")
    parser.add_argument("--report", type=Path, metavar="FILE", help="run nothing, and report on such a file")
    arguments = parser.parse_args()
    if arguments.report:
        results = json.loads(arguments.report.read_text())
    else:
        results = replay_all(arguments.data, arguments.tasks, arguments.jobs)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    print(*report(results), sep="\n")


if __name__ == "__main__":
    main()
