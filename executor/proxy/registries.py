"""The registries that the user's Cargo, Go, Maven, Gradle, conda, uv and yarn would use.

A public registry is listed only if the user has its program, and their settings put no other in its place.
Settings that cannot be parsed list nothing: the program itself says what is wrong with them.
"""

import os
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

from executor.policy.network import (
    CARGO_REGISTRY,
    CONDA_CHANNEL,
    GO_PROXY,
    MAVEN_REPOSITORY,
    NPM_REGISTRY,
    PYTHON_INDEX,
)
from executor.proxy.routes import PackageIndex
from executor.proxy.settings_files import config_files, index_url, text_of, trusted_file
from executor.util.programs import host_program

Roots = tuple[str, ...]

_CRATES = ("https://index.crates.io", "https://static.crates.io/crates")
_GO_PROXY, _GO_SUMS = "https://proxy.golang.org", "sum.golang.org"
_MAVEN_CENTRAL = ("https://repo.maven.apache.org/maven2", "https://repo1.maven.org/maven2")
_GRADLE = (
    "https://plugins.gradle.org/m2",
    "https://services.gradle.org/distributions",
    "https://dl.google.com/dl/android/maven2",
)
_CONDA_ALIAS, _CONDA_DEFAULTS = "https://conda.anaconda.org", "https://repo.anaconda.com/pkgs"
_CONDA_CHANNELS = ("conda-forge", "bioconda")
_YARN_REGISTRY, _YARN_RELEASES = "https://registry.yarnpkg.com", "https://repo.yarnpkg.com"

UV_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL")
_URL = re.compile(r"""https?://[^\s,|"'\]}]+""")


def _has(roots: Roots, *names: str) -> bool:
    """A program, or the folder that it keeps in the user's home."""
    return any(
        os.path.isdir(os.path.expanduser(name)) if name[0] == "~" else host_program(name, roots[0])
        for name in names
    )


def _index(url: object, ca_file: str | None = None, variable: str = "") -> PackageIndex:
    """`variable` leads a client to it, where no file in the sandbox does."""
    return PackageIndex(index_url(str(url)), False, ca_file=ca_file, is_shared=False, variable=variable)


def _toml(path: str | None, roots: Roots) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        return tomllib.loads(text_of(path, roots))
    return {}


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _yaml_block(text: str, key: str) -> str:
    """The value of a top-level key, as text with no comments."""
    found = re.search(rf"(?m)^{key}:(.*(?:\n(?:[-# \t].*)?$)*)", text)
    return re.sub(r"(?m)(?:^|\s)#.*", "", found[1]) if found else ""


def _cargo(roots: Roots) -> Iterator[PackageIndex]:
    home = os.environ.get("CARGO_HOME") or "~/.cargo"
    settings = _toml(f"{home}/config", roots) or _toml(f"{home}/config.toml", roots)
    ca_file = trusted_file(
        os.environ.get("CARGO_HTTP_CAINFO") or str(_table(settings.get("http")).get("cainfo", "")), roots
    )
    sources = _table(settings.get("source"))
    for tables, key in ((sources, "registry"), (_table(settings.get("registries")), "index")):
        for table in tables.values():
            yield _index(str(_table(table).get(key, "")).removeprefix("sparse+"), ca_file)
    for name, value in os.environ.items():
        if re.fullmatch(r"CARGO_REGISTRIES_\w+_INDEX", name):
            yield _index(value.removeprefix("sparse+"), ca_file, name if value.startswith("sparse+") else "")
    if "replace-with" not in _table(sources.get("crates-io")) and _has(roots, "cargo", "~/.cargo"):
        yield from (_index(url, ca_file) for url in _CRATES)


def _go(roots: Roots) -> Iterator[PackageIndex]:
    paths = [os.environ["GOENV"]] if os.environ.get("GOENV") else config_files("go/env")
    saved = {
        name: value for path in paths for name, value in re.findall(r"(?m)^(\w+)=(.*)", text_of(path, roots))
    }
    proxies, sums = (os.environ.get(name) or saved.get(name, "").strip() for name in ("GOPROXY", "GOSUMDB"))
    if not (proxies or _has(roots, "go", "~/go")):
        return
    urls = []
    for entry in map(str.strip, re.split(r"[,|]", proxies or _GO_PROXY)):
        if entry in ("off", "direct"):
            break
        urls.append(index_url(entry if "://" in entry else f"https://{entry}"))
    yield from map(_index, urls)
    if any(urls) and sums != "off":
        # NAME, NAME+KEY, or either with a URL after it.
        database, _, url = (sums or _GO_SUMS).partition(" ")
        yield _index(url or f"https://{database.partition('+')[0]}")


