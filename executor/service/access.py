"""Who may call. A unix socket is its owner's alone; TCP needs a token, and a Host and Origin that are ours."""

import hmac
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from executor import InputError
from executor.model.errors import explained
from executor.service.places import make_service_folder
from executor.service.replies import json_response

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
            draft = f"{path}.{os.getpid()}"
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as new:
                new.write(secrets.token_urlsafe(32) + "\n")
            with suppress(FileExistsError):
                os.link(draft, path)
            os.unlink(draft)
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            token = file.read().strip()
    if len(token) < _MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
        raise InputError(
            f"{path}: a token is one line of {_MIN_TOKEN_LENGTH} or more ASCII characters. "
            "Delete the file to get a new one."
        )
    return token.encode()


@dataclass(frozen=True, slots=True)
class Tokens:
    run: bytes = field(repr=False)
    approve: bytes = field(repr=False)

    @classmethod
    def load(cls) -> "Tokens":
        tokens = cls(_token("run"), _token("approve"))
        if tokens.run == tokens.approve:
            raise InputError(f"{token_path('approve')}: must differ from the token that runs commands.")
        return tokens


def _without_port(host: str) -> str:
    name, colon, port = host.rpartition(":")
    return (name if colon and port.isdigit() else host).lower()


class Guard:
    """`hosts` is None on a unix socket, and on TCP the names that the service has besides loopback's."""

    def __init__(self, app: ASGIApp, hosts: Iterable[str] | None, origins: Iterable[str] = ()) -> None:
        self._app, self._tokens = app, Tokens.load()
        self._hosts = None if hosts is None else {*_LOOPBACK, *map(_without_port, hosts)}
        self._origins = {origin.lower().rstrip("/") for origin in origins}

    def _objection(self, scope: Scope) -> tuple[int, str] | None:
        headers, path = Headers(scope=scope), scope["path"]
        if self._hosts is not None and _without_port(headers.get("host", "")) not in self._hosts:
            return 403, "the Host header names no host of this service (--allow-host)."
        if "origin" in headers and headers["origin"].lower() not in self._origins:
            return 403, "requests from that web page's origin are not allowed (--allow-origin)."
        approving = path.startswith(APPROVALS)
        if path == HEALTH or (self._hosts is None and not approving):
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        wanted = self._tokens.approve if approving else self._tokens.run
        if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), wanted):
            return None
        return (
            401,
            f"this needs the header `Authorization: Bearer` with the {'approve' if approving else 'run'} token.",
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not (objection := self._objection(scope)):
            await self._app(scope, receive, send)
            return
        status, message = objection
        error, headers = (
            ("Unauthorized", {"WWW-Authenticate": "Bearer"}) if status == 401 else ("Forbidden", {})
        )
        await json_response({"error": error, "message": message}, status, headers)(scope, receive, send)
