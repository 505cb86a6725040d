"""What botocore's descriptions of the AWS services say about an operation."""

import glob
import gzip
import os
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from botocore.loaders import Loader

_READING = re.compile(
    r"(?:Batch|Admin|Transact)?(?:Get|List|Describe|Head|Query|Scan|Search|Lookup|Select|Filter|Simulate|Estimate)"
    r"(?![a-z])"
)
_MINTING = re.compile(
    r"(?:Get|Create|Generate|Retrieve|Issue|Reset)\w*"
    r"(?:Token|Credentials?|Password|AccessKey|ApiKeys?|AccessDetails|Presigned\w*Url|EmbedUrl\w*)|Assume\w+"
)
_SECRET_MEMBERS = frozenset(
    {"accesstoken", "apikey", "authorizationtoken", "authtoken", "clientsecret", "dbpassword", "idtoken",
     "keymaterial", "password", "passworddata", "plaintext", "privatekey", "privatekeybase64",
     "privatekeyplaintext", "refreshtoken", "secretaccesskey", "secretbinary", "secretkey", "secretstring",
     "servicepassword", "sessiontoken", "sharedsecret"}
)  # fmt: skip
_OUTPUT_DEPTH = 4


class AwsOperation(NamedTuple):
    service: str
    name: str
    # The path's arguments, for a service that names its operations by path.
    arguments: Mapping[str, str] = {}

    def __str__(self) -> str:
        return f"{self.service}:{self.name}"

    @property
    def reads(self) -> bool:
        return bool(_READING.match(self.name))

    @property
    def mints(self) -> bool:
        return _returns_secret(self.service, self.name)


class _Template(NamedTuple):
    name: str
    method: str
    path: re.Pattern[str]
    labels: list[str]
    query: frozenset[str]
    headers: frozenset[str]
    fixed_characters: int


@cache
def _services_by_signing_name() -> dict[str, set[str]]:
    """From the first lines of each description: loading all of them would take seconds."""
    services: dict[str, set[str]] = {}
    for path in glob.glob(os.path.join(glob.escape(Loader.BUILTIN_DATA_PATH), "*", "*", "service-2.json*")):
        with gzip.open(path) if path.endswith(".gz") else open(path, "rb") as file:
            found = dict(re.findall(rb'"(signingName|endpointPrefix)"\s*:\s*"([^"]+)"', file.read(2048)))
        name = found.get(b"signingName") or found.get(b"endpointPrefix", b"")
        services.setdefault(name.decode(), set()).add(path.split(os.sep)[-3])
    return services


def services_signing_as(name: str) -> list[str]:
    """The one of that very name comes first."""
    services = _services_by_signing_name().get("s3" if name == "s3express" else name, ())
    return sorted(services, key=lambda service: (service != name, service))


@cache
def _model(service: str) -> dict[str, Any]:
    loader = Loader([Loader.BUILTIN_DATA_PATH], include_default_search_paths=False)
    model: dict[str, Any] = loader.load_service_model(service, "service-2")
    return model


def is_rest(service: str) -> bool:
    return bool(_model(service)["metadata"]["protocol"].startswith("rest"))


def has_operation(service: str, name: str) -> bool:
    return name in _model(service)["operations"]


@cache
def _returns_secret(service: str, name: str) -> bool:
    model = _model(service)
    output = model["operations"][name].get("output")
    level = {output["shape"]} if output else set()
    for _ in range(_OUTPUT_DEPTH):
        shapes = [model["shapes"][shape] for shape in level]
        members = [pair for shape in shapes for pair in shape.get("members", {}).items()]
        for member, about in members:
            if member.lower() in _SECRET_MEMBERS and model["shapes"][about["shape"]]["type"] in (
                "string",
                "blob",
            ):
                return True
        level = {about["shape"] for _, about in members} | {
            s["member"]["shape"] for s in shapes if "member" in s
        }
    return bool(_MINTING.fullmatch(name))


def _template(name: str, operation: dict[str, Any], shapes: dict[str, Any]) -> _Template:
    path, _, query = operation["http"]["requestUri"].partition("?")
    shape = shapes[operation["input"]["shape"]] if "input" in operation else {}
    required = [shape["members"][member] for member in shape.get("required", ())]

    def required_in(location: str) -> set[str]:
        return {
            about["locationName"]
            for about in required
            if about.get("location") == location and "locationName" in about
        }

    parts = re.split(r"\{([^}]+)\}", path.rstrip("/"))
    pattern = "".join(
        re.escape(part) if number % 2 == 0 else "(.+)" if part.endswith("+") else "([^/]+)"
        for number, part in enumerate(parts)
    )
    return _Template(
        name,
        operation["http"]["method"],
        re.compile(pattern + "/?", re.S),
        [label.rstrip("+") for label in parts[1::2]],
        frozenset({item.partition("=")[0] for item in query.split("&") if item} | required_in("querystring")),
        frozenset(header.lower() for header in required_in("header")),
        sum(map(len, parts[::2])),
    )


@cache
def _templates(service: str) -> list[_Template]:
    """The most specific first."""
    model = _model(service)
    templates = [
        _template(name, operation, model["shapes"]) for name, operation in model["operations"].items()
    ]
    return sorted(
        templates, key=lambda t: (-len(t.query) - len(t.headers), -t.fixed_characters, -len(t.name))
    )


def by_path(
    service: str, method: str, path: str, query: Collection[str], headers: Collection[str]
) -> Iterator[AwsOperation]:
    """Every operation that the service could take this request for, the likeliest first."""
    for template in _templates(service):
        if (
            template.method == method
            and template.query.issubset(query)
            and template.headers.issubset(headers)
            and (match := template.path.fullmatch(path))
        ):
            yield AwsOperation(
                service, template.name, dict(zip(template.labels, match.groups(), strict=True))
            )
