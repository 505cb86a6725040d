"""Reading a policy file and those that it extends."""

import difflib
import os
import re
import tomllib
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from executor.model.errors import InputError, PolicyError
from executor.model.text import printable
from executor.policy.capabilities import policy_objection
from executor.policy.domains import Narrowing
from executor.policy.network import POLICY_FILE, Profile, Profiles
from executor.policy.schema import FORMAT_VERSION, Policy
from executor.policy.trust import forget_latest, is_trusted, last_trusted, trust
from executor.util.files import parse_json, read_capped
from executor.util.paths import is_within, passes_through, shipped

AUTO = "auto"
SHIPPED = ("default", "networked", "strict", "read-only")
_MAX_MEBIBYTES = 1
_MAX_DEPTH = 16

_Shape = TypeVar("_Shape", bound=BaseModel)


def read_policy(path: str) -> bytes:
    if not os.path.isfile(path):
        names = ", ".join(SHIPPED)
        raise PolicyError(f"policy {path} is neither a file nor one of the shipped policies ({names}).")
    return read_capped(path, _MAX_MEBIBYTES, PolicyError)


def _quoted_line(content: bytes, message: str) -> str:
    """With invisible characters spelled out, since one of those is often the fault."""
    number = re.search(r"at line (\d+)", message)
    lines = content.decode("utf-8-sig").split("\n")
    return f" The line reads: {printable(lines[int(number[1]) - 1].rstrip()[:120])}" if number else ""


def _parse(path: str, content: bytes) -> dict[str, Any]:
    try:
        table = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise PolicyError(f"{path}: is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise PolicyError(
            f"{path}: is not valid TOML: {error}.{_quoted_line(content, str(error))}"
        ) from error
    if not table:
        # What is left of a stricter policy must not pass for the default one.
        raise PolicyError(f'{path}: has no setting. For the default policy, write: extends = "default"')
    if (version := table.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise PolicyError(f"{path}: version: this release reads version {FORMAT_VERSION}, not {version!r}.")
    if "name" in table:
        raise PolicyError(f"{path}: name: unknown key. A policy is named by its path; remove it.")
    return table


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Tables merge key by key and lists add up, so that extending a policy never drops a hidden path."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merge(base[key], value)
        elif isinstance(value, list) and isinstance(base.get(key), list):
            merged[key] = base[key] + value
        else:
            merged[key] = value
    return merged


def _keys_beside(location: tuple[int | str, ...], model: type[BaseModel]) -> list[str]:
    for key in location[:-1]:
        if isinstance(key, str) and key in model.model_fields:
            annotation = model.model_fields[key].annotation
            choices = (annotation, *get_args(annotation))
            model = next((c for c in choices if isinstance(c, type) and issubclass(c, BaseModel)), model)
        elif model is Profiles:
            model = Profile
    keys = list(model.model_fields)
    return [*(key for key in keys if key != "name"), "extends", "version"] if model is Policy else keys


def _explain(problem: ErrorDetails, shape: type[BaseModel]) -> str:
    location = tuple(part for part in problem["loc"] if part != "[key]")
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    if problem["type"] == "extra_forbidden":
        known = _keys_beside(location, shape)
        close = difflib.get_close_matches(str(location[-1]).lower(), known, 1)
        return f"{key}: unknown key. " + (
            f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(known)}."
        )
    if problem["type"] == "missing":
        return f"{key}: is missing. Add it."
    if problem["type"] == "value_error":
        sentence = str(problem["ctx"]["error"])
        if not sentence.endswith("?"):
            sentence += "."
        return f"{key}: {sentence}" if key else sentence
    wanted = {"tuple_type": "Input should be a list", "model_type": "Input should be a table"}
    return f"{key}: {wanted.get(problem['type'], problem['msg']).removeprefix('Input ')}, not {problem['input']!r}."


def validated(shape: type[_Shape], path: str, table: dict[str, Any]) -> _Shape:
    """Raises a PolicyError that names the file, and each key that is wrong."""
    try:
        return shape.model_validate(table)
    except ValidationError as error:
        raise PolicyError("\n".join(f"{path}: {_explain(p, shape)}" for p in error.errors()[:20])) from None


def _narrowing(path: str, content: bytes) -> Narrowing:
    try:
        return validated(Narrowing, path, parse_json(path, content, InputError))
    except InputError as error:
        raise PolicyError(str(error)) from None


def _enforceable(policy: Policy) -> Policy:
    """Where nothing may change local data, the mounts see to that, whatever the classifier says."""
    if policy_objection(policy, "local_write"):
        return policy.model_copy(
            update={"workspace": policy.workspace.model_copy(update={"read_only": True})}
        )
    return policy


