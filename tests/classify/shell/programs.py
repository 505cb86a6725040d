"""Random bash programs that call MARK, and the means to compare the classifier with what bash really does.

The programs use builtins only, and run with no PATH in a scratch folder, under a process limit of their own.
"""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress

from executor.classify.shell import classify_with
from executor.classify.shell.rulebook import Rulebook

BASH = shutil.which("bash")
UNSHARE = shutil.which("unshare")
MOST_PROCESSES = 200
_NOBODY = 65534
MARK_RULE = 'flag_style = "none"\neffects = "control"\noperands = ["create*"]\n'
_PRELUDE = (
    'MARK() { local a; for a; do [[ $a == /* ]] || a=$PWD/$a; printf "%s\\0" "$a" >&9; done; }; eval "$1"'
)


def marking_rulebook(folder):
    (folder / "MARK.toml").write_text(MARK_RULE)
    return Rulebook({"MARK": str(folder / "MARK.toml")})


def marked_by_bash(program, folder):
    """The arguments that MARK really gets, as paths from a copy of `folder`."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        # As deep as the original, so that no run of `cd ..` leaves it.
        copy = os.path.realpath(shutil.copytree(folder, scratch + os.path.abspath(folder)))
        # The limit on processes does not bind root.
        identity = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
        for place, _, _ in os.walk(scratch) if identity else ():
            os.chown(place, _NOBODY, _NOBODY)
        # A random program may call itself in a pipeline. In a user namespace, the limit counts only its processes.
        start = f"ulimit -u {MOST_PROCESSES} && echo started || exit; exec 9>&1 >/dev/null; {_PRELUDE}"
        with subprocess.Popen(
            [UNSHARE, "--map-current-user", BASH, "-c", start, "bash", program],
            cwd=copy,
            env={"PATH": "/nonexistent", "FUNCNEST": "5"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            **identity,
        ) as bash:
            try:
                greeting, _, output = bash.communicate(timeout=10)[0].partition(b"\n")
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(bash.pid, signal.SIGKILL)
    assert greeting == b"started", "bash could not be started in a user namespace"
    return {os.path.relpath(path, copy) for path in os.fsdecode(output).split("\0") if path}


def predicted(rulebook, program):
    """The paths that MARK is expected to get, and whether the classifier admits to any doubt."""
    effects = classify_with(rulebook, program).effects
    targets = {effect.target for effect in effects if effect.kind == "create"}
    has_doubt = None in targets or any(effect.kind == "unknown" or effect.pattern for effect in effects)
    return targets - {None}, has_doubt


# C is a command, L a list, W a word, and M a new mark. DATA stands where nothing may run.
_COMMANDS = [
    "MARK M", "MARK M", "echo W", ": W W", "v=W", "v=W true", "true", "false", "MARK >/dev/null M", "2>&1 MARK M",
    "MA\\\nRK M", "\\MARK M", "'MA'\"RK\" M", "$'\\x4dARK' M", "MARK \\\n M", "{ L; }", "( L )", "{ L\n} 2>&1",
    "if L; then L; fi", "if L\nthen L; elif L; then L; else L; fi", "for i in 1 2; do L; done",
    "while L; do L; break; done", "for ((n=0; n<1; n++)) do L; done", "case W in W) L;; (*|x) L;& y) L;; esac",
    "[[ W == W && -n W ]]", "[[ a =~ (b|W) ]]", "{ fM() { L; }; fM; }", "{ function fM { L; }; fM; }", "arr=(W\nW)",
    "export e=W", "true <<< W", "{ true <<EOF\n'$(MARK M)' `MARK M` \\$(MARK DATA)\n EOF\nEOF\n}",
    "{ true <<'EOF' && MARK M\n$(MARK DATA)\nMARK DATA\nEOF\n}", "{ <<-E\\F true\n\t`MARK DATA`\n\tEF\n}",
    "{ true <<A <<'B'\n$(MARK M)\nA\n$(MARK DATA)\nB\n}", "{ true # $(MARK DATA) \\\n}", "eval 'MARK M'",
    "{ ! C; }", "{ time C; }", "{ C & wait; }", "((1 + 1))", "((MARK M) )",
]  # fmt: skip
_LISTS = ["C", "C", "C; C", "C\nC", "C && C", "C ||\nC", "C | C", "C |& C | C"]
_WORDS = [
    "a", "a#b", "$( L )", '"x $( L ) y"', "`MARK M`", '"`MARK M`"', "`echo \\`MARK M\\``", "'$(MARK DATA)'",
    '"\\$(MARK DATA)"', "$'\\'$(MARK DATA)'", "${u:-W}", '"${u:-\'$(MARK M)\'}"', "${u:-'$(MARK DATA)'}",
    "${PWD#W}", '"${PWD/a/$(MARK M)}"', "\\;MARK\\ DATA", '"; MARK DATA"', "W''W", "$((1 + 2))",
]  # fmt: skip


def syntax_program(random):
    """A valid program that hides calls to MARK in every kind of syntax."""
    marks = iter(range(10**6))

    def fill(template, depth):
        mark, out = f"m{next(marks)}", []
        for index, char in enumerate(template):
            is_slot = not (template[index - 1 : index].isupper() or template[index + 1 : index + 2].isupper())
            if char == "M" and is_slot:
                out.append(mark if "fM" in template else f"m{next(marks)}")
            elif char in "CLW" and is_slot:
                choices = {"C": _COMMANDS, "L": _LISTS, "W": _WORDS}[char]
                out.append(fill(random.choice(choices if depth else choices[:1]), max(0, depth - 1)))
            else:
                out.append(char)
        return "".join(out)

    return fill("L", 5)


_STEPS = [
    "x=a", "x=b", "y=$x", "x=$y$x", "x+=c", "x='a b'", "y=", "unset x", "cd a", "cd b", "cd missing", "cd ..", "cd -",
    "true", "false", "read x <<< r", "printf -v y p", "x=t true", "set -- s t", "shift", "f q", "f", "eval 'x=e'",
    "(( x = 3 ))", ": ${y:=g}", "local x=l", "declare x=d", "return", "break", "continue", "set -e", "IFS=a",
    "x=(v w)", "pushd a", "popd", "readonly y=o", "x=$(echo h)", "exit", "y=u f", "command cd a", "export x=z",
]  # fmt: skip
_MARKS = ['"./$x"', "$y", '"./$x$y"', "k", "k{1,2}", '"$PWD/p"', "${y:-d}", '"./$1"', '"${x[@]}"', '"$@"']
_SHAPES = [
    "S; S", "S; S; S", "S && S", "S || S", "S && S || S", "{ S; }", "( S )", "S | S", "if S; then S; else S; fi",
    "for x in i j; do S; done", "for n in 1 2 3; do S; done", "{ f() { S; }; }", "{ ! S; }", ": $( S )",
    "while read n; do S; done <<< $'1\\n2\\n3'", "case $x in a) S;; *) S;; esac",
]  # fmt: skip


def state_program(random):
    """A program whose marks depend on variables, functions and the folder. It expects folders a and b."""

    def fill(depth):
        if not depth or random.random() < 0.25:
            return "STEP"
        head, *rest = random.choice(_SHAPES).split("S")
        return head + "".join(fill(depth - 1) + part for part in rest)

    # With a single call, a doubt about one mark cannot excuse a mistake about another.
    head, *rest = f"x=x0; y=y0; set -- p0; f() {{ :; }}; {fill(3)}; {fill(1)}".split("STEP")
    steps = [random.choice(_STEPS) for _ in rest]
    steps[random.choice([-1, random.randrange(len(steps))])] = f"MARK {random.choice(_MARKS)}"
    return head + "".join(step + part for step, part in zip(steps, rest, strict=True))


_NOISE = [
    *"'\"`\\$(){}[]<>|&;#!= \n\t",
    "\\\n",
    "$(",
    "${",
    "((",
    "))",
    "<<",
    "EOF",
    "esac",
    "MARK z",
    "$'",
    "[[",
]


def mutated(random, program):
    """The program with a few slips of the keyboard. Its only path, /dev/null, is taken out first."""
    program = program.replace("/dev/null", "&2").replace("/", "%")
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(program) + 1)
        program = program[:at] + random.choice([*_NOISE, "", "", ""]) + program[at + random.randint(0, 2) :]
    return program
