"""The files that a call of an agent's file tool names, in every way that the agent may read its arguments."""

from __future__ import annotations

import os
import re
from fnmatch import fnmatchcase

from executor.model.errors import InputError
from executor.util.paths import is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    Table = dict[str, Any]

_PATH_ARGUMENTS = ("file_path", "path", "notebook_path", "absolute_path", "filePath", "dir_path", "paths")
_PATCH_HEADING = re.compile(r"\s*\*\*\* (Add File|Update File|Delete File|Move to):(.*)")
_MOST_LINKS = 64
_MOST_ALTERNATIVES = 256


def named_paths(arguments: Table) -> list[str]:
    values = [arguments[name] for name in _PATH_ARGUMENTS if arguments.get(name)]
    paths = [path for value in values for path in (value if isinstance(value, list) else [value])]
    if not all(isinstance(path, str) and "\0" not in path for path in paths):
        raise InputError("a path must be text, without NUL.")
    return paths


def spellings(path: str, folder: str) -> list[str]:
    """Agents trim a path, expand `~`, drop an `@`, decode it as a URL, and resolve `..` before links or after."""
    forms = [path, path.strip(" \t\r\n\ufeff"), path.strip()]
    forms += [re.sub(r"^(@[/\\]*|file://(localhost)?)", "", form) for form in forms]
    if "%" in path or "\\" in path or not path.isascii():
        from unicodedata import normalize
        from urllib.parse import unquote

        forms += [other for form in forms for other in (unquote(form), re.sub(r"\\(.)", r"\1", form))]
        forms += [normalize("NFC", form) for form in forms]
    forms += map(os.path.expanduser, forms.copy())
    whole = [os.path.join(folder, form) for form in forms if form and "\0" not in form]
    return list(dict.fromkeys([*map(os.path.normpath, whole), *whole]))


def resolved(path: str) -> str:
    """With no link in it. A path through /proc would lead elsewhere for the agent than for its hook."""
    pending, here, links = path.split("/")[::-1], "/", 0
    while pending:
        here = os.path.normpath(os.path.join(here, pending.pop()))
        if is_within(here, "/proc") or is_within(here, "/dev/fd"):
            raise InputError(f"{path} leads into this machine's own processes, which hold secrets.")
        if os.path.islink(here):
            if (links := links + 1) > _MOST_LINKS:
                raise InputError(f"{path} is a circle of links.")
            target = os.readlink(here)
            here = "/" if target.startswith("/") else os.path.dirname(here)
            pending += target.split("/")[::-1]
    return here


def identity(path: str) -> tuple[int, int] | None:
    """The same for a hard link, and for another case of the name on a disk that ignores it."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def below(folder: str, path: str) -> str | None:
    """`path` as seen from `folder`, if it is that or lies in it. Neither has a link in it."""
    wanted, above = identity(folder), path
    while wanted and identity(above) != wanted:
        if above == "/":
            return None
        above = os.path.dirname(above)
    return os.path.relpath(path, above) if wanted else None


def exclusion(relative: str) -> str:
    """A glob of ripgrep's. It has no space or comma, at which agents split a list of them."""
    return "**/" + re.sub(r"[^A-Za-z0-9_./-]+", "*", relative)


def _alternatives(glob: str) -> list[str] | None:
    """With its braces multiplied out. None if there are too many."""
    done: list[str] = []
    pending = [glob]
    for _ in range(_MOST_ALTERNATIVES):
        if not pending:
            return done
        pattern = pending.pop()
        if found := re.search(r"\{([^{}]*)\}", pattern):
            pending += [
                pattern[: found.start()] + part + pattern[found.end() :] for part in found[1].split(",")
            ]
        else:
            done.append(pattern)
    return None


def may_match(glob: str, relative: str) -> bool:
    """False only if no kind of glob would take the file in: it cannot match its name, or a folder's above it."""
    alternatives = _alternatives(glob)
    if (
        alternatives is None
        or re.search(r"[\[\\(!:\s]|\.\.", glob)
        or any("," in each for each in alternatives)
    ):
        return True
    names = relative.casefold().split("/")
    endings = (os.path.basename(pattern.casefold().rstrip("/")) for pattern in alternatives)
    return any(ending in ("", ".") or fnmatchcase(name, ending) for ending in endings for name in names)


def edits_in(tool: str, arguments: Table) -> list[Table]:
    """The fields of a `FileEdit` for each file that the call changes, with the path as it was given."""
    if tool == "apply_patch":
        patch = next(filter(None, map(arguments.get, ("command", "input", "patch"))), None)
        edits = list(_edits_in_patch(patch)) if isinstance(patch, str) else []
    else:
        edits = [{"path": path, **_change_in(tool, arguments)} for path in named_paths(arguments)]
    if not edits:
        raise InputError(f"this call of {tool} names no file.")
    return edits


def _first_text(table: Table, *names: str) -> str | None:
    return next((table[name] for name in names if isinstance(table.get(name), str)), None)


def _change_in(tool: str, arguments: Table) -> Table:
    if tool in ("Delete", "NotebookEdit"):
        return {"deletes" if tool == "Delete" else "changes_one_cell": True}
    if (content := _first_text(arguments, "content", "file_text", "contents")) is not None:
        return {"content": content}
    replacements = []
    for each in arguments.get("edits") or [arguments]:
        old, new = _first_text(each, "old_string", "old_str"), _first_text(each, "new_string", "new_str")
        if old is None:
            return {}
        everywhere = (
            each.get("replace_all") or each.get("allow_multiple") or each.get("expected_replacements")
        )
        replacements.append([old, new or "", bool(everywhere)])
    return {"replacements": replacements}


def _edits_in_patch(patch: str) -> Iterator[Table]:
    sections: list[tuple[str, str, list[str]]] = []
    for line in patch.replace("\r\n", "\n").split("\n"):
        if heading := _PATCH_HEADING.fullmatch(line):
            sections.append((heading[1], heading[2].strip(), []))
        elif sections and not line.startswith("*** "):
            sections[-1][2].append(line)
    for (kind, path, lines), following in zip(sections, [*sections[1:], None], strict=False):
        if kind == "Add File":
            yield {"path": path, "content": "\n".join(line[1:] for line in lines)}
        elif kind == "Delete File" or (following and following[0] == "Move to"):
            yield {"path": path, "deletes": True}
        elif kind == "Move to":
            yield {"path": path}
        else:
            yield {"path": path, "replacements": list(_hunks(lines)), "by_lines": True}


def _hunks(lines: list[str]) -> Iterator[tuple[str, str, bool]]:
    for anchor, body in re.findall(r"@@(.*)((?:\n(?!@@).*)*)", "\n".join(["@@", *lines]).rstrip("\n")):
        if anchor := anchor.removeprefix(" "):
            yield anchor, anchor, False
        hunk = body.split("\n")[1:]
        old, new = ("\n".join(line[1:] for line in hunk if line[:1] != other) for other in "+-")
        if hunk:
            yield old, new, False