def _maven(roots: Roots) -> Iterator[PackageIndex]:
    is_mirrored = False
    with suppress(ElementTree.ParseError, ValueError, RecursionError):
        settings = ElementTree.fromstring(text_of("~/.m2/settings.xml", roots).strip())
        for kind in ("mirror", "repository", "pluginRepository"):
            for element in settings.iterfind(f".//{{*}}{kind}"):
                yield _index(element.findtext("{*}url", ""))
                mirrored = {name.strip() for name in element.findtext("{*}mirrorOf", "").split(",")}
                is_mirrored |= bool(mirrored & {"central", "*", "external:*"}) and "!central" not in mirrored
    # A project's wrapper needs only Java. Gradle does not read Maven's settings.
    if _has(roots, "gradle", "~/.gradle") or (not is_mirrored and _has(roots, "java", "mvn")):
        yield from map(_index, (*_MAVEN_CENTRAL, *_GRADLE))


def _conda(roots: Roots) -> Iterator[PackageIndex]:
    environ = os.environ
    base = os.path.dirname(os.path.dirname(environ.get("CONDA_EXE", "")))
    prefixes = filter(None, (environ.get("CONDA_PREFIX"), environ.get("MAMBA_ROOT_PREFIX"), base))
    # The first that has a setting wins.
    paths = [environ.get("CONDARC"), environ.get("MAMBARC"), "~/.mambarc", "~/.condarc", "~/.conda/.condarc"]
    paths += [config_files("conda/.condarc")[0], *(f"{prefix}/.condarc" for prefix in prefixes)]
    texts = [text_of(path, roots) for path in (*paths, "/etc/conda/.condarc")]
    if not any(texts) and not base and not _has(roots, "conda", "mamba", "micromamba", "pixi"):
        return

    def setting(key: str) -> list[str]:
        blocks = (environ.get(f"CONDA_{key.upper()}", ""), *(_yaml_block(text, key) for text in texts))
        return [word for block in blocks for word in re.findall(r"""[\w/~][^\s,"'\]}]*""", block)]

    ca_file = trusted_file(next(iter(setting("ssl_verify")), None), roots)
    alias = next(iter(setting("channel_alias")), _CONDA_ALIAS).rstrip("/")
    if alias != _CONDA_ALIAS:
        yield _index(_without_token(alias), ca_file, "CONDA_CHANNEL_ALIAS")
    defaults = setting("default_channels") or [_CONDA_DEFAULTS]
    custom = _URL.findall(" ".join(setting("custom_channels") + setting("custom_multichannels")))
    for name in (*setting("channels"), *_CONDA_CHANNELS, *defaults, *custom):
        if name not in ("defaults", "nodefaults") and name[0] not in "/~":
            yield _index(_without_token(name if "://" in name else f"{alias}/{name}"), ca_file)


def _without_token(channel: str) -> str:
    return re.sub(r"/t/[^/]+", "", channel)


def _uv(roots: Roots) -> Iterator[PackageIndex]:
    settings = _toml(os.environ.get("UV_CONFIG_FILE") or config_files("uv/uv.toml")[0], roots)
    values = [os.environ.get(name, "") for name in UV_INDEX_VARIABLES]
    for table in (settings, _table(settings.get("pip"))):
        listed = table.get("index")
        values += [str(_table(each).get("url", "")) for each in (listed if isinstance(listed, list) else ())]
        values += [str(table.get(key, "")) for key in ("index-url", "extra-index-url")]
    return map(_index, _URL.findall(" ".join(values)))


def _yarn(roots: Roots) -> Iterator[PackageIndex]:
    classic = re.findall(r"""(?m)^registry[ \t]+["']?([^\s"']+)""", text_of("~/.yarnrc", roots))
    settings = text_of("~/.yarnrc.yml", roots)
    modern = _URL.findall(_yaml_block(settings, "npmRegistryServer"))
    is_replaced = False
    for variable, saved in (("YARN_REGISTRY", classic), ("YARN_NPM_REGISTRY_SERVER", modern)):
        if url := os.environ.get(variable) or next(iter(saved), ""):
            is_replaced = True
            yield _index(url, variable=variable)
    yield from map(_index, _URL.findall(_yaml_block(settings, "npmScopes")))
    if _has(roots, "yarn"):
        yield from map(_index, (_YARN_RELEASES,) if is_replaced else (_YARN_REGISTRY, _YARN_RELEASES))


_READERS: dict[str, Callable[[Roots], Iterator[PackageIndex]]] = {
    PYTHON_INDEX: _uv,
    NPM_REGISTRY: _yarn,
    CARGO_REGISTRY: _cargo,
    GO_PROXY: _go,
    MAVEN_REPOSITORY: _maven,
    CONDA_CHANNEL: _conda,
}


def registries(preset: str, roots: Roots) -> list[PackageIndex]:
    return list(dict.fromkeys(_READERS[preset](roots)))
