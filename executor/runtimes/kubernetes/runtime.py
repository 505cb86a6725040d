"""A sandbox's pods: what they must be, and handing them their guest."""

import os
from collections.abc import Mapping

from executor.model.errors import RuntimeUnavailable
from executor.model.spec import Mount, Resources, SandboxSpec, volumes_for
from executor.runtimes.kubernetes.cluster import kubeconfig_paths
from executor.runtimes.kubernetes.manifest import PodTemplate
from executor.runtimes.kubernetes.pod import Pod
from executor.runtimes.kubernetes.supply import Supply
from executor.runtimes.needs import Needs
from executor.util.paths import is_within


def template_for(needs: Needs) -> PodTemplate:
    policy = needs.policy
    if policy.sandbox.oci_runtime:
        raise RuntimeUnavailable(
            "sandbox.oci_runtime is Docker's setting. For a pod, use kubernetes.runtime_class."
        )
    image = needs.image
    if image is None:
        from executor.runtimes.images import default_tag

        image = default_tag()
    limits = policy.limits
    return PodTemplate(
        image,
        # The default image is in no registry. A node has it only if someone loaded it there.
        may_pull=needs.image is not None,
        volumes=tuple(volumes_for(needs.roots)),
        resources=limits.resources,
        storage_bytes=limits.copy_bytes,
        host_names=tuple(needs.host_names.items()),
        settings=policy.kubernetes,
    )


class KubernetesRuntime:
    name = "kubernetes"
    uses_host_programs = False
    is_remote = True

    def __init__(self, supply: Supply, needs: Needs) -> None:
        """Only a running pod can say what its image is, so the first is taken here."""
        self._supply = supply
        self._progress = needs.progress
        self._unused: Pod | None = supply.take(needs.progress)
        supply.hold()
        self.system_id = self._unused.image_id
        self.image_environment: Mapping[str, str] = self._unused.image_environment

    def system_mounts(self, name: str, uid: int, resources: Resources) -> list[Mount]:
        return self._supply.template.mounts()

    def start(self, spec: SandboxSpec, command: list[str]) -> Pod:
        pod, self._unused = self._unused or self._supply.take(self._progress), None
        try:
            if pod.image_id != self.system_id:
                raise RuntimeUnavailable(
                    f"the image {self._supply.template.image} has changed since this sandbox opened. "
                    "Open a new sandbox, or name the image by its digest."
                )
            pod.become_guest(spec, command)
        except BaseException:
            pod.stop()
            raise
        return pod

    def clean_up(self, name: str) -> None:
        pass

    def close(self) -> None:
        if self._unused:
            self._unused.stop()
        self._supply.release()


def check_kubeconfig(needs: Needs) -> None:
    """A kubeconfig can name a program for the host to run."""
    for path in kubeconfig_paths():
        if any(
            is_within(place, root)
            for place in (os.path.abspath(path), os.path.realpath(path))
            for root in needs.roots
        ):
            raise RuntimeUnavailable(
                f"the sandbox could rewrite the kubeconfig {path}. Move it out of the workspace."
            )


def open_alone(needs: Needs) -> KubernetesRuntime:
    check_kubeconfig(needs)
    supply = Supply(template_for(needs), size=0)
    try:
        return KubernetesRuntime(supply, needs)
    finally:
        supply.release()
