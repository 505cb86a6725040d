"""Credentials go out only where they belong, and never come back."""

import base64
import gzip
import json
import zlib
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor import PolicyError
from executor.proxy.messages import inflated
from executor.secrets.masking import Masker
from tests.proxy.fixtures import BEARER
from tests.proxy.servers import TOKEN

URL = "http://api.test"
LOGIN = base64.b64encode(f"me:{TOKEN}".encode()).decode()
READ = f"curl {URL}/"


@pytest.mark.parametrize(
    ("credential", "header", "value"),
    [('file = "{file}"', "authorization", f"Bearer {TOKEN}"),
     ('command = ["cat", "{file}"], header = "X-Key"', "x-key", TOKEN),
     ('env = "API_TOKEN", prefix = "token "', "authorization", f"token {TOKEN}"),
     ('env = "API_TOKEN", username = "me"', "authorization", f"Basic {LOGIN}")],
)  # fmt: skip
def test_each_source_and_scheme(rig, entry, serve, outside, credential, header, value):
    (outside / "token").write_text(f"\ufeff{TOKEN}\r\n\r\n")
    server = serve(lambda arrival: (200, {}, arrival.headers[header].encode()))
    made = rig(entry(URL, server, f"credential = {{ {credential.format(file=outside / 'token')} }}"))
    response = made.grant(READ).ask("GET", f"{URL}/", headers={header: "the client's own"})
    assert server.log[0].headers[header] == value and b"*" * len(TOKEN) in response.content
    assert made.network.secrets() == [TOKEN]


def test_a_credential_is_scoped_to_its_path_and_withheld_from_unknown_code(rig, entry, serve):
    server = serve(lambda arrival: (200 if "authorization" in arrival.headers else 401, {}, b""))
    made = rig(entry(URL, server), entry(f"{URL}/private", server, BEARER))
    client = made.grant(READ)
    paths = ("/private/a", "/public", "/private/../public", "/privateer")
    assert [client.status("GET", URL + path) for path in paths] == [200, 401, 403, 401]
    for command in ("make", f"{READ}; make", "yarn", "pip install x"):
        client = made.grant(command)
        placeholder = client.grant.variables(1, {})["API_TOKEN"]
        assert (
            client.status("GET", f"{URL}/private", headers={"Authorization": f"Bearer {placeholder}"}) == 401
        )
        assert "unknown_code = true" in made.network.notices(client.grant.take_requests())[0]


def test_beside_unknown_code_only_the_url_that_the_text_reads_gets_the_credential(rig, entry, serve):
    server = serve(lambda arrival: (200 if "authorization" in arrival.headers else 401, {}, b""))
    client = rig(entry(URL, server, BEARER)).grant(f"curl {URL}/me | ./format")
    assert [client.status("GET", URL + path) for path in ("/me?page=2", "/me/keys", "/")] == [200, 401, 401]
    client = rig(entry(URL, server, BEARER)).grant(f"git clone {URL}/app && make")
    paths = (
        "/app.git/info/refs?service=git-upload-pack",
        "/b/info/refs?service=git-upload-pack",
        "/app/info/lfs/../../../me",
    )
    assert [client.status("GET", URL + path) for path in paths] == [200, 401, 401]


@pytest.mark.parametrize(
    ("credential", "words"),
    [('env = "NOT_SET_ANYWHERE"', "NOT_SET_ANYWHERE is empty or not set"),
     ('file = "{outside}/missing"', "No such file"),
     ('file = "{outside}/two-lines"', "one line"),
     ('file = "{outside}/project/link"', "lies in the workspace"),
     ('command = ["{outside}/project/link"]', "lies in the workspace"),
     ('command = ["sh", "-c", "echo $API_TOKEN; exit 3"]', "exited with 3")],
)  # fmt: skip
def test_a_credential_that_cannot_be_had_stops_the_command(rig, entry, outside, project, credential, words):
    (outside / "two-lines").write_text(f"{TOKEN}\nX-Other: header")
    (project / "link").symlink_to(outside / "two-lines")
    with pytest.raises(PolicyError, match=words) as raised:
        rig(entry(URL, None, f"credential = {{ {credential.format(outside=outside)} }}")).grant(READ)
    assert TOKEN not in str(raised.value)


