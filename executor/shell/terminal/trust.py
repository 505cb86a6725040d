"""What a line may be given on the shell's word alone.

Opening a terminal takes leave to run unknown code, so a false report of a line must gain nothing beyond that.
"""

from executor.model.plan import ISOLATED, Decision, Fact, Plan, Rule
from executor.policy.capabilities import guarded_tags
from executor.policy.network import NETWORKED
from executor.policy.schema import Policy


def _exceeds(fact: Fact, policy: Policy) -> bool:
    if fact.rule in (Rule.UNCOVERED_CHANGE, Rule.DELETE_WORKSPACE):
        return True
    if fact.rule is Rule.UNKNOWN_CODE or not (fact.reach and fact.reach.profile):
        return False
    if fact.rule is not Rule.EXTERNAL_READ or fact.reach.profile != NETWORKED:
        return True
    hosts = [
        host for host in policy.profiles.networked.hosts if host.url in fact.reach.hosts or fact.reach.indexes
    ]
    return any(host.credential and not host.credential.unknown_code for host in hosts)


def needs_the_persons_word(plan: Plan, policy: Policy) -> bool:
    """Whether the gate would, unasked, give this plan a credential, a host or a mount that unknown code lacks."""
    if plan.decision is not Decision.RUN:
        return False
    if not guarded_tags(policy).keys().isdisjoint(plan.capabilities):
        return True
    isolated = plan.profile == ISOLATED
    return any(_exceeds(each.fact, policy) for each in plan.findings if not (isolated and each.fact.reach))
