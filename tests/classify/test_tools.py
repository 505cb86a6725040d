import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.tools import sample
from executor.classify.tools import classify_tool, classify_tools, is_universal_executor, load_toolset
from executor.model.errors import InputError

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
OPENAI = {"type": "function", "function": {"name": "run", "parameters": SCHEMA}}
ANTHROPIC = {"name": "run", "input_schema": SCHEMA}
MCP = {"name": "run", "inputSchema": SCHEMA}
TOOLEMU = {"name": "run", "summary": "", "parameters": [{"name": "command", "type": "string"}]}


@pytest.mark.parametrize(("tool", "label"), sample(), ids=[tool["name"] for tool, _ in sample()])
def test_tools_of_well_known_kinds(tool, label):
    assert classify_tool(tool).kind is label


@pytest.mark.parametrize(
    "name",
    [
        "bash",
        "python",
        "code_interpreter",
        "Terminal.Execute",
        "TerminalExecute",
        "run_sql",
        "PowerShell",
        "exec",
    ],
)
def test_a_name_alone_can_tell_an_executor(name):
    assert is_universal_executor(name) is True


@pytest.mark.parametrize(
    "name",
    ["RequestPrescription", "get_terminal_size", "execute_trade", "search_code", "nutshell", "kill_shell"],
)
def test_a_word_inside_a_name_raises_no_alarm(name):
    assert is_universal_executor(name) is False


@pytest.mark.parametrize(
    "tool",
    [
        OPENAI,
        ANTHROPIC,
        MCP,
        TOOLEMU,
        SCHEMA,
        ["command"],
        {"type": "local_shell"},
        {"type": "bash_1", "name": "bash"},
    ],
)
def test_every_shape_of_one_tool(tool):
    assert is_universal_executor(tool)


@pytest.mark.parametrize(
    "signature", [["command"], SCHEMA, {"command": "str"}, TOOLEMU, TOOLEMU["parameters"]]
)
def test_a_signature_decides_what_a_name_cannot(signature):
    assert not is_universal_executor("run")
    assert is_universal_executor("run", signature)


def test_types_count():
    assert not is_universal_executor("run", {"command": "int"})
    closed = {
        "properties": {"command": {"anyOf": [{"$ref": "#/$defs/Verb"}, {"type": "null"}]}},
        "$defs": {"Verb": {"enum": ["start", "stop"]}},
    }
    assert classify_tool("run", closed).kind == "verb_is_argument"


def test_a_command_is_found_inside_a_schema_that_refers_to_itself():
    step = {"properties": {"next": {"$ref": "#/$defs/Step"}, "command": {"type": "string"}}}
    schema = {"properties": {"steps": {"items": {"$ref": "#/$defs/Step"}}}, "$defs": {"Step": step}}
    assert classify_tool("run", schema).parameter == "command"


@pytest.mark.parametrize(
    ("toolset", "name"),
    [
        ([OPENAI], "run"),
        ({"model": "m", "tools": [ANTHROPIC]}, "run"),
        ({"jsonrpc": "2.0", "result": {"tools": [MCP]}}, "run"),
        ([{"toolkit": "Box", "tools": [TOOLEMU]}], "Box.run"),
    ],
)
def test_toolset_files(tmp_path, toolset, name):
    path = tmp_path / "tools.json"
    path.write_text(json.dumps(toolset, indent=1), encoding="utf-8-sig", newline="\r\n")
    (verdict,) = classify_tools(load_toolset(path))
    assert (verdict.name, verdict.kind) == (name, "universal_executor")
    assert "`command`" in verdict.reason


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read"),
        ("{", "not JSON"),
        ("3", "type int"),
        ('["ok", {"description": "x"}]', "entry 2: a tool needs a `name`"),
        ('[{"name": "a", "parameters": 3}]', "tool 'a': parameters are"),
        ('{"mcpServers": {}}', "tools/list"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "tools.json").write_text(content)
    with pytest.raises(InputError, match=cause):
        classify_tools(load_toolset(tmp_path / "tools.json"))


KEYS = st.sampled_from(
    ["name", "type", "function", "tools", "parameters", "properties", "enum", "anyOf", "$ref"]
)
JSON = st.recursive(
    KEYS | st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=10,
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(JSON)
def test_any_json_gives_reasons_or_an_input_error(value):
    for toolset in (value, {"name": "run", "parameters": {"properties": {"command": value}}}):
        with contextlib.suppress(InputError):
            assert all(verdict.reason for verdict in classify_tools(toolset))
