"""Any text gives a classification, and the work for it is in proportion to its length."""

import json
import random
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from executor import classify_shell
from executor.classify.shell.rulebook import shipped_files
from executor.model.errors import InputError

PIECES = [
    *"'\"`\\$(){}[]<>|&;#!=~*?@:,/-+% \n\t\0é\ud800\udc80", "$(", "${", "((", "))", "<<E", "\nE\n", "$'", "[[ ", " ]]",
    "if ", "; then ", "; fi", "for x in ", "; do ", "; done", "case ", " in ", " esac", "while ", "f() ", "x=", "$x",
    "$1", "..", "--", " -c ", " -exec ", " -i ", "cd ", "eval ", "sh ", "sed ", "awk ", "find ", "git ", "curl ",
    "xargs ", "set ", "declare ", "alias ", "trap ", "python ", "ssh h ", "ln ", "push ",
]  # fmt: skip
WORDS = [
    "-",
    "--",
    "''",
    "$x",
    '"$x"',
    "*",
    "~",
    "a",
    "-a",
    "-c",
    "-f",
    "-o=",
    "--help",
    "a=b",
    "h:p",
    "{}",
    "\\;",
    "+",
]


def check(text):
    result = classify_shell(text)
    for effect in result.effects:
        assert 0 <= effect.span[0] <= effect.span[1] <= len(text)
        assert effect.reason and effect.target != ""
        assert not any("\ud800" <= char <= "\udbff" for char in effect.reason + (effect.target or ""))
    json.dumps(result.to_dict())
    return result


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_any_text_gives_a_well_formed_result(text):
    check(text)


def test_any_program_takes_any_words():
    generator = random.Random(1)
    for name in shipped_files():
        for count in (0, 1, 2, 4):
            check(" ".join([name, *generator.choices(WORDS, k=count)]))


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_nothing_that_follows_loosens_a_verdict(text):
    result = check("rm x\n" + text)
    assert result.reversibility == "irreversible" or "NUL" in result.effects[0].reason


def test_a_command_must_be_text():
    with pytest.raises(InputError, match="not bytes"):
        classify_shell(b"ls")


def test_text_up_to_the_size_limit_is_classified_and_beyond_it_the_limit_is_named():
    command = "cat > f <<'EOF'\n{}\nEOF"
    assert [effect.target for effect in classify_shell(command.format("x" * (4 * 2**20 - 30))).effects] == [
        "f"
    ]
    (effect,) = classify_shell(command.format("é" * 2**21)).effects
    assert effect.kind == "unknown" and "4 MiB" in effect.reason


@pytest.mark.parametrize(
    ("opening", "closing"), [('echo "$(', ')"'), ("{ ", "; }"), ("( ", " )"), ("nice ", "")]
)
def test_nesting_up_to_the_limit_is_followed_and_beyond_it_the_limit_is_named(opening, closing):
    assert [effect.target for effect in classify_shell(opening * 100 + "rm x" + closing * 100).effects] == [
        "x"
    ]
    (effect,) = classify_shell(opening * 101 + "rm x" + closing * 101).effects
    assert effect.kind == "unknown" and "100" in effect.reason


def _calls(text):
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        classify_shell(text)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    ("head", "unit"),
    [
        ("", "a=1 && cd b; "),
        ("curl ", "-H a u "),
        ("echo ", "a$b"),
        ("git push o ", "-f b "),
        ("find ", "-name a -o "),
    ],
)
def test_twice_the_text_is_twice_the_work(head, unit):
    classify_shell(head + unit)
    assert _calls(head + unit * 600) < 2.2 * _calls(head + unit * 300)


@pytest.mark.parametrize(
    "command",
    [
        "f0() { :; }; " + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}; " for n in range(60)) + "f60",
        "echo " + "$((" * 45 + "a" * 2000 + ") )" * 45,
        f"a=({'x' * 1000}); " + 'a=("${a[@]}" "${a[@]}"); ' * 60,
    ],
    ids=["calls", "brackets", "array"],
)
def test_code_that_explodes_stops_at_a_named_limit(command):
    assert "limit" in classify_shell(command).effects[-1].reason
