from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from executor.guest.protocol import Decoder, frame
from executor.shell.execution import OutputBuffer


@given(st.lists(st.lists(st.binary(), min_size=1)), st.integers(1, 50))
def test_messages_survive_any_chunking(messages, size):
    data, decoder, received = b"".join(frame(*message) for message in messages), Decoder(), []
    for at in range(0, len(data), size):
        decoder.feed(data[at : at + size])
        received += iter(decoder.next, None)
    assert received == messages


@given(st.binary())
def test_garbage_is_a_value_error_or_a_true_frame(data):
    decoder = Decoder()
    decoder.feed(framed := len(data).to_bytes(4) + data)
    with suppress(ValueError):
        assert frame(*decoder.next()) == framed


@given(st.lists(st.binary()), st.integers(1, 40))
def test_a_capture_keeps_the_head_the_tail_and_the_true_size(chunks, limit):
    capture, whole = OutputBuffer(limit), b"".join(chunks)
    for chunk in chunks:
        capture.add(chunk)
    output = capture.output()
    assert whole.startswith(output.head)
    assert whole.endswith(output.tail)
    assert (output.size, len(output.head + output.tail)) == (len(whole), min(limit, len(whole)))
