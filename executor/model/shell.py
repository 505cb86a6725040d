"""What earlier commands left in a persistent shell, as far as it changes what a command means."""

from collections.abc import Callable, Mapping
from typing import NamedTuple


class ShellContext(NamedTuple):
    """Everything here comes from the sandbox, so it can sharpen a prediction and never grant anything."""

    cwd: str
    # Scalar variables that commands have set or changed since the sandbox opened, PATH among them.
    variables: Mapping[str, str]
    # The output of `declare -f` and of `alias -p`.
    functions: str
    aliases: str
    # Text of a workspace file, by absolute path or relative to `cwd`. None if it is missing, hidden,
    # outside the workspace, not text, or too large.
    read_script: Callable[[str], str | None]
    # The path of a file that the sandbox could have written and that PATH finds for this name before any
    # system program, else None. In a venv that is how `pytest` and `python` are found, too.
    find_on_path: Callable[[str], str | None]
