"""The user's settings for their package managers, written anew from allow-listed keys.

A cache is keyed by the registry that filled it, so an offline build needs the same mirrors inside as outside.
"""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

from executor.secrets.detection import variable_holds_secret
from executor.secrets.values import looks_generated
from executor.workspace.tools.credentials import without_logins
from executor.workspace.tools.places import ROOTS_YARN_CACHE, Places, ancestors

_NPM_REGISTRY = re.compile(r"(?:@[\w.-]+:)?registry")
_NPM = re.compile(
    r"ignore-scripts|legacy-peer-deps|save-(?:exact|prefix)|engine-strict|fund|audit|package-lock|nodedir"
    r"|omit-lockfile-registry-resolved|lockfile-version|install-strategy|min(?:imum)?-release-age|node-linker"
    r"|shamefully-hoist|auto-install-peers|strict-peer-dependencies"
)
_GO = re.compile(
    r"GO(?:FLAGS|PROXY|PRIVATE|NOPROXY|NOSUMDB|SUMDB|TOOLCHAIN|EXPERIMENT|111MODULE)|CGO_\w+|CC|CXX"
)
_GRADLE = re.compile(
    r"org\.gradle\.(?:java\.home|caching|parallel|daemon|console|workers\.max|java\.installations\..+)"
)
_CARGO = re.compile(
    r"(?:alias|profile|resolver|term|unstable)\..+|build\.(?!target-dir|build-dir|rustc-wrapper).+"
    r"|target\..+\.(?:linker|runner|rustflags)|net\.(?:offline|git-fetch-with-cli)|registry\.default"
    r"|registries\..+\.(?:index|protocol)|source\..+\.(?:replace-with|registry|local-registry|directory|git)"
)
_UV = re.compile(
    r"(?:pip\.)?(?:index(?:\.(?:name|url|default|explicit|format))?|index-url|extra-index-url|index-strategy"
    r"|exclude-newer|python-preference|resolution|prerelease|compile-bytecode)"
)
_MISE = re.compile(r"tools\.[^.]+(?:\.version)?|settings\.(?:idiomatic_version_file\w*|experimental)")
_MAVEN = re.compile(
    r"/(?:offline|activeProfiles(?:/.*)?|pluginGroups(?:/.*)?|mirrors(?:/mirror(?:/\w+)?)?"
    r"|profiles(?:/profile(?:/(?:id|activation(?:/(?:activeByDefault|jdk))?|(?:pluginR|r)epositories(?:/.*)?))?)?)"
)
_UV_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")


def harmless(text: str) -> str | None:
    """Without the logins in its URLs. None if what is left could still hold a credential."""
    text = re.sub(r"(?<=://)(?!git@)[^/\s]*@", "", text)
    in_urls = (part for path in re.findall(r"://[^/\s]*(\S*)", text) for part in re.split(r"[/?&=]", path))
    raw = text.encode(errors="replace")
    if variable_holds_secret("", text) or without_logins(raw) != raw or any(map(looks_generated, in_urls)):
        return None
    return text


