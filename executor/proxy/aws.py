"""AWS requests: which operation one is, and signing it again with the real key.

A request can name its operation in several places at once, so it is a read only if all of them are.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from executor.model.network import Origin
from executor.proxy import aws_models
from executor.proxy.aws_models import AwsOperation
from executor.proxy.credentials import Secret
from executor.proxy.messages import Body, ClientRequest, Headers
from executor.proxy.refusal import RequestRefused
from executor.proxy.values import MAX_PARSED_BYTES, leaves, parse_json, switch

Arguments = Sequence[tuple[str, object]]

_SCOPE = re.compile(r"[^/\s]+/\d{8}/([\w-]+)/([\w-]+)/aws4_request", re.A)
_BUCKET_HOST = re.compile(r"(.+)\.s3(?:[.-]|express-)")
_PRESIGNING = frozenset(
    {"x-amz-algorithm", "x-amz-credential", "x-amz-date", "x-amz-expires", "x-amz-signedheaders",
     "x-amz-signature", "x-amz-security-token"}
)  # fmt: skip
_OLD_PRESIGNING = frozenset({"awsaccesskeyid", "signature", "expires", "x-amz-security-token"})
_SIGNING_HEADERS = (
    b"authorization",
    b"x-amz-date",
    b"x-amz-security-token",
    b"x-amz-content-sha256",
    b"date",
)
_NOT_ARGUMENTS = re.compile(
    r"(?i)action|version|x-id|uploads?(?:id)?|partnumber|(?:client(?:request)?|idempotency)token"
)
_S3_ARGUMENT_HEADERS = ("x-amz-acl", "x-amz-grant-", "x-amz-copy-source", "x-amz-website", "x-amz-bypass")


class AwsCall(NamedTuple):
    """`operations` is empty if the request cannot be told. `target` lacks the placeholder's signature."""

    signing_name: str
    region: str
    target: str
    operations: list[AwsOperation]
    values: tuple[str, ...]
    decrypts: bool


def _without(target: str, names: frozenset[str]) -> str:
    path, _, query = target.partition("?")
    kept = "&".join(item for item in query.split("&") if unquote(item.partition("=")[0]).lower() not in names)
    return f"{path}?{kept}" if kept else path


def _scope(request: ClientRequest, origin: Origin, query: dict[str, str]) -> tuple[str, str, str] | None:
    """The signing name, the region and the unsigned target. A signature is good only for the service it names."""
    if found := _SCOPE.fullmatch(query.get("X-Amz-Credential", "")):
        return found[2], found[1], _without(request.target, _PRESIGNING)
    if "AWSAccessKeyId" in query:
        region = re.search(r"s3[.-]([a-z]{2}(?:-[a-z]+)+-\d)", origin.host)
        return "s3", region[1] if region else "us-east-1", _without(request.target, _OLD_PRESIGNING)
    if found := _SCOPE.match(request.fields.get("authorization", "").partition("Credential=")[2]):
        return found[2], found[1], request.target
    return None


def _arguments(request: ClientRequest, body: Body) -> tuple[Arguments, Arguments] | None:
    """The body's, and what a server that took it for a form would see. None if it cannot be read."""
    if len(body.data) > MAX_PARSED_BYTES or "content-encoding" in request.fields:
        return None
    message = parse_json(body.data[:])
    form = parse_qsl(body.data[:].decode(errors="replace").replace(";", "&"), keep_blank_values=True)
    return list(message.items()) if isinstance(message, dict) else form, form


def _named_operations(
    request: ClientRequest, arguments: Arguments, services: list[str]
) -> list[AwsOperation] | None:
    """Those named in a header, a parameter or the path. None if one of them is unknown."""
    names = [str(value) for name, value in arguments if name.strip().lower() in ("action", "operation")]
    targets = request.fields.get("x-amz-target", "").split(",")
    names += [target.strip().rpartition(".")[2] for target in targets if target]
    names += re.findall(r"/operation/([^/?]*)", request.target)
    found = [
        next((AwsOperation(s, n) for s in services if aws_models.has_operation(s, n)), None) for n in names
    ]
    return None if None in found else [operation for operation in found if operation]


