"""Images with no Python or bash of their own, and the one that devcontainer.json names."""

import io
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tarfile
import uuid
from contextlib import closing

import pytest

import executor
from executor.model.errors import ImageError
from executor.runtimes import engine, image_python, images
from executor.workspace.devcontainer import parse_jsonc, read_project_image
from tests.support import ok, told


@pytest.fixture(scope="module")
def make_image():
    """Of the host's sh and cat alone. There is no /etc/passwd."""
    name = f"executor-test-{uuid.uuid4().hex}"

    def make(tag, files=None, changes=()):
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w", dereference=True) as tar:
            programs = {tool: shutil.which(tool) for tool in ("sh", "cat")}
            for tool, path in programs.items():
                tar.add(path, f"bin/{tool}")
            listing = subprocess.check_output(["ldd", *programs.values()], text=True)
            for library in set(re.findall(r"(/\S+) \(", listing)):
                if library[1:] not in (files or ()):
                    tar.add(library)
            for path, text in {"etc/which": tag, **(files or {})}.items():
                entry = tarfile.TarInfo(path)
                entry.size, entry.mode = len(text), 0o755
                tar.addfile(entry, io.BytesIO(text.encode()))
        api.import_image_from_data(archive.getvalue(), name, tag, changes=list(changes))
        return f"{name}:{tag}"

    with closing(engine.connect()) as api:
        yield make
        ids = [image["Id"].partition(":")[2][:32] for image in api.images(name)]
        for image in api.images():
            for tag in image["RepoTags"] or ():
                if name in tag or any(id in tag for id in ids):
                    api.remove_image(tag, force=True)


@pytest.fixture(scope="module")
def small(make_image):
    return make_image("small", changes=["ENV PATH=/opt/tools:/bin", "ENV COLOUR=red"])


def test_an_image_needs_no_python_or_bash(small, project):
    with executor.Sandbox(project, runtime="docker", image=small) as box:
        result = box.run(
            '[[ $BASH_VERSION ]] && cat /etc/which > found; sh -c "echo $COLOUR${LD_LIBRARY_PATH-}"'
        )
        assert (result.stdout, result.contained, (project / "found").read_text()) == ("red\n", True, "small")
        assert box.run_python("import sqlite3, ssl; 6 * 7").stdout == "42\n"
        box.undo(result.id)
        assert not (project / "found").exists()
    lines = []
    executor.Sandbox(project, runtime="docker", image=small, progress=lines.append).close()
    assert not [line for line in lines if "Adding" in line]


def test_the_added_programs_use_nothing_of_the_images(
    make_image, project, monkeypatch, engine_behind_a_relay
):
    """As with musl, its C library is of no use to them. As on macOS, they come from the default image."""
    broken = re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", shutil.which("cat")], text=True))
    files = {"bin/python3": "too old", **{path.lstrip("/"): "another library" for path in broken}}
    image = make_image("foreign", files)
    monkeypatch.setattr(image_python, "IS_LINUX", False)
    with executor.Sandbox(project, runtime="docker", image=image) as box:
        assert ok(box, 'echo "$(</etc/which)" > found; cat found 2>/dev/null || echo broken') == "broken\n"
    assert (project / "found").read_text() == "foreign\n"


def test_an_image_that_has_all_is_used_as_it_is(project):
    with closing(engine.connect()) as api:
        default = images.ensure_image(api, None, print)["Id"]
    with executor.Sandbox(project, runtime="docker", image=default) as box:
        assert box._provider.runtime.system_id == default


def describe(project, settings, path=".devcontainer/devcontainer.json"):
    (project / path).parent.mkdir(parents=True, exist_ok=True)
    (project / path).write_text(settings if isinstance(settings, str) else json.dumps(settings))


def build_devcontainer(project):
    command = [sys.executable, "-m", "executor", "image", "build", "--devcontainer"]
    return subprocess.run(command, cwd=project, capture_output=True, text=True)


@pytest.fixture
def run_on_a_copy(project, engine_behind_a_relay):
    def run(command="cat /etc/which || echo default"):
        with executor.Sandbox(project, runtime="docker") as box:
            return box.run(command)

    return run


