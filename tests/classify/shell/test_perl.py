"""The Perl that is called harmless, checked against perl itself."""

import random
import shlex
import subprocess

import pytest

from executor import classify_shell


def verdict(code):
    return classify_shell(f"perl -ne {shlex.quote(code)}").reversibility


@pytest.mark.parametrize(
    "code",
    [
        r"s/a\/b/$1 ${2}/g; tr{a}{b}; print unless m|x|",
        "push @l, $_; print shift @l if @l > 3",
        '$n += $F[0] / 2; END { printf "%d $F[1]\\n", $n }',
    ],
)
def test_matching_and_printing_is_read_only(code):
    assert verdict(code) == "read_only"


@pytest.mark.parametrize(
    "code",
    [
        "s/a/mkdir 1/e",
        "/(?{ mkdir 1 })/",
        'print "$F[mkdir 1]"',
        'print "${\\ mkdir 1}"',
        'print $x /"/; mkdir 1; #"/',
        "print time /1; mkdir 1; 1/ 1",
        "print -s $_; mkdir 1; $_; 1;",
        '@ARGV = "id|"; print <>',
        '$a[0] = "ARGV"; $a[0][0] = "id|"; print <>',
        '$a = "CORE::mkdir"; $a->(1)',
        "print $a'b; mkdir 1; #'",
        'print %"; mkdir 1; #"',
        '1;\n=a "\n=cut\nmkdir 1; #"',
        "print <<x",
        'qq|a|x/"/; mkdir 1; #"',
        'tr|a|b|x/"/; mkdir 1; #"',
        '$1x/"/; mkdir 1; #"',
        "1./1; mkdir 1; 1/ 1",
        "say /1; mkdir 1; 1/ 1",
        'my $x : x("); BEGIN { mkdir 1 } #")',
        r"qq{$x\{mkdir 1\}}",
    ],
)
def test_code_that_could_hide_a_call_is_unknown(code):
    assert verdict(code) == "unknown"


def test_perl_runs_no_call_in_code_that_is_called_harmless(tmp_path):
    pieces = [
        *"\"\"''//{}[]()$@%#;,-?:<\\ ",
        "print ",
        "$x",
        "$x ",
        "s",
        "m",
        "y",
        "qq",
        "1",
        "length ",
        "e",
        "\n",
    ]
    chance = random.Random(1)
    accepted = set()
    for _ in range(12_000):
        before, after = ("".join(chance.choices(pieces, k=chance.randrange(1, 5))) for _ in range(2))
        code = f"{before};mkdir 1;{after}"
        if verdict(code) == "read_only":
            accepted.add(code)
    assert len(accepted) > 100
    subprocess.run(
        ["perl", "-0ne", "chomp; eval"], input="\0".join(accepted), text=True, cwd=tmp_path, check=True
    )
    assert not list(tmp_path.iterdir())
