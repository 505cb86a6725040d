"""What an approval or an authorisation is for. If any part of it changes, it is for something else."""

import hashlib
import os
from collections.abc import Collection, Mapping
from functools import cache

from executor.classify.shell.rulebook import shipped_files, user_files
from executor.model.errors import PolicyError
from executor.model.governance import digest
from executor.model.plan import Plan
from executor.model.result import Action
from executor.policy.capabilities import Actor

# Part -> its value or digest. A part's name completes "the ... has changed".
Binding = dict[str, str]

# How a provider names the files in its circumstances.
SCRIPT, INPUT = "script ", "file "
ABSENT = "absent"
_EFFECTS = "list of effects"


def _digest_of_files(files: Mapping[str, str]) -> str:
    hasher = hashlib.sha256()
    for name, path in files.items():
        try:
            with open(path, "rb") as file:
                hasher.update(os.fsencode(name) + b"\0" + hashlib.sha256(file.read()).digest())
        except OSError as error:
            raise PolicyError(f"{path}: cannot be read: {error.strerror}.") from None
    return hasher.hexdigest()


@cache
def _shipped_rules() -> str:
    return _digest_of_files(shipped_files())


def _rules() -> str:
    return digest([_shipped_rules(), _digest_of_files(user_files())])


def bind(
    action: Action, plan: Plan, actor: Actor, policy: str, circumstances: Mapping[str, str], staged: bool
) -> Binding:
    # A growing log would spoil every approval of a command that reads it, so inputs count only where they matter.
    with_inputs = staged or not plan.undoable
    return {
        "text": digest([action.language, action.text]),
        "list of parameters": digest([action.parameters, hashlib.sha256(action.stdin).hexdigest()]),
        "target": actor.identity.target,
        "policy": policy,
        "set of rules": _rules() if action.language != "sql" else "",
        "provider": digest([actor.identity.name, actor.identity.runtime, actor.registration.digest]),
        "image": actor.identity.image,
        **{part: value for part, value in circumstances.items() if with_inputs or not part.startswith(INPUT)},
        _EFFECTS: digest([finding.fact for finding in plan.findings]),
    }


def changed_parts(then: Binding, now: Binding, written: Collection[str] | None = None) -> list[str]:
    """`written` holds the paths that earlier steps of the same plan changed, if any ran.

    They may have made this step's inputs, and even its script. A script that the plan did read must be the same.
    """
    if written is None:
        parts = list({**then, **now})
    else:
        made = {INPUT + path for path in written}
        made |= {SCRIPT + path for path in written if then.get(SCRIPT + path) == ABSENT}
        parts = [part for part in then if part not in made and part != _EFFECTS]
    changed = [part for part in parts if then.get(part) != now.get(part)]
    # The effects follow from the other parts, and from the workspace.
    return [part for part in changed if part != _EFFECTS] or changed


def explain(parts: list[str]) -> str:
    more = f" and {len(parts) - 5} more" * (len(parts) > 5)
    verb = "has" if len(parts) == 1 else "have"
    return f"the {', the '.join(parts[:5])}{more} {verb} changed since the plan was made."
