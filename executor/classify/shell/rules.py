"""A program's rule, built from the TOML table that docs/rules.md describes. Building it validates it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from executor.classify.shell.values import certain_start
from executor.model.effects import EffectKind, Reversibility
from executor.model.errors import PolicyError

TomlTable = dict[str, Any]

PATH_ROLES = frozenset({"read", "create", "change", "overwrite", "delete"})
LANGUAGES = frozenset({"shell", "python", "sql"})
REST_ROLES = frozenset({"command", "package_command", "shell_words"})
CODE_ROLES = LANGUAGES | REST_ROLES | {"shell_file", "python_file"}
_HARMLESS = frozenset({"text", "read", "fetch", "host", "source", "directory"})
_ROLES = PATH_ROLES | CODE_ROLES | _HARMLESS | {"send", "destination", "control", "unknown", "assignment"}
_ERASE = "erase"
_KINDS = {kind.value: kind for kind in EffectKind} | {_ERASE: EffectKind.SEND}

_HANDLER_MODULES = {
    "archives": "compressor cpio tar",
    "awk": "awk",
    "builtins": "alias cd command eval kill popd set shift shopt source test trap",
    "files": "cp date ln mv",
    "find": "find xargs",
    "git": "git_checkout git_clone git_config git_fetch git_push git_rm",
    "http": "curl gh_api",
    "interpreters": "python sh",
    "operands": "finger pager psql response_files sysctl",
    "perl": "perl rename",
    "sed": "sed",
    "variables": "declare getopts let printf read unset",
}
# Handler -> the module of handlers/ that defines `handle_NAME`.
HANDLERS = {name: module for module, names in _HANDLER_MODULES.items() for name in names.split()}

_STRINGS = (str, list)
_MODIFIER_KEYS: dict[str, Any] = {"effects": _STRINGS, "instead": _STRINGS, "operands": list, "dry_run": bool}
_FLAG_KEYS = {**_MODIFIER_KEYS, "value": _STRINGS, "attached": bool, "values": dict}
_RULE_KEYS: dict[str, Any] = {
    **dict.fromkeys(("switches", "options", "effects", "bare", "like"), _STRINGS),
    **dict.fromkeys(("default_operand", "default_host", "host_variable"), str),
    **dict.fromkeys(("flags_first", "global_flags", "dash_is_file", "elevates"), bool),
    **dict.fromkeys(("flags", "commands"), dict),
    **dict.fromkeys(("operands", "examples"), list),
    "groups": int,
    "other_flags": {"harmless", "unknown"},
    "stdin": LANGUAGES,
    "dialect": {"postgres", "mysql", "sqlite"},
    "runs_on": {"here", "host", "container"},
    "flag_style": {"gnu", "words", "tar", "none"},
    "handler": HANDLERS.keys(),
}
_TYPE_NAMES = {str: "a string", list: "a list", dict: "a table", bool: "true or false", int: "a number"}


class RuleKey:
    """A key in a rule file, for error messages."""

    __slots__ = ("file", "key")

    def __init__(self, file: str, key: str = "") -> None:
        self.file = file
        self.key = key

    def __truediv__(self, key: str) -> RuleKey:
        key = key if key.isidentifier() else f'"{key}"'
        return RuleKey(self.file, f"{self.key}.{key}" if self.key else key)

    def error(self, problem: str) -> PolicyError:
        return PolicyError(f"{self.file}: {self.key}: {problem}")

    def not_among(self, word: object, what: str, choices: Iterable[str]) -> PolicyError:
        from difflib import get_close_matches

        names = sorted(choices)
        close = get_close_matches(str(word), names, n=1)
        fix = f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(names)}."
        return self.error(f"{word!r} is not {what}. {fix}")


def check_keys(table: TomlTable, allowed: dict[str, Any], where: RuleKey) -> None:
    for key, value in table.items():
        wanted = allowed.get(key)
        if wanted is None:
            raise (where / key).not_among(key, "a key here", allowed)
        if not isinstance(wanted, type | tuple):
            if not isinstance(value, str) or value not in wanted:
                raise (where / key).not_among(value, "a value of this key", wanted)
        elif not isinstance(value, wanted):
            raise (where / key).error(f"write {_TYPE_NAMES.get(wanted, 'a list of strings')}, not {value!r}.")  # type: ignore[arg-type]


def strings(value: object, where: RuleKey) -> list[str]:
    items: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise where.error(f"write a string or a list of strings, not {value!r}.")
    return items


class EffectTemplate:
    """An effect as a rule states it: `KIND [TARGET][: reason]`."""

    __slots__ = ("erases", "kind", "reason", "target")

    def __init__(self, text: str, where: RuleKey) -> None:
        head, _, self.reason = text.partition(": ")
        kind, _, target = head.partition(" ")
        if kind not in _KINDS:
            raise where.not_among(kind, "a kind of effect", _KINDS)
        if "{" in text.replace("{}", "").replace("{host}", ""):
            raise where.error(f"{text!r} has an unknown placeholder. Use {{}} or {{host}}.")
        self.kind = _KINDS[kind]
        self.erases = kind == _ERASE
        self.target = "" if target == "?" else target


class Role:
    """`count` is "", "?", "*" or "+"."""

    __slots__ = ("count", "name", "reason")

    def __init__(self, text: str, where: RuleKey) -> None:
        head, _, self.reason = text.partition(": ")
        self.name = head.rstrip("?*+")
        self.count = head[len(self.name) :][:1]
        if self.name not in _ROLES:
            raise where.not_among(self.name, "a role", _ROLES)


def _templates(table: TomlTable, key: str, where: RuleKey) -> list[EffectTemplate] | None:
    if key not in table:
        return None
    where /= key
    return [EffectTemplate(text, where) for text in strings(table[key], where)]


def _operand_roles(table: TomlTable, where: RuleKey) -> list[Role] | None:
    if "operands" not in table:
        return None
    where /= "operands"
    roles = [Role(text, where) for text in strings(table["operands"], where)]
    if any(role.name in REST_ROLES for role in roles[:-1]):
        raise where.error("an inner command takes all that follows it. Put it last.")
    ends_in_rest = bool(roles) and roles[-1].name in REST_ROLES
    # Assignments are told from the command by their `=`.
    open_ended = [r for r in roles if r.count in ("*", "+") and r.name not in {*REST_ROLES, "assignment"}]
    if len(open_ended) + ends_in_rest > 1:
        raise where.error("only one role can take any number of operands. Remove a `*` or `+`.")
    return roles


class Modifier:
    """What a flag, or one of its values, does to the command."""

    __slots__ = ("dry_run", "effects", "instead", "operands")

    def __init__(self, table: TomlTable, where: RuleKey) -> None:
        self.effects = _templates(table, "effects", where) or []
        self.instead = _templates(table, "instead", where)
        self.operands = _operand_roles(table, where)
        self.dry_run: bool = table.get("dry_run", False)

    @property
    def kinds_and_roles(self) -> list[str]:
        kinds = [template.kind.value for template in self.effects + (self.instead or [])]
        return kinds + [role.name for role in self.operands or ()]


class Flag:
    __slots__ = ("attached", "modifier", "names", "roles", "values")

    def __init__(self, names: list[str], roles: list[Role]) -> None:
        self.names = names
        self.roles = roles
        self.attached = False
        self.modifier: Modifier | None = None
        self.values: list[tuple[list[str], Modifier]] = []

    @property
    def kinds_and_roles(self) -> list[str]:
        """The kinds of effect and the roles that this flag can bring in."""
        own = ["unknown"] if self.values else [role.name for role in self.roles]
        return own + (self.modifier.kinds_and_roles if self.modifier else [])

    @property
    def harmless(self) -> bool:
        return _HARMLESS.issuperset(self.kinds_and_roles)

    @property
    def loosens(self) -> bool:
        """Whether it can make a command that writes one that only reads."""
        modifier = self.modifier
        return modifier is not None and (modifier.dry_run or modifier.instead is not None) and self.harmless


_TEXT = [Role("text", RuleKey(""))]
_ANY_TEXT = [Role("text*", RuleKey(""))]


def _flag(names: str, spec: object, where: RuleKey) -> Flag:
    table: TomlTable = spec if isinstance(spec, dict) else {"value": spec}
    check_keys(table, _FLAG_KEYS, where)
    roles = [Role(text, where) for text in strings(table.get("value", []), where)]
    flag = Flag(names.replace("|", " ").split(), roles or (_TEXT if "values" in table else []))
    flag.attached = table.get("attached", False)
    if any(role.name in REST_ROLES for role in roles[:-1]):
        raise where.error("an inner command takes all that follows it. Put it last.")
    if flag.attached and not flag.roles:
        flag.roles = _TEXT
    if not _MODIFIER_KEYS.keys().isdisjoint(table):
        flag.modifier = Modifier(table, where)
    for patterns, entry in table.get("values", {}).items():
        entry_where = where / "values" / patterns
        entry = entry if isinstance(entry, dict) else {"effects": entry}
        check_keys(entry, _MODIFIER_KEYS, entry_where)
        flag.values.append((patterns.lower().split("|"), Modifier(entry, entry_where)))
    return flag


def _flags(table: TomlTable, where: RuleKey) -> dict[str, Flag]:
    listed: list[tuple[str, Flag]] = []
    for key, roles in (("switches", []), ("options", _TEXT)):
        groups = " ".join(strings(table.get(key, []), where / key)).split()
        listed += [(key, Flag(group.split("|"), roles)) for group in groups]
    for names, spec in table.get("flags", {}).items():
        listed.append(("flags", _flag(names, spec, where / "flags" / names)))
    flags = {}
    for key, flag in listed:
        for name in flag.names:
            if not (name.startswith(("-", "+")) or name.endswith("=")):
                raise (where / key).error(
                    f"{name!r} is not a flag's name. Start it with `-`, or end it with `=`."
                )
            flags[name] = flag
    return flags


class ProgramRule:
    """A program or subcommand. Subcommands are built when first used, since a large CLI has hundreds."""

    def __init__(
        self,
        table: TomlTable,
        where: RuleKey,
        resolve: Callable[[TomlTable, RuleKey], TomlTable],
        parent: ProgramRule | None = None,
    ) -> None:
        check_keys(table, _RULE_KEYS, where)
        if parent and "examples" in table:
            raise (where / "examples").error(
                "examples belong at the top level. Move them above the first [table]."
            )
        table = resolve(table, where)
        self.where = where
        self.flags = _flags(table, where)
        self.global_flags: bool = table.get("global_flags", True)
        # What subcommands inherit: flags that are valid only before them are left out.
        inherited: dict[str, Flag] = parent.passed_on if parent else {}
        self.flags = {**inherited, **self.flags} if inherited else self.flags
        self.passed_on: dict[str, Flag] = self.flags if self.global_flags else inherited
        self.other_flags: str = table.get("other_flags", parent.other_flags if parent else "unknown")
        self.flag_style: str = table.get("flag_style", parent.flag_style if parent else "gnu")
        self.default_host: str | None = table.get("default_host", parent.default_host if parent else None)
        self.dash_is_file: bool = table.get("dash_is_file", parent.dash_is_file if parent else False)
        self.host_variable: str | None = table.get("host_variable", parent.host_variable if parent else None)
        self.dialect: str | None = table.get("dialect")
        self.elevates: bool = table.get("elevates", False)
        self.flags_first: bool = table.get("flags_first", False)
        self.default_operand: str | None = table.get("default_operand")
        self.runs_on: str = table.get("runs_on", "here")
        self.stdin: str | None = table.get("stdin")
        self.handler: str | None = table.get("handler")
        self.groups: int = table.get("groups", 0)
        self.effects = _templates(table, "effects", where) or []
        self.bare = _templates(table, "bare", where)
        roles = _operand_roles(table, where)
        self.states_operands = roles is not None
        self.operands = _ANY_TEXT if roles is None else roles
        self.has_keyed_flags = any(not name.startswith("-") for name in self.flags)
        self.commands: TomlTable = table.get("commands", {})
        self._resolve = resolve
        self._built: dict[str, ProgramRule] = {}
        self._keys = {name: key for key in self.commands for name in key.split("|")}
        self._globs = [name for name in self._keys if "*" in name or "?" in name or "[" in name]

    @cached_property
    def worst_flag(self) -> Reversibility:
        """The most that a word could do here, if it turned out to be a flag."""
        is_open = self.other_flags != "harmless" and self.flag_style != "none"
        if is_open or any(role.name in CODE_ROLES for role in self.operands):
            return Reversibility.UNKNOWN
        possible = {name for flag in self.flags.values() for name in flag.kinds_and_roles} - _HARMLESS
        if not possible:
            return Reversibility.READ_ONLY
        return Reversibility.REVERSIBLE if possible <= {"create", "change"} else Reversibility.UNKNOWN

    def subcommand(self, word: str) -> ProgramRule | None:
        key = self._keys.get(word)
        if key is None and self._globs:
            from fnmatch import fnmatchcase

            key = next((self._keys[glob] for glob in self._globs if fnmatchcase(word, glob)), None)
        return None if key is None else self._build(key)

    def may_be_subcommand(self, text: str) -> bool:
        """For a word of which only the start is certain."""
        start = certain_start(text)
        return any(name.startswith(start) or start.startswith(certain_start(name)) for name in self._keys)

    def _build(self, key: str) -> ProgramRule:
        if key not in self._built:
            spec = self.commands[key]
            table = spec if isinstance(spec, dict) else {"effects": spec}
            self._built[key] = ProgramRule(table, self.where / "commands" / key, self._resolve, self)
        return self._built[key]

    def validate(self, depth: int = 0) -> None:
        """Build every subcommand, so that a mistake in any of them is raised now."""
        if depth > 12:
            raise self.where.error("subcommands are nested without end. Remove the `like` that loops.")
        for key in self.commands:
            self._build(key).validate(depth + 1)
