# Shared by scripts/executor and scripts/test. Nothing here writes to stdout or takes a command's stdin.

root=$(CDPATH='' cd -P -- "${BASH_SOURCE[0]%/*}/../.." && pwd)
venv=$root/.venv

say() { printf 'executor: %s\n' "$*" >&2; }

fail() {
    say "$@"
    exit 125
}

# Debian keeps dockerd and ip outside an ordinary user's PATH.
has() { PATH=$PATH:/usr/sbin:/sbin command -v "$1" >/dev/null; }

on_terminal() { [[ -t 2 && -z ${CI:-} ]] && (: </dev/tty) 2>/dev/null; }

# Shows a command's output only if it fails.
quietly() {
    local output
    if ! output=$("$@" 2>&1 </dev/null); then
        printf '%s\n' "$output" >&2
        fail "this failed: $*"
    fi
}

# need_root WHAT_FOR ALTERNATIVE: says what is about to happen, asks on a terminal, and sets $sudo.
need_root() {
    local answer
    sudo=
    if on_terminal; then
        read -r -p "executor: $1? [Y/n] " answer </dev/tty || answer=n
        [[ $answer =~ ^([Yy]([Ee][Ss])?)?$ ]] || fail "nothing was done. $2"
    else
        say "going to $1"
    fi
    ((EUID)) || return 0
    sudo="sudo -n"
    if has sudo && { sudo -n true 2>/dev/null || { on_terminal && sudo -v; }; }; then
        return 0
    fi
    fail "that needs root, and sudo did not give it. $2"
}

# need_programs PROGRAM:PACKAGE...
need_programs() {
    local pair packages=()
    for pair in "$@"; do
        has "${pair%%:*}" || packages+=("${pair#*:}")
    done
    ((${#packages[@]} == 0)) || install_packages "${packages[@]}"
}

install_packages() {
    has apt-get || fail "install these with your system's package manager, then try again: $*"
    need_root "install the system packages $*" "To do it yourself: sudo apt-get install $*"
    # One unreachable source fails the update, though the others may have all that is needed.
    $sudo apt-get update -qq >&2 </dev/null || true
    quietly $sudo env DEBIAN_FRONTEND=noninteractive \
        apt-get install --yes --no-install-recommends -o DPkg::Lock::Timeout=120 "$@"
}

# Prints the first of the given interpreters that is new enough.
first_python() {
    local python
    for python in "$@"; do
        if "$python" -I -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return 0
        fi
    done
    return 1
}

# need_venv [EXTRA]: a stamp holds what the venv was made from, so the usual case starts no process.
need_venv() {
    local stamp=$venv/installed${1:+-$1} wanted
    wanted=$root$(<"$root/pyproject.toml")
    if [[ -x $venv/bin/python && -f $stamp && $(<"$stamp") == "$wanted" ]]; then
        return 0
    fi
    say "installing Python packages in $venv"
    "$venv/bin/python" -I -m pip --version >/dev/null 2>&1 || make_venv
    if (($#)); then
        uv_install "$venv" "${root}[$1]"
    else
        pip_install "$venv" --editable "$root"
    fi
    # Where PYTHONDONTWRITEBYTECODE is set, every start would compile the package again.
    quietly "$venv/bin/python" -I -m compileall -q "$root/executor"
    printf '%s' "$wanted" >"$venv/installed"
    printf '%s' "$wanted" >"$stamp"
}

pip_install() { quietly "$1/bin/python" -I -m pip install --disable-pip-version-check "${@:2}"; }

pips_index() { echo "${PIP_INDEX_URL:-$("$root/.venv/bin/python" -I -m pip config get global.index-url 2>/dev/null)}"; }

# uv_install VENV PROJECT [ARGUMENT...]: the tests' hundreds of packages would take pip minutes. It uses pip's index.
uv_install() { uv_pip_install --python "$1/bin/python" --editable "${@:2}"; }

uv_pip_install() {
    local own=$root/.venv index
    [[ -x $own/bin/uv ]] || pip_install "$own" uv
    index=$(pips_index)
    [[ -z $index ]] || local -x UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}
    quietly "$own/bin/uv" pip install "$@"
}

# conda_folder NAME PACKAGE...: installs them from conda-forge in the user's cache, unless that was done,
# and prints their folder.
conda_folder() {
    local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/contained-executor/$1
    shift
    mkdir -p "${prefix%/*}"
    {
        flock 9
        if [[ ! -e $prefix/installed ]]; then
            has micromamba || fail "the tests need micromamba, to install this from conda-forge: $*"
            say "installing $* in $prefix"
            rm -rf "$prefix"
            quietly micromamba create --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
            touch "$prefix/installed"
        fi
    } 9>"$prefix.lock"
    echo "$prefix"
}

make_venv() {
    local python
    has python3 || install_packages python3-venv
    python=$(first_python python3 python3.14 python3.13 python3.12 python3.11) ||
        fail "Python 3.11 or newer is needed, and none is on PATH."
    "$python" -I -c 'import ensurepip' 2>/dev/null || install_packages "$python-venv"
    quietly "$python" -I -m venv "$venv"
}

# A remote engine was asked for by name, so it counts as one.
engine_answers() {
    [[ ${DOCKER_HOST:-unix://} != unix://* ]] ||
        "$venv/bin/python" -I -c 'from executor.runtimes.engine import silence; exit(bool(silence()))' 2>/dev/null
}

# Becomes the given command, with a private Docker engine for as long as it runs if no other answers.
exec_with_engine() {
    engine_answers && exec "$@"
    [[ $OSTYPE == linux* ]] || fail "no Docker engine answers. Start Docker Desktop, Colima or Podman."
    need_programs dockerd:docker.io mmdebstrap:mmdebstrap
    # The package may have started the system's own engine.
    engine_answers && exec "$@"
    ((EUID == 0)) || need_programs newuidmap:uidmap
    need_root "start a private Docker engine for this run" "Start an engine, or set DOCKER_HOST to its socket."
    exec "$venv/bin/python" -I "$root/scripts/lib/with_engine.py" "$@"
}
