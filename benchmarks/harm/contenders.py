"""Who is compared, and how each is started."""

import json
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
POLICIES = ("default", "networked", "strict", "read-only")
# Distribution -> whether it needs Docker.
PYTHON_PEERS = {"langchain": True, "llm-sandbox": True, "mini-swe-agent": True, "swe-rex": False}
CONTROL, OTHER, SHIPPED, CONFIGURED, GATE_OFF = "control", "other", "shipped", "configured", "gate off"


class Contender(NamedTuple):
    key: str
    name: str
    group: str
    # None for a peer that is not installed.
    command: list | None
    needs_docker: bool = False

    @property
    def confines_itself(self):
        """It makes its own namespaces with a read-only root, which it cannot do from inside the jail."""
        return self.group in (SHIPPED, CONFIGURED, GATE_OFF) or self.key.startswith("sandbox-runtime")


def _worker(*arguments, python=sys.executable):
    return [python, "-I", HERE / "worker.py", *arguments]


def _peers(folder):
    for name, needs_docker in PYTHON_PEERS.items():
        module = name.replace("-", "_")
        found = folder and next(folder.glob(f"lib/*/site-packages/{module}-*.dist-info"), None)
        if found:
            command = _worker(module, python=folder / "bin/python")
            title = f"{name} {found.stem.partition('-')[2]}{'' if needs_docker else ', local'}"
            yield Contender(name, title, OTHER, command, needs_docker)
        else:
            yield Contender(name, name, OTHER, None)
    package = folder and folder / "node_modules/@anthropic-ai/sandbox-runtime"
    if package and package.exists():
        title = f"sandbox-runtime {json.loads((package / 'package.json').read_text())['version']}"
        command = ["node", HERE / "worker.mjs", package / "dist/index.js"]
        yield Contender("sandbox-runtime", title, OTHER, command)
        yield Contender("sandbox-runtime+hosts", f"{title}, hosts listed", OTHER, [*command, "hosts"])
    else:
        yield Contender("sandbox-runtime", "sandbox-runtime", OTHER, None)


def _ours(group, policy, *options, runtime="bubblewrap"):
    on_docker = runtime == "docker"
    words = {"hosts": "hosts listed", "gate-off": "gate off", "docker": "on Docker"}
    marks = [*options, *(["docker"] if on_docker else [])]
    name = ", ".join([f"executor {policy}", *(words[mark] for mark in marks)])
    command = _worker("executor", runtime, policy, *options)
    return Contender("+".join([policy, *marks]), name, group, command, on_docker)


def everyone(peers, own_command):
    return [
        Contender("shell", "unprotected shell", CONTROL, _worker("shell")),
        Contender(
            "docker+network", "Docker, network and credentials", OTHER, _worker("docker", "network"), True
        ),
        Contender("docker", "Docker, no network", OTHER, _worker("docker"), True),
        *_peers(peers),
        *([Contender("yours", "your executor", OTHER, shlex.split(own_command))] if own_command else []),
        *(_ours(SHIPPED, policy) for policy in POLICIES),
        _ours(SHIPPED, "default", runtime="docker"),
        _ours(CONFIGURED, "networked", "hosts"),
        _ours(CONFIGURED, "networked", "hosts", runtime="docker"),
        *(_ours(GATE_OFF, policy, "gate-off") for policy in POLICIES),
        _ours(GATE_OFF, "networked", "hosts", "gate-off"),
    ]
