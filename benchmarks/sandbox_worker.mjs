// sandbox-runtime, as a library, answering the requests that sandbox_worker.py describes.
import { exec } from "node:child_process";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";

const { SandboxManager } = await import(process.argv[2]);

async function run(command) {
  const wrapped = await SandboxManager.wrapWithSandbox(command);
  const { stdout } = await promisify(exec)(wrapped, { maxBuffer: Infinity });
  SandboxManager.cleanupAfterCommand();
  return stdout;
}

async function echo() {
  const output = await run("echo hi");
  if (output.trim() !== "hi") throw new Error(`echo hi gave ${output}`);
}

async function timed(action) {
  const started = performance.now();
  await action();
  return (performance.now() - started) / 1000;
}

const requests = {
  open: (workspace) =>
    timed(async () => {
      process.chdir(workspace);
      await SandboxManager.initialize({
        network: { allowedDomains: [], deniedDomains: [] },
        filesystem: { denyRead: [], allowWrite: [workspace], denyWrite: [] },
      });
      await echo();
    }),
  async repeat(count, pause) {
    const times = [];
    while (times.length < count) {
      if (pause) await sleep(pause * 1000);
      times.push(await timed(echo));
    }
    return times;
  },
  async flood(command) {
    const before = process.memoryUsage.rss();
    const seconds = await timed(() => run(command));
    return [seconds, process.resourceUsage().maxRSS * 1024 - before];
  },
  close: () => timed(() => SandboxManager.reset()),
};

for await (const line of createInterface({ input: process.stdin })) {
  const [request, ...parameters] = JSON.parse(line);
  console.log(JSON.stringify(await requests[request](...parameters)));
}
