"""Variables that change what programs do: they name code to load, a command to run, or a place to write."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from functools import lru_cache

BUILTINS = frozenset(
    """. : [ alias bg bind break builtin caller cd command compgen complete compopt continue declare dirs disown
    echo enable eval exec exit export false fc fg getopts hash help history jobs kill let local logout mapfile
    popd printf pushd pwd read readarray readonly return set shift shopt source suspend test times trap true
    type typeset ulimit umask unalias unset wait""".split()  # noqa: SIM905
)

# These act on the shell itself, or on every program, whether or not this command exports them.
_UNIVERSAL = r"""(?x) (?:LD|DYLD|MALLOC)_\w+ | BASH(?:_\w+|OPTS) | SHELLOPTS | ENV | PS4 | CDPATH | EXECIGNORE
    | GCONV_PATH | LOCPATH | NLSPATH | GLIBC_TUNABLES | POSIXLY_CORRECT"""
# These are usually in the environment already, so a plain assignment reaches programs.
_USUALLY_EXPORTED = r"""(?x) PATH | HOME | SHELL | PROMPT_COMMAND | PS0 | HISTFILE | \w*(?:PAGER|EDITOR|ASKPASS)
    | VISUAL | BROWSER | LESS\w* | GIT_\w+ | XDG_\w+ | PYTHON(?:PATH|HOME|STARTUP) | NODE_OPTIONS | (?i:\w+_proxy)"""
_RISKY_IF_EXPORTED = r"""(?x) (?:PYTHON|PERL|RUBY|NODE_|LUA_|PHP|JAVA_|JDK_|_JAVA|GO|CARGO_|RUST|PIP_|UV_|CURL|WGET|SSH_
      | GH_|GPG|GNUPG|MAN|GROFF|AWK|TAR_|RSYNC_|SUDO_|OPENSSL_|DOCKER_|KUBE|HELM_|TF_|AWS_|CLOUDSDK_|AZURE_|PG|MYSQL_
      | SYSTEMD_|RIPGREP_|GREP_|BAT_|HG|SVN_|CVS|ZIP|UNZIP|XZ_|BZIP|(?i:npm_config_)) \w*
    | \w*(?:PATH|HOME|CONFIG|CONF|RC|INIT|OPTIONS|OPTS?|FLAGS|ARGS|COMMAND|CMD|PROGRAM|SHELL|PRELOAD|PLUGINS?
      | HOST|ENDPOINT|LOGFILE|_FILE|_DIR|DOTDIR) | GZIP | TAPE | MORE | CC | CXX"""
_HARMLESS = r"""(?x) GIT_(?:AUTHOR|COMMITTER)_\w+ | GIT_(?:TERMINAL_PROMPT|OPTIONAL_LOCKS|MERGE_AUTOEDIT) | GREP_COLORS?
    | PYTHON(?:UNBUFFERED|DONTWRITEBYTECODE|HASHSEED|IOENCODING|UTF8|FAULTHANDLER) | NODE_ENV | RUST_(?:LOG|BACKTRACE)
    | AWS_(?:PROFILE|REGION|DEFAULT_REGION) | PG(?:USER|PASSWORD|DATABASE|PORT) | GO(?:OS|ARCH) | MANWIDTH
    | (?i:no_proxy) | \w+_TOKEN"""
_RUNS_A_VIEWER = r"\w*(?:PAGER|EDITOR)|VISUAL"
# Programs that take no code and no destination from the environment, but for the universal variables.
_SELF_CONTAINED = BUILTINS | frozenset(
    """basename cat cmp comm cp cut date df diff dirname du egrep env fgrep find grep head id ln ls mkdir mv nl od
    paste readlink realpath rm rmdir sed seq sleep sort stat tac tail tee timeout touch tr uname uniq wc which
    whoami xargs""".split()  # noqa: SIM905
)


class _VariableRisk(Enum):
    UNIVERSAL = auto()
    IF_ASSIGNED = auto()
    IF_EXPORTED = auto()


@lru_cache(maxsize=1024)
def _risk_of(name: str) -> _VariableRisk | None:
    if name.islower() and not name.endswith("_proxy") and not name.startswith("npm_config_"):
        return None
    if name.startswith("LC_") or re.fullmatch(_HARMLESS, name):
        return None
    if re.fullmatch(_UNIVERSAL, name):
        return _VariableRisk.UNIVERSAL
    if re.fullmatch(_USUALLY_EXPORTED, name):
        return _VariableRisk.IF_ASSIGNED
    return _VariableRisk.IF_EXPORTED if re.fullmatch(_RISKY_IF_EXPORTED, name) else None


def is_risky(name: str, value: str, exported: bool) -> bool:
    risk = _risk_of(name[:200])
    if risk is None or (risk is _VariableRisk.IF_EXPORTED and not exported):
        return False
    return not (value in ("", "cat", "true", ":") and re.fullmatch(_RUNS_A_VIEWER, name))


def inherited_risk(variables: Mapping[str, str], program: str) -> str | None:
    """A variable left by an earlier command that can change what `program` does. PATH is looked up instead."""
    for name, value in variables.items():
        risk = _risk_of(name)
        if risk is None or name == "PATH":
            continue
        if risk is _VariableRisk.UNIVERSAL or (
            program not in _SELF_CONTAINED and _concerns(name, value, program)
        ):
            return name
    return None


def _concerns(name: str, value: str, program: str) -> bool:
    if name.startswith("PYTHON") and program in ("git", "rg", "awk", "curl", "jq"):
        return False
    return is_risky(name, value, exported=True)
