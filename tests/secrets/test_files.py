"""Secrets inside files: found, replaced without breaking the format, and masked for showing."""

import ast
import configparser
import json
import random
import string
import time
import tomllib
from xml.etree import ElementTree

import pytest
import yaml

from executor.secrets.files import PLACEHOLDER, has_secret, masked, stripped
from executor.secrets.redaction import Redactor


def made_up(seed, length=24):
    return "".join(random.Random(seed).choices(string.ascii_letters + string.digits, k=length))


VALUE = made_up(1)
TOKEN = "gh" + "p_" + VALUE + made_up(2, 12)
EDGE = "-----{} PRIVATE" + " KEY-----"
KEY = "\n".join(
    [EDGE.format("BEGIN"), made_up(3, 64), VALUE + made_up(4, 40), "Ab==", EDGE.format("END"), ""]
)


def ini(text):
    parser = configparser.ConfigParser()
    parser.read_string(text)
    return {name: dict(section) for name, section in parser.items()}


def keys(data):
    if isinstance(data, dict):
        return {key: keys(value) for key, value in data.items()}
    return [*map(keys, data)] if isinstance(data, list) else type(data)


PARSERS = {"json": json.loads, "yml": yaml.safe_load, "toml": tomllib.loads, "ini": ini, "pypirc": ini}
PARSERS |= {
    "py": lambda text: len(ast.parse(text).body),
    "xml": lambda text: len(ElementTree.fromstring(text)),
}
# Each has a secret at @@, and a port that must be kept.
FILES = [
    ("app.json", '{"port": 8080, "db": {"password": "@@"}}'),
    ("app.json", '{"port": 8080, "env": [{"name": "API_KEY", "value": "@@"}]}'),
    ("app.json", '{"port": 8080, "db": "Server=db;Password=@@;Pooling=true"}'),
    ("app.json", json.dumps({"port": 8080, "inner": json.dumps({"password": "@@"})})),
    ("app.json", json.dumps({"port": 8080, "signer": KEY})),
    ("secrets.json", '{"port": 8080, "pin": 4821, "maps": ["@@"], "on": true}\n'),
    ("app.yml", "port: 8080\npassword: @@ # ours\n"),
    ("app.yml", "port: 8080\ndb: {user: a, password: @@}\n"),
    ("app.yml", "port: 8080\nsecret: >-\n  @@\n"),
    ("app.yml", "port: 8080\nenv:\n  - name: DB_PASSWORD\n    value: @@\n"),
    ("app.yml", "port: 8080\nsigner: |\n  " + KEY.replace("\n", "\n  ")),
    ("app.yml", "kind: Secret\nport: 8080\ndata:\n  anything: @@\n"),
    (
        "secrets.yml",
        "a: &a\n  port: 8080\n  b: |\n    c: @@\n  d: [@@, {e: '@@'}]\nf:\n  <<: *a\n  g:\n  - @@\n# @@\n",
    ),
    ("app.toml", "port = 8080\n[db]\nurl = 'mysql://a:@@@db/a'\n"),
    ("secrets.toml", 'port = 8080\n[a.b]\nc = """\n@@\n"""\n[[d]]\ne = ["@@"]\n'),
    ("app.ini", "[a]\nport = 8080\npassword = @@\n"),
    (".pypirc", "[a]\nport = 8080\npassword: @@\n"),
    ("app.xml", "<a><port>8080</port><password><![CDATA[@@]]></password></a>"),
    ("app.xml", '<a port="8080"><add key="ApiKey" value="@@"/></a>'),
    ("app.xml", "<a port='8080'><key>ClientSecret</key>\n<string>@@</string></a>"),
    ("app.py", 'PORT = 8080\nMAPS_KEY: str = "@@"\nCOPY = "@@"\n'),
    (
        "app.py",
        "PORT = 8080\nSIGNER = (\n" + "".join(f'  "{line}\\n"\n' for line in KEY.splitlines()) + ")\n",
    ),
    ("app.php", "<?php $port = 8080; return ['password' => '@@'];"),
    ("app.py", 'PORT = 8080\nSECRET_KEY = (\n    "a$(b{c}9z&@@"\n)\n'),
    ("app.js", "listen(8080); const key = process.env.API_KEY ?? '@@';"),
    ("app.json", '{"port": 8080, "jwt": {"key": "@@"}}'),
    ("app.json", '{"port": 8080, "apiKeys": ["@@"]}'),
    ("app.yml", "port: 8080\npassword:\n  @@\n"),
    ("app.yml", "port: 8080\npassword: &shared @@\n"),
    ("app.sql", "-- 8080\nCREATE USER a IDENTIFIED BY '@@';"),
    (".envrc", "export PORT=8080 SECRET_FOR_APP=@@\n"),
    ("app.toml", 'port = 8080\nauth_token = "Mango2031!"\nsecret_key = "@@"\n'),
    ("app.properties", "port=8080\nmail.password=@@\n"),
    ("run.sh", "PORT=8080 DB_PASS=@@ ./serve\n"),
    ("Dockerfile.local", "EXPOSE 8080\nENV API_TOKEN @@\n"),
    ("notes.md", f"Port 8080, and use `{TOKEN}`.\n"),
    ("logins.csv", "port,password\n8080,@@\n"),
    (".env", f'PORT=8080\n# @@\nA="one\n@@"\nB=1 # @@\n@@\nC={KEY}D=https://@@@a.test/@@?b=@@\n@@=\n'),
]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
@pytest.mark.parametrize(("path", "form"), FILES)
def test_a_file_loses_its_secret_and_keeps_its_shape(path, form, encoding, newline):
    text = form.replace("@@", VALUE).replace("\n", newline)
    assert has_secret(path, text.encode(encoding))
    seen = stripped(path, text.encode(encoding)).content.decode(encoding)
    assert VALUE not in seen and "8080" in seen
    assert newline == "\n" or seen.count("\n") == seen.count("\r\n")
    if parse := PARSERS.get(path.rpartition(".")[2]):
        assert keys(parse(seen)) == keys(parse(text))


