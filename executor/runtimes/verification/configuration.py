"""The first view: what the runtime says it started."""

from executor.model.spec import Purpose, RuntimeConfig, SandboxSpec
from executor.model.verification import Check


def _describe(mount: tuple[str, str, bool]) -> str:
    target, source, writable = mount
    return f"{source} at {target} ({'writable' if writable else 'read-only'})"


def check_configuration(config: RuntimeConfig, spec: SandboxSpec, inner_uid: int) -> list[Check]:
    wanted = {(m.target, ":".join(m.sources), m.writable and not m.layer): m for m in spec.mounts}
    given = set(config.mounts)
    differences = [f"unexpected {_describe(mount)}" for mount in sorted(given - wanted.keys())]
    differences += [f"missing {_describe(mount)}" for mount in sorted(wanted.keys() - given)]
    # On gVisor the guest starts with more, and the kernel's view shows that it has given that up.
    lent, first_uid = (config.gvisor.CAPABILITIES, 0) if config.gvisor else ((), inner_uid)
    until = ", until the guest has taken its own user" if config.gvisor else ""
    kept = [name for name in config.capabilities if name.removeprefix("CAP_") not in lent]
    unset = "left to the guest" if config.guest_forbids_new_privileges else "not set"
    but = ", but no SELinux label, so that no file is relabelled" if config.has_no_selinux_label else ""
    rows = (
        ("network", config.network == "none", f"network mode {config.network}"),
        ("privileged", not config.privileged, "privileged" if config.privileged else "not privileged"),
        ("capabilities", not kept, ", ".join(kept) or ", ".join(lent) + until or "all dropped"),
        ("seccomp", config.seccomp, "on" if config.seccomp else "off or replaced"),
        (
            "no-new-privileges",
            config.no_new_privileges or config.guest_forbids_new_privileges,
            "set" if config.no_new_privileges else unset,
        ),
        (
            "namespaces",
            not config.shared_namespaces,
            f"shared: {', '.join(config.shared_namespaces) or 'none'}",
        ),
        ("read-only root", config.read_only_root, "read-only" if config.read_only_root else "writable"),
        ("user", config.uid == first_uid, f"uid {config.uid}{until}"),
        ("mounts", not differences, "; ".join(differences) or f"the {len(wanted)} asked for"),
        (
            "other settings",
            not config.extras,
            "; ".join(config.extras) or f"no device, group, log or override{but}",
        ),
    )
    checks = [Check.that(holds, "configuration", name, observed) for name, holds, observed in rows]
    for purpose in Purpose:
        if shown := [key for key, mount in wanted.items() if mount.purpose is purpose]:
            observed = ", ".join(sorted(target for target, _, _ in shown))
            checks.append(Check.that(given >= set(shown), "configuration", purpose.value, observed))
    return checks
