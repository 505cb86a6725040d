#!/bin/sh
# Writes the default image's file system to the tar file $1, from Debian's packages alone.
set -eu

suite=trixie
recipe=$(dirname "$0")
sources=
# A Debian host knows which mirror it can reach. Elsewhere mmdebstrap's default serves.
if grep -qsx ID=debian /etc/os-release; then
    for file in /etc/apt/sources.list.d/debian.sources /etc/apt/sources.list; do
        if grep -qsE '^(deb|Types:)' "$file"; then
            sources=$1.${file##*.}
            sed -E "s/\b($(. /etc/os-release && echo "$VERSION_CODENAME")|oldstable|testing|unstable|sid)\b/$suite/g" \
                "$file" >"$sources"
            break
        fi
    done
fi
authorities=${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}
[ -f "$authorities" ] || authorities=/dev/null

# The last hooks take out what came from the host: its name, its resolver and any password for its mirror.
exec mmdebstrap --verbose --variant=apt --format=tar \
    --include="$(paste -sd, "$recipe/packages.txt")" \
    --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*/*' \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-include=/usr/share/doc/*/copyright' \
    --customize-hook="upload '$authorities' /tmp/authorities.crt" \
    --customize-hook="upload '$recipe/tools.sh' /tmp/tools.sh" \
    --customize-hook='chroot "$1" sh /tmp/tools.sh' \
    --customize-hook='rm -f "$1/etc/hostname" "$1/etc/resolv.conf"' \
    --customize-hook='find "$1/etc/apt" -type f -path "*/sources.list*" -exec sed -i "s|://[^/ ]*@|://|" {} +' \
    "$suite" "$1" ${sources:+"$sources"}
