"""Do real projects give the same results in a sandbox as in a terminal?

    python -m benchmarks.projects FOLDER [--only NAME...] [--runtimes NAME...] [--no-overlay]

Each project is installed, built, tested and committed in a terminal, with the network and an empty home folder. A fresh
copy then gets the same commands in a sandbox with the default policy, which has only the caches that this filled.
Last, the terminal runs the tests on what the sandbox installed. Sources are downloaded into FOLDER, once.
It needs Debian, and uv, npm, pnpm, cargo, go, mvn and a JDK on PATH.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import executor
from benchmarks.projects.catalog import PROJECTS, Project
from benchmarks.projects.sources import Sources
from executor.workspace.scratch import remove_tree
from executor.workspace.tools.tools import UserTools

IGNORED = "node_modules\n.venv\ntarget\ndist\nbuild\n__pycache__\n*.egg-info\n*.so\n"
COMMIT = "git add -A && git commit -q --allow-empty -m Built && git ls-tree -r HEAD"
SECONDS = 600


class Outcome(NamedTuple):
    statuses: tuple[int | None, ...]
    counts: dict[str, int]
    # Each committed file, with its hash.
    committed: set[str]
    seconds: float


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments: object) -> None:
        pass


def in_terminal(work: Path, command: str) -> tuple[int | None, str]:
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(["bash", "-c", command], cwd=work, text=True, timeout=SECONDS, **options)
    return done.returncode, done.stdout


def in_sandbox(box: executor.Sandbox, command: str) -> tuple[int | None, str]:
    result = box.run(command, SECONDS, merge_stderr=True)
    return result.exit_code, result.stdout + (result.reason or "")


def work_on(project: Project, run: Callable[[str], tuple[int | None, str]]) -> Outcome:
    started, commands = time.monotonic(), (project.install, project.build, project.test, COMMIT)
    statuses, outputs = zip(*map(run, commands), strict=True)
    for command, status, output in zip(commands, statuses, outputs, strict=True):
        if status != 0:
            print(f"{project.name}: `{command}` gave {status}:\n{output[-1500:]}", file=sys.stderr)
    counts = Counter(re.findall(project.counts, outputs[2]))
    return Outcome(statuses, dict(counts), set(outputs[3].splitlines()), time.monotonic() - started)


def stamps(home: Path) -> dict[Path, tuple[int, int]]:
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in home.rglob("*")}


def differences(outside: Outcome, inside: Outcome) -> list[str]:
    found = []
    if inside.statuses != outside.statuses:
        found.append(f"exit codes {inside.statuses}")
    if inside.counts != outside.counts:
        found.append(f"tests {inside.counts}")
    if files := sorted({line.partition("\t")[2] for line in inside.committed ^ outside.committed}):
        found.append(f"committed {', '.join(files[:5])}")
    return found


def measure(project: Project, sources: Sources, scratch: Path, runtimes: list[str]) -> bool:
    home, work, template = scratch / "home", scratch / "project", scratch / "template"
    remove_tree(str(template))
    shutil.copytree(sources.fetch(project), template)
    if project.toolchain == "go":
        sources.modules(scratch / "site/go", template)
    elif project.toolchain == "maven":
        sources.fit_pom(template)

    def start_afresh() -> None:
        remove_tree(str(work))
        shutil.copytree(template, work)
        in_terminal(work, "git init -q && git add -A && git commit -qm Start")

    start_afresh()
    outside = work_on(project, partial(in_terminal, work))
    passes = set(outside.statuses) == {0} and bool(outside.counts)
    tests = ", ".join(text if n == 1 else f"{text} ({n})" for text, n in outside.counts.items())
    cells, is_same = [], True
    for runtime in runtimes:
        start_afresh()
        os.environ["EXECUTOR_HOME"] = str(scratch / f"state-{runtime}")
        before = stamps(home)
        with executor.Sandbox(work, runtime=runtime) as box:
            inside = work_on(project, partial(in_sandbox, box))
        found = differences(outside, inside)
        if stamps(home) != before:
            found.append("the home folder changed")
        if (
            in_terminal(work, f"{project.install} && {project.test}".replace("uv venv -q && ", ""))[0]
            != outside.statuses[2]
        ):
            found.append("it no longer passes in the terminal")
        cells.append(f"{'; '.join(found) or 'same'}, {inside.seconds:.0f} s")
        is_same &= not found
        remove_tree(os.environ["EXECUTOR_HOME"])
    verdict = "passes" if passes else f"exit codes {outside.statuses}"
    print(
        f"| {project.name} | {project.toolchain} | {tests} | {verdict}, {outside.seconds:.0f} s |",
        " | ".join(cells),
        "|",
        flush=True,
    )
    return is_same and bool(outside.counts)


def furnish(home: Path, url: str) -> None:
    """As in a company: each package manager goes to a mirror. PyPI and npm are reached as this machine does."""
    mirror = f"<id>debian</id><mirrorOf>*</mirrorOf><url>{url}/maven</url>"
    files = {
        ".gitconfig": "[user]\nname = Benchmark\nemail = benchmark@example.com\n",
        ".config/git/ignore": IGNORED,
        ".cargo/config.toml": f'source.crates-io.replace-with = "debian"\n'
        f'source.debian.registry = "sparse+{url}/cargo/"',
        ".config/go/env": f"GOPROXY={url}/go\nGOSUMDB=off\nGOTOOLCHAIN=local\n",
        ".m2/settings.xml": f"<settings><mirrors><mirror>{mirror}</mirror></mirrors></settings>",
    }
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    if (npmrc := Path.home() / ".npmrc").exists():
        shutil.copy(npmrc, home)
    os.environ.setdefault("RUSTUP_HOME", str(Path.home() / ".rustup"))
    # Java asks the system, and not $HOME, for the home folder.
    os.environ |= {"HOME": str(home), "MAVEN_OPTS": f"-Duser.home={home}"}
    for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "CARGO_HOME", "GOPATH", "VIRTUAL_ENV"):
        os.environ.pop(name, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="projects or toolchains")
    parser.add_argument("--runtimes", nargs="+", default=["docker", "bubblewrap"], metavar="NAME")
    parser.add_argument("--no-overlay", action="store_true", help="as with bubblewrap before 0.11")
    arguments = parser.parse_args()
    projects = [p for p in PROJECTS if not arguments.only or {p.name, p.toolchain} & set(arguments.only)]
    if not projects:
        parser.error(f"no project has such a name. There are: {', '.join(p.name for p in PROJECTS)}")
    UserTools.tries_overlays = not arguments.no_overlay
    sources = Sources(arguments.folder.resolve())
    for project in projects:
        sources.fetch(project)
    scratch = Path(tempfile.mkdtemp(dir=sources.folder))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=scratch / "site")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            sources.crates(scratch / "site/cargo", f"{url}/cargo")
            (scratch / "site/maven").symlink_to(sources.maven_repository)
            furnish(scratch / "home", url)
            print("| Project | Toolchain | Tests | Terminal |", " | ".join(arguments.runtimes), "|")
            print("|---" * (4 + len(arguments.runtimes)) + "|")
            same = [measure(project, sources, scratch, arguments.runtimes) for project in projects]
        finally:
            server.shutdown()
            remove_tree(str(scratch))
    print(f"\n{sum(same)} of {len(same)} projects give the same results.")
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
