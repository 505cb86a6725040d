"""Sandboxes on the OCI runtimes that scripts/lib/oci_runtimes.sh has the tests' engine offer."""


def use_oci_runtime(monkeypatch, name):
    """As if each policy that names no runtime named this one."""
    from executor.runtimes.engine_traits import EngineTraits

    read = EngineTraits.read
    monkeypatch.setattr(EngineTraits, "read", lambda info, asked: read(info, asked or name))
