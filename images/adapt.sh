#!/bin/sh
# Runs as root in the user's image, and adds only what a sandbox cannot do without.
set -eu
rm -f "$0"

has() { command -v "$1" >/dev/null 2>&1; }
# The guest needs a whole standard library, which Debian's python3-minimal is not.
has_python() { python3 -c 'import ctypes, json, sys, venv; sys.exit(sys.version_info < (3, 8))' 2>/dev/null; }

missing=
has bash || missing="bash"
has_python || missing="$missing python3"
[ -n "$missing" ] || exit 0

echo "Installing: $missing"
if has apt-get; then
    has_python || missing="$missing python3-venv"
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $missing
    rm -rf /var/lib/apt/lists/*
elif has apk; then
    apk add --no-cache $missing
elif has dnf; then
    dnf install -y $missing
elif has microdnf; then
    microdnf install -y $missing
elif has zypper; then
    zypper --non-interactive install $missing
else
    echo "The image has no apt-get, apk, dnf, microdnf or zypper. Add this to it yourself: $missing" >&2
    exit 1
fi

if ! has_python; then
    echo "A sandbox needs Python 3.8 or newer, and this image's is older. Start from a newer image." >&2
    exit 1
fi
