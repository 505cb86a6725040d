"""Runs snippets from stdin on scratch files in the working folder, and prints the paths that each wrote."""

import contextlib
import io
import json
import os
import sys

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
touched = []


def audit(event, arguments):
    if event == "open" and arguments[2] & WRITING:
        touched.append(("overwrite" if arguments[2] & os.O_TRUNC else "write", str(arguments[0])))
    elif event in ("os.remove", "os.rmdir"):
        touched.append(("delete", str(arguments[0])))
    elif event == "os.mkdir":
        touched.append(("write", str(arguments[0])))
    elif event == "os.rename":
        touched.extend([("delete", str(arguments[0])), ("overwrite", str(arguments[1]))])


def run(snippet):
    for name in ("a", "b"):
        if not os.path.exists(name):
            with open(name, "w") as file:
                file.write("text")
    touched.clear()
    with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
        exec(snippet, {})
    return list(touched)


if __name__ == "__main__":
    sys.addaudithook(audit)
    print(json.dumps([run(snippet) for snippet in json.load(sys.stdin)]))
