"""What is known of each package cache, and where the user has it."""

import os
import re
from typing import NamedTuple

from executor.workspace.tools.credentials import Suspects
from executor.workspace.tools.places import Places
from executor.workspace.tools.settings import UserSettings


class Cache(NamedTuple):
    name: str
    # Where it is on the host. The first that is set counts. `@NAME` is a place that the user's settings give.
    choices: tuple[str, ...]
    # Where its tool looks in the sandbox's home.
    in_home: str
    # A regular expression for the names at its top that are shown. The rest are hidden.
    shown: str
    records: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    # Set where the tool notes the cache's path in what it builds, so that it must be the same inside and outside.
    variable: str = ""
    # Whether the project remembers the path even of a cache that the user does not have yet.
    is_pinned: bool = False
    # Folders that never change once they are there.
    finished: tuple[str, ...] = ()
    # Finished folders that their tool copies file by file, and fails on if they are links.
    copied: tuple[str, ...] = ()
    # Files that list what there is. The user's takes the place of a sandbox's when it is newer.
    indexes: tuple[str, ...] = ()

    @property
    def suspects(self) -> Suspects:
        return Suspects(self.records)


def _xdg(name: str) -> tuple[str, ...]:
    return (f"$XDG_CACHE_HOME/{name}", f"~/.cache/{name}")


def _clone(folder: str) -> tuple[str, ...]:
    names = ("config", "FETCH_HEAD", "logs/**/*", "modules/*/config")
    return tuple(f"{folder}/{name}" for name in names)


def _in(variable: str, default: str, name: str) -> tuple[str, ...]:
    return (f"${variable}/{name}", f"~/{default}/{name}")


_TAGS = r"CACHEDIR\.TAG|\.gitignore|\.lock|README"
_UV_SOURCES = [f"{top}-v*/{kind}" for top in ("wheels", "sdists") for kind in ("index", "url", "git")]
_NPM = ("$npm_config_cache", "$NPM_CONFIG_CACHE", "@npm", "~/.npm")

