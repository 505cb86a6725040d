"""`executor init`: a commented policy to start from, which lists the repository's remotes."""

import os

import click

from executor.cli.options import json_option, print_json
from executor.model.text import printable

_INTRODUCTION = """\
# What an agent's commands may do in this project. `executor policy explain 'CMD'` tries a command against it.
# After editing this file, run `executor policy trust` on it: the sandbox can write here too.

# Local work runs unattended. Listed hosts, and the indexes that your pip and npm name, may be read.
# Each write to a host needs your approval.
"""
_REMOTE = "\n# A remote of this repository. To push, or to read a private one, give it a token of yours.\n"
_TOKEN = '# credential = { env = "GIT_TOKEN" }\n'
_EXAMPLES = """
# An API. The sandbox sees a placeholder in $API_TOKEN, and the real one is added on the way out.
# [[profiles.networked.hosts]]
# url = "https://api.example.com/v1"
# credential = { env = "API_TOKEN" }

# A profile of your own is granted only to a command that names one of its hosts.
# [profiles.production]
# external_read = "ask"
# external_write = "deny"
# [[profiles.production.hosts]]
# url = "https://admin.example.com"
# credential = { file = "~/.config/admin-token", header = "X-Api-Key" }

# Stricter rows, and more files to hide.
# [gate]
# undoable_change = "ask"
# [workspace]
# hide = ["config/production.yml"]
"""


@click.command("init")
@click.option("--workspace", default=".", metavar="DIR", help="The project's folder. Default: this one.")
@json_option
def init_command(workspace: str, as_json: bool) -> None:
    """Write executor.toml, a commented policy that lists the repository's remotes."""
    from contextlib import suppress

    from executor.git.repository import Repository
    from executor.policy.edit import create_policy, heading, host_table
    from executor.policy.network import GIT_FORGE, NETWORKED, POLICY_FILE, Host
    from executor.proxy.git_wire import remote_urls
    from executor.workspace.folders import host_folders
    from executor.workspace.root import resolve_workspace

    root = resolve_workspace(workspace)
    repository = Repository.around(root, host_folders(root).writable)
    urls = (
        url
        for name in repository.remotes
        for pushing in (False, True)
        for url in remote_urls(repository, name, pushing)
    )
    hosts = []
    for url in dict.fromkeys(urls):
        if "*" not in url:
            with suppress(ValueError):
                hosts.append(Host.model_validate({"url": url, "preset": GIT_FORGE}))
    tables = "".join(_REMOTE + host_table(NETWORKED, host) + _TOKEN for host in hosts)
    path = os.path.normpath(os.path.join(workspace, POLICY_FILE))
    create_policy(path, _INTRODUCTION + heading(NETWORKED) + tables + _EXAMPLES)
    if as_json:
        print_json({"policy": os.path.abspath(path), "hosts": [host.url for host in hosts]})
        return
    listed = ", ".join(host.url for host in hosts) or "no host yet"
    click.echo(printable(f"Wrote {path}, which lists {listed}."))
    click.echo("Commands in this project use it from now on. To add a host: executor policy allow URL")
