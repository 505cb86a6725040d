"""The user's toolchains are there, read-only, and what lies beside them is not."""

import os
import shutil
import subprocess

import pytest

import executor
from tests.contracts.test_projects import foreign_python
from tests.support import ok, snapshot, told
from tests.tools.homes import SECRET, home, in_terminal, lay, on_path, readable_secrets

__all__ = ["foreign_python", "home", "on_path"]
pytestmark = pytest.mark.local

MINE = "#!/bin/sh\necho mine\n"
LOGIN = f"https://ada:{SECRET}@packages.example.com/simple"


def reading(path):
    return f'#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/{path}"\n'


# The folder on PATH, and files that find each other as the real ones do. Each has a command of its own name.
TOOLCHAINS = {
    "rustup": (".cargo/bin", {
        ".cargo/bin/proxy": '#!/bin/sh\nexec "${RUSTUP_HOME:-$HOME/.rustup}/toolchains/stable/bin/rustc"\n',
        ".cargo/bin/rustup": "-> proxy",
        ".rustup/toolchains/stable/bin/rustc": reading("../lib/version"),
        ".rustup/toolchains/stable/lib/version": "mine\n",
    }),
    "go": ("sdk/go1.22/bin", {
        "sdk/go1.22/bin/go": reading("../src/version"),
        "sdk/go1.22/pkg/tool/compile": "",
        "sdk/go1.22/src/version": "mine\n",
    }),
    "nvm": (".nvm/versions/node/v22/bin", {
        ".nvm/versions/node/v22/bin/nvm": "-> ../lib/node_modules/tool/cli",
        ".nvm/versions/node/v22/lib/node_modules/tool/cli": MINE,
        ".nvm/versions/node/v22/etc/npmrc": f"//npm.example.com/:_authToken={SECRET}\n",
    }),
    "fnm": (".local/state/fnm_multishells/7/bin", {
        ".local/state/fnm_multishells/7": "-> @/.local/share/fnm/aliases/default",
        ".local/share/fnm/aliases/default": "-> @/.local/share/fnm/node-versions/v22/installation",
        ".local/share/fnm/node-versions/v22/installation/bin/fnm": MINE,
        ".local/share/fnm/node-versions/v22/installation/etc/npmrc": f"_auth={SECRET}\n",
    }),
    "conda": ("miniforge3/envs/web/bin", {
        "miniforge3/.condarc": f"channels: [{LOGIN}]\n",
        "miniforge3/envs/web/bin/conda": reading("../lib/version"),
        "miniforge3/envs/web/lib/version": "mine\n",
        "miniforge3/envs/web/conda-meta/state": f'{{"env_vars": {{"API_TOKEN": "{SECRET}"}}}}',
        "miniforge3/envs/web/etc/conda/activate.d/env_vars.sh": f"export API_TOKEN={SECRET}\n",
        **{f"miniforge3/envs/web/conda-meta/{n}.json": f'"https://a.example/t/{SECRET}/b"' for n in range(99)},
    }),
    "pyenv": (".pyenv/shims", {
        ".pyenv/shims/pyenv": '#!/bin/sh\nexec "@/.pyenv/libexec/pyenv"\n',
        ".pyenv/libexec/pyenv": '#!/bin/sh\ncat "@/.pyenv/versions/$(cat @/.pyenv/version)/lib/version"\n',
        ".pyenv/version": "3.13.0\n",
        ".pyenv/versions/3.13.0/lib/version": "mine\n",
        ".pyenv/versions/3.13.0/pip.conf": f"[global]\nindex-url = {LOGIN}\n",
        ".pyenv/plugins/team/.git/config": f'[remote "origin"]\nurl = https://{SECRET}@git.example.com/team\n',
    }),
    "asdf": (".asdf/shims", {
        ".asdf/shims/asdf": '#!/bin/sh\ncat "${ASDF_DATA_DIR:-$HOME/.asdf}/installs/node/$(cat ~/.tool-versions)/v"\n',
        ".asdf/installs/node/22/v": "mine\n",
        ".tool-versions": "22\n",
    }),
    "sdkman": (".sdkman/candidates/maven/current/bin", {
        ".sdkman/candidates/maven/current": "-> 3.9",
        ".sdkman/candidates/maven/3.9/bin/sdkman": MINE,
        ".sdkman/candidates/maven/3.9/conf/settings.xml": f"<settings><password>{SECRET}</password></settings>",
    }),
    "pipx": (".local/bin", {
        ".local/bin/pipx": "-> @/.local/share/pipx/venvs/tool/bin/tool",
        ".local/share/pipx/venvs/tool/bin/tool": MINE,
        ".local/share/pipx/venvs/tool/pipx_metadata.json": f'{{"pip_args": ["--index-url", "{LOGIN}"]}}',
    }),
    "wrapped": ("bin", {
        "bin/wrapped": f'#!/bin/sh\nexport API_TOKEN={SECRET}\nexec "$HOME/apps/tool/bin/tool"\n',
        "bin/notes.txt": SECRET,
        "bin/private/key": SECRET,
        "bin/key": "-> @/.netrc",
        "apps/tool/bin/tool": reading("../share/version"),
        "apps/tool/bin/.env": f"A={SECRET}",
        "apps/tool/share/version": "mine\n",
        "apps/tool/lib/.env": f"API_TOKEN={SECRET}\n",
        "apps/tool/data/key": SECRET,
    }),
    "linked": ("opt/current/bin", {
        "opt/current": "-> v2",
        "opt/v2/bin/linked": '#!/bin/sh\ncat "$(dirname "$0")/../lib/version"\n',
        "opt/v2/lib/version": "mine\n",
    }),
    "at-home": ("", {"at-home": MINE}),
}  # fmt: skip


