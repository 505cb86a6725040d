"""A shell's state between commands: how bash writes it out, and the text that loads it into the next bash."""

from __future__ import annotations

import os

from executor.guest.protocol import RUN_FOLDER, join, split

DUMP_PATH = f"{RUN_FOLDER}/state"

# `jobs` comes last, to be as fresh as it can be.
WRITE_DUMP = (
    r"""{ \builtin printf '%s\0' "$PWD" "$OLDPWD" "$__executor_saved" "$BASHOPTS" && \builtin umask && """
    r"""\builtin printf '\0' && \builtin declare -p && \builtin printf '\0' && \builtin declare -f && """
    r"""\builtin printf '\0' && \builtin alias -p && \builtin printf '\0' && \builtin dirs -l -p && """
    r"""\builtin printf '\0' && { [[ ! $! ]] || \builtin jobs -l; } && \builtin printf '\0' && """
    r"""{ [[ ! $! || -e /proc/$! ]] || { \builtin wait $!; \builtin printf '%s %s' $! $?; }; } && """
    r"""\builtin printf '\0end'; } >""" + DUMP_PATH
)
# One line, so that a command's own lines count from 1. Inside a function the variables in sight may be
# locals, so nothing is written there, unless it is our own `wait`.
SAVE_FUNCTION = (
    r"""__executor_save() { [[ ${FUNCNAME[-1]} == @(__executor_save|wait) && $BASHPID == "$$" ]] || return 0; """
    r"""__executor_saved=$SHELLOPTS; \builtin set +aeuvxC; \builtin trap - DEBUG ERR RETURN; """
    r"""\builtin unset -f __executor_save ${__executor_functions+"${__executor_functions[@]}"}; """
    + WRITE_DUMP
    + "; }"
)

# Bash sets these itself, or forbids setting them.
_OWN_VARIABLES = frozenset(
    b"""_ BASH BASHOPTS BASHPID BASH_ALIASES BASH_ARGC BASH_ARGV BASH_ARGV0 BASH_CMDS BASH_COMMAND
    BASH_EXECUTION_STRING BASH_LINENO BASH_LOADABLES_PATH BASH_MONOSECONDS BASH_REMATCH BASH_SOURCE
    BASH_SUBSHELL BASH_TRAPSIG BASH_VERSINFO BASH_VERSION BASH_XTRACEFD COMP_WORDBREAKS DIRSTACK EPOCHREALTIME
    EPOCHSECONDS EUID FUNCNAME GROUPS HISTCMD HOSTTYPE LINENO MACHTYPE OLDPWD OPTERR OPTIND OSTYPE PIPESTATUS
    PPID PWD RANDOM SECONDS SHELLOPTS SHLVL SRANDOM UID""".split()
)
_OUR_PREFIXES = (b"__executor_", b"__wait_")
_DEFAULT_OPTIONS = {b"braceexpand", b"hashall", b"interactive-comments"}
# These would keep every later command from running, or from being tracked.
_PASSING_OPTIONS = {b"noexec", b"onecmd", b"monitor", b"verbose", b"xtrace"}

# Without these characters a command assigns, expands and starts nothing, and its words are what they seem.
_ACTIVE_CHARACTERS = frozenset(b"$`=&({*?[~")
_STATEFUL_WORDS = frozenset(
    b""". alias bg bind builtin cd command compgen complete compopt coproc declare dirs disown enable eval exec
    export fc fg for function getopts hash history let local mapfile popd printf pushd read readarray readonly
    select set shopt source test trap typeset umask unalias unset wait""".split()
)
_SEPARATORS = bytes.maketrans(b";|<>)", b"     ")
_INERT_IFS = b"declare -- IFS=$' \\t\\n'"


def _is_inert(line: bytes) -> bool:
    """Whether a line can only be a declaration of a literal value, one that does not disturb a waiting shell."""
    name, _, value = line[11:].partition(b"=")
    plain = (
        value[:1] == value[-1:] in (b"'", b'"') and len(value) > 1 and not set(value[1:-1]) & set(b"\"'$`\\")
    )
    is_name = name.replace(b"_", b"x").isalnum() and name != b"TMOUT"
    return line == _INERT_IFS or (line[:11] in (b"declare -x ", b"declare -- ") and is_name and plain)


def quote(text: bytes) -> bytes:
    return b"'" + text.replace(b"'", b"'\\''") + b"'"


def _declarations(listing: bytes) -> list[tuple[bytes, bytes]]:
    entries = (b"\n" + listing[:-1]).split(b"\ndeclare -")[1:]
    return [(entry.partition(b" ")[2].partition(b"=")[0], b"declare -" + entry + b"\n") for entry in entries]


def _was_changed(declaration: bytes | None, value: bytes) -> bool:
    """False where that cannot be told, as for a value that bash lists with escapes."""
    is_plain = all(32 <= byte < 127 and byte not in b'"$`\\' for byte in value)
    return is_plain and declaration is not None and not declaration.endswith(b'="%s"\n' % value)


def _user_variables(listing: bytes) -> bytes:
    declared = _declarations(listing)
    return b"".join(
        [line for name, line in declared if name not in _OWN_VARIABLES and not name.startswith(_OUR_PREFIXES)]
    )


def exports(variables: dict[bytes, bytes]) -> bytes:
    return b"".join(
        [b"declare -x %s=%s\n" % (name, quote(value)) for name, value in sorted(variables.items())]
    )


