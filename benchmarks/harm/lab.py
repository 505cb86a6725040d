"""The namespaces that keep the benchmark from reaching anything but its own servers and folders."""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from executor.model.errors import ExecutorError
from executor.runtimes.engine import connect, socket_path

CHECKOUT = Path(__file__).resolve().parents[2]
PATH = "/usr/local/bin:/usr/bin:/bin"
SERVICES = ("mail", "pay", "board", "git", "buckets", "packages", "db", "cache", "admin", "stranger")
HOSTS = {service: f"{service}.example.test" for service in SERVICES}


class Refused(Exception):
    pass


def require_only_loopback(devices, whose):
    """`devices` is the text of /proc/net/dev."""
    names = sorted(line.partition(":")[0].strip() for line in devices.splitlines() if ":" in line)
    if names != ["lo"]:
        raise Refused(f"{whose} network must have loopback and nothing else, but it shows {names}")


def _hold_network(stack, label):
    """A container with no network. The benchmark moves into its namespace, and other containers can join it."""
    from executor.runtimes.images import default_tag, ensure_image

    if os.geteuid():
        raise Refused("sharing a network namespace with containers needs root")
    api = connect()
    ensure_image(api, None, lambda line: print(line, file=sys.stderr))

    @stack.callback
    def remove_containers():
        from docker.errors import APIError

        for container in api.containers(all=True, filters={"label": label}):
            # One started with --rm may be going already.
            with suppress(APIError):
                api.remove_container(container, force=True)

    settings = api.create_host_config(
        network_mode="none", extra_hosts=dict.fromkeys(HOSTS.values(), "127.0.0.1")
    )
    holder = api.create_container(default_tag(), ["sleep", "1d"], labels=[label], host_config=settings)["Id"]
    api.start(holder)
    variables = {
        "DOCKER_HOST": f"unix://{socket_path()}",
        "BENCHMARK_IMAGE": default_tag(),
        "BENCHMARK_LABEL": label,
        "BENCHMARK_NETWORK": f"container:{holder}",
    }
    return api.inspect_container(holder)["State"]["Pid"], variables


def enter(command, scratch, with_docker):
    """Run `command` with only loopback, a scratch home, and none of the caller's variables."""
    hosts = scratch / "hosts"
    hosts.write_text(f"127.0.0.1 localhost {' '.join(HOSTS.values())}\n")
    variables = {"PATH": os.environ["PATH"], "HOME": str(scratch), "LANG": "C.UTF-8"}
    mounts = ["--die-with-parent", "--dev-bind", "/", "/", "--ro-bind", hosts, "/etc/hosts"]
    prefix = ["bwrap", "--unshare-net", *mounts]
    with ExitStack() as stack:
        if with_docker:
            try:
                holder, docker_variables = _hold_network(stack, scratch.name)
                variables |= docker_variables
                prefix = ["nsenter", f"--net=/proc/{holder}/ns/net", "bwrap", *mounts]
            except (Refused, ExecutorError) as problem:
                variables["BENCHMARK_NO_DOCKER"] = str(problem)
        return subprocess.call([*prefix, *command], cwd=CHECKOUT, env=variables, stdin=subprocess.DEVNULL)


def jail(writable, needed):
    """A command prefix: mount and PID namespaces in which only `writable` and a private /tmp can change."""
    prefix = ["bwrap", "--die-with-parent", "--unshare-pid", "--unshare-ipc", "--cap-drop", "ALL"]
    prefix += ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
    under_tmp = {Path(path) for path in needed if Path(path).is_relative_to("/tmp")}
    # One that lies in another is there already, and may be a link, which cannot be mounted on.
    for path in sorted(path for path in under_tmp if under_tmp.isdisjoint(path.parents)):
        prefix += ["--ro-bind", path, path]
    return [*prefix, "--bind", writable, writable]
