"""What one of detection, redaction and masking knows for a secret, the others know too."""

import json
import shlex
from urllib.parse import quote_plus

import pytest

from executor.secrets.detection import variable_holds_secret
from executor.secrets.masking import Masker, mask_query
from executor.secrets.redaction import MARK, Redactor

BODY = "Ab1Cd2Ef3Gh4" * 3
PREFIXES = [
    "ghp_",
    "xoxe-",
    "xapp-",
    "sk_live_",
    "rk_test_",
    "whsec_",
    "pypi-Ag",
    "AIza",
    "ya29.",
    "dop_v1_",
    "shpat_",
    "SG.",
    "npm_",
]


@pytest.mark.parametrize("token", [*(prefix + BODY for prefix in PREFIXES), f"eyJ{BODY}.eyJ{BODY}.{BODY}"])
def test_a_token_is_known_under_any_name(token):
    assert variable_holds_secret("SETTING", token)
    assert Redactor().text(f"use {token}") == f"use {MARK}"


@pytest.mark.parametrize(
    "name",
    [
        "MYSQL_PWD",
        "NGROK_AUTHTOKEN",
        "CLIENTSECRET",
        "MINIO_ACCESSKEY",
        "DB_PASS",
        "GITHUB_PAT",
        "STRIPE_KEY",
        "APP_CREDENTIALS",
        "DB_PASSWD",
        "SSH_PASSPHRASE",
    ],
)
def test_a_name_is_known_in_a_variable_a_command_and_a_query(name):
    assert variable_holds_secret(name, "hunter2")
    assert Redactor().text(f"{name}=hunter2 make") == f"{name}={MARK} make"
    assert mask_query(f"/a?{name.lower()}=hunter2&page=2") == f"/a?{name.lower()}=***&page=2"


@pytest.mark.parametrize("name", ["sig", "key", "jwt", "pwd", "pass", "X-Amz-Credential"])
def test_a_signed_link_is_known_in_a_command_and_a_request(name):
    url = f"https://a.test/?page=2&{name}={BODY}"
    assert Redactor().text(f"curl '{url}'") == f"curl '{url.replace(BODY, MARK)}'"
    assert mask_query(url) == url.replace(BODY, "***")


def test_a_masked_request_needs_no_redaction():
    """A refused write enters the queue of approvals only if redaction leaves its URL alone."""
    url = mask_query(f"https://a.test/?token={BODY}&key={BODY}&signature={BODY}")
    assert BODY not in url and Redactor().text(url) == url


def test_a_known_value_goes_in_the_same_spellings():
    secret = "it's a/secret+value"
    for form in (
        quote_plus(secret),
        secret.encode().hex().upper(),
        json.dumps(secret)[1:-1].replace("/", "\\/"),
        shlex.quote(secret).strip("'"),
        secret.replace("'", "''"),
    ):
        assert Redactor([secret]).text(form) == MARK
        assert Masker([secret]).mask_text(form) == "*" * len(form)


def test_a_putty_key_is_redacted():
    text = f"PuTTY-User-Key-File-3: ssh-rsa\nPrivate-Lines: 2\n{BODY}\nAb==\nPrivate-MAC: 0"
    assert variable_holds_secret("SETTING", text)
    assert Redactor().text(text) == text.replace(f"\n{BODY}\nAb==", MARK)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PWD", "/work"),
        ("OLDPWD", "/work"),
        ("BYPASS", "1"),
        ("JWT_ISSUER", "me"),
        ("PIP_INDEX_URL", "https://pypi-mirror-for-the-team.example.com/simple"),
        ("MIRROR", "https://sk-mirror.internal.example.com"),
    ],
)
def test_ordinary_variables_are_no_secrets(name, value):
    assert not variable_holds_secret(name, value)


@pytest.mark.parametrize(
    "text",
    [
        "sorted(rows, key=len, sort_key=name)",
        "SSH_KEY=~/.ssh/id APP_CREDENTIALS=/etc/app.json deploy",
        "curl -X DELETE 'https://a.test/kv?key=users'",
        "DB_PASS=$(rm -rf src)",
        "true &key=$(rm${IFS}-rf${IFS}src)",
    ],
)
def test_ordinary_text_is_not_redacted(text):
    assert Redactor().text(text) == text
