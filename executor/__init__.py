"""Classify an agent's command, run it in a verified sandbox, and take it back.

Names load on first use, so a program that only classifies never pays for pydantic or the Docker client.
"""

_HOMES = {
    "classify_python": "classify",
    "classify_shell": "classify",
    "is_universal_executor": "classify",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'executor' has no attribute {name!r}")
    value = globals()[name] = getattr(__import__(f"executor.{_HOMES[name]}", fromlist=[name]), name)
    return value
