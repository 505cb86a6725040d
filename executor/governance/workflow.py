"""Reading a workflow file: RBEK's shape, with the text that each step runs."""

import os
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from executor.model.errors import InputError, PolicyError
from executor.model.governance import Step, Workflow
from executor.policy.domains import CapabilityName, ProviderName
from executor.policy.load import validated
from executor.policy.table import Positive, Table
from executor.util.files import read_json

MAX_STEPS = 1000


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


class _Step(Table):
    id: Annotated[str, Field(min_length=1, max_length=100, coerce_numbers_to_str=True)]
    provider: ProviderName
    capability: Annotated[tuple[CapabilityName, ...], BeforeValidator(_listed), Field(min_length=1)]
    run: Annotated[str, Field(min_length=1)]
    parameters: Any = ()
    timeout: Positive | None = None


class _Workflow(Table):
    workflow_version: str | int | float
    name: str
    steps: Annotated[tuple[_Step, ...], Field(max_length=MAX_STEPS)]

    @model_validator(mode="after")
    def _has_distinct_steps(self) -> Self:
        ids = [step.id for step in self.steps]
        if repeated := [name for name in ids if ids.count(name) > 1]:
            raise ValueError(f"steps: two have the id {repeated[0]!r}; rename one")
        return self


def load_workflow(path: str | os.PathLike[str]) -> Workflow:
    """Read a workflow from a JSON file, for `Stages.plan`. Raises InputError if it is not valid."""
    try:
        file = validated(_Workflow, os.fspath(path), read_json(path, InputError))
    except PolicyError as error:
        raise InputError(str(error)) from None
    steps = (Step(s.run, s.provider, s.capability, s.parameters, s.timeout, s.id) for s in file.steps)
    return Workflow(file.name, tuple(steps))