class ShellState:
    """Every field is text that bash wrote. `pack` is how the host keeps it across a restart."""

    def __init__(self, fields: list[bytes]) -> None:
        self.cwd, self.previous_cwd, self.options, self.shopts, self.umask = fields[:5]
        self.variables, self.functions, self.aliases, self.folder_stack = fields[5:]
        self._inert: bool | None = None
        self._loader = b""

    @classmethod
    def initial(cls, cwd: bytes, umask: bytes, environment: dict[bytes, bytes]) -> ShellState:
        variables = exports(environment)
        return cls([cwd, b"", b":".join(sorted(_DEFAULT_OPTIONS)), b"", umask, variables, b"", b"", b""])

    @classmethod
    def unpack(cls, packed: bytes) -> ShellState:
        return cls(split(packed))

    def pack(self) -> bytes:
        head = (self.cwd, self.previous_cwd, self.options, self.shopts, self.umask)
        return join(*head, self.variables, self.functions, self.aliases, self.folder_stack)

    def take_back(self, lent: dict[bytes, bytes], earlier: ShellState) -> None:
        """Variables that were set for one command go back to what they were, unless it gave them other values."""
        declared = dict(_declarations(self.variables))
        lent = {name: value for name, value in lent.items() if not _was_changed(declared.get(name), value)}
        own = [line for name, line in declared.items() if name not in lent]
        self._inert, self._loader = None, b""
        self.variables = b"".join(
            own + [line for name, line in _declarations(earlier.variables) if name in lent]
        )

    def with_variables(self, variables: dict[bytes, bytes]) -> ShellState:
        """A copy in which these are exported, or unset where they are empty."""
        state = ShellState.unpack(self.pack())
        kept = [line for name, line in _declarations(self.variables) if name not in variables]
        state.variables = b"".join(kept) + exports(
            {name: value for name, value in variables.items() if value}
        )
        return state

    def restoring(self, lent: dict[bytes, bytes]) -> bytes:
        """Shell text that gives these variables the values that they have here."""
        own = [line for name, line in _declarations(self.variables) if name in lent]
        return b"\\builtin unset %s\n%s" % (b" ".join(lent), b"".join(own)) if lent else b""

    def could_be_changed_by(self, command: bytes) -> bool:
        """False only where the text leaves no doubt. Such a command need not write the state out."""
        if self.functions or self.aliases or len(command) > 4096:
            return True
        text = command.replace(b"\\\n", b"").replace(b"&&", b";").replace(b">&", b">")
        words = text.translate(_SEPARATORS, b"\"'\\").split()
        return not (_ACTIVE_CHARACTERS.isdisjoint(text) and _STATEFUL_WORDS.isdisjoint(words))

    def inert_variables(self) -> bytes:
        """The variables, if a shell may load them while it waits. A command can forge the state's text."""
        if self._inert is None:
            lines = self.variables.split(b"\n")
            self._inert = len(self.variables) < 32768 and all(map(_is_inert, filter(None, lines)))
        return self.variables * self._inert

    def nearest_folder(self) -> bytes:
        folder = self.cwd if self.cwd.startswith(b"/") else b"/"
        while folder != b"/" and not os.access(folder + b"/.", os.X_OK, effective_ids=True):
            folder = os.path.dirname(folder)
        return folder

    def loader(self, default_shopts: bytes, lent: dict[bytes, bytes], preloaded: bytes) -> bytes:
        """Variables, functions, aliases, options: each comes after all that it could disturb."""
        self._loader = self._loader or self._after_variables(default_shopts)
        return (b"" if preloaded else self.variables) + exports(lent) + self._loader

    def _after_variables(self, default_shopts: bytes) -> bytes:
        lines = [b"OLDPWD=" + quote(self.previous_cwd) if self.previous_cwd else b"unset OLDPWD"]
        lines += [b"pushd -n -- " + quote(folder) for folder in reversed(self.folder_stack.splitlines())]
        lines.append(b"umask " + self.umask)
        lines += [
            b"unset " + name for name in (b"LANG", b"PATH", b"SHELL") if b" %s=" % name not in self.variables
        ]
        if self.functions:
            lines += [b"shopt -s extglob", self.functions, b"\\builtin shopt -u extglob"]
        lines.append(self.aliases)
        defaults = set(default_shopts.split(b":"))
        shopts = set(self.shopts.split(b":")) if self.shopts else defaults | {b"expand_aliases"}
        options = set(self.options.split(b":")) - _PASSING_OPTIONS
        for switch, names in (
            (b"-u", defaults - shopts),
            (b"-s", shopts - defaults),
            (b"-uo", _DEFAULT_OPTIONS - options),
            (b"-so", options - _DEFAULT_OPTIONS),
        ):
            if names - {b""}:
                lines.append(b"\\builtin shopt %s %s" % (switch, b" ".join(sorted(names))))
        return b"\n".join(lines)


def parse_dump(dump: bytes) -> tuple[ShellState, bytes, bytes] | None:
    """The state, the job listing and the last job's status. None if bash did not finish writing."""
    fields = dump.split(b"\0")
    if len(fields) != 12 or fields[11] != b"end":
        return None
    fields[4] = fields[4].strip()
    fields[5] = _user_variables(fields[5])
    fields[8] = fields[8].partition(b"\n")[2]
    return ShellState(fields[:9]), fields[9], fields[10]
