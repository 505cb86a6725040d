#!/usr/bin/env bash
# checks.sh KUBERNETES(0|1) COVERAGE(0|1) [PYTEST ARGUMENT...]: the checks of scripts/test, once an engine answers.
# A failed check does not stop the later ones.
set -euo pipefail
source "${BASH_SOURCE[0]%/*}/setup.sh"
source "$root/scripts/lib/git.sh"

ORDINARY_UID=54321
# More than the cores of a small machine: many tests wait for a timeout or for the engine.
WORKERS=4
ORDINARY_USER_SUITES=(tests/contracts tests/workspace tests/secrets)
OTHER_PYTHONS=(3.12 3.13 3.14 3.15 lowest)
SYSTEM_PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin

kubernetes=$1 coverage=$2
shift 2

export PATH=$venv/bin:$PATH:/usr/sbin:/sbin
# Not under /tmp, for which a sandbox has a private one.
scratch=$(mktemp -d /var/tmp/executor-test.XXXXXX)
trap 'rm -rf --one-file-system "$scratch"' EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

# What an interpreter is given to run pytest. Paths are absolute, since the tests' subprocesses start anywhere.
run_pytest=(-P -m pytest)
if ((coverage)); then
    export COVERAGE_RCFILE=$root/pyproject.toml COVERAGE_FILE=$root/.coverage
    run_pytest=(-P -m coverage run --source "$root/executor" --data-file "$scratch/coverage/.coverage" -m pytest)
fi

failed=()
check() {
    local name=$1 started=$SECONDS
    shift
    echo "== $name"
    "$@" || failed+=("$name")
    echo "   $((SECONDS - started)) s"
}

# Root can read what an ordinary user cannot, which hides faults. The checkout and its interpreter may lie
# where that user cannot go, so the user gets a copy and a venv of its own. It needs no account.
pytest_as_ordinary_user() {
    local host=${DOCKER_HOST:-unix:///var/run/docker.sock} copy=$scratch/checkout python
    local become=(setpriv --reuid $ORDINARY_UID --regid $ORDINARY_UID --groups "$(stat -Lc %g "${host#unix://}")")

    python=$(readlink -f "$venv/bin/python")
    "${become[@]}" env "$python" -I -c '' 2>/dev/null || python=$(first_python /usr/local/bin/python3 /usr/bin/python3) ||
        fail "an ordinary user needs a Python 3.11 or newer outside root's home folder."
    umask 022
    mkdir -p "$copy" "$scratch/home/.cache" "$scratch/tmp"
    quietly cp -R "$root"/* "$copy"
    quietly "$python" -I -m venv --without-pip "$copy/.venv"
    # Links would hand the user the files of uv's cache.
    UV_LINK_MODE=copy uv_install "$copy/.venv" "${copy}[dev]"
    quietly chown -hR $ORDINARY_UID:$ORDINARY_UID "$scratch"
    # These stay root's, since they are links into conda's cache.
    XDG_CACHE_HOME=$scratch/home/.cache need_git

    cd "$copy"
    "${become[@]}" env -i PATH="$copy/.venv/bin:$SYSTEM_PATH" HOME="$scratch/home" TMPDIR="$scratch/tmp" \
        LANG=C.UTF-8 DOCKER_HOST="$host" EXECUTOR_IMAGE_BASE="$EXECUTOR_IMAGE_BASE" ${CI:+"CI=$CI"} \
        pytest -q -n $WORKERS "${ORDINARY_USER_SUITES[@]}"
}

# The frameworks have a venv of their own, and one process, since importing them is much of the cost.
install_frameworks() { venv=$root/.venv-frameworks need_venv frameworks; }
pytest_with_frameworks() {
    .venv-frameworks/bin/python "${run_pytest[@]}" -q -p no:asyncio tests/integrations/frameworks
}

# The machine's own engine is unlikely to offer gVisor, so then a private one does.
pytest_on_other_engines() {
    local private=(python "$root/scripts/lib/with_engine.py")
    [[ -z ${EXECUTOR_ENGINE_IS_PRIVATE:-} ]] || private=()
    "${private[@]}" python "${run_pytest[@]}" -q -n $WORKERS --runtimes gvisor tests/engines \
        tests/contracts/test_{proxy_ports,python}.py
}

pytest_on_kubernetes() {
    "$root/scripts/lib/cluster.sh" python "${run_pytest[@]}" -q -n $WORKERS --kubernetes "$@"
}

pytest_like_macos() {
    EXECUTOR_HOME=$scratch/macos quietly scripts/lib/like_macos.sh executor demo
    scripts/lib/like_macos.sh pytest -q -n $WORKERS --runtimes copy tests/contracts/test_{git,network,secret_files,undo}.py &&
        scripts/lib/like_macos.sh pytest -q -n $WORKERS tests/sql/test_sqlite.py -k 'not verified_sandbox'
}

report_coverage() {
    coverage combine --quiet "$scratch/coverage" && coverage report &&
        echo "Not measured: executor/guest/ and executor/sql/sqlite/worker/, which run inside a sandbox."
}

in_root() (cd "$root" && "$@")

# The image takes one core, and these steps take the other.
EXECUTOR_HOME=$scratch/state executor image build >"$scratch/image.log" 2>&1 &
image_build=$!
check "ruff check" in_root ruff check
check "ruff format" in_root ruff format --check
check mypy in_root mypy
check "mypy for macOS" in_root mypy --platform darwin --cache-dir .mypy_cache/darwin
check import-linter in_root lint-imports
(($#)) || check "installing the frameworks" in_root install_frameworks
if ! wait $image_build; then
    cat "$scratch/image.log" >&2
    fail "the default image could not be built."
fi

# Paths among the arguments are relative to the caller's folder.
if (($# && kubernetes)); then
    check "pytest on Kubernetes" pytest_on_kubernetes -c "$root/pyproject.toml" "$@"
elif (($#)); then
    check pytest python "${run_pytest[@]}" -q -n $WORKERS -c "$root/pyproject.toml" "$@"
else
    check pytest in_root python "${run_pytest[@]}" -q -n $WORKERS
    check "pytest on gVisor and other engines" in_root pytest_on_other_engines
    check "pytest with the frameworks" in_root pytest_with_frameworks
    ((EUID)) || check "pytest as an ordinary user" in_root pytest_as_ordinary_user
    check "pytest with what macOS has" in_root pytest_like_macos
    for python in "${OTHER_PYTHONS[@]}"; do
        check "the quick tests on Python $python" "$root/scripts/lib/pythons.sh" "$python"
    done
    ((!kubernetes)) || check "pytest on Kubernetes" in_root pytest_on_kubernetes
fi
((!coverage)) || check coverage in_root report_coverage

if ((${#failed[@]})); then
    printf 'Failed: %s\n' "${failed[@]}"
    exit 1
fi
echo "All checks passed in $SECONDS s."
