"""The OpenAPI 3.1 description of the operations."""

import re
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from executor.service import schemas
from executor.service.access import APPROVALS, HEALTH
from executor.service.operations import OPERATIONS, ApiOperation, package_version
from executor.service.replies import NDJSON

_REFERENCE = "#/components/schemas/{model}"


class _PublishedNames(GenerateJsonSchema):
    def normalize_name(self, name: str) -> str:
        return schemas.published_name(super().normalize_name(name))


def _content(body: type[BaseModel] | str, media_type: str = "application/json") -> dict[str, Any]:
    if isinstance(body, str):
        return {body: {"schema": {"type": "string"}}}
    return {media_type: {"schema": {"$ref": _REFERENCE.format(model=schemas.published_name(body.__name__))}}}


def _describe(operation: ApiOperation) -> dict[str, Any]:
    parameters = [(name, "path", True) for name in re.findall(r"{(\w+)}", operation.path)]
    parameters += [(name, "query", required) for name, required in operation.query.items()]
    streams = isinstance(operation.takes, type) and issubclass(operation.takes, schemas.ActionBody)
    answers = _content(operation.gives) | (_content(schemas.EventBody, NDJSON) if streams else {})
    token = "approve" if operation.path.startswith(APPROVALS) else "run"
    return {
        "operationId": operation.perform.__name__,
        "description": operation.perform.__doc__ or "",
        "security": [] if operation.path == HEALTH else [{token: []}],
        "parameters": [
            {"name": name, "in": place, "required": required, "schema": {"type": "string"}}
            for name, place, required in parameters
        ],
        **({"requestBody": {"content": _content(operation.takes)}} if operation.takes else {}),
        "responses": {
            "200": {"description": "The answer.", "content": answers},
            "default": {"description": "An error.", "content": _content(schemas.ProblemBody)},
        },
    }


def openapi() -> dict[str, Any]:
    used = [body for each in OPERATIONS for body in (each.takes, each.gives) if isinstance(body, type)]
    models: dict[type[BaseModel], None] = dict.fromkeys([*used, schemas.EventBody, schemas.ProblemBody])
    _, definitions = models_json_schema(
        [(model, "validation") for model in models],
        ref_template=_REFERENCE,
        schema_generator=_PublishedNames,
    )
    for definition in definitions["$defs"].values():
        if "enum" in definition:
            # Its docstring is for Python, and names the members as HTTP does not.
            definition.pop("description", None)
    paths: dict[str, dict[str, Any]] = {}
    for operation in OPERATIONS:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _describe(operation)
    bearer = {"type": "http", "scheme": "bearer"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "executor", "version": package_version()},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"run": bearer, "approve": bearer},
        },
    }
