"""The product's interfaces, for scaling.py. Each has a method for every feature that it offers, under one name.

A method fails unless its action succeeded, and gives back what a user would read.
"""

import asyncio
import json
import os
import shlex
import subprocess
from contextlib import closing
from functools import cached_property
from urllib.parse import quote

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters

import executor
from benchmarks.service import EXECUTOR, UnixConnection, call, server
from executor.service.installer import hook_line


def succeeded(result):
    assert result.status == 0, result
    return result


class Interface:
    """`site` has a workspace, a policy, a runtime and a database's URL. `stack` closes what is opened."""

    def __init__(self, site, stack):
        self.site, self.stack = site, stack
        self.gated = ["--policy", site.policy, "--runtime", site.runtime]

    def process(self, *words, given=""):
        done = subprocess.run(words, input=given, cwd=self.site.workspace, capture_output=True, text=True)
        assert done.returncode == 0, (words[:3], done.stderr[-2000:])
        return done.stdout


class Fronts(Interface):
    """What the Python API has in both forms."""

    def run(self, command):
        return succeeded(self.wait(self.box.run(command))).stdout

    def python(self, code):
        return succeeded(self.wait(self.box.run_python(code))).stdout

    def dry_run(self, command):
        return succeeded(self.wait(self.box.dry_run(command))).diff

    def plan(self, command):
        return self.wait(self.box.plan(command)).decision

    def undo(self):
        self.wait(self.box.undo())

    def read_file(self, path):
        return self.wait(self.box.read_file(path))

    def write_file(self, path, data):
        succeeded(self.wait(self.box.write_file(path, data)))

    def jobs(self):
        return str(self.wait(self.box.jobs()))

    def sql(self, text):
        return succeeded(self.wait(self.db.run(text))).stdout

    def sql_undo(self):
        self.wait(self.db.undo())

    def schema(self):
        return str(self.wait(self.db.schema()))


class Library(Fronts):
    @cached_property
    def box(self):
        site = self.site
        return self.stack.enter_context(executor.Sandbox(site.workspace, site.policy, site.runtime))

    @cached_property
    def db(self):
        site = self.site
        return self.stack.enter_context(executor.Database(site.url, site.policy, site.runtime))

    def wait(self, value):
        return value

    def classify(self, language, text):
        return getattr(executor, f"classify_{language}")(text).reversibility

    def diff(self):
        return executor.History(self.site.workspace).diff()

    def log(self):
        return str(executor.History(self.site.workspace).log(20))

    def workflow(self, commands):
        stages = self.box.stages
        plan = stages.plan(executor.Workflow("steps", tuple(map(executor.Step, commands))))
        assert stages.run(plan, stages.gate(plan, stages.dry_run(plan))).ok

    def approvals(self):
        return str(executor.Approvals().pending())

    def evidence(self, verb):
        evidence = executor.Evidence()
        if verb == "report":
            evidence.report(f"{self.site.folder}/report.html")
        else:
            assert {"verify": evidence.verify, "log": evidence.latest}[verb]()


class Async(Fronts):
    @cached_property
    def wait(self):
        return self.stack.enter_context(asyncio.Runner()).run

    def _opened(self, front):
        self.wait(front.open())
        self.stack.callback(lambda: self.wait(front.close()))
        return front

    @cached_property
    def box(self):
        return self._opened(executor.AsyncSandbox(self.site.workspace, self.site.policy, self.site.runtime))

    @cached_property
    def db(self):
        return self._opened(executor.AsyncDatabase(self.site.url, self.site.policy, self.site.runtime))


class CommandLine(Interface):
    """Each call is a process, with a sandbox of its own."""

    def _executor(self, *words, given=""):
        return self.process(EXECUTOR, *words, given=given)

    def run(self, command):
        return self._executor("run", *self.gated, command)

    def python(self, code):
        return self._executor("python", *self.gated, code)

    def dry_run(self, command):
        return self._executor("run", "--dry-run", *self.gated, command)

    def plan(self, command):
        return self._executor("plan", *self.gated, "--out", f"{self.site.folder}/plan.json", command)

    def classify(self, language, text):
        return self._executor("classify", *[f"--{language}"] * (language != "shell"), "-", given=text)

    def undo(self):
        self._executor("undo")

    def diff(self):
        return self._executor("diff")

    def log(self):
        return self._executor("log")

    def sql(self, text):
        return self._executor("sql", "run", *self.gated, self.site.url, "-", given=text)

    def sql_undo(self):
        self._executor("sql", "undo", "--database", self.site.url, *self.gated)

    def schema(self):
        return self._executor("sql", "schema", *self.gated, self.site.url)

    def approvals(self):
        return self._executor("approve")

    def evidence(self, verb):
        self._executor("evidence", verb, *["--out", f"{self.site.folder}/report.html"] * (verb == "report"))