class _Loader:
    def __init__(
        self, workspace: str | None, uses_copies: bool = False, in_force: dict[str, bytes] | None = None
    ) -> None:
        self._workspace = workspace
        self._uses_copies = uses_copies or in_force is not None
        self._in_force = in_force
        self._extending: list[str] = []
        # Those that are not shipped.
        self.own_files: list[str] = []
        self.files: dict[str, bytes] = {}

    def load(self, name: str, folder: str) -> tuple[Policy, dict[str, Any]]:
        is_shipped = name.lower() in SHIPPED
        if is_shipped:
            name = name.lower()
            path = os.path.join(shipped("policies"), f"{name}.toml")
        else:
            name = path = os.path.join(folder, os.path.expanduser(name))
        if path in self._extending or len(self._extending) > _MAX_DEPTH:
            raise PolicyError(f"{path}: extends: the policies extend each other in a circle. Break it.")
        self._extending.append(path)
        content = self.files[path] = read_policy(path) if is_shipped else self._read_trusted(path)
        if path.lower().endswith(".json"):
            table: dict[str, Any] = {"narrow": [_narrowing(path, content)]}
        else:
            table = _parse(path, content)
            table["narrow"] = self._load_narrowings(table.get("narrow", []), path)
        parent = table.pop("extends", None if name == "default" else "default")
        if parent is not None:
            if not isinstance(parent, str):
                raise PolicyError(f'{path}: extends: should be a name or a path, such as "default".')
            table = _merge(self._load_parent(parent, path), table)
        return _enforceable(validated(Policy, path, {**table, "name": name})), table

    def _read_trusted(self, path: str) -> bytes:
        self.own_files.append(path)
        content = self.files[path] = self._trusted_content(path)
        return content

    def _trusted_content(self, path: str) -> bytes:
        exposed = self._workspace and passes_through(path, self._workspace)
        if exposed and self._uses_copies and (copy := (self._in_force or {}).get(path) or last_trusted(path)):
            return copy
        content = read_policy(path)
        # A live sandbox could put back a version that was trusted once.
        if exposed and (self._in_force is not None or not is_trusted(path, content)):
            raise PolicyError(
                f"{path}: lies in the workspace, where the sandbox can write, and its content is not trusted. "
                f"Read it, then run: executor policy trust {path}"
            )
        return content

    def _load_narrowings(self, names: object, policy: str) -> list[Narrowing]:
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise PolicyError(f'{policy}: narrow: should list JSON files, such as ["team.json"].')
        paths = [os.path.join(os.path.dirname(policy), os.path.expanduser(name)) for name in names]
        return [_narrowing(path, self._read_trusted(path)) for path in paths]

    def _load_parent(self, parent: str, child: str) -> dict[str, Any]:
        folder = os.path.dirname(child)
        if parent.lower() not in SHIPPED and not os.path.isfile(
            os.path.join(folder, os.path.expanduser(parent))
        ):
            raise PolicyError(
                f"{child}: extends: {parent!r} is no file. Use a path, or one of: {', '.join(SHIPPED)}."
            )
        return self.load(parent, folder)[1]


@cache
def _load_shipped(name: str) -> Policy:
    return _Loader(None).load(name, "/")[0]


class WorkspacePolicy(os.PathLike[str]):
    """The policy "auto" of one workspace, for a session that has no workspace of its own."""

    def __init__(self, workspace: str) -> None:
        self.workspace = workspace

    def __fspath__(self) -> str:
        return os.path.join(self.workspace, POLICY_FILE)


def is_auto(name: object) -> bool:
    return isinstance(name, str) and name.lower() == AUTO


def _own_policy(workspace: str, in_force: dict[str, bytes] | None) -> str:
    """The workspace's own file if some version of it is trusted, and else the default."""
    path = os.path.join(workspace, POLICY_FILE)
    if in_force is None and not os.path.lexists(path):
        # Or a sandbox could bring a deleted policy back, by making any file of that name.
        forget_latest(path)
    if path in (in_force or ()) or last_trusted(path) is not None:
        return path
    if in_force is None and not os.path.islink(path):
        with suppress(PolicyError):
            return path if is_trusted(path, read_policy(path)) else "default"
    return "default"


def read_with_files(
    name: str | os.PathLike[str], workspace: str | None, in_force: dict[str, bytes] | None = None
) -> tuple[Policy, dict[str, bytes]]:
    """A policy, and the content of each file of the user's that it was made from.

    `in_force` is for a session that loads its policy again: the files that it has, less those trusted anew.
    """
    if isinstance(name, WorkspacePolicy):
        return read_with_files(AUTO, name.workspace, in_force)
    if uses_copies := is_auto(name):
        workspace = os.path.realpath(workspace or ".")
        name = _own_policy(workspace, in_force)
    if isinstance(name, str) and name in SHIPPED:
        return _load_shipped(name), {}
    loader = _Loader(workspace, uses_copies, in_force)
    name = name if isinstance(name, str) else os.path.abspath(name)
    policy, _ = loader.load(name, "/" if os.path.isabs(name) else os.getcwd())
    if workspace:
        _refuse_if_writable(policy, list(loader.files), workspace)
    return policy, {path: loader.files[path] for path in loader.own_files}


def load_policy(name: str | os.PathLike[str], workspace: str | None = None) -> Policy:
    """A shipped policy by name, a file, or "auto". One that the sandbox could have written must be trusted first.

    "auto" is the workspace's executor.toml as it was last trusted, and without one the default policy.
    """
    return read_with_files(name, workspace)[0]


def _refuse_if_writable(policy: Policy, files: list[str], workspace: str) -> None:
    """Trust is no help here: a sandbox could take out the very line that shows the need for it."""
    for name in policy.workspace.also:
        folder = os.path.realpath(os.path.join(workspace, os.path.expanduser(name)))
        for path in () if is_within(workspace, folder) else files:
            if passes_through(path, folder):
                raise PolicyError(
                    f'workspace.also: "{name}" cannot be added: the sandbox could then rewrite its policy, {path}. '
                    "Move that file, for instance into the workspace."
                )


def trust_policy(path: str) -> Policy:
    """Trust this one file as it reads now. Any later edit needs trusting again."""
    path = os.path.abspath(path)
    loader = _Loader(None)
    policy, _ = loader.load(path, "/")
    trust(path, loader.files[path])
    return policy
