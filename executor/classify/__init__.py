"""What an action may do, told from its text. Each language's classifier loads on first use."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from executor.model.effects import Classification

if TYPE_CHECKING:
    from executor.classify.shell import classify_shell as classify_shell
    from executor.classify.sql import classify_sql as classify_sql
    from executor.classify.tools import classify_tools as classify_tools
    from executor.classify.tools import is_universal_executor as is_universal_executor

_HOMES = {
    "classify_shell": "shell",
    "classify_sql": "sql",
    "classify_tools": "tools",
    "is_universal_executor": "tools",
}


def classify_python(
    code: str, *, defined: Collection[str] = (), is_local_module: Callable[[str], bool] | None = None
) -> Classification:
    """List what Python code may do, with the shell commands that it starts, without running it.

    `classify_python("import os; os.remove('a')").effects` has one `delete` of "a". Code that cannot be followed,
    invalid syntax included, gives an `unknown` effect.

    `defined` holds the names that earlier code left in the session. `is_local_module` says whether a file in the
    working folder would be imported for a module's name.
    """
    from executor.classify import python, shell

    return python.classify_python(
        code, shell=shell.classify_shell, defined=defined, is_local_module=is_local_module
    )


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(__import__(f"{__name__}.{_HOMES[name]}", fromlist=[name]), name)
    return value
