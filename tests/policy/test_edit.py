"""An edit is checked as the file that it would be, before anything is written."""

import pytest

from executor import PolicyError
from executor.policy.edit import allow_host, create_policy, heading

HOST = {"url": "https://api.example.com"}


def test_an_edit_keeps_the_mode_and_gives_the_policy_its_own_name(tmp_path):
    path = tmp_path / "policy.toml"
    assert create_policy(str(path), heading("default")).name == str(path)
    path.chmod(0o640)
    assert allow_host(str(path), "networked", HOST, "default").policy.name == str(path)
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(("name", "extends"), [("policy.toml", "missing.toml"), ("policy.json", "default")])
def test_a_policy_that_would_not_load_is_not_written(tmp_path, name, extends):
    with pytest.raises(PolicyError, match=f"(?s)^{tmp_path / name}: .*Nothing was changed"):
        allow_host(str(tmp_path / name), "networked", HOST, extends)
    assert list(tmp_path.iterdir()) == []
