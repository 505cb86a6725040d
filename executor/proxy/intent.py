"""Telling a read from a write by the request itself. What cannot be told is a write."""

import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl

from executor.model.network import PUSH, READ, WEBSOCKET, Origin, Permit
from executor.policy.network import GIT_FORGE, INDEX_PRESETS, NPM_REGISTRY
from executor.proxy import git_wire
from executor.proxy.git_wire import FETCH_SERVICE, PUSH_SERVICE, Push, repository_url
from executor.proxy.messages import Body, ClientRequest
from executor.proxy.refusal import RequestRefused
from executor.proxy.routes import Route, readings
from executor.proxy.values import MAX_PARSED_BYTES, parse_json

if TYPE_CHECKING:
    from executor.proxy.aws import AwsCall

_READING_METHODS = ("GET", "HEAD", "OPTIONS")
_OVERRIDES = ("x-http-method-override", "x-http-method", "x-method-override")
_GIT_PATH = re.compile(
    r"(.*?)/(info/refs\?service=git-(?:upload|receive)-pack|git-(?:upload|receive)-pack|info/lfs/[^?]*)"
)
_NPM_AUDIT = re.compile(r"[^?%;]*/-/npm/v1/security/(?:advisories/bulk|audits|audits/quick)")
_TOKEN_PATH = re.compile(
    r"(?i)/(?:(?:\w+[_-])?(?:access|registration|remove|mint|auth|api|deploy|impersonation|refresh)[_-]?tokens?"
    r"|tokens?|api[_-]?keys?|jwt/auth|-/user/[^/]+|-/v1/login)(?:/\d+/rotate|/self/rotate)?$"
)
# These differ between two runs of one command, and do not change what a request does.
_INCIDENTAL_HEADER = re.compile(
    r"host|date|authorization|user-agent|accept-encoding|connection|keep-alive|expect|te|proxy-.*|content-length"
    r"|transfer-encoding|content-md5|npm-session|traceparent|tracestate|baggage|sentry-trace|(?:x-)?request-id"
    r"|(?:x-)?idempotency-key|sec-websocket-key|amz-sdk-.*|x-amzn-trace-id|x-stainless-.*"
    r"|x-amz-(?:date|security-token|content-sha256|user-agent)"
)
# Some servers take an order by GET: /users/7/delete, /chat.postMessage, /sendMessage, ?action=remove.
_ORDER = re.compile(
    r"(?:\w+\.)*(?:do)?(?i:delete|remove|destroy|purge|revoke|cancel|unsubscribe|terminate|shutdown|reboot"
    r"|restart|reset|disable|enable|approve|create|update|send|post(?=[a-z_-]*message))"
    r"(?:(?:[_-]|[A-Z][a-z])[A-Za-z_-]*)?(?:\.(?:php|aspx?|cgi|do))?"
)
_ORDER_PARAMETERS = frozenset({"action", "cmd", "command", "do", "method", "op"})
_FRESH_TOKEN = re.compile(rb'(?i)((?:client(?:request)?|idempotency)token(?:=|": ?"))[0-9a-f-]{36}')
_GRAPHQL_PARAMETERS = frozenset({"query", "extensions", "documentid", "doc_id", "id"})
_UPLOAD_STEPS = ("s3:CreateMultipartUpload", "s3:UploadPart", "s3:AbortMultipartUpload")
_PREVIEW_BYTES = 500


@dataclass(frozen=True, slots=True)
class RequestIntent:
    """`write` is the permit for exactly this request, and None for a read."""

    write: Permit | None = None
    # A part of an upload: it needs the permit, and only the last part uses it up.
    is_step: bool = False
    # The repository, for any request of git's; and whether the request leads up to a push.
    repository: str = ""
    before_push: bool = False
    push: Push | None = None
    aws: "AwsCall | None" = None

    @property
    def operation(self) -> str:
        return self.write.operation if self.write else READ


_PLAIN_READ = RequestIntent()


