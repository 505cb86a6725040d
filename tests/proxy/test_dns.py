import socket
import struct

from hypothesis import given
from hypothesis import strategies as st

from executor.proxy.dns import MAX_NAMES, AddressBook, parse_query

HEADER = struct.pack("!6H", 7, 0x0100, 1, 0, 0, 0)


@given(st.lists(st.from_regex(r"[A-Za-z0-9-]{1,30}", fullmatch=True), min_size=1, max_size=6), st.booleans())
def test_an_answer_repeats_the_question_and_has_an_address_only_for_ipv4(labels, is_ipv4):
    question = b"".join(bytes([len(label)]) + label.encode() for label in labels)
    question += struct.pack("!BHH", 0, 1 if is_ipv4 else 28, 1)
    query = parse_query(HEADER + question + b"an extension")
    assert query.name == ".".join(labels).lower()
    found, missing = query.answer("127.78.0.9"), query.answer(None)
    assert struct.unpack_from("!4H", found) == (7, 0x8180, 1, int(is_ipv4))
    assert found[12:].startswith(question) and found.endswith(socket.inet_aton("127.78.0.9")) == is_ipv4
    assert missing == struct.pack("!6H", 7, 0x8183, 1, 0, 0, 0) + question


@given(st.binary(max_size=80))
def test_any_bytes_give_a_plain_name_or_none(data):
    for packet in (data, HEADER + data):
        query = parse_query(packet)
        assert query is None or set(query.name) <= set("abcdefghijklmnopqrstuvwxyz0123456789._-")


def test_each_name_has_one_address_of_its_own():
    book = AddressBook({"db.test": "127.77.0.1"})
    addresses = {f"{number}.test": book.address_of(f"{number}.test") for number in range(MAX_NAMES - 1)}
    assert all(book.name_at((address, 443)) == name for name, address in addresses.items())
    assert book.address_of("more.test") is None and book.address_of("db.test") == "127.77.0.1"
