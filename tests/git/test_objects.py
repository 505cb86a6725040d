import random
import zlib
from contextlib import closing

import pytest

from executor.git import objects
from executor.git.objects import ObjectReader, with_alternates
from tests.support import git, repository, write

PACKINGS = {
    "loose": [],
    "offset deltas": ["repack", "-adfq"],
    "name deltas": ["-c", "repack.useDeltaBaseOffset=false", "repack", "-adfq"],
}


def reader(root, name_bytes=20):
    return closing(ObjectReader(with_alternates(f"{root}/.git/objects"), name_bytes))


def head(root):
    return bytes.fromhex(git(root, "rev-parse", "HEAD"))


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
@pytest.mark.parametrize("packing", PACKINGS)
def test_a_seeded_history_reads_as_git_reads_it(tmp_path, packing, object_format):
    chance = random.Random(packing + object_format)
    paths = [f"{folder}file {number}" for folder in ("", "d/", "d/e/") for number in range(12)]
    git(tmp_path, "init", "-q", f"--object-format={object_format}")
    commits = []
    for number in range(10):
        if commits:
            git(tmp_path, "checkout", "-qb", f"b{number}", chance.choice(commits).hex())
        write(tmp_path, dict.fromkeys(chance.sample(paths, 2 if commits else 30), str(number)))
        (tmp_path / "link").unlink(missing_ok=True)
        (tmp_path / "link").symlink_to(str(number))
        git(tmp_path, "add", "-A")
        git(tmp_path, "commit", "-qm", "A long message, which packs as a delta. " * 20)
        commits.append(head(tmp_path))
    if PACKINGS[packing]:
        git(tmp_path, *PACKINGS[packing])
    with reader(tmp_path, len(commits[0])) as ours:
        for commit in commits:
            rows = (row.split("\t") for row in git(tmp_path, "ls-tree", "-r", commit.hex()).splitlines())
            listed = {path: {(about[:6].encode(), bytes.fromhex(about.split()[2]))} for about, path in rows}
            for path in (*paths, "link", "link/below"):
                assert ours.entries_at([commit], path.encode()) == listed.get(path, set())
            ancestors = git(tmp_path, "rev-list", commit.hex()).split()
            assert {old.hex() for old in commits if ours.descends(commit, old)} == set(ancestors)


def test_borrowed_objects_and_many_packs_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(objects, "_MAX_OPEN_FILES", 2)
    lender = tmp_path / "lender"
    repository(lender, {"d/a": "first"})
    first = head(lender)
    for number in range(4):
        git(lender, "commit", "--allow-empty", "-qm", str(number))
        git(lender, "repack", "-dq")
    git(tmp_path, "clone", "-q", "--shared", "lender", "borrower")
    with reader(tmp_path / "borrower") as ours:
        assert ours.descends(head(lender), first) and ours.entries_at([head(lender)], b"d/a")


def test_a_tree_that_does_not_match_its_name_is_not_found(tmp_path):
    repository(tmp_path, {"a": "real"})
    name = git(tmp_path, "rev-parse", "HEAD^{tree}").strip()
    forged = b"100644 a\0" + bytes(20)
    path = tmp_path / ".git/objects" / name[:2] / name[2:]
    path.unlink()
    path.write_bytes(zlib.compress(b"tree %d\0%s" % (len(forged), forged)))
    with reader(tmp_path) as ours:
        assert ours.entries_at([head(tmp_path)], b"a") == set()


def test_deltas_that_name_each_other_come_to_an_end(tmp_path, monkeypatch):
    monkeypatch.setattr(objects, "_MAX_WORK_BYTES", 1 << 20)
    name, packs = b"\1" * 20, tmp_path / ".git/objects/pack"
    packs.mkdir(parents=True)
    for stem in "ab":
        index = b"\xfftOc\0\0\0\2" + (1).to_bytes(4) * 256 + name + bytes(4) + (12).to_bytes(4)
        (packs / f"{stem}.idx").write_bytes(index)
        (packs / f"{stem}.pack").write_bytes(b"PACK\0\0\0\2\0\0\0\1\x70" + name)
    with reader(tmp_path) as ours:
        assert not ours.descends(name, bytes(20))