@dataclass(frozen=True, slots=True)
class RequestInspector:
    """One request to a listed host. `is_repository` says whether the server has answered as git does."""

    route: Route
    origin: Origin
    request: ClientRequest
    body: Body
    is_repository: Callable[[str], bool]
    object_folders: Callable[[], Iterable[str]]

    def intent(self) -> RequestIntent:
        request = self.request
        if "upgrade" in request.fields and "websocket" in request.fields["upgrade"].lower():
            if not self.route.host.websocket:
                raise RequestRefused(
                    "a WebSocket can carry anything, so its entry in the policy needs `websocket = true`"
                )
            return RequestIntent(self._exactly(WEBSOCKET))
        if self.route.is_aws and (intent := self._aws()):
            return intent
        query = parse_qsl(request.target.partition("?")[2].replace(";", "&")) if "?" in request.target else []
        overrides = [request.fields[name] for name in _OVERRIDES if name in request.fields]
        overrides += [value for name, value in query if name.lower().lstrip("$") in ("_method", *_OVERRIDES)]
        is_read = not overrides and self._is_read(query)
        # On an index, a path is a package's name, and one may well be called auth-token.
        if self.route.host.credential and not (is_read and self.route.host.preset in INDEX_PRESETS):
            self._refuse_minting(is_read)
        if overrides:
            return RequestIntent(self._exactly(f"{request.method} as {', '.join(overrides)}"))
        git = self._git() if "/info/" in request.target or "/git-" in request.target else None
        return git or (_PLAIN_READ if is_read else RequestIntent(self._exactly(request.method)))

    def _paths(self) -> set[str]:
        return {"/" + "/".join(segments) for segments in readings(self.request.target)}

    def _refuse_minting(self, is_read: bool) -> None:
        for path in self._paths():
            found = _TOKEN_PATH.search(path)
            # Reading /tokens lists them, or fetches a folder of that name. /token hands one out.
            mints = found and (not is_read or found[0].lower().endswith(("token", "auth")))
            if mints and not any(fnmatchcase(path, pattern) for pattern in self.route.host.minting):
                raise RequestRefused(
                    f'this would hand out a credential. Its entry in the policy needs `minting = ["{path}"]`'
                )

    def _is_read(self, query: list[tuple[str, str]]) -> bool:
        request, host = self.request, self.route.host
        for rule in host.reads:
            method, _, pattern = rule.partition(" ")
            if method == request.method and all(fnmatchcase(path, pattern) for path in self._paths()):
                return True
        if request.method in _READING_METHODS and not self.body.data:
            return not self._gives_an_order(query) and (not query or self._query_only_reads(query))
        if request.method != "POST" or request.media_type != "application/json" or "?" in request.target:
            return False
        if host.preset == NPM_REGISTRY and _NPM_AUDIT.fullmatch(request.target):
            return len(self._paths()) == 1
        prefix = host.place[1].rstrip("/")
        endpoints = {
            host.graphql,
            "/graphql",
            "/api/graphql",
            prefix if prefix.endswith("/graphql") else None,
        }
        if request.target.rstrip("/") not in {*endpoints, f"{prefix}/graphql"}:
            return False
        from executor.proxy import graphql

        return graphql.is_read(self._json())

    def _gives_an_order(self, query: list[tuple[str, str]]) -> bool:
        """Only where we have standing to give one. Elsewhere, and under a preset, such a word names a page or file."""
        host = self.route.host
        if host.preset or not (host.credential or host.private):
            return False
        words = [segment for segments in readings(self.request.target) for segment in segments[-1:]]
        words += [value for name, value in query if name.lower() in _ORDER_PARAMETERS]
        return any(map(_ORDER.fullmatch, words))

    def _query_only_reads(self, query: list[tuple[str, str]]) -> bool:
        if self.route.is_aws and any(name.lower() == "action" for name, _ in query):
            return False
        endpoint = self.route.host.graphql
        is_graphql = any("/graphql/" in f"{path.lower()}/" or path == endpoint for path in self._paths())
        if not (is_graphql and _GRAPHQL_PARAMETERS.intersection(name.lower() for name, _ in query)):
            return True
        from executor.proxy import graphql

        return len(dict(query)) == len(query) and graphql.is_read(dict(query))

    def _json(self) -> object:
        is_plain = "content-encoding" not in self.request.fields and len(self.body.data) <= MAX_PARSED_BYTES
        return parse_json(self.body.data[:]) if is_plain else None

    def _git(self) -> RequestIntent | None:
        request, data = self.request, self.body.data
        found = _GIT_PATH.fullmatch(request.target)
        if found is None or "?" in found[1] or len(self._paths()) > 1:
            return None
        repository, action = repository_url(self.origin, found[1]), found[2]
        read = RequestIntent(repository=repository, before_push=action.endswith(PUSH_SERVICE))
        if request.method == "GET" and action.startswith("info/") and not data:
            return read
        if request.method != "POST":
            return None
        # Any server can be sent a POST that looks like git's.
        speaks_git = self.route.host.preset == GIT_FORGE or self.is_repository(repository)
        if action == "info/lfs/objects/batch":
            batch = self._json()
            if speaks_git and isinstance(batch, dict) and batch.get("operation") == "download":
                return read
        elif request.media_type == f"application/x-{action}-request":
            if speaks_git and (action == FETCH_SERVICE or data[:5] == git_wire.PROBE):
                return read
            is_plain = action == PUSH_SERVICE and "content-encoding" not in request.fields
            if is_plain and (push := git_wire.read_push(data, self.object_folders())):
                return RequestIntent(
                    Permit(PUSH, repository, push.refs, push.options), repository=repository, push=push
                )
        return RequestIntent(self._exactly(request.method), repository=repository)

    def _aws(self) -> RequestIntent | None:
        from executor.proxy import aws

        call = aws.read_call(self.request, self.origin, self.body)
        if call is None:
            return None
        minting = [str(op) for op in call.operations if op.mints or call.decrypts]
        for name in minting:
            if not any(fnmatchcase(name, pattern) for pattern in self.route.host.minting):
                raise RequestRefused(
                    f'{name} hands out a credential. Its entry in the policy needs `minting = ["{name}"]`'
                )
        writes = [str(op) for op in call.operations if not op.reads] or minting
        if call.operations and not writes:
            return RequestIntent(aws=call)
        name = writes[0] if writes else f"{call.signing_name}:{self.request.method}"
        permit = replace(self._exactly(name, call.target), values=call.values)
        if name in (*_UPLOAD_STEPS, "s3:CompleteMultipartUpload"):
            # The upload's id is new on each try, so these are bound to the object's name.
            whole = Permit("s3:PutObject", permit.url.partition("?")[0], values=call.values)
            return RequestIntent(whole, is_step=name in _UPLOAD_STEPS, aws=call)
        # A request that names two writes is not the one that a command line predicted.
        named = {str(op) for op in call.operations if not op.arguments}
        return RequestIntent(
            replace(permit, operation=" and ".join(sorted(named))) if len(named) > 1 else permit, aws=call
        )

    def _exactly(self, operation: str, target: str = "") -> Permit:
        request, data = self.request, self.body.data
        url = f"{self.origin}{target or request.target}"
        fields = {
            name: value for name, value in request.fields.items() if not _INCIDENTAL_HEADER.fullmatch(name)
        }
        content = self.body.sha256
        boundary = re.fullmatch(
            r'(multipart/[\w-]+); *boundary="?([\w\'()+./:=?-]+)"?', fields.get("content-type", "")
        )
        if boundary:
            fields["content-type"], content = boundary[1], self._digest_of_parts(b"--" + boundary[2].encode())
        elif self.route.is_aws and len(data) <= MAX_PARSED_BYTES:
            content = hashlib.sha256(_FRESH_TOKEN.sub(rb"\1", data[:])).hexdigest()
        whole = hashlib.sha256(repr((request.method, url, sorted(fields.items()), content)).encode())
        preview = data[:_PREVIEW_BYTES].decode(errors="replace")
        if len(data) > _PREVIEW_BYTES:
            preview += f"... ({len(data):,} bytes)"
        return Permit(operation, url, body=self.body.sha256, request=whole.hexdigest(), preview=preview)

    def _digest_of_parts(self, delimiter: bytes) -> str:
        """A form's boundary is new on each try."""
        data, digest, start = self.body.data, hashlib.sha256(), 0
        with memoryview(data) as view:
            while (end := data.find(delimiter, start)) >= 0:
                digest.update(hashlib.sha256(view[start:end]).digest())
                start = end + len(delimiter)
            digest.update(hashlib.sha256(view[start:]).digest())
        return digest.hexdigest()
