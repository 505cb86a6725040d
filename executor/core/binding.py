"""What an approval or an authorisation is for. If any part of it changes, it is for something else."""

import hashlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

from executor.model.governance import digest
from executor.model.plan import Plan
from executor.model.result import Action
from executor.policy.capabilities import Actor

# Part -> its value or digest. A part's name completes "the ... has changed", and is stored in plans.
Binding = dict[str, str]

# The fingerprint of a file that is not there.
ABSENT = "absent"
FOLDER = "folder"
_SCRIPT, _INPUT, _EFFECTS = "script {}", "file {}", "list of effects"
_PARTS_SHOWN = 5


class ActionContext(NamedTuple):
    """All besides its text that decides what an action does. `scripts` and `inputs` give each path's fingerprint."""

    parts: Mapping[str, str]
    rules_digest: str = ""
    scripts: Mapping[str, str] = {}
    inputs: Mapping[str, str] = {}


def bind(
    action: Action, plan: Plan, actor: Actor, policy: str, context: ActionContext, staged: bool
) -> Binding:
    # A growing log would spoil every approval of a command that reads it, so inputs count only where they matter.
    inputs = context.inputs if staged or not plan.undoable else {}
    return {
        "text": digest([action.language, action.text]),
        "list of parameters": digest([action.parameters, hashlib.sha256(action.stdin).hexdigest()]),
        "target": actor.identity.target,
        "policy": policy,
        "set of rules": context.rules_digest,
        "provider": digest([actor.identity.name, actor.identity.runtime, actor.registration.digest]),
        "image": actor.identity.image,
        **context.parts,
        **{_SCRIPT.format(path): fingerprint for path, fingerprint in context.scripts.items()},
        **{_INPUT.format(path): fingerprint for path, fingerprint in inputs.items()},
        _EFFECTS: digest([finding.fact for finding in plan.findings]),
    }


def changed_parts(then: Binding, now: Binding, written: Collection[str] | None = None) -> tuple[str, ...]:
    """`written` holds the paths that earlier steps of the same plan changed, if any ran.

    They may have made this step's inputs, and even its script. A script that the plan did read must be the same.
    """
    if written is None:
        parts = list({**then, **now})
    else:
        made = set(map(_INPUT.format, written))
        made |= {part for part in map(_SCRIPT.format, written) if then.get(part) == ABSENT}
        parts = [part for part in then if part not in made and part != _EFFECTS]
    changed = tuple(part for part in parts if then.get(part) != now.get(part))
    # The effects follow from the other parts, and from the workspace.
    return tuple(part for part in changed if part != _EFFECTS) or changed


def explain_change(parts: tuple[str, ...]) -> str:
    more = f" and {len(parts) - _PARTS_SHOWN} more" if len(parts) > _PARTS_SHOWN else ""
    verb = "has" if len(parts) == 1 else "have"
    return f"the {', the '.join(parts[:_PARTS_SHOWN])}{more} {verb} changed since the plan was made."
