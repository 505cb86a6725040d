import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from deepagents import create_deep_agent
from langchain_tests.integration_tests import SandboxIntegrationTests

import executor
from executor.integrations.deepagents import SandboxBackend, sandbox_backend
from executor.workspace.scratch import remove_tree
from tests.integrations.frameworks.scripted import answers, scripted
from tests.support import write

RELATIVE = "the suite expects relative paths from glob, and deepagents' own glob now gives absolute ones"
# Where the suite contradicts the deepagents that it tests. The test after the class covers the same ground.
EXPECTED_FAILURES = {
    "test_write_existing_file_fails": "deepagents' protocol now says that write overwrites",
    "test_glob_with_directories": "deepagents' protocol now says that glob never matches a directory",
    "test_glob": RELATIVE,
    "test_glob_basic_pattern": RELATIVE,
    "test_glob_hidden_files_explicitly": RELATIVE,
    "test_glob_with_character_class": RELATIVE,
    "test_glob_with_question_mark": RELATIVE,
}


@pytest.mark.anyio
class TestConformance(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, tmp_path_factory):
        workspace = tempfile.mkdtemp(prefix="executor-test-", dir="/var/tmp")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("EXECUTOR_HOME", str(tmp_path_factory.mktemp("state")))
            with executor.Sandbox(workspace, runtime="bubblewrap") as box:
                yield SandboxBackend(box)
        remove_tree(workspace)

    @pytest.fixture(autouse=True)
    def expected_failure(self, request):
        if cause := EXPECTED_FAILURES.get(request.node.originalname):
            request.applymarker(pytest.mark.xfail(reason=cause, raises=AssertionError, strict=True))


def test_glob_and_write_follow_the_protocol(box, project):
    write(project, dict.fromkeys(["f1.txt", "f2.txt", "f10.txt", "d.txt/f.py", ".hidden"], "old"))
    backend = SandboxBackend(box)
    for pattern, names in {
        "*.txt": ["f1.txt", "f10.txt", "f2.txt"],
        "f?.txt": ["f1.txt", "f2.txt"],
        "f[2-3].txt": ["f2.txt"],
        ".*": [".hidden"],
        "**/*.py": ["d.txt/f.py"],
    }.items():
        assert sorted(m["path"] for m in backend.glob(pattern).matches) == [
            f"{project}/{name}" for name in names
        ]
    assert backend.write(f"{project}/f1.txt", "new").error is None
    assert (project / "f1.txt").read_text() == "new"
    box.undo()
    assert (project / "f1.txt").read_text() == "old"


def test_notices_and_the_projects_modules_do_not_disturb_the_file_tools(open_box, project):
    write(project, {".env": "TOKEN=1", "json.py": "raise SystemExit", "wide": "é" * 600_000})
    backend = SandboxBackend(open_box())
    assert backend.read(f"{project}/json.py").file_data["content"] == "raise SystemExit"
    assert backend.glob("*.py").matches[0]["path"] == f"{project}/json.py"
    assert backend.grep("é").matches[0]["text"] == "é" * 600_000
    assert "[executor] Hidden from the sandbox" in backend.execute("true").output
    assert backend.execute("true").output == ""


def test_a_refusal_is_an_error_and_never_an_empty_answer(open_box, project):
    write(project, {"a": "old"})
    backend, path = SandboxBackend(open_box(policy="strict")), f"{project}/a"
    assert backend.read(path).file_data["content"] == "old"
    assert (
        len(backend.ls(str(project)).entries + backend.glob("a").matches + backend.grep("old").matches) == 3
    )
    no_reads = SandboxBackend(open_box(settings='[gate]\nlocal_read = "ask"'))
    for refused in (
        no_reads.ls(str(project)),
        no_reads.grep("old"),
        no_reads.read(path),
        backend.write(path, "new"),
        backend.edit(path, "old", "new"),
        backend.delete(path),
        *backend.upload_files([(path, b"new")]),
    ):
        assert "executor approve" in refused.error
    assert backend.execute("rm a").exit_code == 75
    assert "limits.seconds" in backend.execute("true", timeout=3600).output
    assert (project / "a").read_text() == "old"


def test_an_edit_keeps_line_ends_and_a_byte_order_mark(box, project):
    (project / "a").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\nthree\r\n")
    backend = SandboxBackend(box)
    assert backend.edit(f"{project}/a", "one\ntwo", "1\n2").occurrences == 1
    assert backend.edit(f"{project}/a", "three", "3\n4").occurrences == 1
    assert (project / "a").read_bytes() == b"\xef\xbb\xbf1\r\n2\r\n3\r\n4\r\n"


def test_edits_from_several_threads_all_land(box, project):
    write(project, {"a": "0 1 2 3"})
    backend = SandboxBackend(box)
    with ThreadPoolExecutor(4) as threads:
        edits = list(threads.map(lambda digit: backend.edit(f"{project}/a", digit, "x"), "0123"))
    assert ([edit.error for edit in edits], (project / "a").read_text()) == ([None] * 4, "x x x x")


def test_an_agent_starts_in_the_project_and_finds_a_long_result_again(box, project):
    write(project, {"a": ""})
    model = scripted([("glob", {"pattern": "*"})], [("execute", {"command": "seq 100000"})])
    said = answers(create_deep_agent(model, backend=sandbox_backend(box)).invoke({"messages": "Go."}))
    assert f"{project}/a" in said[0].content
    assert "/tmp/deepagents/large_tool_results" in said[1].content
    assert box.run("grep -rx 50000 /tmp/deepagents").exit_code == 0


def test_the_example(example, project):
    model = scripted(
        [("write_file", {"file_path": f"{project}/a", "content": "x"})], [("execute", {"command": "mv a b"})]
    )
    example("deepagents", model=model)
    assert os.listdir(project) == ["b"]
