"""What the host sends to a sandbox runs on the image's Python, which may be 3.8."""

import ast
import sys
from pathlib import Path

import pytest

from executor.runtimes.link import REMOTE_GUEST
from executor.util.paths import PACKAGE

SENT = {f"executor/{name}".removesuffix("/__init__").replace("/", ".") for name in REMOTE_GUEST}
NEWER_METHODS = {"removeprefix", "removesuffix", "bit_count", "file_digest"}
MISSING_FROM_CONDA = {"memfd_create", "pidfd_open", "pidfd_send_signal", "copy_file_range"}


@pytest.mark.parametrize("name", [*REMOTE_GUEST, "runtimes/kubernetes/in_pod"])
def test_a_module_keeps_to_python_3_8_and_to_what_is_sent(name):
    nodes = list(ast.walk(ast.parse(Path(PACKAGE, f"{name}.py").read_text(), feature_version=(3, 8))))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    foreign = {module for module in imported if module.partition(".")[0] not in sys.stdlib_module_names}
    assert foreign <= {*SENT, "executor.guest"}
    assert "__future__" in imported or not any(isinstance(node, ast.FunctionDef) for node in nodes)
    assert not (NEWER_METHODS | MISSING_FROM_CONDA) & {
        node.attr for node in nodes if isinstance(node, ast.Attribute)
    }
