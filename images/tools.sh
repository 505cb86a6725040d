#!/bin/sh
# Runs as root in the default image, and adds the tools that Debian does not package.
# Where PyPI or npm's registry is out of reach, the image is built without that tool.
export HOME=/tmp/tools TMPDIR=/tmp
PATH=/usr/local/bin:/usr/bin:/bin
# The bootstrap lends the host's authorities, for a network that intercepts TLS.
if [ -s /tmp/authorities.crt ]; then
    for name in PIP_CERT REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS; do
        export "$name=/tmp/authorities.crt"
    done
fi

command -v uv || pip install --quiet --break-system-packages --root-user-action=ignore --only-binary=:all: \
    --retries=1 uv==0.14.0 || echo "uv could not be installed, so the image has none."
command -v pnpm || npm install --global --prefix=/usr/local --no-audit --no-fund --fetch-retries=1 pnpm@12.31.0 ||
    echo "pnpm could not be installed, so the image has none."
# npm brings the build for musl too.
rm -rf /usr/local/lib/node_modules/pnpm/node_modules/@pnpm/*-musl
rm -rf /tmp/tools /tmp/tools.sh /tmp/authorities.crt /tmp/node-compile-cache
