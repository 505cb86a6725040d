"""The guest's two short cuts, against real bash."""

import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from executor.guest.state import ShellState

PIECES = [
    "echo",
    "true",
    "x",
    "cd",
    "..",
    "'c'd",
    "c\\\nd",
    "c\\d",
    "umask 0",
    "set -u",
    "x=1",
    "export",
    "unset",
    "V",
]
PIECES += [
    "read",
    "f()",
    "{ :; }",
    "for",
    "in",
    "do",
    "done",
    ";",
    "&&",
    "|",
    "\n",
    ">&2",
    "<<<",
    "!",
    "time",
    "if",
    "then",
    "fi",
]
SHOW = "builtin echo @@ $PWD $- ${x-} ${V-} ${REPLY-}; builtin umask; builtin declare -F"


def bash(*arguments):
    done = subprocess.run(
        ["bash", "-c", *arguments], cwd="/usr", env={"V": "1"}, input=b"a\n", capture_output=True
    )
    return done.stdout.rpartition(b"@@")[2]


@settings(max_examples=1500)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map(" ".join))
def test_a_command_that_is_not_asked_for_its_state_changes_none(command):
    if not ShellState.initial(b"/", b"0022", {}).could_be_changed_by(command.encode()):
        assert bash(f'eval "$1"; {SHOW}', "bash", command) == bash(SHOW)


@settings(max_examples=1500)
@given(
    st.lists(
        st.sampled_from(['"', "'", "a", " ", ";", "$(echo @@ran)", ";echo @@ran;", "\\", "\n", "`"]),
        max_size=6,
    )
)
def test_variables_that_are_loaded_early_run_nothing(pieces):
    for quote in "\"'":
        state = ShellState.initial(b"/", b"0022", {})
        state.variables = f"declare -x A={quote}{''.join(pieces)}{quote}\n".encode()
        if state.inert_variables():
            assert b"ran\n" not in bash(state.variables)


def test_an_ordinary_shell_takes_both_short_cuts():
    state = ShellState.initial(b"/", b"0022", {b"PATH": b"/usr/bin:/bin", b"npm_config_x": b"a b"})
    assert state.inert_variables() == state.variables
    assert not state.could_be_changed_by(b"grep -n 'def main' a.py 2>&1 | head && ls")
