"""The policy file's format. Every key is checked, and an unknown one is an error."""

import re
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    model_validator,
)

from executor.model.governance import Capability
from executor.model.spec import Resources
from executor.policy.domains import (
    CapabilityName,
    CapabilitySetting,
    EvidenceSettings,
    Narrowing,
    ProviderName,
    ProviderSetting,
    Tag,
    TagName,
    choose_from,
)
from executor.policy.network import Port, Profiles
from executor.policy.table import Flag, Positive, Table, VariableName, Verdict, lower
from executor.secrets.detection import variable_holds_secret

FORMAT_VERSION = 1

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {f"{prefix}i": 1024 ** (power + 1) for power, prefix in enumerate("kmgt")}


def _byte_count(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *((?:[kmgt]i?)?)b", value.strip().lower())
    if match is None:
        raise ValueError('write a number of bytes, or a size such as "512 MiB"')
    return int(float(match[1]) * _UNITS[match[2]])


Bytes = Annotated[int, BeforeValidator(_byte_count), Field(gt=0, strict=True)]


class Gate(Table):
    local_read: Verdict
    scratch_change: Verdict
    reversible_change: Verdict
    undoable_change: Verdict
    unknown_code: Verdict
    delete_workspace: Verdict
    uncovered_change: Verdict
    outside_write: Verdict
    # "isolated" runs the action with no network. The others apply to listed hosts.
    external_read: Annotated[Literal["isolated", "run", "ask", "deny"], BeforeValidator(lower)]
    external_write: Verdict
    privilege: Verdict
    large_write: Verdict


def _folder_name(name: str) -> str:
    if not name or "\0" in name:
        raise ValueError('write the path of a folder, such as "../shared-lib"')
    return name


Folders = tuple[Annotated[str, AfterValidator(_folder_name)], ...]


class WorkspaceSettings(Table):
    read_only: Flag = False
    hide: tuple[str, ...] = ()
    reveal: tuple[str, ...] = ()
    also: Folders = ()


class SandboxSettings(Table):
    read: Folders = ()
    image: str | None = None
    oci_runtime: str | None = None
    user_tools: Flag = True
    observer: Annotated[Literal["auto", "guest"], BeforeValidator(lower)] = "auto"
    variables: dict[VariableName, str] = {}
    pass_variables: tuple[VariableName, ...] = ()
    publish: tuple[Port, ...] = ()

    @model_validator(mode="after")
    def _no_secrets(self) -> "SandboxSettings":
        for name, value in {**dict.fromkeys(self.pass_variables, "set"), **self.variables}.items():
            if variable_holds_secret(name, value):
                raise ValueError(f"{name} looks like a secret, and the sandbox holds none; remove it")
            if "\0" in value:
                raise ValueError(f"{name} holds a NUL character; remove it")
        return self


KubernetesName = Annotated[str, Field(pattern=r"^[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?$")]


class KubernetesSettings(Table):
    context: str | None = None
    namespace: KubernetesName | None = None
    runtime_class: KubernetesName | None = None
    node_selector: dict[str, str] = {}
    # The keys of the taints that a pod may run on.
    tolerate: tuple[str, ...] = ()
    pull_secrets: tuple[KubernetesName, ...] = ()
    request_cpus: Annotated[Positive, Field(ge=0.001)] = 0.05
    request_memory_bytes: Bytes = 128 << 20
    start_seconds: Annotated[Positive, Field(le=86400)] = 300


class Limits(Table):
    text_bytes: Annotated[Bytes, Field(le=4 << 20)] = 4 << 20
    stdin_bytes: Annotated[Bytes, Field(le=128 << 20)] = 64 << 20
    output_bytes: Annotated[Bytes, Field(le=128 << 20)] = 1 << 20
    seconds: Positive = 600
    memory_bytes: Annotated[Bytes, Field(ge=64 << 20)] = 4 << 30
    processes: Annotated[int, Field(ge=32, strict=True)] = 1024
    cpus: Annotated[Positive, Field(ge=0.01)] = 4
    disk_bytes: Bytes = 20 << 30
    copy_bytes: Bytes = 20 << 30
    journal_file_bytes: Bytes = 1 << 30
    journal_bytes: Bytes = 20 << 30
    journal_days: Positive = 7
    approval_seconds: Annotated[Positive, Field(le=365 * 86400)] = 3600
    sql_rows: Annotated[int, Field(gt=0, strict=True)] = 10_000
    sql_write_rows: Annotated[int, Field(ge=0, strict=True)] = 1_000
    sql_write_share: Annotated[Positive, Field(le=1)] = 0.5
    sql_lock_seconds: Positive = 5
    sql_idle_seconds: Annotated[Positive, Field(le=86400)] = 60

    @property
    def resources(self) -> Resources:
        return Resources(self.memory_bytes, self.processes, self.cpus)


class Policy(Table):
    """A policy with all that it extends folded in. `name` is a shipped policy's name, or a path."""

    name: str
    gate: Gate
    workspace: WorkspaceSettings = WorkspaceSettings()
    sandbox: SandboxSettings = SandboxSettings()
    kubernetes: KubernetesSettings = KubernetesSettings()
    limits: Limits = Limits()
    profiles: Profiles = Profiles()
    providers: dict[ProviderName, ProviderSetting] = {}
    capabilities: dict[CapabilityName, CapabilitySetting] = {}
    tags: dict[TagName, Tag] = {}
    require_registered_providers: Flag = False
    narrow: tuple[Narrowing, ...] = ()
    evidence: EvidenceSettings = EvidenceSettings()

    @model_validator(mode="after")
    def _ports_lead_one_way(self) -> "Policy":
        if both := set(self.sandbox.publish) & set(self.profiles.service_ports.values()):
            raise ValueError(f"port {min(both)} is both published and a service. Remove one of them")
        return self

    @model_validator(mode="after")
    def _names_known_capabilities(self) -> "Policy":
        for name in (
            *self.capabilities,
            *(name for each in self.narrow for name in each.allowed_capabilities),
        ):
            choose_from(name, [*Capability, *self.tags], "capability, and no tag in [tags]")
        return self
