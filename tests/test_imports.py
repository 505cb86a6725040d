"""No module imports itself by way of others. Imports inside functions and under TYPE_CHECKING count."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest

# Module -> the package whose modules it loads by name, which no import statement shows.
LOADS_BY_NAME = {
    "executor.classify.shell.handlers": "executor.classify.shell.handlers",
    "executor.cli.app": "executor.cli",
}


def test_the_package_has_no_import_circle():
    graph = grimp.build_graph("executor", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    for module, package in LOADS_BY_NAME.items():
        imports[module] |= graph.find_children(package) - {module}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)
