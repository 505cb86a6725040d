"""Finds rule files. A shipped rule is read when its program is first met; the user's are all checked at once."""

from __future__ import annotations

import os
import re
import tomllib
from functools import cache, lru_cache

from executor.classify.shell.rules import ProgramRule, RuleKey, TomlTable, strings
from executor.model.errors import PolicyError
from executor.util.paths import shipped, state_home

_VERSIONED = r"(python|pypy|pip|gcc|g\+\+|clang|clang\+\+|ruby|perl|php|lua)-?\d[\d.]*"


def _is_hidden(name: str) -> bool:
    """Editors leave such files behind. `..toml` is the rule of the `.` builtin."""
    return name.startswith(".") and name != "..toml"


def rule_files(folder: str) -> dict[str, str]:
    """Program name -> path."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise PolicyError(f"{folder}: cannot list the rules: {error.strerror}.") from None
    return {
        name[:-5]: f"{folder}/{name}"
        for name in names
        if name[-5:].lower() == ".toml" and not _is_hidden(name)
    }


@cache
def shipped_files() -> dict[str, str]:
    return rule_files(os.path.join(shipped("policies"), "programs"))


def read_table(path: str) -> TomlTable:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return tomllib.loads(file.read())
    except OSError as error:
        raise PolicyError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise PolicyError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise PolicyError(f"{path}: is not valid TOML: {error}.") from None


def _overlay(base: TomlTable, top: TomlTable, where: RuleKey) -> TomlTable:
    """Flags and subcommands add up. Every other key of `top` replaces that of `base`."""
    merged = {**base, **top}
    for key in ("switches", "options"):
        if key in base and key in top:
            merged[key] = strings(base[key], where / key) + strings(top[key], where / key)
    if isinstance(base.get("flags"), dict) and isinstance(top.get("flags"), dict):
        # Later entries win, so those of `top` go last.
        merged["flags"] = {k: v for k, v in base["flags"].items() if k not in top["flags"]} | top["flags"]
    if isinstance(base.get("commands"), dict) and isinstance(top.get("commands"), dict):
        merged["commands"] = commands = dict(base["commands"])
        for key, spec in top["commands"].items():
            under = _subcommand(base, key)
            if under is not None:
                spec = _overlay(under, spec if isinstance(spec, dict) else {"effects": spec}, where / key)
            commands[key] = spec
    return merged


def _subcommand(table: TomlTable, name: str) -> TomlTable | None:
    commands = table.get("commands")
    for key, spec in reversed(commands.items()) if isinstance(commands, dict) else ():
        if name == key or name in key.split("|"):
            return spec if isinstance(spec, dict) else {"effects": spec}
    return None


class Rulebook:
    """The shipped rules, with the files in `overlays` (name -> path) laid over them."""

    def __init__(self, overlays: dict[str, str]) -> None:
        self._overlays = overlays
        self._shipped = shipped_files()
        self._tables: dict[str, TomlTable] = {}
        self._rules: dict[str, ProgramRule] = {}

    def rule(self, name: str) -> ProgramRule | None:
        if name not in self._shipped and name not in self._overlays:
            versioned = name[-1:].isdigit() and re.fullmatch(_VERSIONED, name)
            return self.rule(versioned[1]) if versioned else None
        return None if name.startswith("_") else self.build(name)

    def build(self, name: str) -> ProgramRule:
        if name not in self._rules:
            where = RuleKey(self._overlays.get(name) or self._shipped[name])
            self._rules[name] = ProgramRule(self._table(name), where, self._resolve)
        return self._rules[name]

    def _table(self, name: str) -> TomlTable:
        if name not in self._tables:
            table = read_table(self._shipped[name]) if name in self._shipped else {}
            if path := self._overlays.get(name):
                table = _overlay(table, read_table(path), RuleKey(path))
            self._tables[name] = table
        return self._tables[name]

    def _resolve(self, table: TomlTable, where: RuleKey, trail: tuple[str, ...] = ()) -> TomlTable:
        """The table with its `like` worked in."""
        if "like" not in table:
            return table
        base: TomlTable = {}
        for reference in strings(table["like"], where / "like"):
            if reference in trail:
                raise (where / "like").error(f"{reference!r} is like itself. Break the circle.")
            name, *path = reference.split() or [""]
            if name not in self._shipped and name not in self._overlays:
                raise (where / "like").error(f"there is no rule {name!r}. Name a rule's file, without .toml.")
            model = self._resolve(self._table(name), where, (*trail, reference))
            for word in path:
                found = _subcommand(model, word)
                if found is None:
                    raise (where / "like").error(
                        f"{name} has no subcommand {word!r}. Name one of its `commands`."
                    )
                model = self._resolve(found, where, (*trail, reference))
            base = _overlay(base, model, where)
        return {key: value for key, value in _overlay(base, table, where).items() if key != "like"}


@lru_cache(maxsize=8)
def _folder_for(*environment: str | None) -> str:
    return os.path.join(state_home(), "rules")


def user_folder() -> str:
    get = os.environ.get
    chosen = get("EXECUTOR_HOME")
    return _folder_for(chosen) if chosen else _folder_for(None, get("XDG_STATE_HOME"), get("HOME"))


def user_files() -> dict[str, str]:
    folder = user_folder()
    return rule_files(folder) if os.access(folder, os.F_OK) else {}


def _stamp(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError as error:
        raise PolicyError(f"{path}: cannot be read: {error.strerror}.") from None
    return status.st_ctime_ns, status.st_size


@lru_cache(maxsize=4)
def _checked_rulebook(*stamped: tuple[str, str, tuple[int, int]]) -> Rulebook:
    book = Rulebook({name: path for name, path, _ in stamped})
    for name, _, _ in stamped:
        book.build(name).validate()
    return book


def current_rulebook() -> Rulebook:
    """The rules in force. A change to the user's files counts from the next call on."""
    return _checked_rulebook(*[(name, path, _stamp(path)) for name, path in user_files().items()])