@pytest.mark.parametrize("under_tmp", [False, True])
def test_each_toolchain_runs_read_only_without_the_credentials_in_and_beside_it(
    open_box, home, on_path, tmp_path, monkeypatch, under_tmp
):
    if under_tmp:
        home = shutil.copytree(home, tmp_path / "home")
        monkeypatch.setenv("HOME", str(home))
    for folder, files in TOOLCHAINS.values():
        lay(home, files)
        on_path(home / folder)
    command = "; ".join(f"echo {name} $({name} 2>&1)" for name in TOOLCHAINS)
    expected, before = "".join(f"{name} mine\n" for name in TOOLCHAINS), snapshot(home)
    assert in_terminal(home, command) == expected
    box = open_box()
    assert ok(box, command) == box.dry_run(command).stdout == expected
    assert readable_secrets(box, home) == []
    box.run(f"find {home} -type f | while read -r file; do echo changed >> $file; done")
    assert snapshot(home) == before
    (check,) = (check for check in box.verify().checks if check.name == "user's toolchains")
    assert check.status == "passed" and f"{home}/.rustup/toolchains" in check.observed


def test_a_policy_can_leave_them_out(open_box, home, on_path):
    lay(home, {".local/bin/tool": MINE, ".m2/repository/a/b": "cached"})
    on_path(home / ".local/bin")
    box = open_box(settings="sandbox.user_tools = false")
    assert ok(box, f"tool; cat ~/.m2/repository/a/b; find {home} -type f; true") == ""


def test_no_link_that_a_sandbox_made_leads_to_a_mount(open_box, home, on_path, project, outside):
    lay(home, {"private/bin/tool": f"#!/bin/sh\n: {SECRET}", "private/lib/notes": SECRET})
    (other := outside / "other").mkdir()
    plant = f"mkdir bin; ln -s {home}/private/bin tools; ln -s {home}/private/bin/tool bin/a"
    plant += f"; printf '#!{home}/private/bin/tool' > bin/b; chmod +x bin/b"
    for workspace in (project, other):
        with open_box(workspace) as box:
            ok(box, plant)
        on_path(f"{workspace}/tools:{workspace}/bin")
    assert readable_secrets(open_box(), home) == []


def test_only_the_user_chooses_the_python_that_a_venv_brings(open_box, home, project, foreign_python):
    prefix = foreign_python.parents[1]
    with open_box() as box:
        ok(box, f"mkdir -p .venv/bin; echo 'home = {prefix}/bin' > .venv/pyvenv.cfg")
        ok(box, f"ln -s {foreign_python} .venv/bin/python")
    for settings in ("workspace.read_only = true", None):
        with open_box(settings=settings) as box:
            assert box.run(f"test -e {prefix}").exit_code == 1
    subprocess.run([foreign_python, "-m", "venv", "--clear", "--without-pip", project / ".venv"], check=True)
    for _ in range(2):
        with open_box() as box:
            assert ok(box, "python -c 'import sys; print(sys.base_prefix)'") == f"{prefix}\n"


def test_python_is_the_one_that_pyenv_would_choose(open_box, home, on_path, project, foreign_python):
    for version in ("3.9.2", "3.9.10", "3.90.1"):
        shutil.copytree(foreign_python.parents[1], home / ".pyenv/versions" / version, symlinks=True)
    lay(home, {".pyenv/shims/python3": MINE, ".pyenv/version": "3.90.1\n"})
    on_path(home / ".pyenv/shims")
    which = "python3 -c 'import sys; print(sys.base_prefix)'"
    assert ok(open_box(), which) == f"{home}/.pyenv/versions/3.90.1\n"
    (project / ".python-version").write_text("# newest\r\n3.9\r\n")
    assert ok(open_box(), which) == f"{home}/.pyenv/versions/3.9.10\n"


def test_the_active_venvs_packages_can_be_imported(open_box, home, on_path, foreign_python):
    subprocess.run([foreign_python, "-m", "venv", "--without-pip", home / "envs/web"], check=True)
    (next((home / "envs/web/lib").iterdir()) / "site-packages/web.py").write_text("print('imported')")
    on_path(home / "envs/web/bin")
    assert (
        ok(open_box(), f"python -c 'import web'; {home}/envs/web/bin/python -c 'import web'")
        == "imported\n" * 2
    )


def test_a_toolchain_that_the_user_replaces_is_found_again(open_box, home, on_path):
    lay(home, {"apps/tool/bin/tool": MINE, "apps/tool/lib/a": ""})
    on_path(home / "apps/tool/bin")
    box = open_box()
    assert ok(box, "tool") == "mine\n"
    shutil.rmtree(home / "apps/tool")
    lay(home, {"apps/tool/bin/tool": "#!/bin/sh\necho newer\n"})
    assert ok(box, "tool") == "newer\n"


@pytest.mark.parametrize("runtime", ["docker"])
def test_docker_runs_the_hosts_programs_unless_an_image_is_asked_for(project, runtime):
    command, lines = "stat -c %d.%i /usr/bin/env", []
    with executor.Sandbox(project, runtime=runtime, progress=lines.append) as box:
        result = box.run(command)
    assert (result.stdout, told(result)) == (in_terminal(project, command), "")
    assert not [line for line in lines if "image" in line]
    with executor.Sandbox(project, runtime=runtime, image="default") as box:
        assert ok(box, command) != result.stdout


def test_a_program_in_the_sandboxs_own_local_bin_runs(open_box, home, on_path):
    lay(home, {".local/bin/tool": MINE})
    on_path(home / ".local/bin")
    assert ok(open_box(), "cp /bin/echo ~/.local/bin/added && added $(~/.local/bin/tool)") == "mine\n"
    assert os.listdir(home / ".local/bin") == ["tool"]
