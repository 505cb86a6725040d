"""A write's HTTP method reaches the proxy as data, through every way in which code nests."""

import pytest

from executor import classify_shell

POST = "import requests; requests.post('https://api.test/a')"


@pytest.mark.parametrize(
    ("command", "methods"),
    [
        ("curl -d x https://api.test/a; curl -X delete https://api.test/a", ["POST", "DELETE"]),
        ("gh api -X PATCH repos/a/b", ["PATCH"]),
        ("cat > s.sh <<'E'\ncurl -T f https://api.test/a\nE\nbash s.sh", ["PUT"]),
        (f'python3 -c "{POST}"', ["POST"]),
        ("""python3 -c "import os; os.system('curl -d x https://api.test/a')" """, ["POST"]),
        ("curl https://api.test/a", []),
        ('curl -X "$METHOD" https://api.test/a', []),
        ("curl -H 'X-HTTP-Method: PUT' https://api.test/a", []),
    ],
)
def test_each_method_is_told_with_its_effect(command, methods):
    found = classify_shell(command)
    told = dict(found.methods)
    assert [told[effect] for effect in found.effects if effect in told] == methods
