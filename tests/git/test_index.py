import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from executor.git.index import staged_blobs, staged_content
from executor.git.objects import is_blob_of
from tests.support import git, write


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
