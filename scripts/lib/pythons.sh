#!/usr/bin/env bash
# pythons.sh 3.N|lowest: the demo and the quick tests, on conda-forge's build of that Python, or on the checkout's
# own with the lowest version of each dependency that pyproject.toml allows. It needs an engine.
set -euo pipefail
source "${BASH_SOURCE[0]%/*}/setup.sh"

QUICK_TESTS=(
    tests/{git,guest,policy,util} tests/classify/{python,sql} tests/cli/test_run.py tests/evidence/test_chain.py
    tests/contracts/test_{network,undo}.py tests/secrets/test_files.py tests/service/test_http.py
    tests/sql/test_sqlite.py tests/system/test_portability.py
)
TEST_TOOLS=(hypothesis openapi-spec-validator psutil pytest pytest-timeout pytest-xdist uv)

scratch=$(mktemp -d /tmp/executor-python.XXXXXX)
trap 'rm -rf --one-file-system "$scratch"' EXIT
other=$scratch/venv
cd "$root"

if [[ $1 == lowest ]]; then
    quietly "$venv/bin/python" -I -m venv --without-pip "$other"
    # The tools come first, so that none of them raises a version. mcp would, and so comes last.
    uv_install "$other" "$root" "${TEST_TOOLS[@]}"
    uv_install "$other" "${root}[aws,kubernetes,mysql,postgres,serve]" --resolution lowest-direct --upgrade
    QUICK_TESTS+=(tests/proxy/test_writes.py tests/sql/test_contract.py)
else
    python=$(conda_folder "python-$1" "python=$1")/bin/python
    quietly "$python" -I -m venv --without-pip "$other"
    uv_install "$other" "${root}[dev]"
fi

export PATH=$other/bin:$PATH
EXECUTOR_HOME=$scratch/state quietly executor demo
pytest -q -n 4 "${QUICK_TESTS[@]}"
if [[ $1 == lowest ]]; then
    uv_install "$other" "${root}[mcp]" --resolution lowest-direct
    pytest -q -n 4 tests/service/test_mcp.py
fi
