"""Only allow-listed settings are written for the sandbox, and logins are masked wherever they stand."""

import json
import re
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor.workspace.tools.credentials import without_logins
from executor.workspace.tools.places import Places
from executor.workspace.tools.settings import UserSettings, allowed_toml
from tests.tools.homes import SECRET, home, lay

__all__ = ["home"]

LOGIN = f"https://ada:{SECRET}@mirror.example.com/a"
SETTINGS = {
    ".npmrc": f"registry={LOGIN}\n@team:registry=https://npm.fury.io/{SECRET}/team\n_auth={SECRET}\nsave-exact=true\n",
    ".cargo/config.toml": f'[env]\nA = "{SECRET}"\n[registries.team]\nindex = "{LOGIN}"\ntoken = "{SECRET}"\n',
    ".config/uv/uv.toml": f'publish-token = "{SECRET}"\n[[index]]\nurl = "{LOGIN}"\n',
    ".config/go/env": f"GOPROXY={LOGIN},direct\nGOAUTH={SECRET}\n",
    ".config/mise/config.toml": f'[env]\nA = "{SECRET}"\n[tools]\nnode = "22"\n',
    ".gradle/gradle.properties": f"org.gradle.caching=true\nnexusPassword={SECRET}\n",
    ".condarc": f"channels:\n  - conda-forge # first\n  - {LOGIN}\n  - https://a.example/t/{SECRET}/b\na: b\n",
    ".m2/settings.xml": f"""<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0"><!-- {SECRET} -->
        <mirrors><mirror><id>a</id><url>{LOGIN}</url></mirror></mirrors>
        <profiles><profile><id>b</id><properties><sonar.login>{SECRET}</sonar.login></properties></profile></profiles>
        </settings>""",
}


def read(project):
    settings = UserSettings(Places((str(project),)))
    settings.read()
    return {**settings.files, "cargo": settings.cargo, "npm": settings.npm_registries}


@pytest.mark.parametrize("start, end", [("", "\n"), ("\ufeff", "\r\n")])
def test_mirrors_are_kept_and_credentials_are_not(home, project, start, end):
    lay(home, {name: (start + text.replace("\n", end)).encode() for name, text in SETTINGS.items()})
    written = read(project)
    assert SECRET not in str(written)
    with_mirror = {name for name, text in written.items() if "https://mirror.example.com/a" in text}
    assert with_mirror == {
        "npm",
        "cargo",
        ".config/uv/uv.toml",
        ".config/go/env",
        ".condarc",
        ".m2/settings.xml",
    }
    assert written[".npmrc"] == "save-exact=true\n"
    assert written[".condarc"] == 'channels: ["conda-forge", "https://mirror.example.com/a"]\n'
    assert tomllib.loads(written[".config/mise/config.toml"]) == {"tools": {"node": "22"}}


def test_damaged_settings_are_passed_over(home, project):
    lay(home, dict.fromkeys(SETTINGS, b"\xff[[<\0=\n"))
    assert not any(read(project).values())


text = st.text(
    st.characters(min_codepoint=1, max_codepoint=0x2FF, exclude_characters=":=/"), min_size=1, max_size=8
)
tables = st.recursive(
    text | st.booleans() | st.integers(0, 99),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3) | st.dictionaries(text, inner, min_size=1, max_size=3)
    ),
    max_leaves=8,
)


@given(st.dictionaries(text, tables, max_size=3))
def test_what_is_allowed_reads_back_the_same(table):
    assert json.dumps(tomllib.loads(allowed_toml(table, re.compile("(?s).*")))) == json.dumps(table)
    assert allowed_toml(table, re.compile("(?!)")) == ""


FORMS = (
    "https://ada:{}@a.example/b",
    "git+https://{}@a.example/b",
    "ssh://ada:{}@a.example/b",
    "https\\://ada\\:{}@a.example/b",
    "https://a.example/t/{}/b",
    "https://a.example/b?access_token={}&c",
    "Authorization: Bearer 1{} ",
)


@given(
    st.sampled_from(FORMS),
    st.text("abcdefABCDEF0123456789", min_size=16, max_size=80),
    st.binary(),
    st.binary(),
)
def test_a_login_is_masked_among_any_bytes_and_the_length_stays(form, secret, before, after):
    content = before + form.format(secret).encode() + after
    masked = without_logins(content)
    assert (
        len(masked) == len(content) and secret.encode() not in masked[len(before) : len(content) - len(after)]
    )


@pytest.mark.parametrize(
    "url",
    [
        b"https://registry.example/@scope/a",
        b"ssh://git@a.example/b",
        b"Basic understanding",
        b"https://$USER:$TOKEN@a.example",
        b"f(token=self.settings.api_token)",
    ],
)
def test_text_without_a_login_is_left_alone(url):
    assert without_logins(url) == url
