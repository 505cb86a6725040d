import pytest

from executor.secrets.detection import holds_secret, variable_holds_secret, without_git_credentials
from tests.support import git

KEY = b"-----BEGIN RSA PRIVATE KEY-----\r\n"


@pytest.mark.parametrize(
    ("name", "head", "secret"),
    [
        (".env", b"", True),
        (".ENV.local", b"A=1", True),
        ("prod.env", b"A=1", True),
        (".env.example", b"A=1", False),
        (".env.local.sample", b"A=1", False),
        ("example.env", b"A=1", False),
        ("secrets.yml", b"production:\n  secret_key_base: abc", True),
        ("secrets.example.yml", b"production:\n  secret_key_base: abc", False),
        ("terraform.tfstate", b"{}", True),
        ("terraform.tfstate.backup", b"{}", True),
        ("id_rsa", KEY, True),
        ("id_rsa.pub", b"ssh-rsa AAAA", False),
        ("tls.key", b"\xef\xbb\xbf" + KEY, True),
        ("example.com.key", KEY, True),
        ("cert.pem", b"-----BEGIN CERTIFICATE-----", False),
        ("slides.key", b"PK\x03\x04", False),
        (".npmrc", b"save-exact=true", False),
        (".npmrc", b"//r.example/:_authToken=${NPM_TOKEN}", False),
        (".npmrc", b"//r.example/:_authToken=abc", True),
        ("credentials", b"[default]\naws_secret_access_key = abc", True),
        ("credentials", b"api_key = abc", True),
        ("service-account.json", b'{"private_key": "-----BEGIN PRIVATE KEY-----"}', True),
        ("config.json", b'{"auths": {"r.example": {"auth": "dXNlcjpwYXNz"}}}', True),
        ("config.json", b'{"auth": "basic"}', False),
        (
            "config",
            b'[remote "origin"]\n\turl = git@git.example.com:a.git\n\turl = ssh://git@git.example.com/a',
            False,
        ),
        ("config", b'[branch "fix-token"]\n\tmerge = refs/heads/fix-token\n', False),
        ("environment.py", b"", False),
    ],
)
def test_which_files_hold_a_secret(name, head, secret):
    assert holds_secret(name, head) is secret


@pytest.mark.parametrize(
    "line",
    [
        b"url = https://user:s3cret@git.example.com/a",
        b"url = https://s3cret@git.example.com/a",
        b'[url "https://x:s3cret@git.example.com/"]',
        b"ExtraHeader = Authorization: Bearer \\\n s3cret",
        b"proxy = socks5://user:s3cret@proxy.example.com",
        b"smtpPass = s3cret",
        b"oauth-token = s3cret",
        b"passphrase = s3cret",
        b"accessKey = s3cret",
        b'helper = "!f() { echo password=s3cret; }; f"',
    ],
)
def test_git_credentials_are_taken_out(tmp_path, line):
    config = b"[core]\n\tbare = false\n[section]\n" + line + b"\n[user]\n\tname = Kept\n"
    assert holds_secret("config", config)
    (tmp_path / "config").write_bytes(without_git_credentials(config))
    listing = git(tmp_path, "config", "-f", "config", "-l")
    assert "s3cret" not in listing
    assert "user.name=Kept" in listing


def test_which_variables_hold_a_secret():
    secret = {
        "GITHUB_TOKEN": "x",
        "PGPASSWORD": "x",
        "AWS_SECRET_ACCESS_KEY": "x",
        "DB": "postgres://u:p@db/x",
    }
    harmless = {"GPG_KEY": "A035C8C1", "PYTHON_SHA256": "ab12", "PATH": "/bin", "TOKENIZERS_PARALLELISM": "0"}
    assert all(variable_holds_secret(*pair) for pair in secret.items())
    assert not any(variable_holds_secret(*pair) for pair in harmless.items())
