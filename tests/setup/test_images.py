import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import uuid
from pathlib import Path

import pytest

from executor.model.errors import ImageError
from executor.runtimes import image_choice, images
from executor.runtimes.engine import connect
from executor.secrets.detection import variable_holds_secret
from executor.workspace.devcontainer import read_project_image


@pytest.fixture
def api(monkeypatch, tmp_path):
    monkeypatch.setenv("EXECUTOR_HOME", str(tmp_path / "state"))
    monkeypatch.setenv(images.BASE_SETTING, images.BOOTSTRAP)
    client = connect()
    yield client
    client.close()


@pytest.fixture
def repository(api):
    name = f"executor-test-{uuid.uuid4().hex}"
    yield name
    for image in api.images(name):
        for tag in image["RepoTags"]:
            api.remove_image(tag, force=True)


def output_of(api, image, script):
    config = api.create_host_config(network_mode="none")
    container = api.create_container(image, ["bash", "-ec", script], host_config=config)
    try:
        api.start(container)
        status = api.wait(container)["StatusCode"]
        output = api.logs(container).decode()
        assert status == 0, output
        return output
    finally:
        api.remove_container(container, force=True, v=True)


def small_image(api, repository, scripts, changes=()):
    """The host's shell and a few of its tools, and `scripts` in place of larger programs."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        tools = {"/bin/sh": "sh", "/bin/rm": "rm", "/bin/cp": "cp", "/pool/bash": "bash"}
        for target, tool in tools.items():
            tar.add(shutil.which(tool), target)
        libraries = subprocess.check_output(["ldd", *map(shutil.which, tools.values())], text=True)
        for library in set(re.findall(r"(/\S+) \(", libraries)):
            tar.add(library)
        for path, body in scripts.items():
            content = f"#!/bin/sh\n{body}\n".encode()
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
    api.import_image_from_data(archive.getvalue(), repository, "source", changes=list(changes))
    return f"{repository}:source"


def executor(*arguments):
    return subprocess.run([sys.executable, "-m", "executor", *arguments], capture_output=True, text=True)


def test_default_image_has_the_tools_and_no_secret_or_volume(api):
    image = images.ensure_image(api, None, print)
    script = """
        for tool in git git-lfs curl node npm pnpm uv gcc make jq rg sqlite3 pytest pip; do command -v $tool; done
        python3 -c 'import ensurepip, venv'
        git init --quiet --ref-format=reftable /tmp/repository
        echo 'int main() { return 0; }' | gcc -xc -o /tmp/a - && /tmp/a && echo compiled
    """
    assert output_of(api, image["Id"], script).endswith("compiled\n")
    assert not image["Config"].get("Volumes")
    assert not [e for e in image["Config"].get("Env") or () if variable_holds_secret(*e.split("=", 1))]


def test_an_image_that_is_there_costs_one_request(api):
    images.ensure_image(api, None, print)
    requests = []
    api.hooks["response"].append(lambda response, **_: requests.append(response.url))
    images.ensure_image(api, None, pytest.fail)
    assert len(requests) == 1


def test_tag_follows_the_recipe(monkeypatch, tmp_path):
    shutil.copytree(images.shipped("images"), tmp_path / "images")
    before = images.default_tag()
    monkeypatch.setattr(images, "shipped", lambda folder: str(tmp_path / folder))
    assert images.default_tag() == before
    with open(tmp_path / "images/packages.txt", "a") as packages:
        packages.write("tmux\n")
    assert images.default_tag() != before


def test_two_processes_build_once_from_a_named_base(api, repository):
    base = images.ensure_image(api, None, print)["Id"]
    program = f"""
