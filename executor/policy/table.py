"""What every table of a policy file shares."""

import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from executor.model.plan import Decision

# The context of a dump that leaves no key out.
EVERY_KEY = {"every_key": True}
# Stored approvals hold a digest of a policy's dump, and some were given where these keys did not exist.
_DUMPED_ONLY_IF_SET = frozenset(
    {"also", "disk_bytes", "publish", "read", "services", "sql_idle_seconds", "user_tools"}
)


def lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"{name!r} is not a variable name; use letters, digits and underscores")
    return name


Flag = Annotated[bool, Field(strict=True)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
Verdict = Annotated[Decision, BeforeValidator(lower)]
VariableName = Annotated[str, AfterValidator(_variable_name)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_serializer(mode="wrap")
    def _as_approvals_know_it(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        values, fields = dump(self), type(self).model_fields
        for key in () if info.context == EVERY_KEY else _DUMPED_ONLY_IF_SET & fields.keys():
            if getattr(self, key) == fields[key].default:
                values.pop(key, None)
        return values
