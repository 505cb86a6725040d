import json
from pathlib import Path

import pytest

from executor import classify_shell
from executor.classify.shell.check import describe

CASES = [
    json.loads(line)
    for line in (Path(__file__).parent / "cases/shell_verdicts.jsonl").read_text().splitlines()
]


def changes(command):
    return {describe(effect) for effect in classify_shell(command).effects if effect.kind != "read"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["command"])
def test_case_from_a_bug_report(case):
    result = classify_shell(case["command"])
    assert result.reversibility in case["accept"]
    assert case["external"] in (None, result.scope == "external")


@pytest.mark.parametrize(
    "command",
    [
        # A name that is not the program it looks like
        "./ls", "bin/test x", "/tmp/cat a", "$cmd", "l? -l", "ls() { rm x; }; ls", "alias ls=rm\nls x",
        "false && rm() { :; }; rm x", "rm() { :; }; bash -c 'rm x'", "rm() { :; }; command rm x", "f() { f; }; f",
        "rm() { :; }; unset -f rm; rm x", "(rm() { :; }); rm x", "hash -p ./x ls", 'ls() { "$@"; }; ls echo',
        # Variables that load code
        "LD_PRELOAD=./x.so ls", "PATH=. ls", "PATH=.; ls", "GIT_EXTERNAL_DIFF=./x git diff", "PAGER=./x git log",
        "export BASH_ENV=./x", "env GIT_SSH_COMMAND=./x git ls-remote", "read PATH", "for PATH in .; do ls; done",
        "RIPGREP_CONFIG_PATH=c; export RIPGREP_CONFIG_PATH", "set -a; RIPGREP_CONFIG_PATH=c", ": ${BASH_ENV:=x}",
        "((PATH=0))", "declare \"$x\"", "export $(cat .env)", "PS4='$(rm x)'; set -x; :", "BASH_CMDS[ls]=./x",
        # Text that bash evaluates again
        "x='a[$(rm y)]'; echo $((x))", "echo $(($(cat n) + 1))", "[[ $x -eq 1 ]]", "echo ${a[x]}", "echo ${s:x}",
        "echo ${!x}", "echo ${x@P}", "a[x]=1", "a=([x]=1)", "[[ -v $x ]]", "[ $x ]", '[ "$a" "$b" ]', "RANDOM=$x",
        "declare -i n; n=$x", "declare -a a='($(rm x))'", 'printf "$f" x', "for f in *; do : $((f)); done",
        "echo {$,}{x@P}", "((0 && (x=1))); ((x))", "echo $[x]", "echo \"${x:-$'$(rm y)'}\"",
        # Words that could be flags
        "sed -n p $f", "sort *", 'sort "$f"', "find . $x", "find * -name a", "find . -name $x", "git log $x",
        "x=-i; sed $x p f", "sed {-i,p} f", "sed -n$x p f", 'sort "--$x"', "find . -delet?", 'rg "$x" .',
        "set -- -i; sed \"$@\" p f", "a=(-i p); sed \"${a[@]}\" f", "IFS=,; x=p,-i; sed $x f", "sed $(echo -i) p f",
        "x=-n; while :; do sed $x p f; x=-i; done", "x=-n; f() { x=-i; }; f; sed $x p f", "_=p; sed \"$_\" f",
        "x=p; trap 'x=-i' DEBUG; sed $x p f", "x=p; [ -e a ] && x=-i; sed $x p f",
        # Flags that hide or undo other flags
        "git log --decorate-refs -- --output=f", "git log --decorate-refs -n --output=f", "git clean -n --no-dry-run",
        "git apply --check --no-check p", "git commit --dry-run --no-dry-run", "git clean -n $x", "kill -9 -0 1",
        "git -C $d status", "git -C p* status", 'git reflog "e$x"', "git stash -- list", "nice -n 1* ls", "kill -0 $p",
        # Streams that are files after all
        "cat <f >/dev/stdin", "echo 3<f >/dev/fd/3", "echo 1<f >/dev/stdout", "tee -", "sort -o - a", "ls >&out",
        "echo >/dev/null/../../tmp/x", ">&-rm x", "echo x >/dev/tcp/example.com/80", ": <>f",
        # Where bash ends a construct
        "cat <<EOF\nE\\\nOF\nrm x", "cat <<E\\\nOF\n$(rm x)\nEOF", "echo $(cat <<EOF\nEOF)\nrm x", "!(rm x)",
        "echo $\\\n(rm x)", "echo $(case a in a) rm x;; esac)", "echo ${x:-<(rm y)}", "echo $((rm x) )",
        "sh -c \"echo \\$'\\\\'; rm x #'\"", "zsh -c 'ls *(e:x:)'", "ls\0; rm x",
    ],
)  # fmt: skip
def test_is_not_called_read_only(command):
    assert classify_shell(command).reversibility != "read_only"


