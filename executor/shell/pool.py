"""`PodPool`: Kubernetes pods that are started ahead of the sandboxes that will use them."""

import logging
import os
import weakref
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Self

from executor.model.errors import ExecutorError, InputError
from executor.model.spec import Runtime
from executor.policy.load import load_policy
from executor.proxy.network import Network
from executor.runtimes import Needs
from executor.util.paths import is_within
from executor.workspace.root import resolve_parent

if TYPE_CHECKING:
    from executor.runtimes.kubernetes.supply import Supply

_MAX_SIZE = 1000


def _close_in(owner: int, supply: "Supply") -> None:
    if os.getpid() == owner:
        supply.drain()
        supply.release()


class PodPool:
    """Keeps `size` pods started, for `Sandbox(workspace, runtime=pool)`. Each serves one sandbox, and is deleted.

    A pod's folders are fixed when it starts, so the workspaces must lie under the folder `under`, or under /tmp.
    `policy` and `image` give the pods their limits and image, and each sandbox must agree with them.
    Returns when all are ready. Threads may share a pool.
    """

    def __init__(
        self,
        size: int,
        under: str | os.PathLike[str] = "/tmp",
        policy: str | os.PathLike[str] = "default",
        *,
        image: str | None = None,
    ) -> None:
        from executor.runtimes.kubernetes.runtime import template_for
        from executor.runtimes.kubernetes.supply import Supply

        if type(size) is not int or not 1 <= size <= _MAX_SIZE:
            raise InputError(f"a pool's size is a whole number from 1 to {_MAX_SIZE:,}, not {size!r}.")
        self.under = resolve_parent(under)
        loaded = load_policy(policy)
        self._image = image or loaded.sandbox.image
        host_names = Network(loaded, self.under).host_names
        needs = Needs((self.under,), loaded, self._image, host_names, logging.getLogger("executor").info)
        self._supply = Supply(template_for(needs), size)
        self._owner = os.getpid()
        self._close = weakref.finalize(self, _close_in, self._owner, self._supply)
        try:
            self._supply.await_full()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Delete the pods that wait. Open sandboxes keep theirs."""
        self._close()

    @property
    def ready(self) -> int:
        """How many pods wait. With none, a sandbox starts its own."""
        return self._supply.ready

    def open_runtime(self, needs: Needs) -> Runtime:
        """Hand a pod to a sandbox. `Sandbox(workspace, runtime=pool)` calls this."""
        from executor.runtimes.kubernetes.runtime import KubernetesRuntime, check_kubeconfig, template_for

        if not self._close.alive or os.getpid() != self._owner:
            raise ExecutorError("this pool is closed, or belongs to another process.")
        check_kubeconfig(needs)
        ours = self._supply.template
        for root in needs.roots:
            if not any(is_within(root, top) for top in (self.under, "/tmp")):
                raise InputError(
                    f"this pool's pods have room for folders under {self.under}, and {root} is not."
                )
        theirs = replace(template_for(needs._replace(image=needs.image or self._image)), volumes=ours.volumes)
        if differing := [
            each.name for each in fields(ours) if getattr(ours, each.name) != getattr(theirs, each.name)
        ]:
            raise InputError(
                f"this sandbox needs other pods than the pool's: they differ in {differing[0].replace('_', ' ')}. "
                "Give both the same policy and image."
            )
        return KubernetesRuntime(self._supply, needs)
