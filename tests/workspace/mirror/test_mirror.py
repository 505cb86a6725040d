"""Both ends of a mirror in one process: they come to agree, and the host's end takes nothing on trust."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from executor.workspace.hiding import PLACEHOLDER, Cover
from executor.workspace.mirror import records
from executor.workspace.mirror.records import FILE, FOLDER, GONE, LINK, PART, SAME, Record
from tests.support import snapshot, write
from tests.workspace.mirror.pair import paired


def remove(path):
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def rewrite_unseen(path, other):
    """Other content under the same size and mtime."""
    before = path.stat()
    path.write_bytes(bytes(byte ^ 1 for byte in path.read_bytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_with_old_date(path, other):
    path.write_text(other.name)
    os.utime(path, ns=(10**18, 10**18))


OPERATIONS = {
    "write": lambda path, other: path.write_text(other.name * 2),
    "write with an old date": write_with_old_date,
    "rewrite unseen": rewrite_unseen,
    "mkdir": lambda path, other: path.mkdir(parents=True),
    "remove": lambda path, other: remove(path),
    "move": lambda path, other: path.rename(other),
    "symlink": lambda path, other: path.symlink_to(f"no-{other.name}"),
    "hard link": lambda path, other: os.link(path, other, follow_symlinks=False),
    "chmod": lambda path, other: path.chmod(0o700 if other.name == "a" else 0o755),
}
paths = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join)
steps = st.lists(st.tuples(st.sampled_from(sorted(OPERATIONS)), paths, paths), max_size=12)


@settings(max_examples=100)
@given(st.lists(st.tuples(st.booleans(), steps), min_size=2, max_size=6), st.booleans())
def test_both_ends_agree_after_any_changes_at_either(rounds, watch):
    with paired(watch) as pair:
        write(pair.here, {"a/a": "1", "a/b/c": "2", "b": "3"})
        pair.push()
        for in_sandbox, changes in rounds:
            root = pair.there if in_sandbox else pair.here
            for name, path, other in changes:
                with suppress(OSError):
                    OPERATIONS[name](root / path, root / other)
            wanted = snapshot(root)
            pair.pull() if in_sandbox else pair.push()
            assert snapshot(pair.here) == snapshot(pair.there) == wanted
            assert not pair.original.refusals
            pair.push()
            pair.pull()
            assert snapshot(pair.here) == snapshot(pair.there) == wanted


names = st.sampled_from(
    [b"..", b".", b"", b"out", b"in", b"kept", b"new", b".env", b".ENV", b"hooks", b"Hooks", b"\0"]
)
forged_paths = st.lists(names, min_size=1, max_size=4).map(b"/".join)
forged = st.builds(
    Record,
    kind=st.sampled_from(records.KINDS),
    folder=st.just(0),
    path=forged_paths,
    mode=st.sampled_from([0o755, 0o6755]),
    offset=st.sampled_from([0, 3]),
    data=forged_paths | forged_paths.map(lambda path: b"/" + path),
)


@settings(max_examples=200)
@given(st.lists(forged, max_size=8), forged_paths)
def test_nothing_that_arrives_reaches_outside_or_a_protected_path(arrivals, source):
    with paired() as pair:
        write(pair.top, {"kept/kept": "1", "here/in/kept": "1", "here/.env": "1", "here/hooks/kept": "1"})
        (pair.here / "out").symlink_to("../kept")
        pair.original.tree.refresh()
        pair.original.protect({b".env": Cover()}, [b"hooks"])
        pair.push()
        with open(pair.here / ".env", "rb") as file:
            theft = records.digest_of(file.fileno()) + source

        def untouchable():
            found = snapshot(pair.top).items()
            return {
                path: each
                for path, each in found
                if path.lower().startswith(("kept", "here/.env", "here/hooks"))
            }

        before = untouchable()
        for record in arrivals:
            with suppress(ValueError):
                pair.original.apply(record._replace(data=theft) if record.kind == SAME else record)
        pair.original.settle()
        assert untouchable() == before
        assert set(os.listdir(pair.top)) == {"here", "there", "notes", "kept"}
        for path in pair.here.rglob("*"):
            assert not (path.is_file() and path.lstat().st_mode & 0o6000)
            if path.is_symlink() and path != pair.here / "out":
                assert Path(os.path.normpath(path.parent / os.readlink(path))).is_relative_to(pair.here)


@pytest.mark.parametrize("path", [b"../x", b"/x", b"a/../../x", b"a//b", b".", b"", b"a\0b"])
def test_a_path_that_is_not_plainly_inside_breaks_the_protocol(pair, path):
    with pytest.raises(ValueError, match="it named the path"):
        pair.receive(Record(FILE, 0, path, 0o644))


def test_a_hidden_file_is_sent_as_its_cover_and_whole_once_it_is_revealed(pair):
    write(pair.here, {".env": "s3cret"})
    pair.original.tree.refresh()
    pair.original.protect({b".env": Cover()}, [])
    pair.push()
    assert [record.data for record in pair.sent] == [PLACEHOLDER]
    pair.original.protect({}, [])
    pair.push()
    assert (pair.there / ".env").read_text() == "s3cret"


def test_a_file_that_may_be_a_new_secret_waits_until_it_is_judged(pair):
    write(pair.here, {".env": "s3cret"})
    pair.original.tree.refresh()
    pair.original.is_unjudged = lambda path, stamp: True
    assert list(pair.original.outgoing()) == []
    pair.original.is_unjudged = lambda path, stamp: False
    pair.push()
    assert (pair.there / ".env").exists()


def test_a_stream_that_breaks_leaves_the_old_file_and_no_draft(pair):
    write(pair.here, {"a": "old"})
    pair.push()
    pair.receive(Record(PART, 0, b"a", data=b"half"))
    assert {path.name: path.read_text() for path in pair.here.iterdir()} == {"a": "old"}


def test_a_file_saved_while_a_long_one_arrives_is_not_overwritten(pair):
    write(pair.here, {"a": "old"})
    pair.push()
    pair.original.apply(Record(PART, 0, b"a", data=b"half"))
    (pair.here / "a").write_text("person")
    pair.receive(Record(FILE, 0, b"a", 0o644, offset=4, data=b"rest"))
    [beside] = pair.here.glob("a.sandbox-*")
    assert ((pair.here / "a").read_text(), beside.read_text()) == ("person", "halfrest")


def test_what_the_sandbox_never_had_cannot_be_deleted_or_replaced(pair):
    write(pair.here, {"new": "person", "folder/new": "person"})
    before = snapshot(pair.here)
    pair.receive(
        Record(GONE, 0, b"new"), Record(LINK, 0, b"new", data=b"x"), Record(FOLDER, 0, b"folder/new", 0o755)
    )
    assert snapshot(pair.here) == before


def test_changes_pass_through_folders_and_files_without_permissions(pair):
    write(pair.there, {"shut/deep/a": "1", "shut/b": "2"})
    for path in ("shut/deep/a", "shut/deep", "shut"):
        (pair.there / path).chmod(0)
    pair.pull()
    pair.pull()
    for root in (pair.here, pair.there):
        for path in ("shut", "shut/deep", "shut/deep/a"):
            assert (root / path).stat().st_mode & 0o777 == 0
            (root / path).chmod(0o700)
    assert snapshot(pair.here) == snapshot(pair.there)


def test_an_idle_mirror_sends_nothing(pair):
    write(pair.here, {f"d/{n}": "x" for n in range(100)})
    pair.push()
    pair.sent.clear()
    pair.pull()
    pair.push()
    assert pair.sent == []


@pytest.mark.parametrize("by_the_person", ["write", "remove", "remove the folder"])
def test_what_a_job_wrote_since_the_last_exchange_is_not_overwritten(pair, by_the_person):
    write(pair.here, {"folder/a": "old"})
    pair.push()
    write(pair.there, {"folder/a": "the job's", "folder/new": "new"})
    if by_the_person == "write":
        write(pair.here, {"folder/a": "person"})
    else:
        remove(pair.here / ("folder/a" if by_the_person == "remove" else "folder"))
    pair.push()
    pair.sync()
    kept = {path.read_text() for path in (pair.here / "folder").iterdir()}
    assert kept == {"the job's", "new"} | ({"person"} if by_the_person == "write" else set())
    assert snapshot(pair.here) == snapshot(pair.there)


def test_a_job_that_keeps_writing_in_a_conflict_leaves_one_copy(pair):
    write(pair.here, {"a": "old"})
    pair.push()
    write(pair.here, {"a": "person"})
    for length in range(1, 5):
        write(pair.there, {"a": "x" * length})
        pair.push()
        pair.pull()
    assert sorted(path.read_text() for path in pair.here.iterdir()) == ["person", "xxxx"]


def test_the_same_change_at_both_ends_is_no_conflict(pair):
    pair.push()
    for root in (pair.here, pair.there):
        write(root, {"a": "same"})
    pair.sync()
    assert (os.listdir(pair.here), pair.original.refusals) == (["a"], [])