def test_an_echo_is_masked_in_every_form(rig, entry, serve):
    token = TOKEN.encode()
    replies = {
        "/gzip": (200, {"Content-Encoding": "gzip"}, gzip.compress(b"<") + gzip.compress(token)),
        "/deflate": (200, {"Content-Encoding": "deflate"}, zlib.compress(token)),
        "/base64": (200, {}, base64.b64encode(b"Bearer " + token)),
        "/json": (200, {}, json.dumps(TOKEN).replace("/", "\\/").encode()),
        "/header": (302, {"Location": f"/next?t={TOKEN}", "Set-Cookie": "session=1"}, b"*" * 30),
        "/brotli": (200, {"Content-Encoding": "br"}, token),
        "/part": (206, {}, token[:9]),
    }
    server = serve(lambda arrival: replies[arrival.target])
    client = rig(entry(URL, server, BEARER)).grant(READ)
    for path in replies:
        response = client.ask("GET", URL + path, headers={"Range": "bytes=0-8", "Accept-Encoding": "br"})
        assert response.status == 502 if path in ("/brotli", "/part") else b"*" * 30 in response.content
        assert TOKEN[:9] not in f"{response.headers}{response.content}" and "session" not in str(
            response.headers
        )
    assert {(a.headers.get("range"), a.headers["accept-encoding"]) for a in server.log} == {
        (None, "identity")
    }


@given(st.binary(max_size=9), st.binary(max_size=9), st.booleans(), st.lists(st.integers(0, 70)))
def test_a_secret_is_found_wherever_the_stream_is_cut(before, after, encoded, cuts):
    plain = before + TOKEN.encode() + after
    text, masker = base64.urlsafe_b64encode(plain) if encoded else plain, Masker([TOKEN])
    ends = [0, *sorted(cuts), len(text)]
    masked = b"".join(masker.stream(text[start:end] for start, end in pairwise(ends)))
    assert masked == masker.mask(text) and len(masked) == len(text) and b"*" * len(TOKEN) in masked


def test_streams_are_not_held_back_and_not_inflated_all_at_once():
    assert next(Masker([TOKEN]).stream([b"data: 1\n\n"])) == b"data: 1\n\n"
    sizes = [len(piece) for piece in inflated([gzip.compress(bytes(5_000_000))])]
    assert sum(sizes) == 5_000_000 and max(sizes) < 1_000_000


def test_minting_a_token_is_denied_until_it_is_listed(rig, entry, serve):
    server = serve()
    client = rig(entry(URL, server, BEARER)).grant(f"curl -X POST {URL}/oauth/token")
    for method, path in (
        ("POST", "/oauth/token"),
        ("POST", "/app/installations/1/access_tokens/"),
        ("GET", "/%74oken"),
    ):
        assert client.status(method, URL + path) == 403 and not client.last.approvable
    client = rig(entry(URL, server, BEARER, 'minting = ["/oauth/*"]')).grant(
        f"curl -X POST {URL}/oauth/token"
    )
    assert (client.status("POST", f"{URL}/oauth/token"), server.seen) == (200, ["POST /oauth/token"])


def test_a_record_holds_no_secret(rig, entry, serve):
    client = rig(entry(URL, serve(), BEARER)).grant(READ)
    client.ask("GET", f"{URL}/a?X-Signature=abcdef&page=2")
    client.ask("PUT", f"{URL}/{TOKEN}", TOKEN.encode())
    records = json.dumps([request.to_dict() for request in client.grant.take_requests()])
    assert TOKEN not in records and "abcdef" not in records and "page=2" in records


def test_verification_finds_a_secret_that_would_go_inside(rig, entry):
    network = rig(entry(URL, None, BEARER)).network
    assert network.checks({"A": "b"}, {"c": b"d"})[1].status == "passed"
    for given_ in (({"GREETING": f"hi {TOKEN}"}, {}), ({}, {"GREETING": base64.b64encode(TOKEN.encode())})):
        check = network.checks(*given_)[1]
        assert (check.status, check.observed) == ("failed", "found in GREETING")
