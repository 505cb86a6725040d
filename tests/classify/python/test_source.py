import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from executor.classify.python import classify_python
from executor.classify.python.source import MAX_BYTES


@pytest.mark.parametrize(
    "before", ["", "\ufeff", "'é😀'; ", "# é\r\n", "1\r", "'\u2028\x0c'\n", "'''é\né'''; "]
)
def test_spans_are_character_offsets(before):
    code = before + "open('ü', 'w'); 'é'"
    (effect,) = classify_python(code).effects
    assert code[slice(*effect.span)] == "open('ü', 'w')"
    assert effect.reason == "overwrite ü"


@pytest.mark.parametrize("code", ["def f(:", "  x\ny", "return 1", "break", "a\0b", "'\ud800'", "print 'x'"])
def test_what_python_rejects_has_a_syntax_error_and_is_unknown(code):
    result = classify_python(code)
    assert result.syntax_error
    assert result.reversibility == "unknown"


def test_a_syntax_error_names_and_marks_its_line():
    result = classify_python("x = 1\ny = = 2\nz = 3")
    assert result.syntax_error.startswith("line 2")
    assert result.text[slice(*result.effects[0].span)] == "y = = 2\n"


def test_text_past_the_limit_is_refused_by_name():
    (effect,) = classify_python("#" + "é" * (MAX_BYTES // 2)).effects
    assert "4 MiB" in effect.reason


@pytest.mark.parametrize(
    "code",
    [
        "(" * 50_000,
        "[" * 150 + "]" * 150,
        "1" + "+1" * 50_000,
        "-" * 50_000 + "1",
        "a" + ".b" * 50_000,
        "print" + "()" * 50_000,
        "lambda:" * 5_000 + "1",
    ],
    ids=lambda code: code[:8],
)
def test_deep_nesting_is_unknown(code):
    assert classify_python(code).reversibility == "unknown"


def test_text_that_doubles_is_not_spelled_out():
    code = "a = 'xx'\n" + "a = a + a\n" * 200 + "open(a, 'w')"
    assert [effect.target for effect in classify_python(code).effects] == [None]


def test_an_f_string_that_would_stall_the_parser_is_refused_where_it_would():
    result = classify_python("x = 1; f'" + "{x}" * 60_000 + "'")
    assert result.reversibility == ("unknown" if sys.version_info < (3, 12) else "read_only")


def test_a_long_elif_chain_is_not_deep():
    assert classify_python("if 0: pass\n" + "elif 1: print()\n" * 200).effects == ()


def test_warnings_about_the_code_stay_quiet(recwarn):
    assert classify_python("print('\\d', 1 is 1)").effects == ()
    assert not recwarn.list


PIECES = [
    *(
        "import os\n",
        "from pathlib import Path\n",
        "open",
        "Path",
        "os",
        ".remove",
        ".parent",
        ".format",
        ".glob",
    ),
    *(
        "(",
        ")",
        "()",
        "('a')",
        "('é', 'w')",
        "[",
        "]",
        ",",
        "=",
        " ",
        "\n",
        "\r",
        ":",
        "x",
        "*",
        "/",
        "+",
        "1",
    ),
    *(
        "f'{x}é{open(x)}'",
        "lambda:",
        " if x else ",
        "for x in ",
        "with ",
        " as ",
        "class A:",
        "del ",
        "@",
        "''",
    ),
]


@settings(max_examples=600, derandomize=True, deadline=None)
@given(st.text() | st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_any_text_gives_a_classification_with_spans_inside_it(code):
    for effect in classify_python(code).effects:
        assert 0 <= effect.span[0] <= effect.span[1] <= len(code)
