"""Why a request goes no further."""

from executor.model.network import Permit


class RequestRefused(Exception):
    """Nothing was sent upstream. `permit` is what a person could approve so that the same request passes."""

    def __init__(
        self, reason: str, status: int = 403, *, permit: Permit | None = None, unlisted: bool = False
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.status = status
        self.permit = permit
        self.unlisted = unlisted