from executor.runtimes import engine, images
images.REPOSITORY = {repository!r}
print(images.ensure_image(engine.connect(), None, print)["Id"])
"""
    environment = {**os.environ, images.BASE_SETTING: base}
    builders = [
        subprocess.Popen([sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    first, second = (builder.communicate()[0] for builder in builders)
    assert first.splitlines()[-1] == second.splitlines()[-1] == api.images(repository)[0]["Id"]
    assert (first + second).count("Building the image") == 1


def fake_mmdebstrap(monkeypatch, folder: Path, body):
    program = folder / "mmdebstrap"
    program.write_text(f"#!/bin/sh\n{body}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def test_a_failed_bootstrap_names_its_cause_and_leaves_no_tag(api, repository, monkeypatch, tmp_path):
    fake_mmdebstrap(monkeypatch, tmp_path, "echo 'E: no space left' >&2; exit 1")
    monkeypatch.setattr(images, "REPOSITORY", repository)
    with pytest.raises(ImageError, match="no space left"):
        images.ensure_image(api, None, print)
    assert not api.images(repository)


def test_bootstrap_takes_over_when_no_registry_answers(api, repository, monkeypatch, tmp_path):
    fake_mmdebstrap(monkeypatch, tmp_path, 'for a; do case $a in *.tar) tar -cf "$a" "$0";; esac; done')
    monkeypatch.delenv(images.BASE_SETTING)
    monkeypatch.setattr(images, "REPOSITORY", repository)
    monkeypatch.setattr(images, "REGISTRY_BASE", f"{repository}:absent")
    monkeypatch.setattr(api, "networks", lambda: [{"Driver": "bridge"}])
    monkeypatch.setattr(api, "pull", lambda *_, **__: [{"errorDetail": {"message": "no such host"}}])
    lines = []
    assert images.ensure_image(api, None, lines.append)["RepoTags"] == [images.default_tag()]
    assert any("no such host" in line for line in lines)


def test_a_missing_image_is_not_pulled_and_the_error_says_what_to_do(api, monkeypatch):
    monkeypatch.setattr(api, "pull", pytest.fail)
    with pytest.raises(ImageError, match="executor image build --from absent:1"):
        images.ensure_image(api, "absent:1", print)
    with pytest.raises(ImageError, match="docker load"):
        images.adapt_image(api, "absent:1", "adapted", print)


@pytest.mark.parametrize("name", ["", "a b", "a/../../containers/x", "a?b", "-x", "a\n"])
def test_text_that_is_no_image_name_is_refused(api, name):
    with pytest.raises(ImageError, match="not an image name"):
        images.ensure_image(api, name, print)


def test_adapting_adds_what_is_missing_and_drops_secrets_and_volumes(api, repository):
    apt_get = 'for package; do [ ! -e "/pool/$package" ] || cp "/pool/$package" /bin; done'
    source = small_image(
        api,
        repository,
        {"/bin/apt-get": apt_get, "/pool/python3": "echo python"},
        [
            "ENV API_TOKEN=hunter2",
            r'ENV PROMPT="a \$b \"c\""',
            "VOLUME /data",
            'ENTRYPOINT ["/absent"]',
            "USER 1234",
        ],
    )
    done = executor("image", "build", "--from", source, "--tag", f"{repository}:adapted", "--json")
    report = json.loads(done.stdout)
    assert report["left_out"] == ["secret variable API_TOKEN", "volume /data"]
    assert output_of(api, report["image"], 'python3; echo "$PROMPT|$API_TOKEN"') == 'python\na $b "c"|\n'
    assert not api.inspect_image(report["image"])["Config"].get("Volumes")


def test_the_projects_image_is_adapted_if_it_has_a_volume(api, repository, tmp_path, monkeypatch):
    source = small_image(api, repository, {"/bin/python3": "true", "/bin/bash": "true"}, ["VOLUME /data"])
    (tmp_path / "project").mkdir()
    (tmp_path / "project/.devcontainer.json").write_text(json.dumps({"image": source}))
    monkeypatch.chdir(tmp_path / "project")
    project = read_project_image(os.getcwd())
    with pytest.raises(ImageError, match="has the volume /data"):
        image_choice._find(api, project)
    report = json.loads(executor("image", "build", "--devcontainer", "--json").stdout)
    try:
        assert (report["left_out"], report["id"]) == (
            ["volume /data"],
            image_choice._find(api, project)["Id"],
        )
    finally:
        api.remove_image(images.adapted_tag(source))


def test_adapting_an_image_with_no_package_manager_says_what_it_lacks(api, repository):
    source = small_image(api, repository, {"/bin/python3": "true"})
    done = executor("image", "build", "--from", source, "--tag", f"{repository}:adapted")
    assert done.returncode == 125
    assert re.search(r"Add this to it yourself: +bash", done.stderr)
