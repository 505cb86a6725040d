"""Who may call. A unix socket is its owner's alone; TCP needs a token, and a Host and Origin that are ours."""

import hmac
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from executor import InputError
from executor.model.errors import explained
from executor.service.client import make_service_folder
from executor.service.replies import json_response
from executor.util.files import write_atomically

_MIN_TOKEN_LENGTH = 32
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
APPROVALS = "/v1/approvals"
HEALTH = "/health"


def token_path(role: str) -> str:
    return os.path.join(make_service_folder(), f"{role}.token")


def _token(role: str) -> bytes:
    """Made at first use. A file of the operator's own is used as it is."""
    path = token_path(role)
    with explained(f"use {path}"):
        if not os.path.exists(path):
            with suppress(FileExistsError):
                write_atomically(path, f"{secrets.token_urlsafe(32)}\n".encode(), overwrite=False)
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            token = file.read().strip()
    if len(token) < _MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
        raise InputError(
            f"{path}: a token is one line of {_MIN_TOKEN_LENGTH} or more ASCII characters. "
            "Delete the file to get a new one."
        )
    return token.encode()


@dataclass(frozen=True, slots=True)
class BearerTokens:
    run: bytes = field(repr=False)
    approve: bytes = field(repr=False)

    @classmethod
    def load(cls) -> "BearerTokens":
        tokens = cls(_token("run"), _token("approve"))
        if tokens.run == tokens.approve:
            raise InputError(f"{token_path('approve')}: must differ from the token that runs commands.")
        return tokens


def _without_port(host: str) -> str:
    name, colon, port = host.rpartition(":")
    return (name if colon and port.isdigit() else host).lower()


def _forbidden(message: str) -> Response:
    return json_response({"error": "Forbidden", "message": message}, 403)


class Authenticator:
    """Lets a request reach `app` only if its caller may make it.

    `hosts` is None on a unix socket, and on TCP the names that the service has besides loopback's.
    """

    def __init__(self, app: ASGIApp, hosts: Iterable[str] | None, origins: Iterable[str] = ()) -> None:
        self._app, self._tokens = app, BearerTokens.load()
        self._hosts = None if hosts is None else {*_LOOPBACK, *map(_without_port, hosts)}
        self._origins = {origin.lower().rstrip("/") for origin in origins}

    def _refusal(self, scope: Scope) -> Response | None:
        headers, path = Headers(scope=scope), scope["path"]
        if self._hosts is not None and _without_port(headers.get("host", "")) not in self._hosts:
            return _forbidden("the Host header names no host of this service (--allow-host).")
        if "origin" in headers and headers["origin"].lower() not in self._origins:
            return _forbidden("requests from that web page's origin are not allowed (--allow-origin).")
        approving = path.startswith(APPROVALS)
        if path == HEALTH or (self._hosts is None and not approving):
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        role, wanted = ("approve", self._tokens.approve) if approving else ("run", self._tokens.run)
        if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), wanted):
            return None
        message = f"this needs the header `Authorization: Bearer` with the {role} token."
        return json_response(
            {"error": "Unauthorized", "message": message}, 401, {"WWW-Authenticate": "Bearer"}
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (refusal or self._app)(scope, receive, send)