@pytest.mark.parametrize(("path", "form"), [row for row in FILES if not row[0].startswith((".", "secrets"))])
def test_what_is_found_in_a_file_is_masked_in_a_diff(path, form):
    [shown] = masked(path, form.replace("@@", VALUE))
    assert VALUE not in shown and "8080" in shown


@pytest.mark.parametrize(
    "text",
    [
        "<password>@@</password>",
        "define('DB_PASSWORD', '@@');",
        'MAPS_KEY = "@@"',
        "SECRET_KEY='a(b&@@)c'",
        KEY,
    ],
)
def test_what_is_found_in_a_file_is_redacted_in_a_command(text):
    assert VALUE not in Redactor().text(f"cat > file <<'END'\n{text.replace('@@', VALUE)}\nEND")


def test_an_env_file_keeps_only_what_is_plainly_harmless():
    kept = (
        "PORT=3000\nexport DEBUG=true\nNODE_ENV='production'\nDB_HOST=db.internal\nEMPTY=\nTOKEN_TTL=3600\n"
    )
    kept += "API_URL=http://localhost:8000/api/v1\nAPP_NAME=Shop\nGIT_CONFIG_KEY_0=http.extraHeader\n"
    text = (
        kept + "DB=postgres://app:plain@db:5432/shop?sslmode=require\nOTHER=plain\nPIN=4821\nPASSWORD=debug\n"
    )
    seen = stripped(".env", text.encode()).content.decode().partition("\n")[2]
    assert seen == kept + (
        "DB=postgres://app:executor-placeholder@db:5432/shop?sslmode=require\n"
        "OTHER=executor-placeholder\nPIN=0\nPASSWORD=executor-placeholder\n"
    )


@pytest.mark.parametrize(
    ("path", "text"), [("deploy", KEY), ("id_rsa", KEY), (".vault_pass", "plainwords\n")]
)
def test_a_key_file_is_one_line(path, text):
    assert has_secret(path, text.encode())
    assert stripped(path, text.encode()).content == PLACEHOLDER


@pytest.mark.parametrize("path", ["a.py", "a.js", "a.md", "script"])
@pytest.mark.parametrize(
    "line",
    [
        "token = next(it)",
        'check("password1", "password2")',
        '"generate-password": "^1.7.1-beta.2",',
        "password = form.password1",
        "secret = os.environ['SECRET']",
        "login(user, password=password)",
        'password = "${DB_PASSWORD}"',
        'TOKEN_KEY = "auth_token"',
        "if password == other_password2:",
        "url = f'postgres://{user}:{password}@db'",
        "class='sk-loading-spinner-container'",
        f"HEADER = '{EDGE.format('BEGIN')}'",
    ],
)
def test_ordinary_code_is_left_alone(path, line):
    assert not has_secret(path, line.encode())
    assert masked(path, line) == [line]


def test_a_value_that_is_secret_on_one_side_is_masked_on_both():
    assert VALUE not in "".join(masked("a.py", f'password = "{VALUE}"', f'other = "{VALUE}"'))


def test_no_scrambled_settings_file_keeps_a_secret():
    chance = random.Random(0)
    pieces = [
        "A",
        "=",
        ": ",
        "\n",
        "\r\n",
        '"',
        "'",
        " ",
        "#",
        "- ",
        "[",
        "]",
        "{",
        "}",
        "|",
        "\\",
        f" {VALUE} ",
    ]
    for _ in range(3000):
        text = "".join(chance.choices(pieces, k=12))
        for path in (".env", "secrets.yml", "secrets.toml", "secrets.json"):
            assert VALUE.encode() not in stripped(path, text.encode()).content, (path, text)


@pytest.mark.parametrize("path", ["a.txt", "a.yml", ".env", "secrets.yml"])
@pytest.mark.parametrize(
    "unit",
    [
        *(
            "token=",
            "key='",
            'key=\\"',
            "key>",
            "key> ",
            "://a:",
            "sk-",
            "eyJ",
            "a",
            " ",
            "\n",
            "- ",
            "a:",
            "[a",
        ),
        *(
            "key value",
            "key: (",
            "key:\n ",
            "key_",
            "mysql -p",
            "PRIVATE KEY----- ",
            "PRIVATE KEY-----Comment:",
            "-----BEGIN A-----",
            "bearer ",
            'A="\n',
        ),
    ],
)
def test_time_is_linear(path, unit):
    content = ("password: " + unit * (100_000 // len(unit))).encode()
    started = time.process_time()
    has_secret(path, content)
    stripped(path, content)
    assert time.process_time() - started < 2
