"""Classify an agent's command, run it in a verified sandbox, and take it back.

Names load on first use, so a program that only classifies never pays for pydantic or the Docker client.
"""

import sys

# Spelled out, because importing `typing` would slow every start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from executor.classify import classify_python as classify_python
    from executor.classify import classify_shell as classify_shell
    from executor.classify import classify_sql as classify_sql
    from executor.classify import classify_tools as classify_tools
    from executor.classify import is_universal_executor as is_universal_executor
    from executor.core.queue import Approvals as Approvals
    from executor.evidence.reader import Evidence as Evidence
    from executor.governance.documents import Authorisation as Authorisation
    from executor.governance.documents import DryRun as DryRun
    from executor.governance.documents import StagedPlan as StagedPlan
    from executor.governance.stages import StagedRun as StagedRun
    from executor.governance.stages import Stages as Stages
    from executor.governance.workflow import load_workflow as load_workflow
    from executor.model.changes import Change as Change
    from executor.model.changes import ChangeKind as ChangeKind
    from executor.model.changes import LogEntry as LogEntry
    from executor.model.effects import Classification as Classification
    from executor.model.effects import Effect as Effect
    from executor.model.effects import EffectKind as EffectKind
    from executor.model.effects import Reversibility as Reversibility
    from executor.model.effects import Scope as Scope
    from executor.model.errors import DatabaseUnavailable as DatabaseUnavailable
    from executor.model.errors import EvidenceError as EvidenceError
    from executor.model.errors import ExecutorError as ExecutorError
    from executor.model.errors import ImageError as ImageError
    from executor.model.errors import InputError as InputError
    from executor.model.errors import JournalError as JournalError
    from executor.model.errors import PolicyError as PolicyError
    from executor.model.errors import RuntimeUnavailable as RuntimeUnavailable
    from executor.model.errors import SandboxLost as SandboxLost
    from executor.model.errors import UndoConflict as UndoConflict
    from executor.model.errors import WorkspaceError as WorkspaceError
    from executor.model.governance import Answer as Answer
    from executor.model.governance import Step as Step
    from executor.model.governance import Workflow as Workflow
    from executor.model.intervals import Interval as Interval
    from executor.model.json_values import JSON_NULL as JSON_NULL
    from executor.model.network import Permit as Permit
    from executor.model.network import Request as Request
    from executor.model.plan import Decision as Decision
    from executor.model.plan import Plan as Plan
    from executor.model.result import ApprovalRequest as ApprovalRequest
    from executor.model.result import Interrupted as Interrupted
    from executor.model.result import Job as Job
    from executor.model.result import Launch as Launch
    from executor.model.result import Outcome as Outcome
    from executor.model.result import Result as Result
    from executor.model.rows import SqlResult as SqlResult
    from executor.model.rows import TransactionState as TransactionState
    from executor.model.verification import Verification as Verification
    from executor.model.verification import VerificationError as VerificationError
    from executor.shell.asynchronous import AsyncSandbox as AsyncSandbox
    from executor.shell.history import History as History
    from executor.shell.pool import PodPool as PodPool
    from executor.shell.sandbox import Sandbox as Sandbox
    from executor.shell.transfer import FileError as FileError
    from executor.sql.asynchronous import AsyncDatabase as AsyncDatabase
    from executor.sql.database import Database as Database
    from executor.sql.transactions import Transaction as Transaction

_HOMES = {
    "classify": (
        "classify_python",
        "classify_shell",
        "classify_sql",
        "classify_tools",
        "is_universal_executor",
    ),
    "core.queue": ("Approvals",),
    "evidence.reader": ("Evidence",),
    "governance.documents": ("Authorisation", "DryRun", "StagedPlan"),
    "governance.stages": ("StagedRun", "Stages"),
    "governance.workflow": ("load_workflow",),
    "model.changes": ("Change", "ChangeKind", "LogEntry"),
    "model.effects": ("Classification", "Effect", "EffectKind", "Reversibility", "Scope"),
    "model.errors": (
        "DatabaseUnavailable",
        "EvidenceError",
        "ExecutorError",
        "ImageError",
        "InputError",
        "JournalError",
        "PolicyError",
        "RuntimeUnavailable",
        "SandboxLost",
        "UndoConflict",
        "WorkspaceError",
    ),
    "model.governance": ("Answer", "Step", "Workflow"),
    "model.intervals": ("Interval",),
    "model.json_values": ("JSON_NULL",),
    "model.network": ("Permit", "Request"),
    "model.plan": ("Decision", "Plan"),
    "model.result": ("ApprovalRequest", "Interrupted", "Job", "Launch", "Outcome", "Result"),
    "model.rows": ("SqlResult", "TransactionState"),
    "model.verification": ("Verification", "VerificationError"),
    "shell.asynchronous": ("AsyncSandbox",),
    "shell.history": ("History",),
    "shell.pool": ("PodPool",),
    "shell.sandbox": ("Sandbox",),
    "shell.transfer": ("FileError",),
    "sql.asynchronous": ("AsyncDatabase",),
    "sql.database": ("Database",),
    "sql.transactions": ("Transaction",),
}


def _load(name: str) -> object:
    home = next((module for module, names in _HOMES.items() if name in names), None)
    if home is None:
        raise AttributeError(f"module 'executor' has no attribute {name!r}")
    if sys.platform == "win32" and not home.startswith(("classify", "model")):
        from executor.model.errors import RuntimeUnavailable

        raise RuntimeUnavailable("the sandbox needs Linux or macOS. On Windows, run it inside WSL2.")
    value = globals()[name] = getattr(__import__(f"executor.{home}", fromlist=[name]), name)
    return value


# A type checker that saw `__getattr__` would accept any misspelt name.
if not TYPE_CHECKING:
    __getattr__ = _load
    __all__ = [name for names in _HOMES.values() for name in names]
    __dir__ = __all__.copy
