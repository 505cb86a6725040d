"""A real dev server in a real browser, and a real Redis as a service."""

import json
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from executor.util.ports import in_use
from tests.clients.conftest import CLIENTS, MODULES
from tests.contracts.test_ports import free_port, service
from tests.support import eventually, ok, told, write

# It prints the page's text each time that it changes.
BROWSER = """\
const [modules, program, url] = process.argv.slice(1);
(async () => {
  const args = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost"];
  const browser = await require(modules + "/playwright-core").chromium.launch({ executablePath: program, args });
  try {
    const page = await browser.newPage();
    page.setDefaultTimeout(90000);
    const connected = page.waitForEvent("console", line => line.text() == "[vite] connected.");
    await page.goto(url);
    await connected;
    for (const text of ["one", "two", "three"]) {
      await page.getByText(text).waitFor();
      console.log(JSON.stringify(await page.innerText("body")));
    }
  } finally {
    await browser.close();
  }
})();
"""


@pytest.mark.parametrize("transport", ["", 'observer = "guest"\n'])
def test_a_vite_page_reloads_when_the_agent_or_the_person_edits(client_box, project, transport):
    port, show = free_port(), "document.body.textContent = '{}'"
    write(
        project,
        {"index.html": '<script type="module" src="/main.js"></script>', "main.js": show.format("one")},
    )
    box = client_box(transport, start='extends = "default"\n')
    started = box.run(
        f"vite --port {port} >/tmp/log & until curl -so /dev/null localhost:{port}; do sleep 0.1; done",
        timeout=90,
    )
    assert f"--publish {port}" in told(started)
    command = [
        "node",
        "-e",
        BROWSER,
        MODULES,
        shutil.which("chromium"),
        f"http://localhost:{box.publish(port)}/",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as browser:
        assert json.loads(browser.stdout.readline()) == "one"
        ok(box, "sed -i s/one/two/ main.js")
        assert json.loads(browser.stdout.readline()) == "two"
        write(project, {"main.js": show.format("three")})
        assert json.loads(browser.stdout.readline()) == "three"


@pytest.fixture
def redis(outside):
    port = free_port()
    command = [CLIENTS / "bin/redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, cwd=outside, stdout=subprocess.DEVNULL))
        stack.callback(server.terminate)
        eventually(lambda: in_use([port]))
        yield port


def test_redis_is_a_service_once_the_policy_says_so(client_box, redis):
    cli = f"redis-cli -p {redis}"
    assert f"--service {redis}" in told(client_box().run(f"{cli} ping"))
    box = client_box(service(redis))
    assert ok(box, f"for n in 1 2 3; do {cli} incr n; done") == "1\n2\n3\n"
    assert "SET" in ok(box, f"redis-benchmark -p {redis} -q -t set -n 2000 -c 50")
    assert box.run(f"{cli} flushall").outcome == "held" and ok(box, f"{cli} get n") == "3\n"
