"""Two sandboxes claim one path, and the first is late to stamp it."""

import pytest

from executor.workspace.journal.claims import ClaimFile, WorkspaceClaims
from executor.workspace.tree import Tree


@pytest.mark.parametrize(
    ("first_then", "owner"), [("waits", "second"), ("stamps", "second"), ("writes again", "first")]
)
def test_a_path_goes_to_the_sandbox_that_wrote_it_last(project, tmp_path, first_then, owner):
    with Tree(str(project), watch=False) as tree:
        first, second = ClaimFile.create(str(tmp_path)), ClaimFile.create(str(tmp_path))
        first.claim("first", [b"a"])
        second.claim("second", [b"a"])
        (project / "a").write_text("second")
        second.settle("second", [b"a"], tree)
        if first_then == "stamps":
            first.settle("first", [b"a"], tree)
        elif first_then == "writes again":
            (project / "a").write_text("first, again")
            tree.refresh()
        claims = WorkspaceClaims(str(tmp_path), tree)
        claims.find_others(0)
        claims.read()
        found, _ = claims.find(b"a", 0)
        claims.close(is_recorded=False)
        first.close(remove=True)
        second.close(remove=True)
    assert found.owner == owner
