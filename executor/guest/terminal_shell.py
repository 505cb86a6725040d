"""The bash in a terminal, and how it reports each line and each prompt.

A report is the sandbox's own word: any of its processes can make one, and a shell can be made to skip one.
"""

from __future__ import annotations

import os

from executor.guest import files
from executor.guest.protocol import RUN_FOLDER
from executor.guest.state import DUMP_PATH, WRITE_DUMP, ShellState, parse_dump, quote

FOLDER = f"{RUN_FOLDER}/terminal"
# An agent runs this with bash, as the hook for a person's prompt.
PROMPT_HOOK = f"{FOLDER}/prompt-hook"
START_FILE = f"{FOLDER}/start"
_REPORTS, _ANSWERS, _TEXT, _SCRIPT = (f"{FOLDER}/{name}" for name in ("reports", "answers", "text", "script"))
# One byte more than any action may have, so that the host sees that it is too long.
_MOST_TEXT = (4 << 20) + 1

# They belong to one shell, and are not carried into the next.
_OWN_VARIABLES = dict.fromkeys(
    b"""PS0 PS2 PS4 PROMPT_COMMAND HISTCONTROL HISTIGNORE HISTFILE HISTSIZE HISTFILESIZE HISTTIMEFORMAT
    COLUMNS LINES MAILCHECK""".split(),
    b"",
)

# It runs in a subshell. An answer to a report that Ctrl-C cut short is passed over, by its number.
_REPORT = rf"""
__executor_report() {{
    \builtin printf '%s %s %s\n' "$BASHPID" "$1" "$2" >|{_REPORTS} || return
    while \builtin read -r __executor_number __executor_answer <{_ANSWERS}; do
        [[ $__executor_number != "$BASHPID" ]] || break
    done
}}
"""
# Bash expands PS0 between reading a whole command and running it, and drops the command on SIGINT.
_HOOKS = rf"""
__executor_dump() {{
    __executor_saved=$SHELLOPTS; \builtin set +aeuvxC; \builtin trap - DEBUG ERR RETURN; TMOUT=
    \builtin unset -f __executor_dump __executor_line __executor_prompt __executor_report __executor_arm
    {WRITE_DUMP}
}}
__executor_line() {{
    \builtin set +eu
    (__executor_dump)
    TMOUT= HISTTIMEFORMAT=; \builtin history 1 >|{_TEXT} && __executor_report line "$1"
    case $__executor_answer in
        run) ;;
        script) \builtin kill -URG "$$" ;;
        *) \builtin kill -INT "$$" "$BASHPID" ;;
    esac
}}
__executor_prompt() {{
    \builtin set +eu
    (__executor_dump)
    TMOUT=; __executor_report prompt "$1"
    [[ $__executor_answer != script ]] || \builtin echo '\builtin . {_SCRIPT}'
}}
__executor_arm() {{
    \builtin shopt -s cmdhist lithist promptvars; \builtin history -a
    HISTCONTROL= HISTIGNORE= HISTSIZE=10000 PS0='$({{ __executor_line $?; }} 2>/dev/null)'
    \builtin trap - INT; \builtin trap '\builtin . {_SCRIPT}' URG
}}
__executor_at_prompt='{{ __executor_next=$(__executor_prompt $?); __executor_arm; [[ ! $__executor_next ]]; }}'
__executor_at_prompt+=' 2>/dev/null || \builtin eval "$__executor_next"'
\builtin declare -r PROMPT_COMMAND="$__executor_at_prompt"
"""
_COMFORTS = r"""
PS1='\[\e[1;33m\](sandbox)\[\e[0m\] \[\e[1;34m\]\W\[\e[0m\] \$ '
[[ $TERM != dumb ]] || PS1='(sandbox) \W \$ '
alias ls='ls --color=auto'
"""
# A terminal that the sandbox has no description of is nearly always a superset of this one.
_KNOWN_TERMINAL = "! type tput >/dev/null 2>&1 || tput longname >/dev/null 2>&1 || export TERM=xterm-256color"
REFUSE, RUN, SCRIPT = b"refuse", b"run", b"script"


