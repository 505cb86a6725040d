import pytest

from executor.policy.load import load_policy
from tests.proxy.fixtures import NETWORKED, company_ca, entry, names, own_settings, serve  # noqa: F401
from tests.proxy.wire import Rig


@pytest.fixture
def rig(project, policy_file):
    rigs = []

    def open_(*parts, start=NETWORKED):
        rigs.append(Rig(load_policy(policy_file(start + "".join(parts))), project))
        return rigs[-1]

    yield open_
    for each in rigs:
        each.network.close()