CACHES = (
    Cache(
        "pip",
        ("$PIP_CACHE_DIR", *_xdg("pip")),
        ".cache/pip",
        r"http-v2|wheels",
        ("wheels/**/origin.json", "http-v2/**/*[0-9a-f]"),
    ),
    Cache(
        "uv",
        ("$UV_CACHE_DIR", "@uv", *_xdg("uv")),
        ".cache/uv",
        rf"(?!builds|environments|logs)[a-z-]+-v\d+|{_TAGS}",
        (
            *("simple-v*/index/**/*", "flat-index-v*/**/*", "archive-v*/*/*.dist-info/direct_url.json"),
            *(f"{top}/*/{depth}*.[hm][ts][tg]*" for top in _UV_SOURCES for depth in ("", "*/", "*/*/")),
            *(*_clone("git-v*/db/*/.git"), *_clone("git-v*/checkouts/*/*/.git")),
        ),
        variable="UV_CACHE_DIR",
        finished=("git-v*/checkouts/*/*",),
        copied=("archive-v*/*",),
        indexes=("simple-v*/**/*",),
    ),
    Cache(
        "npm",
        tuple(f"{top}/_cacache" for top in _NPM),
        ".npm/_cacache",
        r"(?:content|index)-v\d+",
        ("index-v*/*/*/*",),
    ),
    Cache(
        "npx",
        tuple(f"{top}/_npx" for top in _NPM),
        ".npm/_npx",
        r"[0-9a-f]+",
        ("*/package*.json", "*/node_modules/.package-lock.json"),
        finished=("*/node_modules",),
    ),
    Cache(
        "pnpm-store",
        ("$pnpm_config_store_dir", "$npm_config_store_dir", "@pnpm"),
        "",
        r"v\d+",
        ("v*/index.db*", "v*/*+*/integrity*.json"),
        hidden=("v*/projects", "v*/tmp", "v*/http*[!+]@*"),
        indexes=("v*/index.db",),
        is_pinned=True,
    ),
    Cache("pnpm", _xdg("pnpm"), ".cache/pnpm", r"metadata.*|v\d+", indexes=("metadata*/**/*",)),
    Cache(
        "yarn",
        ("$YARN_CACHE_FOLDER", "$XDG_CACHE_HOME/yarn", "@yarn", "~/.cache/yarn"),
        ".cache/yarn",
        r"v\d+",
        ("v*/*/node_modules/*/.yarn-metadata.json", "v*/*/node_modules/@*/*/.yarn-metadata.json"),
        hidden=("v*/.tmp",),
        finished=("v*/npm-*",),
    ),
    Cache(
        "yarn-berry",
        ("$YARN_GLOBAL_FOLDER", "$XDG_DATA_HOME/yarn/berry", "~/.yarn/berry"),
        ".yarn/berry",
        r"cache|metadata|index",
        is_pinned=True,
    ),
    Cache(
        "corepack",
        ("$COREPACK_HOME", *_xdg("node/corepack")),
        ".cache/node/corepack",
        r"v\d+|lastKnownGood\.json",
        ("v*/*/*/.corepack",),
        finished=("v*/*/*",),
    ),
    Cache("node-gyp", _xdg("node-gyp"), ".cache/node-gyp", r"[\d.]+", finished=("*",)),
    Cache(
        "cargo-registry",
        _in("CARGO_HOME", ".cargo", "registry"),
        ".cargo/registry",
        rf"index|cache|src|{_TAGS}",
        ("index/*/config.json", *_clone("index/*/.git")),
        is_pinned=True,
        finished=("src/*/*",),
        indexes=("index/*/.cache/**/*",),
    ),
    Cache(
        "cargo-git",
        _in("CARGO_HOME", ".cargo", "git"),
        ".cargo/git",
        rf"db|checkouts|{_TAGS}",
        (*_clone("db/*"), *_clone("checkouts/*/*/.git")),
        is_pinned=True,
        finished=("checkouts/*/*",),
    ),
    Cache(
        "go-modules",
        ("$GOMODCACHE", "@GOMODCACHE", "$GOPATH/pkg/mod", "@GOPATH/pkg/mod", "~/go/pkg/mod"),
        "",
        r"cache|[^.].*\..*",
        ("cache/download/**/*.info",),
        hidden=("cache/vcs",),
        variable="GOMODCACHE",
        finished=("**/?*@*",),
    ),
    Cache(
        "go-build",
        ("$GOCACHE", "@GOCACHE", *_xdg("go-build")),
        ".cache/go-build",
        rf"[0-9a-f]{{2}}|trim\.txt|testexpire\.txt|{_TAGS}",
    ),
    Cache(
        "maven",
        ("@maven", "~/.m2/repository"),
        ".m2/repository",
        r"(?!settings)[^.].*",
        ("**/*.lastUpdated", "**/resolver-status.properties"),
    ),
    Cache("maven-wrapper", ("~/.m2/wrapper",), ".m2/wrapper", r"dists", finished=("dists/*/*/*",)),
    Cache(
        "gradle",
        _in("GRADLE_USER_HOME", ".gradle", "caches"),
        ".gradle/caches",
        # The rest holds what builds made, compiled init scripts with their passwords too.
        r"modules-\d+",
        ("modules-*/metadata-*/*.bin",),
        finished=("modules-*/files-*/*/*/*/*",),
    ),
    Cache(
        "gradle-wrapper",
        _in("GRADLE_USER_HOME", ".gradle", "wrapper"),
        ".gradle/wrapper",
        r"dists",
        ("dists/*/*/*/init.d/*",),
        finished=("dists/*/*/*",),
    ),
    Cache(
        "conda",
        ("$CONDA_PKGS_DIRS", "@conda", "~/.conda/pkgs"),
        ".conda/pkgs",
        r"cache|urls(?:\.txt)?|https?|.+-.+-.+",
        ("urls", "urls.txt", "cache/*.*.json", "*/info/repodata_record.json"),
        hidden=("http*/*/t",),
        finished=("*-*-*",),
    ),
    Cache(
        "pre-commit",
        ("$PRE_COMMIT_HOME", *_xdg("pre-commit")),
        ".cache/pre-commit",
        rf"repo\w+|db\.db|{_TAGS}",
        ("db.db", *_clone("repo*/.git"), "repo*/*env*/pip.conf"),
        variable="PRE_COMMIT_HOME",
        finished=("repo*",),
        indexes=("db.db",),
    ),
)


def locate(cache: Cache, places: Places, settings: UserSettings) -> str:
    """Where the user's tool keeps this cache, or would. Empty if no sandbox can have it there."""
    choices = (
        re.sub(
            r"^@(\w+)(.*)", lambda m: settings.places.get(m[1], "") and settings.places[m[1]] + m[2], choice
        )
        for choice in cache.choices
    )
    place = places.locate(*choices)
    is_possible = place and places.may_be_a_cache(place) and places.may_be_a_cache(os.path.realpath(place))
    return place if is_possible else ""
