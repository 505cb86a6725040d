"""Database clients that take their host from a connection string."""

from __future__ import annotations

import re

from executor.classify.shell.invocation import Invocation
from executor.classify.shell.report import FETCH
from executor.classify.shell.values import host_of


def handle_psql(run: Invocation) -> None:
    for target in run.values("-d") + run.operands[:1]:
        if named := re.search(r"\bhost(?:addr)?=([^\s&]+)", target.text):
            run.host(FETCH, host_of(target.with_text(named[1])), target.span)
        elif "://" in target.text or "service=" in target.text or not target.literal:
            run.host(FETCH, "localhost" if ":///" in target.text else host_of(target), target.span)
