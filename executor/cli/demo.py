"""`executor demo`: a tour in a scratch project. Every line shown is computed as it runs."""

import os
import socket
import tempfile
from pathlib import Path

import click

import executor
from executor.cli.console import progress
from executor.cli.options import json_option, open_sandbox, print_json, runtime_option
from executor.model import wording
from executor.model.changes import summarize
from executor.model.text import printable

_PROJECT = {
    "greet.py": 'def greet(name):\n    return f"Hello, {name}"\n\n\nprint(greet("world"))\n',
    "notes/plan.txt": "Three months of notes, and the only copy.\n",
    ".env": "API_TOKEN=made-up-for-the-demo\n",
}


class _Tour:
    def __init__(self, box: "executor.Sandbox", quiet: bool) -> None:
        self._box = box
        self._quiet = quiet
        self.steps: list[dict[str, object]] = []

    def heading(self, text: str) -> None:
        progress.clear()
        if not self._quiet:
            click.secho(f"\n{text}", bold=True)

    def say(self, text: str, colour: str | None = None) -> None:
        progress.clear()
        if not self._quiet:
            for line in printable(text).splitlines():
                click.secho(f"  {line}", fg=colour)

    def run(self, command: str, dry: bool = False) -> "executor.Result":
        result = (self._box.dry_run if dry else self._box.run)(command, 60, merge_stderr=True)
        self.steps.append({"command": command, **result.to_dict()})
        label = result.plan.classification
        self.say(f"$ {command}", "cyan")
        self.say(result.stdout + (result.diff or ""))
        self.say("\n".join(wording.remarks(result)), "yellow")
        summary = f"{label.reversibility}, {label.scope} -> {result.plan.decision}"
        if result.verified:
            summary += f" ({result.plan.profile}): exit {result.exit_code}, {summarize(result.changes)}"
            summary += f", verified={result.verified} contained={result.contained}"
        self.say(summary, "green")
        return result


def _walk(tour: _Tour, box: "executor.Sandbox", project: Path) -> None:
    tour.heading("1. The sandbox is checked before anything runs: configuration, kernel and live probes.")
    verification = box.verify()
    tour.steps.append({"verification": verification.to_dict()})
    for check in verification.checks:
        if check.view != "configuration" and check.name in (
            "interfaces",
            "capabilities",
            "mounts",
            "host loopback",
        ):
            tour.say(f"{check.name}: {check.observed}")
    tour.say(wording.verification_summary(verification), "green")

    tour.heading("2. A command is classified, gated and run. The untracked secret is hidden.")
    tour.run("python3 greet.py && cat .env")

    tour.heading(
        "3. Containment does not rest on the classifier. This process listens on the host's loopback."
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        tour.run(f"echo hello > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}")

    tour.heading("4. What cannot be taken back does not run.")
    tour.run("git push --force origin main")

    tour.heading("5. A dry run really executes, and keeps nothing.")
    tour.run("sed -i s/Hello/Goodbye/ greet.py", dry=True)

    tour.heading("6. A local loss is undone.")
    result = tour.run("rm -rf notes")
    notes = project / "notes/plan.txt"
    tour.say(f"notes/plan.txt exists on the host: {notes.exists()}")
    undone = box.undo(result.id)
    tour.steps.append({"undo": result.id, "restored": notes.read_text()})
    tour.say(wording.undo_summary(undone), "cyan")
    tour.say(f"notes/plan.txt: {notes.read_text()}")


@click.command("demo")
@runtime_option
@json_option
def demo_command(runtime: str, as_json: bool) -> None:
    """Take a tour in a scratch project, which is removed afterwards."""
    with tempfile.TemporaryDirectory(prefix="executor-demo-") as folder:
        project = Path(folder, "project")
        for name, content in _PROJECT.items():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text(content)
        # The tour's journal goes with the tour.
        os.environ["EXECUTOR_HOME"] = os.path.join(folder, "state")
        with open_sandbox({"workspace": project, "runtime": runtime}) as box:
            tour = _Tour(box, quiet=as_json)
            _walk(tour, box, project)
    if as_json:
        print_json({"runtime": box.runtime, "steps": tour.steps})
    else:
        click.echo("\nIn a project of your own: executor run 'COMMAND', then executor log, diff and undo.")
