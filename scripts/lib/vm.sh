#!/usr/bin/env bash
# The tests in a virtual machine. See `scripts/test --vm --help`, and docs/platforms.md.
set -euo pipefail
source "${BASH_SOURCE[0]%/*}/setup.sh"

[[ $OSTYPE == linux* && $(uname -m) == x86_64 ]] || fail "the virtual machine is built on Linux for x86-64."
need_programs qemu-system-x86_64:qemu-system-x86 mmdebstrap:mmdebstrap mke2fs:e2fsprogs ssh:openssh-client
[[ -f /usr/share/keyrings/debian-archive-keyring.gpg ]] || install_packages debian-archive-keyring
need_venv dev
index=$(pips_index)
[[ -z $index ]] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}
PATH=$PATH:/usr/sbin:/sbin exec "$venv/bin/python" "$root/scripts/lib/vm/run.py" "$@"
