"""A backend for deepagents: its `execute` tool and its file tools, all in one sandbox."""

import base64
import errno
import os
import re
import threading
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from deepagents.backends import CompositeBackend
from deepagents.backends.protocol import (
    DeleteResult,
    EditResult,
    ExecuteResponse,
    FileData,
    FileDownloadResponse,
    FileUploadResponse,
    GlobResult,
    GrepResult,
    LsResult,
    ReadResult,
    SandboxBackendProtocol,
    WriteResult,
)
from deepagents.backends.sandbox import MAX_BINARY_BYTES, BaseSandbox
from deepagents.backends.utils import perform_string_replacement, slice_read_response

from executor import FileError, InputError, Sandbox
from executor.integrations.commands import OutputCollector
from executor.model.wording import marked, transcript

T = TypeVar("T")

_MAX_SCRIPT_OUTPUT = 32 << 20
_CODES = {errno.ENOENT: "file_not_found", errno.EISDIR: "is_directory", errno.ENOTDIR: "invalid_path"}


class _ScriptFailed(Exception):
    """deepagents would read the lack of output as an empty folder, or as no match."""


class _Scripts(BaseSandbox):
    """deepagents' own scripts for listing, searching and deleting. Their output is parsed, so nothing is added."""

    def __init__(self, backend: "SandboxBackend") -> None:
        self._backend = backend

    @property
    def id(self) -> str:
        return self._backend.id

    @cached_property
    def _python(self) -> str:
        """The gate can tell that a script only reads, but not if the project could have replaced its Python."""
        found = self._backend.box.run("ls /usr/bin/python3 /usr/local/bin/python3 2>/dev/null")
        self._backend.pending_notices += found.notices
        return next(iter(re.findall(r"/usr(?:/local)?/bin/python3", found.stdout)), "python3")

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        is_python = command.startswith("python3 -c ")
        if is_python:
            # Isolated, or a project's own json.py would stand in for the library's.
            command = command.replace("python3", f"{self._python} -I -S", 1)
        streams = OutputCollector(_MAX_SCRIPT_OUTPUT)
        result = self._backend.box.run(command, timeout, merge_stderr=True, on_output=streams)
        self._backend.pending_notices += result.notices
        if result.reason or (is_python and result.status):
            raise _ScriptFailed(result.reason or result.stdout[-1000:])
        if streams.overflowed:
            raise _ScriptFailed("the answer is longer than 32 MiB. Ask for less.")
        return ExecuteResponse(streams.text("stdout"), result.status)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return self._backend.upload_files(files)

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return self._backend.download_files(paths)


def _attempt(kind: Callable[..., T], work: Callable[[], T]) -> T:
    try:
        return work()
    except FileNotFoundError as error:
        return kind(error=f"Error: File '{error.filename}' not found")
    except (_ScriptFailed, FileError, InputError) as error:
        return kind(error=f"Error: {error}")


def _as_text(data: bytes) -> str | None:
    try:
        return None if b"\0" in data or data.startswith(b"%PDF-") else data.decode()
    except UnicodeDecodeError:
        return None


def _code(error: FileError | InputError) -> str:
    """deepagents' word for a failure. A refusal by the gate keeps its own, which say what to do."""
    if isinstance(error, InputError) or error.result.reason or not error.result.status:
        return str(error)
    return (
        "permission_denied"
        if isinstance(error, PermissionError)
        else _CODES.get(error.errno or 0, str(error))
    )


