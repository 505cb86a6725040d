"""The record of each request. It is made before the client hears anything, so none is missed when a command ends."""

import threading
from dataclasses import replace

from executor.model.network import Request
from executor.proxy.credentials import CredentialStore
from executor.proxy.refusal import RequestRefused
from executor.secrets.masking import mask_query, masker_for

MAX_RECORDS = 100_000
_MAX_URL_CHARACTERS = 2048


class RequestLog:
    def __init__(self, credentials: CredentialStore) -> None:
        self._credentials = credentials
        self._lock = threading.Lock()
        self._requests: dict[int, Request] = {}
        self._count = 0

    def check_room(self) -> None:
        if len(self._requests) >= MAX_RECORDS:
            raise RequestRefused(
                f"one command may make {MAX_RECORDS:,} requests, since each is recorded", 429
            )

    def add(self, request: Request) -> int:
        with self._lock:
            self._count += 1
            if len(self._requests) <= MAX_RECORDS or request.allowed:
                self._requests[self._count] = request
            return self._count

    def amend(self, number: int, status: int | None, reason: str = "") -> None:
        with self._lock:
            if request := self._requests.get(number):
                self._requests[number] = replace(request, status=status, reason=reason)

    def withdraw(self, number: int) -> None:
        with self._lock:
            self._requests.pop(number, None)

    def take(self) -> tuple[Request, ...]:
        with self._lock:
            requests, self._requests = self._requests, {}
        return tuple(map(self._without_secrets, requests.values()))

    def _without_secrets(self, request: Request) -> Request:
        masked = masker_for(self._credentials.seen).mask_text
        whole, permit = masked(request.url), request.permit
        url = mask_query(whole[:_MAX_URL_CHARACTERS])
        if len(whole) > _MAX_URL_CHARACTERS:
            url += "..."
        if permit and permit.request:
            # Only its digest is matched. The rest is for a person to read.
            values = tuple(masked(value[:200]) for value in permit.values[:20])
            permit = replace(permit, url=url, preview=masked(permit.preview), values=values)
        return replace(request, url=url, reason=masked(request.reason), permit=permit)
