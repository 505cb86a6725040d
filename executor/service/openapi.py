"""The OpenAPI 3.1 description of the operations."""

import re
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from executor.service import shapes
from executor.service.access import APPROVALS, HEALTH
from executor.service.operations import OPERATIONS, Operation, package_version
from executor.service.replies import NDJSON

_REFERENCE = "#/components/schemas/{model}"


def _content(shape: type[BaseModel] | str, media_type: str = "application/json") -> dict[str, Any]:
    if isinstance(shape, str):
        return {shape: {"schema": {"type": "string"}}}
    return {media_type: {"schema": {"$ref": _REFERENCE.format(model=shape.__name__)}}}


def _describe(operation: Operation) -> dict[str, Any]:
    places = [(name, "path", True) for name in re.findall(r"{(\w+)}", operation.path)]
    places += [(name, "query", required) for name, required in operation.query.items()]
    streams = isinstance(operation.takes, type) and issubclass(operation.takes, shapes.Action)
    answers = _content(operation.gives) | (_content(shapes.Event, NDJSON) if streams else {})
    token = "approve" if operation.path.startswith(APPROVALS) else "run"
    return {
        "operationId": operation.perform.__name__,
        "description": operation.perform.__doc__ or "",
        "security": [] if operation.path == HEALTH else [{token: []}],
        "parameters": [
            {"name": name, "in": place, "required": required, "schema": {"type": "string"}}
            for name, place, required in places
        ],
        **({"requestBody": {"content": _content(operation.takes)}} if operation.takes else {}),
        "responses": {
            "200": {"description": "The answer.", "content": answers},
            "default": {"description": "An error.", "content": _content(shapes.Problem)},
        },
    }


def openapi() -> dict[str, Any]:
    used = [shape for each in OPERATIONS for shape in (each.takes, each.gives) if isinstance(shape, type)]
    models: dict[type[BaseModel], None] = dict.fromkeys([*used, shapes.Event, shapes.Problem])
    _, schemas = models_json_schema([(model, "validation") for model in models], ref_template=_REFERENCE)
    paths: dict[str, dict[str, Any]] = {}
    for operation in OPERATIONS:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _describe(operation)
    bearer = {"type": "http", "scheme": "bearer"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "executor", "version": package_version()},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"run": bearer, "approve": bearer}},
    }
