"""What is known of each toolchain: where it lives, which parts of it are programs, and which variables steer it."""

from collections.abc import Mapping
from typing import NamedTuple

from executor.workspace.tools.credentials import Suspects

# What is shown of the folder above a `bin`. Its settings, such as `etc/npmrc` or `.condarc`, are left out.
COMMON_PARTS = ("bin", "sbin", "lib", "lib64", "libexec", "include", "share")
# ~/.local/share holds every program's data, keyrings too.
LOCAL_PARTS = ("lib", "lib64", "libexec", "include")
# A path that tells the kind of an installation -> the further parts that this kind needs.
FURTHER_PARTS = {
    "pyvenv.cfg": ("pyvenv.cfg",),
    "conda-meta": (
        *("conda-meta", "condabin", "shell", "compiler_compat", "go", "man", "fonts"),
        *("x86_64-conda-linux-gnu", "aarch64-conda-linux-gnu", "ssl/cacert.pem", "ssl/cert.pem"),
        *("ssl/openssl.cnf", "etc/profile.d", "etc/fonts", "etc/conda/activate.d", "etc/conda/deactivate.d"),
    ),
    "pkg/tool": ("pkg", "src", "api", "misc", "VERSION", "go.env"),
    "bin/javac": ("conf", "jmods", "jre", "release"),
    "bin/java": ("conf", "release"),
    "bin/m2.conf": ("boot", "conf"),
    "Cellar": ("Cellar", "opt", "Homebrew"),
    "install/global": ("install/global",),  # Bun
}

_PYTHON_PACKAGES = "lib/python*/site-packages/*.dist-info/direct_url.json"
INSTALLATION = Suspects(
    records=(
        *("conda-meta/*.json", "conda-meta/history", "pipx_metadata.json", "uv-receipt.toml"),
        *("pyvenv.cfg", _PYTHON_PACKAGES, "lib/node_modules/.package-lock.json"),
    ),
    settings=(
        *("pip.conf", ".condarc", "condarc", "conda-meta/state", "etc/npmrc", "etc/conda/*/*"),
        *("conf/settings*.xml", "conf/management/*.password", "gradle.properties", "init.d/*", "go.env"),
        *("lib/node_modules/npm/npmrc", "lib/node_modules/*/.npmrc", "lib/node_modules/*/.env"),
    ),
)
# A `lib` or `share` of no known kind may be a project's, with anything in it.
_SECRET_NAMES = (".env*", "*.env", ".*rc", "*credential*", "*secret*", "*token*", "*.pem", "*.key", "id_*")
UNKNOWN_INSTALLATION = Suspects(
    INSTALLATION.records,
    (
        *INSTALLATION.settings,
        *(f"{top}/{name}" for top in ("lib", "libexec", "share", "share/*") for name in _SECRET_NAMES),
    ),
)
SYSTEM = Suspects(
    records=(f"local/{_PYTHON_PACKAGES}", "local/lib/python*/dist-packages/*.dist-info/direct_url.json"),
    settings=(
        *("etc/**/*", "local/etc/**/*", "pip.conf", "local/pip.conf", "local/bin/*", "local/sbin/*"),
        *("lib/node_modules/npm/npmrc", "local/lib/node_modules/npm/npmrc", "local/*/conf/settings.xml"),
        *(f"{top}/*/{name}" for top in ("src", "local/src") for name in (*_SECRET_NAMES, ".git/config")),
    ),
)

_PLAIN = Suspects()
_FILE = Suspects(settings=("",))
_VERSIONS = INSTALLATION.under("*")
_VERSIONS_BY_TOOL = INSTALLATION.under("*/*")
_CLONES = Suspects(records=("*/.git/config", "*/.git/FETCH_HEAD", "*/.git/logs/**/*"))


class Manager(NamedTuple):
    """A folder in which a program keeps toolchains. Only its `parts` are shown."""

    # Tells the program where the folder is, since the sandbox has a home of its own.
    variable: str
    # Where it is if the variable is not set. The first that exists counts.
    defaults: tuple[str, ...]
    parts: Mapping[str, Suspects]
    # A file by which it is known above a folder of PATH, wherever that is.
    mark: str = ""


def _data(name: str) -> tuple[str, ...]:
    return (f"$XDG_DATA_HOME/{name}", f"~/.local/share/{name}")


def _like_pyenv(name: str) -> Manager:
    code = dict.fromkeys(("bin", "libexec", "shims", f"{name}.d", "completions", "version"), _PLAIN)
    parts = {**code, "plugins": _CLONES, "versions": _VERSIONS}
    return Manager(f"{name.upper()}_ROOT", (f"~/.{name}",), parts, f"libexec/{name}")


