"""Reftables are read as the real git reads them, and git reads those that are written here."""

import random

import pytest

from executor.git import reftable
from executor.git.repository import Repository
from tests.git.programs import use_new_git
from tests.workspace.journal.harness import shell

COMMANDS = [
    "git commit -q --allow-empty -m {n}",
    "git checkout -qB topic/{name}",
    "git checkout -q --detach",
    "git branch -qD topic/{name}",
    "git branch -qm topic/{name} moved/é{n}",
    "git tag -fam {n} {name}",
    "git tag -d {name}",
    "git symbolic-ref refs/remotes/origin/HEAD refs/heads/main",
    "seq 400 | sed 's|.*|update refs/many/{name}/& HEAD|' | git update-ref --create-reflog --stdin",
    "git for-each-ref --format='delete %(refname)' refs/many/{name} | git update-ref --stdin",
    "git reflog expire --expire=now --all",
    "git pack-refs --all",
]


def tables(root):
    folder = root / ".git/reftable"
    return [(folder / name).read_bytes() for name in (folder / "tables.list").read_text().split()]


def as_git_has_it(root):
    refs = shell(
        root, "git for-each-ref --format='%(refname) %(objectname)'; git rev-parse HEAD"
    ).splitlines()
    return refs, shell(root, "git log -g --format=%H HEAD --").split()


def as_we_have_it(root):
    ours = Repository.around(str(root), (str(root),))
    logs = sorted(reftable.merged_logs(tables(root)).items(), reverse=True)
    refs = [f"{ref} {ours.tip(ref)}" for ref in ours.refs_under("refs/")]
    return [*refs, ours.tip("HEAD")], [
        log.new.hex() for (ref, _), log in logs if ref == b"HEAD" and any(log.new)
    ]


@pytest.mark.parametrize("seed", range(4))
def test_random_work_reads_as_git_reads_it(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    use_new_git(monkeypatch, GIT_DEFAULT_HASH=("sha1", "sha256")[seed % 2])
    shell(tmp_path, f"git init -qb main; git config reftable.blockSize {(4096, 512)[seed // 2]}")
    shell(tmp_path, "git commit -q --allow-empty -m first")
    for number in range(20):
        shell(tmp_path, rng.choice(COMMANDS).format(n=number, name=rng.choice("pq")) + " || true")
        assert as_we_have_it(tmp_path) == as_git_has_it(tmp_path)


@pytest.mark.parametrize("hash_name", ["sha1", "sha256"])
@pytest.mark.parametrize("with_refs", [True, False], ids=["refs and logs", "logs alone"])
def test_git_reads_and_merges_a_table_that_was_written_here(tmp_path, monkeypatch, hash_name, with_refs):
    use_new_git(monkeypatch, GIT_DEFAULT_HASH=hash_name)
    shell(
        tmp_path, "git init -qb main; for n in 1 2; do git commit -q --allow-empty -m $n; done; git tag old"
    )
    logs = reftable.merged_logs(tables(tmp_path))
    newest = max(key for key in logs if key[0] == b"HEAD")
    first = logs[newest].old
    refs = {b"refs/heads/%d" % number: reftable.Ref(0, first) for number in range(500)}
    refs |= {b"refs/tags/old": reftable.Ref(0), b"HEAD": reftable.Ref(0, target=b"refs/heads/7")}
    update = reftable.last_update(tables(tmp_path)[-1]) + 1
    table = reftable.new_table(update, len(first), refs if with_refs else {}, {newest: None})
    (tmp_path / ".git/reftable/new.ref").write_bytes(table)
    with open(tmp_path / ".git/reftable/tables.list", "a") as listing:
        listing.write("new.ref\n")
    expected = as_we_have_it(tmp_path)
    assert expected[1] == [first.hex()] and len(expected[0]) == (502 if with_refs else 3)
    assert as_git_has_it(tmp_path) == expected
    shell(tmp_path, "git pack-refs --all; git fsck --no-dangling")
    assert as_git_has_it(tmp_path) == expected


def test_a_damaged_table_raises_nothing(tmp_path, monkeypatch):
    use_new_git(monkeypatch)
    shell(
        tmp_path, "git init -qb main; git commit -q --allow-empty -m 1; git tag -am 1 v; git pack-refs --all"
    )
    (table,), rng = tables(tmp_path), random.Random(0)
    assert len(reftable.refs_in(table)) == 3
    for _ in range(3000):
        at = rng.randrange(len(table))
        damaged = table[:at] + rng.randbytes(rng.randrange(4)) + table[at + rng.choice([1, 3, 999]) :]
        assert len(reftable.refs_in(damaged)) + len(reftable.logs_in(damaged)) < len(table)


def test_a_linked_worktree_has_its_own_head(tmp_path, monkeypatch):
    use_new_git(monkeypatch)
    shell(tmp_path, "git init -qb main .; git commit -q --allow-empty -m 1; git worktree add -q linked")
    assert Repository.around(str(tmp_path / "linked"), (str(tmp_path),)).branch == "linked"
    assert Repository.around(str(tmp_path), (str(tmp_path),)).branch == "main"
