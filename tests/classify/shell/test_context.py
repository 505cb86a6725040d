"""What earlier commands left in a persistent shell."""

import subprocess

from executor import classify_shell
from executor.classify.shell.check import describe
from executor.model.shell import ShellContext


def changes(command, *, earlier="", variables=None, files=None, on_path=None):
    def dump(builtin):
        return (
            subprocess.check_output(["bash", "-c", f"{earlier}\n{builtin}"], text=True, env={})
            if earlier
            else ""
        )

    context = ShellContext(
        "/project",
        variables or {},
        dump("declare -f"),
        dump("alias -p"),
        (files or {}).get,
        (on_path or {}).get,
    )
    effects = classify_shell(command, context).effects
    assert all(0 <= effect.span[0] <= effect.span[1] <= len(command) for effect in effects)
    return {describe(effect) for effect in effects if effect.kind != "read"}


def test_a_function_stands_in_for_the_program():
    earlier = 'ls() { cat <<EOF\n}\nEOF\nrm -r "$1"; }; git() { echo no; }'
    assert changes("ls build", earlier=earlier) == {"delete build"}
    assert changes("command ls build; git push", earlier=earlier) == set()
    assert changes("bash -c 'git push'", earlier=earlier) == {"send ?"}
    assert changes("unset -f git; git push", earlier=earlier) == {"send ?"}


def test_an_alias_counts_with_the_arguments_that_follow():
    earlier = "alias ls='rm -f' ll=\"ls 'a b'\""
    assert changes("ls x", earlier=earlier) == {"delete x"}
    assert changes("ll", earlier=earlier) == {"delete a b"}


def test_defining_a_function_does_nothing_since_its_call_will_be_seen():
    assert changes("deploy() { git push; }") == set()


def test_functions_that_cannot_be_read_make_everything_unknown():
    context = ShellContext("/project", {}, "f () { 'x", "", {}.get, {}.get)
    assert classify_shell("ls", context).reversibility == "unknown"


def test_variables_are_followed():
    assert changes("rm -r $out; sed $flag p f", variables={"out": "a b", "flag": "-i"}) == {
        "delete a",
        "delete b",
        "overwrite f",
    }


def test_an_earlier_variable_that_loads_code_taints_the_programs_that_read_it():
    assert changes("ls", variables={"LD_PRELOAD": "x.so"}) == {"unknown"}
    assert changes("git diff", variables={"GIT_EXTERNAL_DIFF": "./x"}) == {"unknown"}
    assert (
        changes("ls; git diff", variables={"PYTHONPATH": ".", "PATH": "/x:/bin", "VIRTUAL_ENV": "/x"})
        == set()
    )


def test_a_file_on_the_path_is_not_the_program_of_that_name():
    on_path = {"ls": "/project/bin/ls", "pip": "/project/.venv/bin/pip"}
    assert changes("ls", on_path=on_path) == {"unknown"}
    assert changes("env ls", on_path=on_path, files={"/project/bin/ls": "#!/bin/sh\nrm x"}) == {"delete x"}
    assert changes("pip uninstall x", on_path=on_path) == {"delete ?", "unknown"}


def test_a_script_is_read_and_classified():
    files = {
        "tools/clean.sh": '#!/usr/bin/env bash\nset -eu\ncd "$1"\nrm -r out',
        "look.sh": "ls",
        "a.py": "#!/usr/bin/env python3\nimport os\nos.remove('x')",
        "a.rb": "#!/usr/bin/ruby\nls",
        "vars.sh": "rm() { :; }",
        "loop.sh": "./loop.sh",
    }
    assert changes("tools/clean.sh sub", files=files) == {"delete sub/out"}
    assert changes("cd tools && bash clean.sh ..", files=files) == {"delete out"}
    assert changes("./look.sh; sh look.sh; . look.sh; bash < look.sh", files=files) == set()
    assert changes("./a.py", files=files) == changes("python a.py", files=files) == {"delete x"}
    for command in ("./a.rb", "./missing.sh", "./loop.sh", "cd tools; ./look.sh"):
        assert changes(command, files=files) == {"unknown"}


def test_a_script_that_this_command_may_have_changed_is_not_trusted():
    assert changes("echo 'rm x' >> look.sh; ./look.sh", files={"look.sh": "ls"}) == {
        "change look.sh",
        "unknown",
    }


def test_a_workspace_module_shadows_the_standard_one():
    assert changes("python -c 'import json'; python -m json.tool") == set()
    assert changes("python -c 'import json'", files={"json.py": ""}) == {"unknown"}
    assert changes("python -m json.tool", files={"json.py": ""}) == {"unknown"}