_ASDF = {"installs": _VERSIONS_BY_TOOL, "plugins": _CLONES, "shims": _PLAIN}
MANAGERS = (
    *map(_like_pyenv, ("pyenv", "rbenv", "nodenv", "goenv", "jenv")),
    Manager(
        "RUSTUP_HOME", ("~/.rustup",), dict.fromkeys(("toolchains", "settings.toml", "update-hashes"), _PLAIN)
    ),
    Manager(
        "NVM_DIR",
        ("$XDG_CONFIG_HOME/nvm", "~/.nvm"),
        {"versions": _VERSIONS_BY_TOOL, **dict.fromkeys(("alias", "nvm.sh", "nvm-exec"), _PLAIN)},
        "nvm.sh",
    ),
    Manager(
        "FNM_DIR",
        (*_data("fnm"), "~/.fnm"),
        {"node-versions": _VERSIONS_BY_TOOL, "aliases": _PLAIN, "fnm": _PLAIN},
    ),
    Manager(
        "VOLTA_HOME",
        ("~/.volta",),
        {
            **dict.fromkeys(("bin", "tools/user", "layout.v3", "layout.v4"), _PLAIN),
            "tools/image": _VERSIONS_BY_TOOL,
            "tools/shared": _PLAIN,
        },
    ),
    Manager("ASDF_DATA_DIR", ("~/.asdf",), {**_ASDF, **dict.fromkeys(("bin", "lib", "asdf.sh"), _PLAIN)}),
    Manager("MISE_DATA_DIR", _data("mise"), _ASDF),
    Manager(
        "SDKMAN_DIR",
        ("~/.sdkman",),
        {"candidates": _VERSIONS_BY_TOOL, **dict.fromkeys(("bin", "src", "libexec"), _PLAIN)},
    ),
    Manager("UV_PYTHON_INSTALL_DIR", _data("uv/python"), {"": _VERSIONS}),
    Manager("", ("$UV_TOOL_DIR", *_data("uv/tools")), {"": _VERSIONS}),
    Manager(
        "", ("$PIPX_HOME", "~/.local/pipx", *_data("pipx")), {"venvs": _VERSIONS, "shared": INSTALLATION}
    ),
    Manager(
        "", ("$PNPM_HOME",), {"global": Suspects(records=("*/*.yaml", "*/*/.modules.yaml")), ".tools": _PLAIN}
    ),
    Manager("", ("~/.jdks",), {"": _VERSIONS}),
    Manager("", ("$GRADLE_USER_HOME/jdks", "~/.gradle/jdks"), {"": _VERSIONS}),
    Manager("", ("/nix",), {"store": _PLAIN}),
)

# Version managers look for these in each folder above the project.
VERSION_FILES = (
    *(".tool-versions", ".python-version", ".node-version", ".nvmrc", ".ruby-version", ".go-version"),
    *(".java-version", "rust-toolchain", "rust-toolchain.toml"),
)
VERSION_FILE = _FILE

# Each names an installation, which is shown.
INSTALLATION_VARIABLES = (
    *("JAVA_HOME", "GOROOT", "MAVEN_HOME", "M2_HOME", "GRADLE_HOME", "CONDA_PREFIX", "VIRTUAL_ENV"),
)
# Each names a program, which is shown.
PROGRAM_VARIABLES = ("CONDA_EXE", "CONDA_PYTHON_EXE", "MAMBA_EXE")
# These choose a version or steer a build. Each is passed on unless it looks like a secret.
PASSED_VARIABLES = r"""(?x)
      (?:PYENV|RBENV|NODENV|GOENV|JENV|ASDF_\w+|MISE_\w+)_VERSION | RUSTUP_TOOLCHAIN | ASDF_DIR | NVM_BIN | NVM_INC
    | CONDA_(?:DEFAULT_ENV|SHLVL|BUILD_SYSROOT) | MAMBA_ROOT_PREFIX | PNPM_HOME | COREPACK_ENABLE_\w+
    | UV_(?:PYTHON|PYTHON_PREFERENCE|MANAGED_PYTHON|EXCLUDE_NEWER) | PYTHONPATH | PYTHONDONTWRITEBYTECODE | NODE_PATH
    | GO(?:FLAGS|TOOLCHAIN|EXPERIMENT|PRIVATE|NOSUMDB|NOSUMCHECK|OS|ARCH|AMD64|111MODULE) | CGO_(?:ENABLED|\w+FLAGS)
    | RUST(?:FLAGS|DOCFLAGS|_BACKTRACE) | CARGO_(?:INCREMENTAL|BUILD_TARGET|BUILD_JOBS)
    | CC | CXX | FC | AR | LD | (?:C|CXX|CPP|LD|MAKE)FLAGS | (?:LD_)?LIBRARY_PATH | CPATH | C(?:PLUS)?_INCLUDE_PATH
    | PKG_CONFIG_PATH | CMAKE_(?:PREFIX_PATH|GENERATOR)
"""
