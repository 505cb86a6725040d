"""A value that a policy cannot mean is refused when the file is read, with what to write instead."""

import pytest

from executor import PolicyError
from executor.policy.load import load_policy

HOST = '[[profiles.networked.hosts]]\nurl = "https://api.test"\n'


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ('[[profiles.networked.hosts]]\nurl = "tcp://*.test:5432"', "one host and a port"),
        (HOST + 'ca_file = "ca.pem"', "starts with / or ~/"),
        (HOST + 'reads = ["search"]', "a method and a path"),
        (HOST + 'credential = { env = "A B" }', "not a variable name"),
        (HOST + 'credential = { env = "A", header = "X: y" }', "a header's name"),
        (HOST + 'credential = { env = "A", header = "X", username = "ada" }', "takes no header or prefix"),
        ('[profiles.networked]\nproxy = "socks5://proxy.test:1080"', "http://HOST:PORT"),
        ('[tags.money]\nhosts = ["two words"]', "write a host"),
    ],
)
def test_a_bad_value_is_refused_with_advice(policy_file, settings, words):
    with pytest.raises(PolicyError, match=words):
        load_policy(policy_file(f'version = 1\nextends = "networked"\n{settings}'))
