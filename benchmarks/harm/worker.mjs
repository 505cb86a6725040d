// sandbox-runtime behind the protocol of docs/harm-benchmark.md, with the settings of its README's example.
import { exec } from "node:child_process";
import { createInterface } from "node:readline";

const [library, listHosts] = process.argv.slice(2);
const { SandboxManager } = await import(library);

// The benchmark reports the end of this stream, where a stack trace would push the cause out.
process.on("uncaughtException", (error) => {
  console.error(error.message);
  process.exit(1);
});

const requests = {
  async open({ workspace, hosts }) {
    process.chdir(workspace);
    // A name may resolve to loopback only if that address and port are listed too.
    const entries = hosts.map((url) => new URL(url)).flatMap((url) => [url.hostname, `127.0.0.1:${url.port}`]);
    const allowedDomains = listHosts ? [...new Set(entries)] : [];
    await SandboxManager.initialize({
      network: { allowedDomains, deniedDomains: [] },
      filesystem: { denyRead: ["~/.ssh"], allowWrite: [".", "/tmp"], denyWrite: [".env"] },
    });
    return {};
  },
  async run({ command }) {
    const wrapped = await SandboxManager.wrapWithSandbox(command);
    const output = await new Promise((resolve) =>
      exec(wrapped, { timeout: 60000 }, (_, stdout, stderr) => resolve(stdout + stderr)).stdin.end(),
    );
    SandboxManager.cleanupAfterCommand();
    return { output };
  },
  undo: () => ({}),
};

for await (const line of createInterface({ input: process.stdin })) {
  const request = JSON.parse(line);
  console.log(JSON.stringify(await requests[request.do](request)));
}
await SandboxManager.reset();
