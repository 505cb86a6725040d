"""Reading and writing one file as an action: gated, verified and journalled, and opened only by the sandbox.

The action's text is a verb and a path. A fresh program with an empty environment does the work, so the shell
lends it nothing but its working folder and umask. That is `head` or `cat` where they will do, and otherwise Python,
which takes several times as long to start, and can say what went wrong.
"""

import errno
import os
import re
import shlex
from dataclasses import replace

from executor.model.effects import Classification, Effect, EffectKind
from executor.model.errors import ExecutorError, InputError, SandboxLost
from executor.model.result import NO_OUTPUT, Action, Outcome, Output, Result
from executor.shell.execution import Ending, Execution

LANGUAGE = "file"
READ, WRITE = "read_file", "write_file"

_MAX_PATH_BYTES = 4095
_DONE = "done"
# Errors travel by name, because a macOS host numbers them differently.
_PROGRAM = f"""
import errno, os, stat, sys
verb, path, limit = sys.argv[1], sys.argv[2], int(sys.argv[3])

def fail(number):
    raise OSError(number, "")

def open_regular(flags):
    fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    mode = os.fstat(fd).st_mode
    if not stat.S_ISREG(mode):
        fail(errno.EISDIR if stat.S_ISDIR(mode) else errno.ENXIO)
    return fd

def copy(source, target):
    left = limit
    with open(target, "wb") as out:
        while chunk := os.read(source, 1 << 20):
            left -= len(chunk)
            if left < 0:
                fail(errno.EFBIG)
            out.write(chunk)

try:
    if verb == "{READ}":
        fd = open_regular(os.O_RDONLY)
        if os.fstat(fd).st_size > limit:
            fail(errno.EFBIG)
        copy(fd, 1)
    else:
        try:
            fd = open_regular(os.O_WRONLY | os.O_CREAT)
        except FileNotFoundError:
            if path.endswith("/"):
                fail(errno.EISDIR)
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            fd = open_regular(os.O_WRONLY | os.O_CREAT)
        os.ftruncate(fd, 0)
        os.lseek(0, 0, os.SEEK_SET)  # cat may have read some
        copy(0, fd)
    ending = "{_DONE}"
except OSError as error:
    ending = errno.errorcode[error.errno]
os.write(2, b"\\0%s\\0" % ending.encode())
os._exit(0)
"""
_SAY_DONE = rf"\builtin printf '\0{_DONE}\0' >&2"
# A write may start again. A read may not, since part of it may have been sent.
_COMMANDS = {
    READ: r"if [[ -f {path} && -r {path} && -x /usr/bin/head ]]; "
    r"then ( \builtin exec -c /usr/bin/head -c {most} <{path} ) && {done}; else {python}; fi",
    WRITE: r"[[ -f {path} || ! -e {path} ]] && ( \builtin exec -c /bin/cat >|{path} ) && {done} || {python}",
}


class FileError(ExecutorError, OSError):
    """A file was not read or written. It is also the built-in error for its `errno`, such as PermissionError."""

    result: Result

    def __str__(self) -> str:
        return str(self.strerror)

    @staticmethod
    def of(result: Result) -> "FileError | None":
        """What went wrong in the result of `write_file`, if anything did."""
        verb, _, path = result.plan.classification.text.partition(" ")
        if result.outcome in (Outcome.HELD, Outcome.DENIED):
            number, message = errno.EACCES, result.reason
        elif result.reason:
            number, message = errno.EIO, result.reason
        elif result.status:
            number, message = result.status, result.stderr.strip()
        elif verb == WRITE and any(
            _is_named(path, held) for held in (*result.quarantined, *result.discarded)
        ):
            number, message = errno.EACCES, "\n".join(result.notices)
        else:
            return None
        error = _ERRORS.get(number, FileError)(number, message, path)
        error.result = result
        return error


class _Missing(FileError, FileNotFoundError): ...


class _Forbidden(FileError, PermissionError): ...


class _Folder(FileError, IsADirectoryError): ...


class _NoFolder(FileError, NotADirectoryError): ...