def _switches(arguments: Arguments) -> Iterator[str]:
    """The arguments that are true or false, as the aws program's options spell them."""
    for name, value in arguments:
        if (text := str(value).lower()) in ("true", "false"):
            yield switch(name if text == "true" else f"no{name}")


def read_call(request: ClientRequest, origin: Origin, body: Body) -> AwsCall | None:
    """None for a request that is not signed."""
    scope = _scope(request, origin, dict(parse_qsl(request.target.partition("?")[2])))
    if scope is None:
        return None
    signing_name, region, target = scope
    path, _, query_text = target.partition("?")
    query = parse_qsl(query_text, keep_blank_values=True)
    services = aws_models.services_signing_as(signing_name)
    is_s3 = services[:1] == ["s3"]
    if is_s3 and "s3-control" not in origin.host:
        services = ["s3"]
        path = f"/{bucket[1]}{path}" if (bucket := _BUCKET_HOST.match(origin.host)) else path
    content = None if is_s3 else _arguments(request, body)
    in_body, form = content or ((), ())
    rest = [service for service in services if aws_models.is_rest(service)]
    operations = [
        operation
        for service in rest
        for operation in aws_models.by_path(service, request.method, path, dict(query), request.fields)
    ]
    if len(rest) < len(services):
        named = _named_operations(request, [*query, *form], services)
        is_told = named is not None and content is not None
        operations = [*(named or ()), *operations] if is_told else []
    arguments = [pair for pair in (*query, *in_body) if not _NOT_ARGUMENTS.fullmatch(pair[0])]
    in_path = [unquote(value) for value in operations[0].arguments.values()] if operations else []
    if is_s3:
        headers = [value for name, value in request.fields.items() if name.startswith(_S3_ARGUMENT_HEADERS)]
        in_path = ["/".join(in_path), *map(unquote, headers)]
    values = {*leaves([*in_path, *(value for _, value in arguments)]), *_switches(arguments)} - {""}
    # A command line tells nothing of a body that is neither a form nor JSON.
    is_opaque = not in_body or (in_body is form and len(rest) == len(services))
    if not is_s3 and is_opaque and body.data[:3] not in (b"", b"{}"):
        values.add(f"body {body.sha256[:16]}")
    decrypts = any(
        name.lower() == "withdecryption" and value not in (False, "false") for name, value in arguments
    )
    return AwsCall(signing_name, region, target, operations, tuple(sorted(values)), decrypts)


class _S3Signer(S3SigV4Auth):  # type: ignore[misc]
    def _modify_request_before_signing(self, request: AWSRequest) -> None:
        # S3SigV4Auth would replace the client's payload hash, which says how the body is framed.
        SigV4Auth._modify_request_before_signing(self, request)


def signed(
    call: AwsCall, request: ClientRequest, origin: Origin, headers: Headers, body: Body, secret: Secret
) -> Headers:
    """`headers`, with the placeholder's signature replaced by a real one."""
    payload = request.fields.get("x-amz-content-sha256", body.sha256)
    if payload.startswith("STREAMING-AWS4"):
        raise RequestRefused(
            "each chunk of this upload is signed with the placeholder. Turn chunked signing off"
        )
    kept = [(name, value) for name, value in headers if name.lower() not in _SIGNING_HEADERS]
    covered = {
        name: value
        for name, value in request.fields.items()
        if (name.startswith("x-amz") or name in ("content-type", "content-md5"))
        and name.encode() not in _SIGNING_HEADERS
    }
    draft = AWSRequest(request.method, f"{origin}{call.target}", {**covered, "X-Amz-Content-SHA256": payload})
    signer = _S3Signer if call.signing_name.startswith("s3") else SigV4Auth
    keys = Credentials(secret.key_id, secret.value, secret.session or None)
    signer(keys, call.signing_name, call.region).add_auth(draft)
    added = [(name.encode(), value.encode("latin-1")) for name, value in draft.headers.items()]
    return kept + [pair for pair in added if pair[0].lower() in _SIGNING_HEADERS]
