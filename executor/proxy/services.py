"""Which of the host's services each effect gets.

A service is granted by the policy's listing it. Only what is known to destroy data there is put to the gate.
"""

import re
from collections.abc import Iterator

from executor.model.effects import Classification, Effect, EffectKind
from executor.model.network import Reach, split_url
from executor.model.plan import Fact, Rule
from executor.policy.network import DEFAULT_PORTS, NETWORKED, Profiles

_NUMBER = re.compile(r"(?<![\w.])\d{2,5}(?![\w.])")
_MAX_TEXT = 4096


def _ports_named(effect: Effect, classification: Classification) -> tuple[set[int], bool]:
    """The ports that the effect may mean, and whether it can mean no other."""
    calls = [call for call in classification.calls if call.effect == effect]
    places = [split_url(word or "") for call in calls for word in call.operands]
    if places and all(places):
        return {place[0].port for place in places if place}, True
    start, end = effect.span
    words = [word or "" for call in calls for word in call.words]
    text = " ".join([classification.text[start : min(end, start + _MAX_TEXT)], *words])
    usual = {DEFAULT_PORTS.get(call.title.partition(" ")[0], 0) for call in calls}
    return usual | set(map(int, _NUMBER.findall(text))), False


def service_facts(fact: Fact, classification: Classification, profiles: Profiles) -> Iterator[Fact]:
    """For an effect on loopback or on an untold host: one fact for each profile whose services it gets.

    A profile other than `networked` gives only a service whose port the command names.
    """
    effect = fact.effect
    ports, is_certain = _ports_named(effect, classification)
    for name, profile in profiles.by_name().items():
        gives_all = name == NETWORKED and not is_certain
        urls = tuple(service.url for service in profile.services if gives_all or service.port in ports)
        if not urls:
            continue
        if effect in classification.erasures:
            detail = f"it can reach {', '.join(url.removeprefix('tcp://') for url in urls)} on the host"
            yield Fact(effect, Rule.EXTERNAL_WRITE, detail, reach=Reach(name, urls))
        else:
            rule = Rule.LOCAL_READ if effect.kind is EffectKind.FETCH else Rule.UNDOABLE_CHANGE
            yield Fact(effect, rule, reach=Reach(name, urls))