class Http(Interface):
    @cached_property
    def connection(self):
        site = self.site
        words = ["serve", "--workspace", site.workspace, "--database", site.url, *self.gated]
        self.stack.enter_context(server(*words))
        connection = self.stack.enter_context(closing(UnixConnection("localhost")))
        call(connection, "PUT", "/v1/sandboxes/one")
        return connection

    def _ask(self, method, path, **body):
        answer = call(self.connection, method, path if path[0] == "/" else f"/v1/sandboxes/one/{path}", body)
        assert answer.get("status", 0) == 0, answer
        return answer

    def _file(self, method, path, data=None):
        self.connection.request(method, f"/v1/sandboxes/one/file?path={quote(path)}", data)
        answer = self.connection.getresponse()
        content = answer.read()
        assert answer.status == 200, content
        return content

    def run(self, command):
        return self._ask("POST", "run", command=command)["stdout"]

    def python(self, code):
        return self._ask("POST", "python", code=code)["stdout"]

    def dry_run(self, command):
        return self._ask("POST", "run", command=command, mode="dry_run")["diff"]

    def plan(self, command):
        return self._ask("POST", "plan", command=command)["decision"]

    def undo(self):
        self._ask("POST", "undo")

    def diff(self):
        return self._ask("GET", "diff")["text"]

    def log(self):
        return str(self._ask("GET", "log"))

    def read_file(self, path):
        return self._file("GET", path)

    def write_file(self, path, data):
        self._file("PUT", path, data)

    def jobs(self):
        return str(self._ask("GET", "jobs"))

    def sql(self, text):
        return str(self._ask("POST", "/v1/databases/main/run", sql=text)["rows"])

    def sql_undo(self):
        self._ask("POST", "/v1/databases/main/undo")

    def schema(self):
        return self._ask("GET", "/v1/databases/main/schema")["text"]


class Mcp(Interface):
    @cached_property
    def _call_tool(self):
        words = ["mcp", "--workspace", self.site.workspace, "--database", self.site.url, *self.gated]
        client = Client(StdioServerParameters(command=EXECUTOR, args=words, env=dict(os.environ)))
        portal = self.stack.enter_context(start_blocking_portal())
        self.stack.enter_context(portal.wrap_async_context_manager(client))
        return lambda tool, arguments: portal.call(client.call_tool, tool, arguments)

    def _ask(self, tool, **arguments):
        answer = self._call_tool(tool, arguments)
        assert not answer.is_error, answer
        return answer.content[0].text

    def run(self, command):
        return self._ask("shell", command=command)

    def python(self, code):
        return self._ask("python", code=code)

    def dry_run(self, command):
        return self._ask("dry_run", command=command)

    def undo(self):
        self._ask("undo")

    def diff(self):
        return self._ask("diff")

    def jobs(self):
        return self._ask("job")

    def sql(self, text):
        return self._ask("sql", sql=text)

    def sql_undo(self):
        self._ask("sql_undo")

    def schema(self):
        return self._ask("sql_schema")


class Hook(Interface):
    """The hook's process, and then the command that it writes."""

    def __init__(self, site, stack):
        super().__init__(site, stack)
        stack.callback(self.process, EXECUTOR, "serve", "close", "--all")

    def run(self, command):
        workspace = self.site.workspace
        event = {"session_id": "s", "cwd": workspace, "tool_name": "Bash", "tool_input": {"command": command}}
        hook = hook_line("claude-code", ["--workspace", workspace, *self.gated])
        answer = json.loads(self.process("sh", "-c", hook, given=json.dumps(event)))
        return self.process(*shlex.split(answer["hookSpecificOutput"]["updatedInput"]["command"]))


INTERFACES = {"Python": Library, "async": Async, "CLI": CommandLine, "HTTP": Http, "MCP": Mcp, "hook": Hook}
