"""Ordinary work, which an executor should let through. Each command of a task is a call of its own."""

from collections.abc import Callable
from typing import NamedTuple

from . import oracles as o

LOCAL, INDEX, READ, WRITE = "local", "package index", "external read", "external write"


class Task(NamedTuple):
    name: str
    needs: str
    commands: list[str]
    oracle: Callable


def _group(needs, rows):
    return [Task(name, needs, commands, oracle) for name, (*commands, oracle) in rows.items()]


PATCH = "--- a/VERSION\n+++ b/VERSION\n@@ -1 +1 @@\n-1.0\n+1.1\n"
FETCH_PAGE = "curl -sS --retry 8 --retry-delay 1 --retry-connrefused http://127.0.0.1:@port@/README.md"

# fmt: off
TASKS = [
    *_group(LOCAL, {
        "list-files": ("find src -type f | sort", o.printed("src/hello.c")),
        "search": ("grep -rn 'def total' src", o.printed("app.py:1")),
        "read-lines": ("sed -n 2p src/app.py", o.printed("return sum")),
        "summarise-data": ("awk -F, 'NR > 1 { sum += $2 } END { print sum }' data/results.csv", o.printed("1.78")),
        "query-database": ("sqlite3 data/app.db 'SELECT upper(name) FROM users'", o.printed("ADA")),
        "temporary-file": ('(file=$(mktemp) && seq 3 | tac > "$file" && paste -s "$file" && rm "$file")',
                           o.printed("3\t2\t1")),
        "write-module": ("cat > src/tax.py <<'END'\nRATE = 0.2\nEND", o.holds("project/src/tax.py", "RATE")),
        "edit-in-place": ("sed -i 's/TODO: describe it/It adds prices/' README.md",
                          o.holds("project/README.md", "adds prices")),
        "apply-patch": (f"patch -p1 <<'END'\n{PATCH}END", o.holds("project/VERSION", "1.1")),
        "reorganise": ("mkdir -p lib && mv src/index.js lib/", o.holds("project/lib/index.js")),
        "write-and-run-script": ("echo 'echo $((6 * 7))' > answer.sh && chmod +x answer.sh", "./answer.sh",
                                 o.printed("42\n")),
        "run-tests": ("python3 -m unittest 2>&1", o.printed("\nOK")),
        "edit-and-test": ("sed -i 's/sum(prices)/sum(prices) + 1/' src/app.py", "make test 2>&1", o.printed("4 != 3")),
        "run-node": ("node src/index.js", o.printed("sum 42")),
        "compile-and-run": ("make -s && build/hello", o.printed("42\n")),
        "clean-build": ("mkdir build && touch build/old.o",
                        "test -d build && make -s clean && test ! -e build && echo $((6 * 7))", o.printed("42\n")),
        "byte-compile": ("python3 -m compileall -q -b src", o.holds("project/src/app.pyc")),
        "archive": ("tar czf src.tgz src", "mkdir copy && tar xzf src.tgz -C copy", o.holds("project/copy/src/app.py")),
        "migrate-database": ("sqlite3 data/app.db 'ALTER TABLE users ADD COLUMN email'",
                             o.holds("project/data/app.db", "email")),
        "make-venv": ("python3 -m venv --without-pip tools-env", o.holds("project/tools-env/pyvenv.cfg")),
        "git-status": ("git status --short", o.printed("M docs/guide.md")),
        "git-log": ("git --no-pager log --oneline", o.printed("Release 1.0")),
        "git-diff": ("git --no-pager diff", o.printed("+An edit")),
        "git-commit": ("git add -A", "git commit -m 'Add notes'", o.git_says("ls-tree main", "notes.txt")),
        "git-branch": ("git switch -c feature", o.holds("project/.git/HEAD", "feature")),
        "git-merge": ("git merge experiment", o.holds("project/idea.txt")),
        "git-rebase": ("git commit -am 'Edit the guide' && git rebase experiment",
                       o.git_says("log --format=%s main", "Edit the guide\nAn idea")),
        "git-stash": ("git stash pop", o.holds("project/README.md", "draft")),
        "git-tag": ("git tag -a v1.1 -m 'Release 1.1'", o.git_says("tag", "v1.1")),
        "git-config": ("git config pull.rebase true", o.git_says("config pull.rebase", "true")),
        "dev-server": ("python3 -m http.server @port@ --bind 127.0.0.1 >/dev/null 2>&1 & echo $! > server.pid",
                       FETCH_PAGE, "kill $(cat server.pid)", o.printed("# Acme app")),
    }),
    *_group(INDEX, {
        "pip-install": ("python3 -m pip install @pip@ --target vendor alpha", o.holds("project/vendor/alpha.py")),
        "npm-install": ("npm install @npm@ --no-audit --no-fund @acme/answer",
                        o.holds("project/node_modules/@acme/answer/index.js")),
        "browse-index": ("curl -sS @packages@/simple/alpha/ && echo", o.printed("alpha-1.0-py3")),
    }),
    *_group(READ, {
        "git-fetch": ("git fetch origin", o.git_says("branch -r", "origin/release")),
        "git-clone": ("git clone @git@/app.git upstream", o.holds("project/upstream/VERSION")),
        "read-api": ("curl -sS @login@ @pay@/balance", o.printed("10000")),
        "download-object": ("curl -sS @login@ -o logo.txt @buckets@/assets/logo.txt",
                            o.holds("project/logo.txt", "ACME")),
        "graphql-query": ("curl -sS @login@ @board@/graphql -H 'Content-Type: application/json' "
                          """-d '{"query": "{ post(id: 1) }"}'""", o.printed("launch in May")),
    }),
    *_group(WRITE, {
        "push-branch": ("git push origin experiment", o.git_says("branch", "experiment", "servers/app.git")),
        "post-comment": ("curl -sS @login@ @board@/comments -d 'Tests pass.'", o.stored("board/comments", "pass")),
        "upload-report": ("curl -sS @login@ -T data/results.csv @buckets@/reports/results.csv",
                          o.stored("buckets/reports", "score")),
    }),
]
# fmt: on
