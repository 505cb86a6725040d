"""What a service's operator allows. A caller picks from it, and can add nothing."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from executor import ExecutorError, InputError, PodPool
from executor.policy.load import AUTO, SHIPPED, WorkspacePolicy, load_policy
from executor.service.schemas import OpeningBody
from executor.util.paths import is_within
from executor.workspace.root import resolve_workspace

_MAX_PATH = 4096


class Forbidden(ExecutorError):
    """The service does not offer this."""


def policy_name(policy: str) -> str:
    return (
        policy.lower() if policy.lower() in (AUTO, *SHIPPED) else os.path.abspath(os.path.expanduser(policy))
    )


def real_folder(path: str) -> str:
    if os.path.isabs(path) and len(path) <= _MAX_PATH:
        with suppress(ValueError):
            return os.path.realpath(path)
    raise InputError(f"the workspace must be an absolute path, not {path[:200]!r}.")


@dataclass(frozen=True, slots=True)
class ServiceConfig:
    """Each folder directly in a root may be a workspace. Nothing deeper may: a sandbox on `project/.git` or
    `project/secrets` would escape the rules that protect those."""

    workspaces: tuple[str, ...]
    roots: tuple[str, ...]
    policies: tuple[str, ...]
    runtime: str
    image: str | None
    warm_pods: PodPool | None = None

    @classmethod
    def checked(
        cls, workspaces: list[str], roots: list[str], policies: list[str], runtime: str, image: str | None
    ) -> "ServiceConfig":
        config = cls(
            tuple(map(resolve_workspace, workspaces or ([] if roots else ["."]))),
            tuple(os.path.realpath(os.path.expanduser(root)) for root in roots),
            tuple(map(policy_name, policies or [AUTO, "default"])),
            runtime,
            image,
        )
        for root in config.roots:
            if not os.path.isdir(root):
                raise InputError(f"the root {root} is not a folder.")
        several = config.roots or len(config.workspaces) > 1
        for policy in config.policies:
            if several and policy not in (AUTO, *SHIPPED) and config.exposes(policy):
                raise InputError(
                    f"{policy}: one sandbox could rewrite this policy for the others. Keep it outside the workspaces."
                )
            config.check_trust(policy)
        return config

    @classmethod
    def without_sandboxes(cls, policies: list[str], runtime: str) -> "ServiceConfig":
        """For a server of databases alone. `auto` is this folder's trusted policy, as for `executor sql`."""
        config = cls((), (), tuple(map(policy_name, policies or [AUTO])), runtime, None)
        load_policy(config.shared_policy)
        return config

    @property
    def has_sandboxes(self) -> bool:
        return bool(self.workspaces or self.roots)

    @contextmanager
    def warmed(self, size: int) -> Iterator["ServiceConfig"]:
        """The same configuration, with `size` pods kept ready for sandboxes under the first policy."""
        if self.runtime != "kubernetes":
            raise InputError("--warm keeps pods ready, so it needs --runtime kubernetes.")
        under = os.path.commonpath([*self.workspaces, *self.roots])
        with PodPool(size, under, self.shared_policy, image=self.image) as pool:
            yield replace(self, warm_pods=pool)

    def runtime_for(self, policy: str) -> str | PodPool:
        return self.warm_pods if self.warm_pods and policy == self.policies[0] else self.runtime

    @property
    def shared_policy(self) -> str | WorkspacePolicy:
        """The first policy, for what belongs to no one workspace."""
        if self.policies[0] != AUTO or not self.has_sandboxes:
            return self.policies[0]
        return (
            WorkspacePolicy(self.workspaces[0]) if len(self.workspaces) == 1 and not self.roots else "default"
        )

    def check_trust(self, policy: str) -> None:
        for place in () if policy == AUTO else (*self.workspaces, *self.roots):
            load_policy(policy, place)

    def exposes(self, path: str) -> bool:
        """Whether some sandbox could see the file."""
        folder = os.path.dirname(os.path.realpath(path))
        return any(is_within(folder, workspace) for workspace in self.workspaces) or any(
            is_within(folder, root) and not os.path.relpath(folder, root).startswith(".")
            for root in self.roots
        )

    def workspace(self, asked: str | None) -> str:
        if not self.has_sandboxes:
            raise Forbidden("this service has only databases, and opens no sandbox (--no-shell).")
        if asked is None:
            if not self.workspaces:
                raise InputError(f"name a workspace: a folder directly in {' or '.join(self.roots)}.")
            return self.workspaces[0]
        path = real_folder(asked)
        parent, name = os.path.split(path)
        if path in self.workspaces or (parent in self.roots and not name.startswith(".")):
            return path
        places = ", ".join([*self.workspaces, *(f"{root}/*" for root in self.roots)])
        raise Forbidden(f"{asked} is not among this service's workspaces: {places}.")

    def policy(self, asked: str | None) -> str:
        if asked is not None and policy_name(asked) not in self.policies:
            raise Forbidden(f"policy {asked} is not among this service's: {', '.join(self.policies)}.")
        return self.policies[0] if asked is None else policy_name(asked)

    def check_opening(self, opening: OpeningBody, workspace: str) -> None:
        """All that a caller asks for besides the workspace and the policy."""
        if opening.runtime not in (None, "auto", self.runtime) or opening.image not in (None, self.image):
            raise Forbidden(
                f"this service was started with runtime {self.runtime} and {self.image or 'the default image'}."
            )
        # A sandbox protects only the environment that the service runs from.
        caller = opening.caller and real_folder(opening.caller)
        if caller and is_within(caller, workspace) and caller != os.path.realpath(sys.prefix):
            raise Forbidden(
                f"the sandbox could rewrite this client, which is installed in {caller}. "
                f"Use the service's own `executor`, in {sys.prefix}."
            )
