"""The Kubernetes runtime: one pod for each sandbox, with its network taken away before the guest starts."""

from importlib.util import find_spec

from executor.model.errors import RuntimeUnavailable

if find_spec("kubernetes") is None:
    raise RuntimeUnavailable(
        "the kubernetes runtime needs its client: pip install 'contained-executor[kubernetes]'"
    )
