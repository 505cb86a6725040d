import json

import pytest

from executor.policy.load import load_policy
from tests.cli.test_history import executor


@pytest.mark.parametrize("policy", ["default", "networked", "strict", "read-only"])
def test_show_prints_every_setting(tmp_path, policy):
    lines = executor(tmp_path, "policy", "show", policy).splitlines()
    assert {"limits.disk_bytes = 21474836480", "require_registered_providers", "narrow"} <= {
        *lines,
        *(line.partition(" = ")[0] for line in lines),
    }
    assert (
        json.loads(executor(tmp_path, "policy", "show", policy, "--json"))["limits"]["disk_bytes"] == 20 << 30
    )


def test_approvals_are_bound_to_a_disk_limit_only_where_it_is_not_the_default(policy_file):
    assert "disk_bytes" not in load_policy("default").model_dump_json()
    assert '"disk_bytes":1024' in load_policy(policy_file('[limits]\ndisk_bytes = "1 KiB"')).model_dump_json()
