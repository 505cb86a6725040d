"""The ports that a command speaks of. The kernel counts refused connections, and does not say where they led."""

import re
from collections.abc import Iterator

from executor.model.effects import Classification
from executor.model.result import Job
from executor.model.shell import ShellContext
from executor.policy.network import DEFAULT_PORTS
from executor.shell.execution import Execution

_NUMBER = re.compile(r"(?<![\w.])(?:-p)?(\d{2,5})(?!\w|\.\d)")
# In output and source, most numbers are no ports.
_PORT = re.compile(
    r"""(?i)(?:localhost|127\.0\.0\.1|0\.0\.0\.0|::1\]?|port)["'\s,:=/>(]{1,6}(\d{2,5})(?!\w|\.\d)"""
)
_FILE = re.compile(r"[\w./-]{1,200}\.(?:py|[cm]?[jt]s|sh|rb|php|pl|go|java)\b")
_WORD = re.compile(r"[\w./-]{4,300}")
# Some clients name the server and not its port.
_SERVERS = {"mysql": 3306, "postgres": 5432, "redis": 6379}
_MAX_TEXT = 16 << 10
_MAX_FILES = 8


def _scripts(texts: list[str], context: ShellContext) -> Iterator[str]:
    """Those of the workspace that a command or its traceback names."""
    names = dict.fromkeys(word for text in texts for word in _WORD.findall(text) if _FILE.fullmatch(word))
    return (context.read_script(name) or "" for name in list(names)[:_MAX_FILES])


def ports_mentioned(
    classification: Classification, execution: Execution, jobs: list[Job], context: ShellContext
) -> set[int]:
    commands = [text[:_MAX_TEXT] for text in (classification.text, *(job.command for job in jobs))]
    outputs = [
        (output.head + output.tail)[-_MAX_TEXT:].decode(errors="replace")
        for output in (execution.out, execution.err)
    ]
    settings = [f"{name}={value[:_MAX_TEXT]}" for name, value in context.variables.items()]
    printed = {int(port) for text in outputs for port in _PORT.findall(text)}
    ports = printed | {int(number) for text in commands for number in _NUMBER.findall(text)}
    if not printed:
        sources = (*settings, *_scripts([*commands, *outputs], context))
        ports.update(int(port) for text in sources for port in _PORT.findall(text))
    if not ports:
        ports.update(DEFAULT_PORTS.get(call.title, 0) for call in classification.calls)
        ports.update(port for name, port in _SERVERS.items() if any(name in text.lower() for text in outputs))
    return {port for port in ports if 0 < port < 65536}
