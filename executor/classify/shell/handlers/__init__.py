"""Python that takes over where an argument is a language of its own. A rule names one with `handler`."""

from __future__ import annotations

from functools import cache

from executor.classify.shell.invocation import Handler
from executor.classify.shell.rules import HANDLERS


@cache
def handler_named(name: str) -> Handler:
    """Its module loads on first use, since most commands need none."""
    function = f"handle_{name}"
    module = __import__(f"{__name__}.{HANDLERS[name]}", fromlist=[function])
    handler: Handler = getattr(module, function)
    return handler
