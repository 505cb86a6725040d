"""URLs and the token scan, which need no server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor import InputError
from executor.sql.address import parse_address
from executor.sql.mentions import scan


@pytest.mark.parametrize(
    ("given_url", "shown"),
    [
        ("postgres://me:s%40cret@db:5433/shop", "postgresql://me@db:5433/shop"),
        (
            "postgresql+psycopg://me:s@cret@[::1]/shop?sslmode=require",
            "postgresql://me@[::1]/shop?sslmode=require",
        ),
        ("MariaDB://me@db/shop?password=s%40cret", "mysql://me@db/shop"),
    ],
)
def test_the_password_is_taken_out_of_the_url(given_url, shown):
    address = parse_address(given_url)
    assert (address.url, address.secrets) == (shown, {"password": "s@cret"}) and "cret" not in repr(address)


@pytest.mark.parametrize("mark", "/?#[")
def test_a_password_that_would_be_misread_is_refused_and_not_repeated(mark):
    with pytest.raises(InputError) as caught:
        parse_address(f"postgresql://me:hunter{mark}2@db/shop")
    assert "hunter" not in str(caught.value)


DECOYS = {
    "postgres": [
        "'\\'",
        "E'\\''",
        "E'a'\n'\\''",
        "$a$ ' $$ $a$",
        "/* /* ' */ \" */",
        "-- '\r",
        '"\'"',
        "a$b$",
        "1e1",
    ],
    "mysql": ["'\\''", '"\\""', "`'`", "/* /* ' */", "# '\r'\n", "-- '\n", "1--1", "1e1"],
}


@given(st.data(), st.sampled_from(list(DECOYS)))
def test_no_quoting_hides_a_call_or_shows_one_that_is_quoted(data, dialect):
    before, after = (
        " , ".join(data.draw(st.lists(st.sampled_from(DECOYS[dialect]), max_size=4))) for _ in range(2)
    )
    found = scan(f"SELECT {before} , WiPe /* c */ () , 'other()' , {after}", dialect)
    assert (found.calls, found.murky) == ({"wipe"}, False)


def test_a_message_is_scrubbed_of_the_password_however_it_is_spelled():
    address = parse_address("postgresql://ada:it%27s%20made%2Fup@db/shop")
    for spelling in ("it's made/up", "it%27s%20made%2Fup", "it''s made/up", b"it's made/up".hex()):
        assert address.scrub(f"refused {spelling}.") == "refused ***."