def _loading(state: ShellState) -> bytes:
    load = state.loader(b"", {}, b"")
    # Out of memory, the kernel must pick a command and not the guest.
    return b"{ echo 1000 >/proc/self/oom_score_adj; eval %s; cd -- %s; %s; } >/dev/null 2>&1\n" % (
        (quote(load), quote(state.nearest_folder()), _KNOWN_TERMINAL.encode())
    )


def shell_start(state: ShellState, history_file: bytes) -> bytes:
    """What an interactive bash reads in place of ~/.bashrc."""
    prompt = b"" if b" PS1=" in state.variables else _COMFORTS.encode()
    history = b"HISTFILE=%s HISTFILESIZE=10000\n" % quote(history_file)
    return (_REPORT + _HOOKS).encode() + _loading(state) + prompt + history


def program_start(state: ShellState, command: bytes) -> bytes:
    return _loading(state) + command + b"\n"


def running_again(line: bytes) -> bytes:
    """For a new shell's first prompt: the line that was typed into the last one."""
    script = b'\\builtin history -s -- %s; \\builtin eval -- %s; \\builtin eval "$__executor_at_prompt"\n'
    return script % (quote(line), quote(line))


def _take(pipe: int) -> bytes:
    try:
        return os.read(pipe, 4096)
    except BlockingIOError:
        return b""


class ShellReports:
    """One report at a time: the next stays in its pipe until this one is answered."""

    def __init__(self) -> None:
        os.makedirs(FOLDER, exist_ok=True)
        self.fd, self._answers = self._pipe(_REPORTS), self._pipe(_ANSWERS)
        self._unread = self._last_entry = b""
        # The number of the report that waits for its answer.
        self.waiting: bytes | None = None
        files.write(PROMPT_HOOK, f"{_REPORT}cat >{_TEXT} && __executor_report agent 0\nexit 0\n".encode())

    @staticmethod
    def _pipe(path: str) -> int:
        os.mkfifo(path, 0o600)
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def next(self) -> tuple[bytes, bytes, bytes] | None:
        """A report's kind, the last exit status, and its text."""
        if b"\n" not in self._unread:
            self._unread = self._unread[-100:] + _take(self.fd)
        while b"\n" in self._unread:
            line, _, self._unread = self._unread.partition(b"\n")
            if len(words := line.split()) == 3:
                self.waiting, kind, status = words
                text = b"" if kind == b"prompt" else files.read_or_empty(_TEXT, _MOST_TEXT + 16)
                return kind, status, self._line_in(text) if kind == b"line" else text
        return None

    def _line_in(self, entry: bytes) -> bytes:
        """Empty if the shell has kept the line out of its history, whose last entry is then an earlier one."""
        earlier, self._last_entry = self._last_entry, entry
        # `history` puts a number, a mark and a space before the command.
        return b"" if entry == earlier else entry.lstrip(b" ").lstrip(b"0123456789")[2:-1]

    def answer(self, word: bytes, script: bytes = b"") -> None:
        number, self.waiting = self.waiting, None
        try:
            if script:
                files.write(_SCRIPT, script)
            if number:
                os.write(self._answers, b"%s %s\n" % (number, SCRIPT if script and word == RUN else word))
        except OSError:
            # A command has filled the folder or the pipe. Ctrl-C ends the shell's wait.
            pass


def reported_state(earlier: ShellState, lent: dict[bytes, bytes]) -> ShellState:
    """As the shell last wrote it out, without what was only lent to its line."""
    parsed = parse_dump(files.read_or_empty(DUMP_PATH, 16 << 20))
    files.remove(DUMP_PATH)
    if parsed is None:
        return earlier
    state = parsed[0]
    state.take_back({**_OWN_VARIABLES, **lent}, earlier)
    state.options = b":".join([name for name in state.options.split(b":") if not name.startswith(b"hist")])
    return state