class SandboxBackend(SandboxBackendProtocol):
    """deepagents' shell and file tools on `box`. Most callers want `sandbox_backend` instead.

    Paths are the sandbox's own, so the project's files lie under `box.workspace`. A failure or a refusal is
    returned in the result's `error`, and is not raised.
    """

    def __init__(self, box: Sandbox, timeout: float | None = None) -> None:
        self.box = box
        # Notices that came with a file operation, for the next command's output.
        self.pending_notices: list[str] = []
        self._timeout = timeout
        self._scripts = _Scripts(self)
        self._id = f"executor-{os.urandom(6).hex()}"
        # Subagents work in parallel, and two edits of one file must both land.
        self._editing = threading.RLock()

    @property
    def id(self) -> str:
        """A name for this backend, unlike any other's."""
        return self._id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Run a command in the lasting shell. A refusal or a timeout is told in the output."""
        try:
            result = self.box.run(command, timeout or self._timeout, merge_stderr=True)
        except InputError as error:
            return ExecuteResponse(marked(str(error)), 125)
        pending_notices, self.pending_notices = self.pending_notices, []
        return ExecuteResponse(transcript(result, after=pending_notices), result.status, result.truncated)

    def ls(self, path: str) -> LsResult:
        """List a folder's entries."""
        return _attempt(LsResult, lambda: self._scripts.ls(path))

    def _read(self, path: str, offset: int, limit: int) -> ReadResult:
        data = self.box.read_file(path)
        text = _as_text(data)
        if text is None and len(data) > MAX_BINARY_BYTES:
            cause = f"Binary file exceeds maximum preview size of {MAX_BINARY_BYTES} bytes"
            return ReadResult(f"File '{path}': {cause}")
        if text is None:
            return ReadResult(file_data=FileData(content=base64.b64encode(data).decode(), encoding="base64"))
        page = slice_read_response(FileData(content=text, encoding="utf-8"), offset, limit)
        if page.file_data:
            page.file_data["content"] = page.file_data["content"].removesuffix("\n")
        return page

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        """Read `limit` lines of a text file from line `offset`, or a whole binary file as base64."""
        return _attempt(ReadResult, lambda: self._read(file_path, offset, limit))

    def glob(self, pattern: str, path: str | None = None) -> GlobResult:
        """Find the files that match `pattern` below `path`, which defaults to the workspace."""
        return _attempt(GlobResult, lambda: self._scripts.glob(pattern, path or self.box.workspace))

    def grep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> GrepResult:
        """Find the lines that hold `pattern` below `path`, which defaults to the workspace."""
        root = path or self.box.workspace
        return _attempt(GrepResult, lambda: self._scripts.grep(pattern, root, glob, max_count=max_count))

    def delete(self, file_path: str) -> DeleteResult:
        """Delete a path, as an action that undo covers."""
        return _attempt(DeleteResult, lambda: self._scripts.delete(file_path))

    def _write(self, path: str, data: str | bytes) -> WriteResult:
        with self._editing:
            result = self.box.write_file(path, data)
        self.pending_notices += result.notices
        if error := FileError.of(result):
            raise error
        return WriteResult(path=path)

    def write(self, file_path: str, content: str) -> WriteResult:
        """Create or overwrite a file, as an action that undo covers."""
        return _attempt(WriteResult, lambda: self._write(file_path, content))

    def _edit(self, path: str, old: str, new: str, replace_all: bool) -> EditResult:
        text = _as_text(self.box.read_file(path))
        if text is None:
            return EditResult(error=f"Error: File '{path}' is not UTF-8 text")
        if "\r\n" in text and "\r" not in old and (old not in text or text.count("\n") == text.count("\r\n")):
            # `read` showed the model this file with plain line ends.
            old, new = (part.replace("\r\n", "\n").replace("\n", "\r\n") for part in (old, new))
        outcome = perform_string_replacement(text, old, new, replace_all)
        if isinstance(outcome, str):
            if old and text.count(old) > 1:
                outcome += f" There are multiple matches in '{path}'."
            return EditResult(error=outcome)
        self._write(path, outcome[0])
        return EditResult(path=path, occurrences=outcome[1])

    def edit(self, file_path: str, old_string: str, new_string: str, replace_all: bool = False) -> EditResult:
        """Replace `old_string` in a text file. Without `replace_all`, it must occur exactly once."""
        with self._editing:
            return _attempt(EditResult, lambda: self._edit(file_path, old_string, new_string, replace_all))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        """Write each absolute path's bytes. One failure does not stop the rest."""
        responses = [FileUploadResponse(path, "invalid_path") for path, _ in files]
        for response, (path, data) in zip(responses, files, strict=True):
            try:
                if os.path.isabs(path):
                    response.error = self._write(path, data).error
            except (FileError, InputError) as error:
                response.error = _code(error)
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        """Read each absolute path's bytes. One failure does not stop the rest."""
        responses = [FileDownloadResponse(path, None, "invalid_path") for path in paths]
        for response in responses:
            try:
                if os.path.isabs(response.path):
                    response.content, response.error = self.box.read_file(response.path), None
            except (FileError, InputError) as error:
                response.error = _code(error)
        return responses


def sandbox_backend(box: Sandbox, timeout: float | None = None) -> CompositeBackend:
    """The `backend` for `create_deep_agent`. Long results and old messages go to the sandbox's /tmp."""
    # deepagents would put them in /, which is read-only here.
    return CompositeBackend(SandboxBackend(box, timeout), {}, artifacts_root="/tmp/deepagents")