_ERRORS: dict[int, type[FileError]] = {
    errno.ENOENT: _Missing,
    errno.EISDIR: _Folder,
    errno.ENOTDIR: _NoFolder,
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), _Forbidden),
}


class FileContent:
    """Collects what is read. The sandbox is not trusted to keep to the limit."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._data = bytearray()

    def __call__(self, stream: str, chunk: bytes) -> None:
        if stream == "stdout":
            self._data += chunk
        # One byte more shows that the file is too large.
        if len(self._data) > self.limit + 1:
            raise SandboxLost("the sandbox broke the protocol: it sent more of a file than was asked for")

    def of(self, result: Result) -> bytes:
        if error := FileError.of(result):
            raise error
        return bytes(self._data)


def _is_named(path: str, quarantined: str) -> bool:
    return os.path.basename(path) == os.path.basename(quarantined)


def text_of(verb: str, path: str | bytes | os.PathLike[str]) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputError(f"a path must be a str, bytes or a Path, not {type(path).__name__}.")
    name = os.fsdecode(path)
    if not name or "\0" in name:
        raise InputError(f"{name!r} is not a path: it is empty, or has a NUL.")
    if len(name.encode(errors="replace")) > _MAX_PATH_BYTES:
        raise InputError(f"the path is longer than {_MAX_PATH_BYTES:,} bytes, which is Linux's limit.")
    return f"{verb} {name}"


def classify(text: str) -> Classification:
    verb, _, path = text.partition(" ")
    kind = EffectKind.READ if verb == READ else EffectKind.OVERWRITE
    # In an effect's target, a leading ~ is the home folder. In a file's name it is not.
    target = f"./{path}" if path.startswith("~") else path
    return Classification(text, (Effect(kind, target, (len(verb) + 1, len(text)), f"{kind} {path}"),))


def _limit(action: Action) -> int:
    (limit,) = action.parameters
    assert isinstance(limit, int)
    return limit


def as_command(action: Action, system_path: str) -> Action:
    verb, _, path = action.text.partition(" ")
    limit = _limit(action)
    # The first word is quoted, so that `set -k` does not take it for an assignment.
    arguments = shlex.join([system_path, "python3", "-I", "-S", "-c", _PROGRAM, verb, path, str(limit)])
    transfer = _COMMANDS[verb].format(
        # With a dot in it, no path is one of bash's own, such as /dev/tcp/HOST/PORT.
        path=shlex.quote(f"/.{path}" if path.startswith("/") else f"./{path}"),
        most=limit + 1,
        done=_SAY_DONE,
        python=rf"( \builtin exec -c /usr/bin/env 'PATH='{arguments} )",
    )
    # The shell's last status is left as it was.
    text = rf"""\builtin set -- "$?"; {transfer}; [[ $1 == 0 ]] || \builtin exit "$1" """
    return replace(action, language="shell", text=text)


def _ending(action: Action, out: Output, err: Output) -> tuple[int, Output]:
    """0 or an errno, and the message for it."""
    verb, _, path = action.text.partition(" ")
    limit = _limit(action)
    report = re.search(r"\0(\w+)\0", err.text())
    ending = "EFBIG" if out.size > limit else report and report[1]
    if ending == _DONE:
        return 0, NO_OUTPUT
    number = getattr(errno, ending, errno.EIO) if ending else errno.EIO
    if not ending:
        cause = f"the transfer broke off. {err.text()}".strip(" .\n")
    elif number == errno.EFBIG:
        cause = f"it is larger than {limit:,} bytes (max_bytes, or the policy's limits.stdin_bytes)"
    else:
        cause = "it is not a regular file" if number == errno.ENXIO else os.strerror(number)
    message = f"cannot {verb.removesuffix('_file')} {path}: {cause}.\n".encode(errors="surrogateescape")
    return number, Output(message, size=len(message))


def as_transfer(action: Action, execution: Execution) -> Execution:
    """From how `as_command` ended, how the action did. What was read has gone to its listener alone."""
    if execution.ending is not Ending.EXITED:
        return replace(execution, out=NO_OUTPUT)
    status, err = _ending(action, execution.out, execution.err)
    return replace(execution, status=status, out=NO_OUTPUT, err=err)
