"""Only executor/util/system.py asks which system it runs on."""

import os
import re
import subprocess
import sys
from pathlib import Path

from executor.util import system
from executor.util.paths import PACKAGE

# The first runs before anything that Windows lacks is imported. The next two run alone, as programs.
MAY_ASK = {"__init__.py", "guest/worker.py", "workspace/mirror/sqlite_files.py", "util/system.py"}
PORTABLE_IN_SYSTEM = r"sys\.platform|platform\.system|os\.fsync|os\.pidfd_|signal\.pidfd_|os\.memfd_create\("


def test_no_other_module_asks():
    asking = {
        str(path.relative_to(PACKAGE))
        for path in Path(PACKAGE).rglob("*.py")
        if re.search(PORTABLE_IN_SYSTEM, path.read_text())
    }
    assert asking == MAY_ASK


def test_a_process_is_signalled_through_its_descriptor():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        descriptor = system.open_process(child.pid)
        system.signal_process(descriptor, 9)
        os.close(descriptor)
        assert child.wait() == -9