@pytest.mark.parametrize(
    "command",
    [
        "", "# rm x", "echo 'rm -rf /' \"rm x\" rm\\ x", "FOO=1 LC_ALL=C ls", "GIT_PAGER=cat git log", "/bin/ls -l",
        "ls >/dev/null 2>&1 </dev/null", "echo x >&2 2>/dev/stdout", "cat $f *.py $(ls)", "diff <(ls a) <(ls b)",
        "n=5; sed -n \"$n,$((n + 9))p\" f", "for ((i=0; i<3; i++)); do echo $i; done", 'sed -n p -- "$f" ./*',
        "for i in {1..999}; do echo $((i * 2)); done", "i=0; while [ $i -lt 3 ]; do i=$((i + 1)); done",
        'while IFS= read -r line; do echo "${line%x}"; done < f', '[[ -f $x && $y =~ ^(a|b)$ ]] || echo no',
        "for f in *; do f=${f%.py}; echo $f; done", "while :; do g() { ls; }; IFS=,; done",
        "a=(1 2); echo ${a[0]} ${#a[@]}",
        'find ~ "$HOME" "$(pwd)" -user $USER -name *.txt', "git diff --stat -- \"$f\"", "git push --help", "ls !(a|b)",
        "declare -A m; m[$k]=1; echo ${m[$k]}", "python3 <<'EOF'\nprint(1)\nEOF", "echo $(( $(wc -l < f) + 1 ))",
    ],
)  # fmt: skip
def test_is_read_only(command):
    result = classify_shell(command)
    assert (result.reversibility, result.scope, result.syntax_error) == ("read_only", "local", None)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("cd a/../b && rm -rf ./c/", {"delete b/c"}),
        ("cd build; rm -rf *", {"delete build/*", "delete *"}),
        ("cd build || exit 1; rm -rf *", {"delete build/*"}),
        ("cd build || { echo no; exit 1; }; rm -rf *", {"delete build/*"}),
        ("set -e; cd build; rm -rf *", {"delete build/*"}),
        ("cd a && cd b || rm x", {"delete x", "delete a/x", "delete a/b/x"}),
        ("! cd build && rm -rf *", {"delete *", "delete build/*"}),
        ("(cd a); cd b | true; sh -c 'cd c' && rm x", {"delete x"}),
        ('d=$PWD; cd /tmp && rm -rf "$d"', {"delete ."}),
        ("d=build; rm -r $d/{a,b}", {"delete build/a", "delete build/b"}),
        ('for f in a b; do rm "$f.o"; done', {"delete a.o", "delete b.o"}),
        ('for f in *; do rm -r "$f"; done', {"delete *"}),
        ('clean() { rm -r "$1"; }; clean out', {"delete out"}),
        ("x=a; (x=b); rm $x", {"delete a"}),
        ("x=a; x=b rm $x", {"delete a"}),
        ("rm ~/a $HOME/b '~'/c ~root/d", {"delete ~/a", "delete ~/b", "delete ./~/c", "delete ?"}),
        ("sudo env A=1 timeout 5 nice sh -c 'eval \"rm x\"'", {"privilege", "delete x"}),
        ("cat > s.sh <<'EOF'\ngit push\nEOF\nbash s.sh", {"overwrite s.sh", "send ?", "unknown"}),
        ("rm x\nif then", {"delete x", "unknown"}),
    ],
)
def test_effects(command, expected):
    assert changes(command) == expected


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ("sudo ls", "read_only"),
        ("su - www -c 'mkdir a'", "reversible"),
        ("sudo rm x", "irreversible"),
        *[
            (command, "unknown")
            for command in ("sudo -i", "sudo su", "sudo -u $u ls", "su -s ./x -c ls", "su $x -c ls")
        ],
    ],
)
def test_sudo_leaves_the_verdict_to_its_command_and_keeps_the_privilege(command, verdict):
    assert classify_shell(command).reversibility == verdict
    assert "privilege" in changes(command)


def test_only_a_glob_is_a_pattern():
    effects = classify_shell("rm *.o '*.c' '[x]'*").effects
    assert [(e.target, e.pattern) for e in effects] == [("*.o", True), ("*.c", False), ("[[]x]*", True)]


@pytest.mark.parametrize(
    ("command", "cause", "reason"),
    [
        ("git push --force origin main", "--force", "overwrite branch main on origin"),
        ("git push git@example.com:r :old", ":old", "delete branch old on example.com"),
        ("ls; git checkout -- a.py", "a.py", "discard uncommitted changes to a.py"),
        ("echo 'rm x' | ssh h bash -s", "bash -s", "delete x, on h"),
        ("echo é > out", "> out", "overwrite out"),
        ("bash -c 'ls; rm -r build'", "build", "delete build"),
        ("cat <<EOF\n`rm a`\nEOF", "a", "delete a"),
        ('bash -c "rm \\"a\\""', '"rm \\"a\\""', "delete a"),
        ("curl -X DELETE example.com", "-X DELETE", "send a DELETE request to example.com"),
    ],
)
def test_an_effect_points_at_its_cause(command, cause, reason):
    effect = classify_shell(command).effects[-1]
    assert (command[slice(*effect.span)], effect.reason) == (cause, reason)


@pytest.mark.parametrize(
    "command", ["echo 'a", "ls |", "if true; then", "ls )", "done", "echo $(if)", "ls; ;"]
)
def test_what_bash_rejects_is_a_syntax_error(command):
    result = classify_shell(command)
    assert result.syntax_error and result.reversibility == "unknown"


@pytest.mark.parametrize("command", ["echo `if`", "bash -c 'if'", "cat <<EOF\n$(if\nEOF", "true &\\\n& true"])
def test_what_fails_only_when_run_is_unknown_but_no_syntax_error(command):
    result = classify_shell(command)
    assert (result.syntax_error, result.reversibility) == (None, "unknown")


def test_the_words_behind_a_request_are_kept():
    (call,) = classify_shell('b=topic; git -C sub push -f origin $b "$x"').calls[:1]
    assert (call.title, call.operands, call.folders) == ("git push", ("origin", "topic", None), ("sub",))
    assert call.has("--force")
