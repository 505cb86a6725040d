"""Names the changes to code that the host may run and that `git status` would not show.

Installing packages is ordinary work, and is trusted as far as the packages are. So an install is passed over
in silence, but for what no ordinary package does.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice

from executor.git.repository import Repository, read_regular
from executor.model.changes import Change, ChangeKind
from executor.util.paths import is_within

_NAMES_SHOWN = 5
# Of the files that must be opened to be judged.
_MOST_READ = 500
_HEAD_BYTES = 1 << 16

_SITE = re.compile(r"(?s)((?:.*/)?)lib(?:64)?/[^/]+/(?:site|dist)-packages/(.*)")
_PYTHON_CODE = (".py", ".pth", ".so", ".egg-link")
_AT_START_UP = re.compile(r"(?:site|user)customize(?:\.\w+|/__init__\.py)")
# The lines of code that setuptools, virtualenv and editable installs put in a `.pth` file.
_KNOWN_PTH_LINE = re.compile(
    rb"import (?:_virtualenv|_editable_impl_\w+|_\w+_editable(?:_loader)?)"
    rb"|import (__editable___\w+_finder); \1\.install\(\)"
    rb"|import os; var = 'SETUPTOOLS_USE_DISTUTILS'; enabled = os\.environ\.get\(var, '\w+'\) == 'local'; "
    rb"enabled and __import__\('_distutils_hack'\)\.add_shim\(\);"
)
_SHELL_START_UP = re.compile(r"(?i)activate.*|deactivate.*|(?:python|pypy)[\d.]*t?")
_STOCK_ACTIVATE_END = re.compile(
    rb"(?s).*\ndeactivate \(\) \{.*\n(?:fi|hash -r 2> ?/dev/null(?: \|\| true)?)\s*"
)
_NODE_CODE = (".js", ".cjs", ".mjs", ".node", ".sh", "/package.json")
_NODE_INSTALL_RECORDS = (".package-lock.json", ".modules.yaml", ".yarn-integrity", ".yarn-state.yml")
# A folder of installed programs comes first on the PATH, where one of these would replace the system's.
_SYSTEM_PROGRAM = re.compile(r"git|ssh|sudo|(?:ba|z)?sh|env|ls|cat|rm|grep|sed|make|curl|docker|node|npm|npx")
_SCRIPTS = (".py", ".sh", ".bash", ".zsh", ".rb")


def notice_of_unseen(workspace: str, changes: Sequence[Change]) -> str | None:
    """One sentence for an action's changes, or None if `git status` or an install accounts for them."""
    written: dict[str, ChangeKind] = {
        change.path: change.kind
        for change in changes
        if not change.is_folder and change.kind is not ChangeKind.DELETED
    }
    if not written:
        return None
    in_python, in_node, others = [], [], []
    for path in written:
        if "node_modules/" in path:
            in_node.append(path)
        elif "-packages/" in path or "bin/" in path or path.endswith("pyvenv.cfg"):
            in_python.append(path)
        elif path.endswith(".git/info/exclude") or not (path.startswith(".git/") or "/.git/" in path):
            others.append(path)
    is_environment = cache(lambda top: os.path.lexists(os.path.join(workspace, top, "pyvenv.cfg")))
    others += [path for path in in_python if "-packages/" not in path and not is_environment(_top_of(path))]
    paths = [
        *_in_python_environments(workspace, in_python, written, is_environment),
        *_in_node_modules(in_node, written),
        *_in_excluded_places(workspace, others, written),
    ]
    if not paths:
        return None
    named = ", ".join(sorted(paths, key=lambda path: (path.count("/"), path))[:_NAMES_SHOWN])
    if len(paths) > _NAMES_SHOWN:
        named += f" and {len(paths) - _NAMES_SHOWN:,} more"
    return (
        f"This changed {named}, which `git status` does not show and which can affect what runs on the host. "
        "A person can review it with: executor diff"
    )


def _top_of(path: str) -> str:
    """Of the environment that a program or `pyvenv.cfg` would belong to. Empty, or ends in a slash."""
    return path.rpartition("bin/")[0] if "bin/" in path else path.removesuffix("pyvenv.cfg")


