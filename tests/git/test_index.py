import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from executor.git.index import index_entries, indexed_objects, may_list, shared_index_of, staged_content
from executor.git.objects import is_blob_of
from executor.git.repository import Repository
from tests.support import git, write
from tests.workspace.journal.harness import shell


def staged_blobs(index, paths):
    entries = index_entries(index, lambda name: b"") if may_list(index, paths) else ()
    return {entry.path: entry.name for entry in entries if entry.name and entry.path in paths}


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
@pytest.mark.parametrize("version", ["2", "3", "4"])
def test_the_index_reads_as_git_reads_it(tmp_path, object_format, version):
    files = {name: name for name in ("a", ".env", "d/.env", "d/é" + "x" * 200, "d/" + "y" * 7, "e/f/g")}
    write(tmp_path, {**files, "intended": "", "d/.env.untracked": ""})
    git(tmp_path, "init", "-q", f"--object-format={object_format}")
    git(tmp_path, "add", *files)
    git(tmp_path, "add", *(["-N"] if version != "2" else []), "intended")
    git(tmp_path, "update-index", "--index-version", version)
    wanted = {name.encode() for name in files}
    blobs = staged_blobs((tmp_path / ".git/index").read_bytes(), {*wanted, b"d/.env.untracked"})
    assert set(blobs) == wanted
    assert all(is_blob_of(blob, path) for path, blob in blobs.items())


@given(st.sampled_from([2, 3, 4]), st.binary(max_size=300))
def test_a_corrupt_index_tracks_nothing(version, body):
    assert staged_blobs(b"DIRC" + version.to_bytes(4) + b"\xff" * 4 + body + b".env\0", {b".env"}) == {}


PATHS = st.lists(
    st.text("ab. é", min_size=1, max_size=9).map("f{}".format) | st.just("x" * 200), min_size=1, max_size=4
)


@settings(max_examples=25)
@given(st.lists(PATHS, min_size=1, max_size=8), st.sampled_from(["sha1", "sha256"]))
def test_any_paths_read_alike_in_every_version(tmp_path_factory, paths, object_format):
    root = tmp_path_factory.mktemp("index")
    write(root, {"/".join(parts) + "-file": str(parts) for parts in paths})
    git(root, "init", "-q", f"--object-format={object_format}")
    git(root, "add", "-A")
    rows = (row.split("\t") for row in git(root, "ls-files", "-sz").split("\0")[:-1])
    expected = {path.encode(): bytes.fromhex(about.split()[1]) for about, path in rows}
    contents = set()
    for version in "24":
        git(root, "update-index", "--index-version", version)
        index = (root / ".git/index").read_bytes()
        assert staged_blobs(index, set(expected)) == expected
        contents.add(staged_content(index))
    assert len(contents) == 1 and None not in contents


def test_a_path_that_is_only_intended_has_no_content_in_the_repository(tmp_path):
    write(tmp_path, {".env": "KEY=1", "a": ""})
    git(tmp_path, "init", "-q")
    git(tmp_path, "add", "-N", ".env")
    git(tmp_path, "add", "a")
    git(tmp_path, "update-index", "--skip-worktree", "a")
    assert set(staged_blobs((tmp_path / ".git/index").read_bytes(), {b".env", b"a"})) == {b"a"}


@pytest.mark.parametrize("hash_name", ["sha1", "sha256"])
def test_every_object_that_an_index_names_is_found(tmp_path, hash_name):
    def names(command):
        return {bytes.fromhex(line) for line in shell(tmp_path, command).split()}

    shell(
        tmp_path,
        f"git init -qb main --object-format={hash_name}; mkdir d; echo 1 > d/a; git add d; git commit -qm 1\n"
        "git checkout -qb other; echo 2 > d/a; git commit -qam 2; git checkout -q main; echo 3 > d/a\n"
        "git commit -qam 3; git merge -q other || true; echo 4 > d/a; git add d",
    )
    tree = shell(tmp_path, "git write-tree").strip()
    index = (tmp_path / ".git/index").read_bytes()
    found = indexed_objects(index, None)
    assert found.trees == names(f"git rev-parse {tree} {tree}:d")
    assert found.blobs == names("git rev-parse :d/a main:d/a main~:d/a other:d/a")
    assert all(indexed_objects(index[:end], None).blobs <= found.blobs for end in range(len(index)))


@pytest.mark.parametrize("seed", range(4))
def test_a_split_index_reads_as_git_reads_it(tmp_path, seed):
    rng = random.Random(seed)
    write(tmp_path, {f"{number:03}": "" for number in range(300)})
    shell(
        tmp_path,
        f"git init -q --object-format={rng.choice(['sha1', 'sha256'])}; git config splitIndex.maxPercentChange 100\n"
        f"git config core.splitIndex true; git add .\n"
        f"git update-index --index-version {rng.choice('24')} --split-index",
    )
    for step in range(8):
        start = rng.randrange(330)
        for number in range(start, start + rng.choice([1, 5, 150])):
            path = tmp_path / f"{number:03}"
            path.unlink(missing_ok=True) if step % 3 == 2 else path.write_text(f"{step} {number}")
        rows = [row.split() for row in shell(tmp_path, "git add -A; git ls-files -s").splitlines()]
        entries = Repository.around(str(tmp_path), (str(tmp_path),)).index()
        assert [[f"{e.mode:o}", e.name.hex(), str(e.stage), e.path.decode()] for e in entries] == rows
    assert shared_index_of((tmp_path / ".git/index").read_bytes())
