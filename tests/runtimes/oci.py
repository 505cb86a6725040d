"""Sandboxes on the OCI runtimes that scripts/lib/oci_runtimes.sh has the tests' engine offer."""

from contextlib import closing, suppress

# The containers that this process has started on gVisor.
_on_gvisor = []


def use_oci_runtime(monkeypatch, name):
    """As if each policy that names no runtime named this one."""
    from executor.runtimes.docker import DockerInstance
    from executor.runtimes.engine_traits import EngineTraits

    read, note = EngineTraits.read, DockerInstance.note_traits

    def note_container(instance, traits):
        note(instance, traits)
        if traits.is_gvisor:
            _on_gvisor.append(instance.container)

    _on_gvisor.clear()
    monkeypatch.setattr(DockerInstance, "note_traits", note_container)
    monkeypatch.setattr(EngineTraits, "read", lambda info, asked: read(info, asked or name))


def sleepers_on_gvisor(duration):
    """The host has no process for them, so the engine is asked to look."""
    if not _on_gvisor:
        return []
    from docker.errors import APIError

    from executor.runtimes import engine

    found = []
    with closing(engine.connect()) as api:
        for container in _on_gvisor:
            with suppress(APIError):
                search = api.exec_create(container, ["pgrep", "-xf", f"sleep {duration}"], user="1")
                found += filter(bytes.isdigit, api.exec_start(search).split())
    return found