def _in_python_environments(
    workspace: str, paths: list[str], written: dict[str, ChangeKind], is_environment: Callable[[str], bool]
) -> Iterator[str]:
    installed = {site[1] for path in paths if path.endswith("-info/RECORD") and (site := _SITE.match(path))}
    for path in paths:
        location = os.path.join(workspace, path)
        if path.endswith(_PYTHON_CODE) and (site := _SITE.match(path)):
            top, name = site.groups()
            is_explained = top in installed or f"{top}pyvenv.cfg" in written
            if not is_explained or _AT_START_UP.fullmatch(name) or _is_odd_pth(name, location):
                yield path
        elif "-packages/" not in path and "__pycache__" not in path and is_environment(top := _top_of(path)):
            name, is_made = os.path.basename(path), f"{top}pyvenv.cfg" in written
            if name == "pyvenv.cfg":
                # Making an environment again rewrites its activation scripts too.
                is_odd = f"{top}bin/activate" not in written
            elif _SHELL_START_UP.fullmatch(name):
                is_odd = not (is_made and _is_as_made(workspace, name, location))
            else:
                is_odd = not (is_made or top in installed) or bool(_SYSTEM_PROGRAM.fullmatch(name))
            if is_odd:
                yield path


def _is_odd_pth(name: str, location: str) -> bool:
    """Python runs each `import` line of such a file whenever it starts."""
    return (
        name.endswith(".pth")
        and "/" not in name
        and (
            os.path.islink(location)
            or any(
                line.startswith((b"import ", b"import\t")) and not _KNOWN_PTH_LINE.fullmatch(line.strip())
                for line in read_regular(location).removeprefix(b"\xef\xbb\xbf").splitlines()
            )
        )
    )


def _is_as_made(workspace: str, name: str, location: str) -> bool:
    if name == "activate":
        return bool(_STOCK_ACTIVATE_END.fullmatch(read_regular(location, _HEAD_BYTES)))
    if name.startswith("py"):
        real = os.path.realpath(location)
        return not is_within(real, workspace) or read_regular(real, 4) == b"\x7fELF"
    return True


def _in_node_modules(paths: list[str], written: dict[str, ChangeKind]) -> Iterator[str]:
    # One record at the top of a monorepo covers the folders of all its packages.
    is_install = any(
        path.endswith(_NODE_INSTALL_RECORDS)
        or (path.endswith("/package.json") and written[path] is ChangeKind.CREATED and "/." not in path)
        for path in paths
    )
    for path in paths:
        inside = path.rpartition("node_modules/")[2]
        if inside.startswith(".bin/"):
            if not is_install or _SYSTEM_PROGRAM.fullmatch(inside.removeprefix(".bin/")):
                yield path
        # The other folders with a dot are caches.
        elif not is_install and not inside.startswith(".") and path.endswith(_NODE_CODE):
            yield path


def _in_excluded_places(workspace: str, paths: list[str], written: dict[str, ChangeKind]) -> Iterator[str]:
    """Scripts that are ignored by a rule that is itself out of sight."""

    @cache
    def rules_in(path: str) -> Callable[[str], bool] | None:
        lines = os.fsdecode(read_regular(os.path.join(workspace, path), _HEAD_BYTES)).splitlines()
        if not any(line.strip() and not line.startswith("#") for line in lines):
            return None
        from pathspec import GitIgnoreSpec

        try:
            return GitIgnoreSpec.from_lines(lines).match_file
        except (ValueError, re.error):
            return lambda path: True

    @cache
    def exclude_file() -> str:
        if os.path.isdir(f"{workspace}/.git"):
            return ".git/info/exclude"
        return (Repository.around(workspace, ("/",)).common_folder or f"{workspace}/.git") + "/info/exclude"

    def is_out_of_sight(path: str) -> bool:
        if (excludes := rules_in(exclude_file())) and excludes(path):
            return True
        folder = path
        while folder:
            folder = os.path.dirname(folder)
            ignore_file = os.path.join(folder, ".gitignore")
            ignores = rules_in(ignore_file) if folder or ignore_file in written else None
            if ignores and ignores(".gitignore") and ignores(path[len(folder) :].lstrip("/")):
                return True
        return False

    yield from (path for path in paths if path.endswith(".git/info/exclude") and rules_in(path))
    scripts = (path for path in paths if path.endswith(_SCRIPTS) or "." not in os.path.basename(path))
    for path in islice(scripts, _MOST_READ):
        if path.startswith("../") or not is_out_of_sight(path):
            continue
        if path.endswith(_SCRIPTS) or read_regular(os.path.join(workspace, path), 2) == b"#!":
            yield path
