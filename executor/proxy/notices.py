"""What an agent is told about the network. Programs hide the proxy's answers, so the result repeats them."""

from collections import Counter
from collections.abc import Iterable

from executor.model.network import Request, split_url
from executor.model.plan import ISOLATED, Plan, Rule
from executor.model.text import printable
from executor.policy.gate import setting_of
from executor.policy.network import INDEX_PRESETS, allow_line
from executor.policy.schema import Policy

_SHOWN = 6


def _about(request: Request, policy: Policy) -> str:
    place = split_url(request.url)
    if request.permit:
        return (
            f"The proxy refused a write that is not approved, and sent nothing: {request.permit}. "
            "Once the user approves it, the same command passes once."
        )
    if request.unlisted and place:
        advice = allow_line(str(place[0]), policy.name)
        return f"The proxy refused {place[0]}, as the policy does not list what was asked for. {advice}"
    if not request.allowed:
        return f"The proxy refused {request.method} {request.url}: {request.reason}."
    return f"{request.method} {request.url} gave {request.status}: {request.reason}."


def about_requests(requests: Iterable[Request], policy: Policy) -> list[str]:
    counts = Counter(_about(request, policy) for request in requests if request.reason)
    told = [
        f"{sentence} ({count:,} times)" if count > 1 else sentence
        for sentence, count in list(counts.items())[:_SHOWN]
    ]
    if len(counts) > _SHOWN:
        told.append(f"{len(counts) - _SHOWN:,} more are in the result's requests.")
    return [printable(sentence) for sentence in told]


def about_failure(plan: Plan, requests: Iterable[Request], policy: Policy) -> list[str]:
    """For the hosts that a failed command was not given."""
    told: dict[str, None] = {}
    refused = {str(place[0]) for request in requests if (place := split_url(request.url))}
    for fact in (*plan.facts_under(Rule.EXTERNAL_READ), *plan.facts_under(Rule.EXTERNAL_WRITE)):
        reach, is_isolated = fact.reach, setting_of(fact, policy)[1] == ISOLATED
        if reach is None or reach.origin in refused or (reach.profile and not is_isolated):
            continue
        if reach.preset in INDEX_PRESETS and not reach.origin:
            advice = (
                "With `--policy networked` it can read the user's package indexes: ask the user for that."
            )
        elif reach.origin and not is_isolated:
            advice = f"Policy {policy.name} does not list it. {allow_line(reach.origin, policy.name)}"
        elif reach.origin and policy.name == "default":
            advice = allow_line(reach.origin, policy.name)
        else:
            advice = 'Ask the user to do that part, or to list the host in a policy that extends "networked".'
        start = "The sandbox has no network, so this" if plan.profile == ISOLATED else "This"
        told[printable(f"{start} could not reach {fact.effect.target or 'its host'}. {advice}")] = None
    return list(told)[:_SHOWN]
