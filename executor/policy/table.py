"""What every table of a policy file shares."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from executor.model.plan import Decision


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
