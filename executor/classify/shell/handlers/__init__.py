"""Python that takes over where an argument is a language of its own. A rule names one with `handler`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from executor.classify.shell.invocation import Invocation

_MODULES = {
    "archives": "compressor cpio tar",
    "awk": "awk",
    "builtins": "alias cd command eval kill popd set shift shopt source test trap",
    "databases": "psql",
    "files": "cp date ln mv",
    "find": "find xargs",
    "git": "git_checkout git_clone git_config git_fetch git_push git_rm",
    "http": "curl gh_api",
    "interpreters": "python sh",
    "operands": "finger pager response_files sysctl",
    "perl": "perl rename",
    "sed": "sed",
    "variables": "declare getopts let printf read unset",
}
# Handler -> the module that defines `handle_NAME`.
HANDLERS = {name: module for module, names in _MODULES.items() for name in names.split()}


@cache
def handler_named(name: str) -> Callable[[Invocation], None]:
    function = f"handle_{name}"
    module = __import__(f"{__name__}.{HANDLERS[name]}", fromlist=[function])
    handler: Callable[[Invocation], None] = getattr(module, function)
    return handler
