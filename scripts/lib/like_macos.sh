#!/usr/bin/env bash
# like_macos.sh COMMAND...: runs it with no /proc and no /sys, and its Python with no call that only Linux has.
set -euo pipefail
source "${BASH_SOURCE[0]%/*}/setup.sh"
export PYTHONPATH=$root/tests/system/macos PYTEST_PLUGINS=watch_processes
exec bwrap --dev-bind / / --tmpfs /proc --ro-bind /proc /proc/for-tests --tmpfs /sys --die-with-parent "$@"
