"""Database clients that take their host from a connection string."""

from __future__ import annotations

import re

from executor.classify.shell.invocation import Invocation
from executor.classify.shell.report import FETCH
from executor.classify.shell.values import host_of


def handle_psql(run: Invocation) -> None:
    for target in run.values("-d") + run.operands[:1]:
        if named := re.findall(r"\bhost(?:addr)?\s*=\s*([^\s&]+)", target.text):
            run.hosts += [host_of(target.with_text(host)) for host in named]
        elif "://" in target.text or "service" in target.text.partition("=")[0] or not target.literal:
            run.hosts.append("localhost" if ":///" in target.text else host_of(target))
    for host in run.named_hosts():
        run.host(FETCH, host, run.span, "connect to the database on {host}")
    run.play("sql", run.values("-c"))
