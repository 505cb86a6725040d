"""The Python session behind `run_python`. The shell's `python3` runs this source, so it imports no sibling.

A call is a length, then NUL-separated fields: code, folder, whether to merge the streams, and variables for
this call alone. The answer is the status, the number of threads, and the builtins that the session has rebound.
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
from collections.abc import Mapping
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


def _set_variables(variables: Mapping[bytes, bytes | None]) -> dict[bytes, bytes | None]:
    """Gives the values that they had."""
    earlier = {name: os.environb.pop(name, None) for name in variables}
    os.environb.update({name: value for name, value in variables.items() if value is not None})
    if variables and "urllib.request" in sys.modules:
        # It reads the proxy variables only when it builds its default opener.
        sys.modules["urllib.request"].install_opener(None)
    return earlier


def serve(control_fd: int) -> None:
    os.set_inheritable(control_fd, False)
    requests = os.fdopen(control_fd, "rb")
    own_pid, own_stderr = os.getpid(), os.dup(2)
    # A real module, so that pickle and dataclasses find the session's classes.
    keep_alive, session = sys.modules["__main__"], ModuleType("__main__")
    sys.modules["__main__"] = session
    sys.argv[:] = [""]
    for call, header in enumerate(iter(requests.readline, b""), 1):
        code, cwd, merge, *lent = requests.read(int(header)).split(b"\0")
        earlier = _set_variables(dict(zip(lent[::2], lent[1::2])))
        if cwd and os.path.isdir(cwd):
            os.chdir(cwd)
        os.dup2(1 if merge else own_stderr, 2)
        status = _status_of(code.decode("utf-8-sig", "surrogateescape"), f"<call {call}>", vars(session))
        _set_variables(earlier)
        if os.getpid() != own_pid:
            os._exit(status)
        rebound = " ".join(name for name in dir(builtins) if name in vars(session) and name[0] != "_")
        os.write(control_fd, b"%d %d %s\n" % (status, threading.active_count(), rebound.encode()))
    del keep_alive


if __name__ == "__main__":
    serve(int(sys.argv[1]))