def _toml(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        return tomllib.loads(text)
    return {}


def _literal(value: object) -> str:
    """TOML reads JSON's, but for surrogate pairs and a bare DEL."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _toml_value(value: object, key: str, allowed: re.Pattern[str]) -> str | None:
    """None if nothing of it is allowed."""
    if isinstance(value, dict):
        pairs = _toml_pairs(value, f"{key}.", allowed)
        return f"{{{', '.join(pairs)}}}" if pairs else None
    if isinstance(value, list):
        items = [item for each in value if (item := _toml_value(each, key, allowed))]
        return f"[{', '.join(items)}]" if items else None
    kept = harmless(value) if isinstance(value, str) else value if isinstance(value, int) else None
    return _literal(kept) if kept is not None and allowed.fullmatch(key) else None


def _toml_pairs(table: Mapping[str, object], above: str, allowed: re.Pattern[str]) -> list[str]:
    values = {name: _toml_value(value, above + name, allowed) for name, value in table.items()}
    return [f"{_literal(name)} = {value}" for name, value in values.items() if value]


def allowed_toml(table: Mapping[str, object], allowed: re.Pattern[str]) -> str:
    return "".join(f"{pair}\n" for pair in _toml_pairs(table, "", allowed))


def _pairs(text: str) -> dict[str, str]:
    found = re.findall(r"(?m)^[ \t]*([^#;=\s]+)[ \t]*=[ \t]*(.*)", text)
    return {key: value.strip().strip("\"'") for key, value in found}


def _allowed_pairs(pairs: Mapping[str, str], allowed: re.Pattern[str]) -> str:
    kept = {key: harmless(value) for key, value in pairs.items() if allowed.fullmatch(key)}
    return "".join(f"{key}={value}\n" for key, value in kept.items() if value and "${" not in value)


def _allowed_xml(element: ElementTree.Element, path: str) -> ElementTree.Element | None:
    """None if it has a value that may not be shown: half a mirror would be an error."""
    copy = ElementTree.Element(element.tag.rpartition("}")[2])
    copy.text = harmless((element.text or "").strip())
    for child in element:
        if _MAVEN.fullmatch(below := f"{path}/{child.tag.rpartition('}')[2]}"):
            if (kept := _allowed_xml(child, below)) is not None:
                copy.append(kept)
            elif not len(child):
                return None
    return None if copy.text is None else copy


def _config(name: str) -> tuple[str, str]:
    return f"$XDG_CONFIG_HOME/{name}", f"~/.config/{name}"


class UserSettings:
    def __init__(self, places: Places) -> None:
        self._places = places
        # Path in the sandbox's home -> content.
        self.files: dict[str, str] = {}
        self.cargo = ""
        # npm's registries, for a file that the policy's own can take the place of.
        self.npm_registries = ""
        self.variables: dict[str, str] = {}
        # Where these settings put each cache.
        self.places: dict[str, str] = {}

    def read(self) -> None:
        places = self._places
        self._read_npm()
        self._read_maven()
        self._read_conda()
        cargo_home = places.locate("$CARGO_HOME", "~/.cargo")
        cargo = places.read(f"{cargo_home}/config") or places.read(f"{cargo_home}/config.toml")
        self.cargo = allowed_toml(_toml(cargo), _CARGO)
        go = _pairs(places.read("$GOENV", *_config("go/env")))
        self.places |= {
            name: go.get(name, "").partition(":")[0] for name in ("GOMODCACHE", "GOCACHE", "GOPATH")
        }
        uv = _toml(places.read("$UV_CONFIG_FILE", *_config("uv/uv.toml")))
        self.places["uv"] = str(uv.get("cache-dir", ""))
        mise = _toml(places.read("$MISE_GLOBAL_CONFIG_FILE", *_config("mise/config.toml")))
        gradle = _pairs(places.read("$GRADLE_USER_HOME/gradle.properties", "~/.gradle/gradle.properties"))
        self.files |= {
            ".config/go/env": _allowed_pairs(go, _GO),
            ".config/uv/uv.toml": allowed_toml(uv, _UV),
            ".config/mise/config.toml": allowed_toml(mise, _MISE),
            ".gradle/gradle.properties": _allowed_pairs(gradle, _GRADLE),
        }
        given = {name: harmless(os.environ.get(name, "")) for name in (*_UV_VARIABLES, "GOPROXY")}
        self.variables = {name: value for name, value in given.items() if value}

    def _read_npm(self) -> None:
        places = self._places
        pairs = _pairs(places.read("$npm_config_userconfig", "$NPM_CONFIG_USERCONFIG", "~/.npmrc"))
        pairs |= _pairs(places.read(*_config("pnpm/rc")))
        for name, value in os.environ.items():
            if name.lower().startswith("npm_config_"):
                pairs[name[11:].lower().replace("_", "-")] = value
        self.files[".npmrc"] = _allowed_pairs(pairs, _NPM)
        on_the_web = {key: value for key, value in pairs.items() if value.startswith("http")}
        self.npm_registries = _allowed_pairs(on_the_web, _NPM_REGISTRY)
        self.places["yarn"] = "" if os.geteuid() else ROOTS_YARN_CACHE
        self.places["npm"] = pairs.get("cache", "")
        newer = re.search(r"(?m)^storeDir: *[\"']?([^\"'\r\n]+)", places.read(*_config("pnpm/config.yaml")))
        self.places["pnpm"] = pairs.get("store-dir") or (newer[1] if newer else self._pnpm_store())

    def _pnpm_store(self) -> str:
        """pnpm wants its store where it can make hard links: in the home folder, or else at the top of the disk."""
        places, workspace = self._places, self._places.roots[0]
        usual = places.locate("$PNPM_HOME/store", "$XDG_DATA_HOME/pnpm/store", "~/.local/share/pnpm/store")
        with suppress(OSError, StopIteration):
            disk = os.stat(workspace).st_dev
            if os.stat(next(filter(os.path.isdir, ancestors(usual)))).st_dev != disk:
                outermost_first = ("/", *reversed(ancestors(workspace)))
                top = next(f for f in outermost_first if os.stat(f).st_dev == disk and os.access(f, os.W_OK))
                return os.path.join(top, ".pnpm-store")
        return usual

    def _read_maven(self) -> None:
        with suppress(ElementTree.ParseError, ValueError, RecursionError):
            root = ElementTree.fromstring(self._places.read("~/.m2/settings.xml").strip())
            self.places["maven"] = (
                root.findtext("{*}localRepository", "").strip().replace("${user.home}", "~")
            )
            if (kept := _allowed_xml(root, "")) is not None and len(kept):
                self.files[".m2/settings.xml"] = ElementTree.tostring(kept, "unicode")

    def _read_conda(self) -> None:
        places = self._places
        base = os.path.dirname(os.path.dirname(places.locate("$CONDA_EXE")))
        prefix = re.sub(r"/envs/[^/]+$", "", places.locate("$CONDA_PREFIX"))
        roots = [root for root in (base, places.locate("$MAMBA_ROOT_PREFIX"), prefix) if root]
        self.places["conda"] = next((f"{root}/pkgs" for root in roots if os.path.isdir(f"{root}/pkgs")), "")
        texts = [places.read("$CONDARC", "~/.condarc"), *(places.read(f"{root}/.condarc") for root in roots)]
        lists = (re.search(r"(?m)^channels:[ \t]*((?:\s*-.*)+|\[.*\])", text) for text in texts)
        names = [
            name
            for found in lists
            if found
            for name in re.findall(r"\w[^\s,\"'\]]*", re.sub("#.*", "", found[1]))
        ]
        if channels := [channel for name in dict.fromkeys(names) if (channel := harmless(name))]:
            self.files[".condarc"] = f"channels: {json.dumps(channels)}\n"
