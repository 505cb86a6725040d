"""SELinux, where it labels this machine's files.

A container's label lets it open only files that are labelled for containers, and relabelling a project would
change it for every other program. So a container that mounts the workspace keeps the engine's own label, and is
held by the same namespaces and filters as on a machine without SELinux. One that works on a copy keeps its label.
"""

from dataclasses import replace

from executor.guest import files
from executor.model.spec import RuntimeConfig

NO_LABEL = "label=disable"


def mode() -> str | None:
    """None where SELinux is off."""
    return {b"1": "enforcing", b"0": "permissive"}.get(files.read_or_empty("/sys/fs/selinux/enforce"))


def accept_no_label(config: RuntimeConfig) -> RuntimeConfig:
    """For a container that was asked to have none. Any other setting of a label still fails verification."""
    others = tuple(extra for extra in config.extras if extra != NO_LABEL)
    return replace(config, extras=others, has_no_selinux_label=others != config.extras)
