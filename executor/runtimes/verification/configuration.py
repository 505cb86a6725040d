"""The first view: what the runtime says it started."""

from executor.model.spec import RuntimeConfig, SandboxSpec
from executor.model.verification import Check

# Docker Desktop reports a host path as its virtual machine sees it.
_DESKTOP_PREFIXES = ("/host_mnt", "/run/desktop/mnt/host")


def _host_path(source: str) -> str:
    return next((source.removeprefix(p) for p in _DESKTOP_PREFIXES if source.startswith(p + "/")), source)


def _describe(mount: tuple[str, str, bool]) -> str:
    target, source, writable = mount
    return f"{source} at {target} ({'writable' if writable else 'read-only'})"


def check_configuration(config: RuntimeConfig, spec: SandboxSpec, inner_uid: int) -> list[Check]:
    wanted = {(mount.target, mount.source, mount.writable and not mount.layer) for mount in spec.mounts}
    given = {(target, _host_path(source), writable) for target, source, writable in config.mounts}
    differences = [f"unexpected {_describe(mount)}" for mount in sorted(given - wanted)]
    differences += [f"missing {_describe(mount)}" for mount in sorted(wanted - given)]
    rows = (
        ("network", config.network == "none", f"network mode {config.network}"),
        ("privileged", not config.privileged, "privileged" if config.privileged else "not privileged"),
        ("capabilities", not config.capabilities, ", ".join(config.capabilities) or "all dropped"),
        ("seccomp", config.seccomp, "on" if config.seccomp else "off or replaced"),
        ("no-new-privileges", config.no_new_privileges, "set" if config.no_new_privileges else "not set"),
        (
            "namespaces",
            not config.shared_namespaces,
            f"shared: {', '.join(config.shared_namespaces) or 'none'}",
        ),
        ("read-only root", config.read_only_root, "read-only" if config.read_only_root else "writable"),
        ("user", config.uid == inner_uid, f"uid {config.uid}"),
        ("mounts", not differences, "; ".join(differences) or f"the {len(wanted)} asked for"),
        (
            "other settings",
            not config.extras,
            "; ".join(config.extras) or "no device, group, log or override",
        ),
    )
    return [Check.that(holds, "configuration", name, observed) for name, holds, observed in rows]
