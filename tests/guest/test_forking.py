import re
from pathlib import Path

from executor.runtimes.link import REMOTE_GUEST
from executor.util.paths import PACKAGE


def test_the_guest_starts_processes_only_with_fork():
    """On gVisor, a hook of os.fork is what takes the guest's own user from a child."""
    other_ways = re.compile(
        r"import subprocess|from subprocess|posix_spawn|os\.(system|popen|spawn)|\.v?fork\w+\("
    )
    sources = {name: Path(PACKAGE, f"{name}.py").read_text() for name in REMOTE_GUEST}
    assert any("os.fork()" in source for source in sources.values())
    assert [name for name, source in sources.items() if other_ways.search(source)] == []
