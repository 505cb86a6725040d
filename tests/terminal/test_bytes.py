"""The filter on the sandbox's output, and the keys on their way in."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor.cli.escapes import OutputFilter
from executor.guest.terminal import WINDOW
from executor.shell.terminal.keys import Keys, typed_lines

ORDINARY = [
    b"plain\r\n", "né ¢ ✓".encode(), b"\x1b[1;31m", b"\x1b[38:2::1:2:3m", b"\x1b[?1049h", b"\x1b[6n",
    b"\x1b(B", b"\x1b7",
    b"\x1bM", b"\x1b[2 q", b"\x1b]0;a title\x07", b"\x1b]8;;https://example.com\x1b\\", b"\x1b]11;?\x07", b"\x07",
]  # fmt: skip
PARTS = [
    b"\x1b",
    b"]",
    b"52;c;",
    b"0;",
    b"P",
    b"_",
    b"[",
    b"21t",
    b"\x07",
    b"\\",
    b"\0",
    b"\xc2",
    b"\x9d",
    b"\x18",
    b"x",
]


def filtered(chunks):
    return b"".join(map(OutputFilter().feed, chunks))


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


@given(st.lists(st.sampled_from(ORDINARY)), st.integers(1, 20))
def test_ordinary_output_passes_however_it_is_cut(parts, size):
    assert filtered(cut(b"".join(parts), size)) == b"".join(parts)


@pytest.mark.parametrize(
    "sequence",
    [
        b"\x1b]52;c;?\x07",
        b"\x1b]52;c;" + b"QUFB" * 50_000 + b"\x07",
        b"\x1b]1337;File=name=eA==:eA==\x07",
        b"\x1bP$qm\x07",
        b"\x1b_Gt=f;L2V0Yy9wYXNzd2Q=\x07",
        b"\x1b[21t",
        b"\x05",
    ],
    ids=lambda sequence: repr(sequence[:8]),
)
@pytest.mark.parametrize("size", [3, 1 << 15])
def test_a_sequence_that_reaches_past_the_screen_is_dropped(sequence, size):
    assert filtered(cut(b"a" + sequence + b"b", size)) == b"ab"


@given(st.lists(st.sampled_from(PARTS), max_size=40), st.integers(1, 9))
def test_no_pieces_add_up_to_a_control_string(parts, size):
    passed = filtered(cut(b"".join(parts), size))
    assert not re.search(rb"\x1b[\x00-\x1f]*(\]5|[P_]|\[21t)|\xc2\x9d", passed)


def test_modes_are_undone_for_a_question_and_set_again():
    screen = OutputFilter()
    assert screen.undoing() == b""
    screen.feed(b"\x1b[?1049;1000h\x1b[?25l\x1b[?2004h\x1b[?2004l\x1b[>1u\x1b]10;#000\x07")
    for undoing in (b"\x1b[?1049l", b"\x1b[?1000l", b"\x1b[?25h", b"\x1b[<99u", b"\x1b]110\x07", b"\x1b[0m"):
        assert undoing in screen.undoing()
    assert screen.redoing() == b"\x1b[?1049h\x1b[?1000h\x1b[?25l\x1b[>1u"


def test_typed_lines():
    assert typed_lines("lä\x7fs\r\x1b[200~a\nb\x1b[201~\runfinished".encode()) == ["ls", "a", "b"]


def test_keys_wait_for_room_and_go_again_to_a_new_shell():
    keys, first, second = Keys(), [], []
    keys.connect(first.append)
    keys.add(b"ls\r" + b"x" * WINDOW)
    assert len(b"".join(first)) == WINDOW
    keys.note_taken(WINDOW)
    assert keys.note_read(3) == b"ls\r"
    keys.disconnect(send_again=True)
    keys.connect(second.append)
    assert b"".join(second) == b"x" * WINDOW
