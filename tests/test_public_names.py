"""What a user's editor and type checker make of the public names."""

import ast
import inspect
import re
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import pytest

import executor
from executor.governance.asynchronous import AsyncStages

PACKAGE = Path(executor.__file__).parent
# These serve the adapters, and no user imports them.
INTERNAL_INTEGRATIONS = ("call_store", "commands", "conversations")
DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
ASYNC_FRONTS = [
    (executor.Sandbox, executor.AsyncSandbox),
    (executor.Database, executor.AsyncDatabase),
    (executor.Stages, AsyncStages),
]


def has_own_docstring(value):
    """A dataclass or named tuple without one is given its signature."""
    text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    return bool(text) and not text.startswith(f"{getattr(value, '__name__', '')}(")


def public_members(kind):
    for name in dir(kind):
        owner = next((base for base in kind.__mro__ if name in vars(base)), object)
        if name[0] != "_" and owner.__module__.startswith("executor."):
            member = vars(owner)[name]
            if isinstance(member, staticmethod | classmethod):
                yield name, member.__func__
            elif inspect.isfunction(member) or isinstance(member, property | cached_property):
                yield name, member


def test_every_exported_name_has_a_docstring():
    lacking = []
    for name, value in [
        *((name, getattr(executor, name)) for name in executor.__all__),
        ("AsyncStages", AsyncStages),
    ]:
        members = public_members(value) if inspect.isclass(value) else ()
        named = [(name, value), *((f"{name}.{member}", found) for member, found in members)]
        lacking += [full_name for full_name, found in named if not has_own_docstring(found)]
    assert lacking == []


def undocumented(parent, prefix):
    for node in parent.body:
        if isinstance(node, DEFINITIONS) and node.name[0] != "_":
            is_overload = "overload" in map(ast.unparse, node.decorator_list)
            if not ast.get_docstring(node) and not is_overload:
                yield f"{prefix}.{node.name}"
            if isinstance(node, ast.ClassDef):
                yield from undocumented(node, f"{prefix}.{node.name}")


def test_every_name_of_an_integration_has_a_docstring():
    """From the source, since most need a framework to be imported."""
    paths = [path for path in PACKAGE.glob("integrations/*.py") if path.stem not in INTERNAL_INTEGRATIONS]
    assert paths
    assert [name for path in paths for name in undocumented(ast.parse(path.read_text()), path.stem)] == []


def test_type_checkers_and_the_interpreter_are_given_the_same_names():
    tree = ast.parse((PACKAGE / "__init__.py").read_text())
    block = next(node for node in tree.body if isinstance(node, ast.If))
    checked = [(line.module, alias.name, alias.asname) for line in block.body for alias in line.names]
    loaded = [(f"executor.{home}", name, name) for home, names in executor._HOMES.items() for name in names]
    assert sorted(checked) == sorted(loaded)


@pytest.mark.parametrize(("plain", "front"), ASYNC_FRONTS)
def test_an_async_front_has_all_that_its_class_has(plain, front):
    assert [name for name in dir(plain) if name[0] != "_" and not hasattr(front, name)] == []
    for name, method in inspect.getmembers(plain, inspect.isfunction):
        if name == "transaction":
            assert inspect.isasyncgenfunction(inspect.unwrap(front.transaction))
            assert inspect.signature(front.transaction).parameters == inspect.signature(method).parameters
        elif name[0] != "_":
            never_waits = name in ("interrupt", "url_of", "setup_sql")
            assert inspect.iscoroutinefunction(getattr(front, name)) != never_waits, name
            assert inspect.signature(getattr(front, name)) == inspect.signature(method), name
    if front is not AsyncStages:
        assert list(inspect.signature(front).parameters) == list(inspect.signature(plain).parameters)


USERS_PROGRAM = """
from typing import assert_type
from executor import {names}
from executor import Sandbx  # wrong

async def main(box: AsyncSandbox, db: AsyncDatabase) -> None:
    assert_type(await box.run("ls", timeout=1, stdin=""), Result)
    assert_type(await db.run("SELECT ?", [1]), SqlResult)
    assert_type(await box.stages.plan("ls"), StagedPlan)
    assert_type(box.notices, list[str])
    await box.run(1)  # wrong
    await box.run("ls", stdn="")  # wrong
    await db.undo(back_to=True)  # wrong
    await box.stages.gate("plan.json")  # wrong
    await box.rn("ls")  # wrong
"""


def test_a_type_checker_accepts_the_real_names_and_signatures_and_no_others(tmp_path):
    program = USERS_PROGRAM.format(names=", ".join(executor.__all__))
    (tmp_path / "program.py").write_text(program)
    options = ["--strict", "--follow-imports=silent", "--no-site-packages", "--config-file="]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "program.py"],
        cwd=tmp_path,
        env={"MYPYPATH": str(PACKAGE.parent)},
        capture_output=True,
        text=True,
    )
    wrong = {number for number, line in enumerate(program.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program\.py:(\d+): error", done.stdout))) == wrong, done
