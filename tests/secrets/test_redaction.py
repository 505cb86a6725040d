import base64
import json
import time
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor.secrets.redaction import MARK, Redactor

# Joined here, so that no scanner takes this file for a leak.
BODY = "Ab1Cd2Ef3Gh4" * 3
TOKENS = [
    prefix + BODY
    for prefix in ("ghp_", "github_pat_", "glpat-", "xoxb-", "sk-ant-", "sk_live_", "hf_", "npm_")
]
TOKENS += ["AKIA" + "ABCDEFGH12345678", f"eyJ{BODY}.eyJ{BODY}.{BODY}"]


@pytest.mark.parametrize("token", TOKENS)
def test_token_shapes(token):
    assert Redactor().text(f"deploy --with '{token}'; ls") == f"deploy --with '{MARK}'; ls"


@pytest.mark.parametrize(
    "text",
    [
        "psql postgresql://app:@@@db.test/shop",
        "git clone 'https://me:@@@git.test/a.git' b",
        "curl -H 'Authorization: Bearer @@' https://api.test",
        'curl -H "X-Api-Key: @@" https://api.test',
        "curl -u me:@@ https://api.test",
        "curl 'https://api.test/?access_token=@@&page=2'",
        "PGPASSWORD=@@ psql",
        "export AWS_SECRET_ACCESS_KEY='@@'",
        "mysql -u root -p@@ shop",
        "login --password @@ --quiet",
        '{"password": "@@", "user": "me"}',
        "connect(password = '@@')",
        "ALTER ROLE app WITH PASSWORD '@@'",
        "CREATE USER app IDENTIFIED BY '@@'",
        "-----BEGIN RSA PRIVATE" + " KEY-----@@\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_passwords_in_their_usual_places(text):
    assert Redactor().text(text.replace("@@", "hunter2hunter2+x", 1)) == text.replace("@@", MARK, 1)


@pytest.mark.parametrize(
    "text",
    [
        "git commit -m 'risk-assessment-for-the-quarter'; mkdir -p a/b",
        'curl -H "Authorization: Bearer $API_TOKEN" https://api.test:8443/a@b',
        "TOKEN=$(rm -rf src)",
        'TOKEN="$(rm${IFS}-rf${IFS}src)"',
        "TOKEN=`rm -rf src`",
        "echo x://a:$(reboot)@b",
        "echo x://a:b;rm${IFS}-r${IFS}src;@b",
        "echo password '; rm -rf src; '",
        "echo -----BEGIN PRIVATE" + " KEY-----\nrm -rf src\n# -----END PRIVATE KEY-----",
    ],
)
def test_ordinary_text_stays_and_a_command_cannot_pose_as_a_secret(text):
    assert Redactor().text(text) == text


@given(st.text(min_size=12, max_size=40), st.binary(max_size=5), st.binary(max_size=5))
def test_a_configured_value_goes_in_every_encoding(secret, before, after):
    redactor, raw = Redactor([secret]), secret.encode()
    for form in (secret, quote(secret, safe=""), raw.hex(), json.dumps(secret)[1:-1]):
        assert form not in redactor.text(f"a {form} b")
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        left = redactor.text(encode(before + raw + after).decode())
        assert len(left.replace(MARK, "")) <= (len(before + after) + 5) * 4 // 3 + 2


@pytest.mark.parametrize(
    "unit",
    [
        "://a:",
        "token=",
        "eyJaaaaaaaaa-",
        "password '",
        "PRIVATE KEY----- a",
        "curl -u a",
        "A_KEY=",
        "&a_key=",
        "Private-Lines: 1 a",
    ],
)
def test_repetition_does_not_make_it_quadratic(unit):
    started = time.process_time()
    Redactor().text(unit * (400_000 // len(unit)))
    assert time.process_time() - started < 10
