"""Operands whose spelling changes what they mean."""

from __future__ import annotations

import re

from executor.classify.shell.invocation import Invocation
from executor.classify.shell.report import CONTROL, FETCH, PRIVILEGE
from executor.classify.shell.values import host_of

_HARMLESS_START = re.compile(r"\+\+?(?:[0-9]*[gGF]?|/[ -~]*)")


def handle_pager(run: Invocation) -> None:
    """`+COMMAND` is typed into the pager, and `+!rm x` would run."""
    for operand in run.operands:
        if not operand.text.startswith("+"):
            run.apply_role("read", [operand])
        elif not (operand.literal and _HARMLESS_START.fullmatch(operand.text)):
            run.unknown(operand.span, "with keystrokes that may run a command")


def handle_response_files(run: Invocation) -> None:
    for word in run.command.words[1:]:
        if word.text.startswith("@"):
            run.unknown(word.span, "with more arguments from a file")


def handle_sysctl(run: Invocation) -> None:
    for operand in run.operands:
        if "=" in operand.text:
            run.report.add(CONTROL, None, operand.span, "change a setting of the kernel")
            run.report.add(PRIVILEGE, None, operand.span, "change a setting of the kernel, which needs root")
        elif not operand.literal:
            run.unknown(operand.span, "with a word that could be an assignment")


def handle_finger(run: Invocation) -> None:
    run.apply_role(
        "fetch", [operand for operand in run.operands if "@" in operand.text or not operand.literal]
    )


def handle_psql(run: Invocation) -> None:
    """The database's name may be a connection string, which names the host."""
    for target in run.values("-d") + run.operands[:1]:
        if named := re.findall(r"\bhost(?:addr)?\s*=\s*([^\s&]+)", target.text):
            run.hosts += [host_of(target.with_text(host)) for host in named]
        elif "://" in target.text or "service" in target.text.partition("=")[0] or not target.literal:
            run.hosts.append("localhost" if ":///" in target.text else host_of(target))
    for host in run.named_hosts():
        run.host(FETCH, host, run.span, "connect to the database on {host}")
    run.apply_role("sql", run.values("-c"))