def test_the_projects_image_brings_its_variables_and_nothing_else(
    small, project, outside, run_on_a_copy, monkeypatch
):
    monkeypatch.setenv("HOST_VALUE", "s3cret")
    (outside / "private").write_text("s3cret")
    variables = {
        "A": "${localEnv:HOST_VALUE}",
        "B": "${localEnv:HOST_VALUE:usual}",
        "C": "${containerEnv:COLOUR}",
    }
    settings = {
        "image": small,
        "containerEnv": {**variables, "API_TOKEN": "s3cret", "PYTHONHOME": "/absent"},
        "remoteEnv": {"PATH": "${containerEnv:PATH}:/more"},
        "mounts": [f"source={outside},target=/mnt,type=bind"],
        "runArgs": ["--privileged"],
        "initializeCommand": f"touch {outside}/ran",
    }
    describe(project, settings)
    result = run_on_a_copy('cat /etc/which /mnt/private; echo " [$A] $B $C [$API_TOKEN] $PATH"')
    assert re.fullmatch(r"small \[\] usual red \[\] .*/opt/tools:.*:/more.*\n", result.stdout)
    assert result.contained and not (outside / "ran").exists()


def test_a_changed_name_waits_for_a_person(small, make_image, project, run_on_a_copy):
    describe(project, {"image": small})
    assert run_on_a_copy().stdout == "small"
    describe(project, {"image": make_image("other")})
    result = run_on_a_copy()
    assert result.stdout == "default\n"
    assert "executor image build --devcontainer" in told(result)
    assert build_devcontainer(project).returncode == 0
    assert run_on_a_copy().stdout == "other"


def test_a_file_that_appears_after_any_sandbox_waits_too(small, project, run_on_a_copy):
    executor.Sandbox(project, runtime="bubblewrap").close()
    describe(project, {"image": small})
    assert run_on_a_copy().stdout == "default\n"


def test_opening_a_sandbox_never_pulls_the_projects_image(project, run_on_a_copy, monkeypatch):
    monkeypatch.setattr(images, "fetch", pytest.fail)
    describe(project, {"image": "absent:1"})
    result = run_on_a_copy()
    assert (result.stdout, "absent:1, which the engine does not have" in told(result)) == ("default\n", True)


@pytest.mark.parametrize(
    "path", [".devcontainer/devcontainer.json", ".devcontainer.json", ".devcontainer/go/devcontainer.json"]
)
def test_each_standard_place_is_read_with_comments_a_bom_and_crlf(project, path):
    text = '\ufeff// a "note\r\n{"image": /* x */ "a//b", "containerEnv": {"U": "/*,]*/",},\r\n}'
    describe(project, text, path)
    found = read_project_image(str(project))
    assert (found.file, found.name, found.variables) == (path, "a//b", {"U": "/*,]*/"})
    assert read_project_image(str(project), ["*devcontainer.json"]) is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "one JSON object"),
        ('{"build": {}}', "sandbox.image"),
        (" " * (2 << 20), "1 MiB"),
    ],
    ids=["broken", "list", "build", "large"],
)
def test_a_file_that_names_no_image_says_why(project, text, cause):
    describe(project, text)
    with pytest.raises(ImageError, match=cause):
        read_project_image(str(project))


def test_no_link_is_followed_and_no_pipe_waited_for(project, outside):
    describe(outside, {"image": "a", "containerEnv": {"A": "s3cret"}})
    (project / ".devcontainer").symlink_to(outside / ".devcontainer")
    with pytest.raises(ImageError, match="link"):
        read_project_image(str(project))
    (project / ".devcontainer").unlink()
    os.mkfifo(project / ".devcontainer.json")
    with pytest.raises(ImageError):
        read_project_image(str(project))


def test_comments_between_any_tokens_change_nothing():
    choose = random.Random(1)
    for _ in range(300):
        words = ["".join(choose.choices('/*"\\,]} \na', k=6)) for _ in range(3)]
        tokens = [
            "{",
            json.dumps(words[0]),
            ":",
            "[",
            json.dumps(words[1]),
            ",",
            json.dumps(words[2]),
            ",",
            "]",
            "}",
        ]
        gaps = choose.choices(["", " ", '// "a, ]\n', '/* " \n // */', "/**/"], k=len(tokens))
        assert parse_jsonc("".join(map(str.__add__, gaps, tokens))) == {words[0]: words[1:]}
