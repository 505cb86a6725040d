"""Reads the shapes in which tools are declared into one form."""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from executor.model.errors import InputError

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_LIST_KEYS = ("tools", "functions", "result")
_MAX_DEPTH = 8
_MAX_TEXT = 2000


class ToolParameter(NamedTuple):
    name: str
    type: str = ""
    description: str = ""
    choices: tuple[str, ...] = ()


class ToolDeclaration(NamedTuple):
    name: str
    description: str = ""
    # None when the declaration does not give them.
    parameters: tuple[ToolParameter, ...] | None = None
    toolkit: str = ""


def load_toolset(path: str | os.PathLike[str]) -> object:
    """Read a JSON file for `classify_tools`. One that is missing or is not JSON raises an InputError."""
    try:
        with open(path, "rb") as file:
            return json.load(file)
    except OSError as error:
        raise InputError(f"cannot read the toolset {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"the toolset {path} is not JSON: {error}") from error


def read_toolset(toolset: object, toolkit: str = "", depth: int = 0) -> list[ToolDeclaration]:
    if depth > _MAX_DEPTH:
        raise InputError(f"the toolset is nested more than {_MAX_DEPTH} deep")
    toolset = _plain(toolset)
    if isinstance(toolset, list | tuple):
        tools = []
        for number, entry in enumerate(toolset, 1):
            try:
                is_name = isinstance(entry, str)
                tools += [read_tool(entry)] if is_name else read_toolset(entry, toolkit, depth + 1)
            except InputError as error:
                raise InputError(f"entry {number}: {error}") from None
        return tools
    if not isinstance(toolset, Mapping):
        raise InputError(f"expected a tool or a list of tools, not {_describe(toolset)}")
    for key in _LIST_KEYS:
        if key in toolset:
            return read_toolset(toolset[key], _text(toolset.get("toolkit")) or toolkit, depth + 1)
    if "mcpServers" in toolset:
        raise InputError("this configures MCP servers; give the result of a server's tools/list instead")
    return [read_tool(toolset)._replace(toolkit=toolkit)]


def read_tool(tool: object, signature: object = None) -> ToolDeclaration:
    tool = _plain(tool)
    if isinstance(tool, str) and tool.strip():
        found = ToolDeclaration(tool)
    elif isinstance(tool, list | tuple):
        found = ToolDeclaration("", parameters=_parameters(tool))
    elif isinstance(tool, Mapping):
        found = _declared_tool(tool)
    else:
        raise InputError(f"a tool is a name, a list of parameters or a schema, not {_describe(tool)}")
    if signature is None:
        return found
    if isinstance(signature, Mapping) and any(key in signature for key in _SCHEMA_KEYS):
        declared = _declared_tool({"name": found.name or "?", **signature})
        return declared._replace(name=found.name)
    return found._replace(parameters=_parameters(signature))


def _plain(value: object) -> object:
    """The SDKs hand out pydantic models."""
    dump = getattr(value, "model_dump", None)
    return dump(exclude_none=True) if callable(dump) else value


def _describe(value: object) -> str:
    return (
        "an empty name"
        if isinstance(value, str) and not value.strip()
        else f"a value of type {type(value).__name__}"
    )


def _text(value: object) -> str:
    return value[:_MAX_TEXT] if isinstance(value, str) else ""


def _declared_tool(schema: Mapping[str, Any]) -> ToolDeclaration:
    kind = schema.get("type")
    if kind in ("function", "custom") and isinstance(schema.get(kind), Mapping):
        schema = schema[kind]
    if kind == "object" and "name" not in schema:
        return ToolDeclaration(
            _text(schema.get("title")), _text(schema.get("description")), _parameters(schema)
        )
    # A provider's own tool may have a type and nothing else: {"type": "code_interpreter"}.
    name = _text(schema.get("name")) or ("" if kind in ("function", "custom") else _text(kind))
    if not name:
        raise InputError("a tool needs a `name` that is text")
    declared = next((schema[key] for key in _SCHEMA_KEYS if schema.get(key) is not None), None)
    try:
        parameters = None if declared is None else _parameters(declared)
    except InputError as error:
        raise InputError(f"tool {name!r}: {error}") from None
    return ToolDeclaration(name, _text(schema.get("description") or schema.get("summary")), parameters)


def _parameters(declared: object) -> tuple[ToolParameter, ...]:
    if isinstance(declared, list | tuple):
        return tuple(map(_listed_parameter, declared))
    if not isinstance(declared, Mapping):
        raise InputError(f"parameters are a list or a JSON Schema, not {_describe(declared)}")
    is_schema = declared.get("type") == "object" or any(
        key in declared for key in ("properties", "$ref", "anyOf", "oneOf", "allOf")
    )
    schema = _JsonSchema(declared if is_schema else {"properties": declared})
    return tuple(schema.fields(schema.root, 0))


def _listed_parameter(entry: object) -> ToolParameter:
    if isinstance(entry, str):
        return ToolParameter(entry)
    if not isinstance(entry, Mapping) or not isinstance(entry.get("name"), str):
        raise InputError("a parameter is a name, or an object with a `name`")
    return _JsonSchema(entry).parameter(entry["name"], entry)


class _JsonSchema:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self.root = root
        self._listed: set[int] = set()
        self._alternatives: dict[int, list[Mapping[str, Any]]] = {}

    def fields(self, schema: object, depth: int) -> list[ToolParameter]:
        """Nested objects count too: a command is often wrapped in `params` or `action`."""
        found = []
        for form in self._forms(schema):
            properties = form.get("properties", {})
            if not isinstance(properties, Mapping):
                raise InputError(f"`properties` is an object, not {_describe(properties)}")
            if id(form) in self._listed:
                continue
            if depth > 4 * _MAX_DEPTH:
                raise InputError(f"its schema is nested more than {4 * _MAX_DEPTH} deep")
            self._listed.add(id(form))
            for name, field in properties.items():
                found += [self.parameter(str(name), field), *self.fields(field, depth + 1)]
        return found

    def parameter(self, name: str, schema: object) -> ToolParameter:
        if isinstance(schema, str):
            return ToolParameter(
                name, {"int": "integer", "float": "number", "bool": "boolean"}.get(schema, schema)
            )
        forms = self._forms(schema)
        description = next((_text(form["description"]) for form in forms if "description" in form), "")
        typed = [form for form in forms if form.get("type") not in (None, "null", "array") or _choices(form)]
        types = {_text(form.get("type")) for form in typed}
        closed = all(map(_choices, typed))
        choices = tuple(str(choice) for form in typed for choice in _choices(form)[:64]) if closed else ()
        return ToolParameter(name, types.pop() if len(types) == 1 else "", description, choices)

    def _forms(self, schema: object) -> list[Mapping[str, Any]]:
        """The schema, and those that it refers to, offers as alternatives, or holds a list of."""
        if id(schema) not in self._alternatives:
            forms: dict[int, Mapping[str, Any]] = {}
            pending = [schema]
            while pending and len(forms) < 256:
                form = pending.pop()
                if isinstance(form, Mapping) and id(form) not in forms:
                    forms[id(form)] = form
                    pending += [self._referent(form.get("$ref")), form.get("items")]
                    for key in ("anyOf", "oneOf", "allOf"):
                        pending += form[key] if isinstance(form.get(key), list) else []
            self._alternatives[id(schema)] = list(forms.values())
        return self._alternatives[id(schema)]

    def _referent(self, reference: object) -> object:
        if not isinstance(reference, str) or not reference.startswith("#/"):
            return None
        found: object = self.root
        for key in reference.split("/")[1:]:
            found = found.get(key) if isinstance(found, Mapping) else None
        return found


def _choices(form: Mapping[str, Any]) -> list[object]:
    if "const" in form:
        return [form["const"]]
    return form["enum"] if isinstance(form.get("enum"), list) else []
