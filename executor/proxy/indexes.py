"""The package indexes that the user's own pip, npm and their kin name. Nothing here is read from the workspace."""

import configparser
import hashlib
import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress

from executor.model.errors import PolicyError
from executor.policy.network import NPM_REGISTRY, PYTHON_INDEX
from executor.proxy.credentials import host_environment
from executor.proxy.registries import registries
from executor.proxy.routes import PackageIndex
from executor.proxy.settings_files import config_files, index_url, text_of, trusted_file
from executor.util.files import write_atomically
from executor.util.paths import state_home
from executor.util.programs import host_program

_ANSWER_SECONDS = 15
_ANSWER_LASTS_SECONDS = 3600
# The project names no index of its own. Where the settings name none, the user's program says which it uses.
_DEFAULT_INDEX_COMMANDS = {
    PYTHON_INDEX: (
        ("pip3 download --help", r"--index-url<url>.*?\(default(https?://[^)]+)\)"),
        ("pip download --help", r"--index-url<url>.*?\(default(https?://[^)]+)\)"),
        ("uv pip install --help", r"bydefault:<(https?://[^>]+)>"),
    ),
    NPM_REGISTRY: (("npm config get registry --no-update-notifier", r"\A(https?://.+)"),),
}


def _pip_settings(roots: tuple[str, ...]) -> dict[str, str]:
    chosen = os.environ.get("PIP_CONFIG_FILE")
    system = [*(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/Library/Application Support"]
    own = [os.environ.get("XDG_CONFIG_HOME") or "~/.config", "~/Library/Application Support"]
    paths = [*(f"{folder}/pip/pip.conf" for folder in system), "/etc/pip.conf"]
    if not trusted_file(chosen, roots):
        paths += ["~/.pip/pip.conf", *(f"{folder}/pip/pip.conf" for folder in own)]
    paths += [f"{os.environ.get('VIRTUAL_ENV', sys.base_prefix)}/pip.conf", chosen or ""]
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.optionxform = lambda optionstr: optionstr.lower().replace("_", "-")  # type: ignore[method-assign]
    for path in paths if chosen != os.devnull else ():
        try:
            parser.read_string(text_of(path, roots))
        except configparser.Error as error:
            raise PolicyError(
                f"{path}, which names your package index, is not valid: {type(error).__name__}."
            ) from None
    settings = {
        key: value for name in ("global", "install") if name in parser for key, value in parser[name].items()
    }
    variables = {
        name[4:].lower().replace("_", "-"): v for name, v in os.environ.items() if name[:4] == "PIP_" and v
    }
    return settings | variables


def _npm_settings(roots: tuple[str, ...]) -> dict[str, str]:
    variables = {
        name[11:].lower(): v for name, v in os.environ.items() if name.lower().startswith("npm_config_") and v
    }
    settings = {}
    for path in (
        variables.get("globalconfig"),
        variables.get("userconfig", "~/.npmrc"),
        config_files("pnpm/rc")[0],
    ):
        for key, value in re.findall(r"(?m)^[ \t]*([^#;=\s]+)[ \t]*=[ \t]*(\S+)", text_of(path, roots)):
            settings[key] = re.sub(
                r"\$\{(\w+)\}", lambda name: os.environ.get(name[1], ""), value.strip("\"'")
            )
    return settings | variables


def _ask_program(program: str, arguments: list[str], pattern: str, roots: tuple[str, ...]) -> str:
    """Remembered for a while, as these programs are slow to start."""
    key = hashlib.sha256(os.fsencode(f"{program}\0{os.stat(program).st_mtime_ns}")).hexdigest()[:24]
    cache_file = os.path.join(state_home(), "default-indexes", f"v1-{key}.json")
    with suppress(OSError, ValueError), open(cache_file) as file:
        if 0 <= time.time() - os.fstat(file.fileno()).st_mtime < _ANSWER_LASTS_SECONDS:
            return index_url(str(json.load(file)))
    environment = host_environment(roots[0])
    for name, value in list(environment.items()):
        if re.fullmatch(r"(?i)(?:pip|uv)_config_file|npm_config_\w+config", name) and value != os.devnull:
            environment[name] = trusted_file(value, roots) or f"/{name}/none"
    try:
        printed = subprocess.run(
            [program, *arguments],
            cwd="/",
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_ANSWER_SECONDS,
            check=False,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
    # Help text is wrapped, in the middle of a URL too.
    found = re.search(pattern, "".join(printed.decode(errors="replace").split()))
    url = index_url(found[1]) if found else ""
    with suppress(OSError):
        os.makedirs(state_home(), 0o700, exist_ok=True)
        os.makedirs(os.path.dirname(cache_file), 0o700, exist_ok=True)
        write_atomically(cache_file, json.dumps(url).encode())
    return url


def _default(preset: str, roots: tuple[str, ...]) -> str:
    for command, pattern in _DEFAULT_INDEX_COMMANDS[preset]:
        name, *arguments = command.split()
        program = host_program(name, roots[0])
        if program and (url := _ask_program(program, arguments, pattern, roots)):
            return url
    return ""


def _shared_indexes(preset: str, roots: tuple[str, ...]) -> list[PackageIndex]:
    if preset == PYTHON_INDEX:
        settings = _pip_settings(roots)
        main, ca_file = settings.get("index-url"), settings.get("cert")
        others = [("", url) for url in settings.get("extra-index-url", "").split()]
    else:
        settings = _npm_settings(roots)
        main, ca_file = settings.get("registry"), settings.get("cafile")
        others = [(key[:-9], url) for key, url in settings.items() if re.fullmatch(r"@[\w.-]+:registry", key)]
    ca_file = trusted_file(ca_file, roots)
    found = [PackageIndex(index_url(main or _default(preset, roots)), True, "", ca_file)]
    found += [PackageIndex(index_url(url), False, scope, ca_file) for scope, url in others]
    return found


def own_indexes(preset: str, roots: tuple[str, ...]) -> list[PackageIndex]:
    shared = _shared_indexes(preset, roots) if preset in _DEFAULT_INDEX_COMMANDS else []
    return [index for index in (*shared, *registries(preset, roots)) if index.url]
