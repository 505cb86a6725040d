"""The image and variables that a project names in devcontainer.json.

A sandbox can write that file, so nothing else in it is read: no mount, option, feature or command. An image holds
files of its own, and the Python that the guest runs on. So its name counts only as it was when the workspace was
first opened, or when a person last accepted it.
"""

import glob
import json
import os
import re
import stat
from collections.abc import Callable, Collection

from executor.guest import files
from executor.model.errors import ImageError
from executor.model.spec import ProjectImage
from executor.model.text import printable
from executor.secrets.detection import variable_holds_secret
from executor.util.files import write_atomically
from executor.workspace.hiding import matcher
from executor.workspace.state import workspace_state
from executor.workspace.tree import ROOT, Folders

# In the order of the Development Container Specification.
_PLACES = (".devcontainer/devcontainer.json", ".devcontainer.json", ".devcontainer/*/devcontainer.json")
_MAX_BYTES = 1 << 20
# An unclosed string or comment runs to the end, so that no text is searched twice.
_STRING = r'"(?:[^"\\]|\\.)*"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])", re.DOTALL)
_REFERENCE = re.compile(r"\$\{(\w+)(?::([^:${}]*)(?::([^${}]*))?)?\}")
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def parse_jsonc(text: str) -> object:
    """JSON with comments, and with a comma allowed after the last item."""
    text = _COMMENT.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)
    return json.loads(_LAST_COMMA.sub(lambda found: found[1] or " ", text))


def _expand(text: str, workspace: str) -> str:
    """This machine's variables are never read. The image's are filled in once it is known."""

    def value(found: re.Match[str]) -> str:
        if found[1] in ("localEnv", "env"):
            return found[3] or ""
        if found[1] in ("localWorkspaceFolder", "containerWorkspaceFolder"):
            return workspace
        if found[1] in ("localWorkspaceFolderBasename", "containerWorkspaceFolderBasename"):
            return os.path.basename(workspace)
        return found[0]

    return _REFERENCE.sub(value, text)


def _read(workspace: str, path: str) -> dict[str, object]:
    try:
        # A link could lead to a secret, or out of the workspace.
        with Folders({ROOT: os.fsencode(workspace)}) as folders, folders.reading(os.fsencode(path)) as file:
            content = os.read(file, _MAX_BYTES + 1) if stat.S_ISREG(os.fstat(file).st_mode) else b""
    except OSError as error:
        raise ImageError(f"{path} cannot be read without following a link: {error.strerror}") from None
    if len(content) > _MAX_BYTES:
        raise ImageError(f"{path} is larger than 1 MiB")
    try:
        settings = parse_jsonc(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ImageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ImageError(f"{path} should hold one JSON object")
    return settings


def read_project_image(workspace: str, hide: Collection[str] = ()) -> ProjectImage | None:
    """None if the project has no devcontainer.json that is not hidden. Of several, the first counts."""
    paths = (path for place in _PLACES for path in sorted(glob.glob(place, root_dir=workspace)))
    path = next(paths, None)
    if path is None or matcher(hide, "")(path):
        return None
    settings = _read(workspace, path)
    name = settings.get("image")
    if not (name and isinstance(name, str)):
        raise ImageError(
            f'{path} has no "image". Build its container yourself, and name that in sandbox.image'
        )
    variables = {}
    for table in (settings.get("containerEnv"), settings.get("remoteEnv")):
        for variable, value in table.items() if isinstance(table, dict) else ():
            if _VARIABLE.fullmatch(variable) and isinstance(value, str) and value.isprintable():
                variables[variable] = _expand(value, workspace)
    kept = {key: value for key, value in variables.items() if not variable_holds_secret(key, value)}
    return ProjectImage(path, _expand(name, workspace), kept)


def _accepted_file(workspace: str) -> str:
    return os.path.join(workspace_state(workspace), "devcontainer-image-v1")


def accept(workspace: str, name: str) -> None:
    write_atomically(_accepted_file(workspace), name.encode(errors="replace"))


class Devcontainer:
    """Make one before any sandbox starts on the workspace, whatever its runtime."""

    def __init__(self, workspace: str, hide: Collection[str], notify: Callable[[str], None]) -> None:
        self._workspace, self._hide, self._notify = workspace, hide, notify
        if not os.path.exists(_accepted_file(workspace)):
            try:
                found = read_project_image(workspace, hide)
            except ImageError:
                found = None
            accept(workspace, found.name if found else "")

    def image(self) -> ProjectImage | None:
        try:
            found = read_project_image(self._workspace, self._hide)
        except ImageError as error:
            self.pass_over(f"{error}.")
            return None
        if found and found.name.encode(errors="replace") != files.read_or_empty(
            _accepted_file(self._workspace)
        ):
            self.pass_over(
                f"{found.file} has come to name {found.name[:200]}. If you wrote that, run: "
                "executor image build --devcontainer"
            )
            return None
        return found

    def pass_over(self, why: str) -> None:
        self._notify(f"The sandbox runs on the default image: {printable(why)}")
