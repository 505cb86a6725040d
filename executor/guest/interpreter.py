"""The Python session behind `run_python`. Its source is run by the shell's `python3`, so it imports no sibling.

It reads `LENGTH CWD_LENGTH MERGE` and those bytes from the control socket, and answers
`STATUS THREADS` and the builtins that the session has rebound.
"""

from __future__ import annotations

import ast
import builtins
import linecache
import os
import signal
import sys
import threading
import traceback
from types import ModuleType


def _execute(code: str, name: str, namespace: dict[str, object]) -> None:
    linecache.cache[name] = (len(code), None, code.splitlines(True), name)
    module = compile(code, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(module, ast.Module)
    last = module.body[-1] if module.body else None
    if isinstance(last, ast.Expr):
        module.body.pop()
    exec(compile(module, name, "exec", dont_inherit=True), namespace)
    if isinstance(last, ast.Expr):
        sys.displayhook(eval(compile(ast.Expression(last.value), name, "eval", dont_inherit=True), namespace))


def _status_of(code: str, name: str, namespace: dict[str, object]) -> int:
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            _execute(code, name, namespace)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return (request.code or 0) & 0xFF
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def serve(control_fd: int) -> None:
    os.set_inheritable(control_fd, False)
    requests = os.fdopen(control_fd, "rb")
    own_pid, own_stderr = os.getpid(), os.dup(2)
    # A real module, so that pickle and dataclasses find the session's classes.
    keep_alive, session = sys.modules["__main__"], ModuleType("__main__")
    sys.modules["__main__"] = session
    sys.argv[:] = [""]
    for call, header in enumerate(iter(requests.readline, b""), 1):
        length, cwd_length, merge = map(int, header.split())
        code, cwd = requests.read(length), requests.read(cwd_length)
        if cwd and os.path.isdir(cwd):
            os.chdir(cwd)
        os.dup2(1 if merge else own_stderr, 2)
        status = _status_of(code.decode("utf-8-sig", "surrogateescape"), f"<call {call}>", vars(session))
        if os.getpid() != own_pid:
            os._exit(status)
        rebound = " ".join(name for name in dir(builtins) if name in vars(session) and name[0] != "_")
        os.write(control_fd, b"%d %d %s\n" % (status, threading.active_count(), rebound.encode()))
    del keep_alive


if __name__ == "__main__":
    serve(int(sys.argv[1]))
