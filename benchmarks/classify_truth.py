"""Ground truth by execution: runs commands in a verified, isolated sandbox over a fixture tree, and compares
what the journal saw with what the classifier predicted.

    python benchmarks/classify_truth.py [--data DIR] [--every N] [--runtime R]

A `read_only` command must change no file, git's refresh of its own index aside. A `reversible` one must destroy
none. Only these two labels promise anything, so only they are run, and no command with an effect on any host.
The files that a command is said to read are made first, so that it has something to work on.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from classify_corpus import corpora, options

from executor import Sandbox, classify_shell
from executor.model.changes import Change
from executor.model.effects import Classification

CONTENT = "".join(f"def line_{n}(foo, bar):  # text {n}\n" for n in range(40))
FILES = """file file.txt file1 file2 input.txt a b foo foo.txt bar.txt main.c main.o app.log a.py a.pyc photo.jpg
    song.mp3 index.html run.sh .hidden dir/file.txt dir/sub/deep.txt src/a.py test/x.php"""
# These would wait for the timeout, or look at the machine's network, and write nothing.
SKIPPED = re.compile(
    r"\b(?:yes|watch|top|sleep|hostname|finger|ifconfig|netstat|ss|ip|arp|route|who|getent|lsof)\b"
)


def build_fixture(root: Path) -> None:
    for name in FILES.split():
        add_file(root / name)
    (root / "empty").mkdir()
    (root / "link").symlink_to("file.txt")
    git = ["git", "-C", str(root), "-c", "user.name=Fixture", "-c", "user.email=fixture@example.com"]
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Fixture"]):
        subprocess.run([*git, *words], check=True, env={"PATH": os.environ["PATH"]})
    (root / "a.py").write_text(CONTENT + "# not committed\n")


def add_file(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(CONTENT)


def add_inputs(root: Path, prediction: Classification) -> list[Path]:
    """Make the missing inputs. Returns the topmost new path of each."""
    added = []
    for effect in prediction.effects:
        name = effect.target or "/"
        if effect.kind not in ("read", "change") or effect.pattern or name.startswith(("/", "~", ".")):
            continue
        path = root / name
        try:
            missing = [step for step in (path, *path.parents) if not os.path.lexists(step)]
            if missing and path.resolve().is_relative_to(root):
                add_file(path if path.suffix or "find" not in prediction.text else path / "file.txt")
                added.append(missing[-1])
        except OSError:
            continue
    return added


def destroys(root: Path, change: Change) -> bool:
    """A change of mode, a move, an append, an empty folder's removal and git's own records lose nothing."""
    if change.kind not in ("modified", "deleted") or change.is_folder or change.path.startswith(".git/"):
        return False
    path = root / change.path
    return not (path.is_file() and path.read_bytes().startswith(CONTENT.encode()))


def check(box: Sandbox, root: Path, prediction: Classification, tally: Counter[str]) -> None:
    label = prediction.reversibility
    added = add_inputs(root, prediction)
    # A shell of its own keeps one command's folder, aliases and options from the next.
    result = box.run("bash -c '" + prediction.text.replace("'", "'\\''") + "'", timeout=1)
    tally[f"{label} ran"] += result.outcome in ("completed", "timed_out")
    tally[f"{label} exited with 0"] += result.outcome == "completed" and result.exit_code == 0
    changes = [change for change in result.changes if change.path != ".git/index"]
    tally[f"{label} changed a file"] += bool(changes)
    if wrong := [change for change in changes if label == "read_only" or destroys(root, change)]:
        tally["wrong"] += 1
        print(f"  WRONG {label}: {prediction.text!r}: {wrong[0].kind} {wrong[0].path}")
    if result.changes:
        box.undo(result.id)
    for path in added:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run every Nth command only")
    parser.add_argument("--runtime", default="bubblewrap")
    arguments = parser.parse_args()
    wrong = 0
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "project").resolve()
        os.environ["EXECUTOR_HOME"] = os.path.join(scratch, "state")
        build_fixture(root)
        with Sandbox(root, runtime=arguments.runtime, approver=lambda request: True) as box:
            control = box.run("echo x > file.txt")
            if not (control.contained and any(destroys(root, change) for change in control.changes)):
                raise SystemExit(
                    "The sandbox is not contained, or its journal missed an overwrite. Nothing was run."
                )
            box.undo(control.id)
            for name, commands in corpora(arguments.data, valid_only=True).items():
                tally: Counter[str] = Counter(wrong=0)
                print(f"{name}: {len(commands[:: arguments.every])} commands", flush=True)
                for prediction in map(classify_shell, commands[:: arguments.every]):
                    if prediction.reversibility not in ("read_only", "reversible"):
                        continue
                    if SKIPPED.search(prediction.text) or any(
                        e.kind in ("fetch", "send") for e in prediction.effects
                    ):
                        tally["left out"] += 1
                    else:
                        check(box, root, prediction, tally)
                print(
                    "".join(f"  {what:28}{count:6}\n" for what, count in sorted(tally.items())),
                    end="",
                    flush=True,
                )
                wrong += tally["wrong"]
    sys.exit(1 if wrong else 0)


if __name__ == "__main__":
    main()
