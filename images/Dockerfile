# The default image, on a base from a registry. bootstrap.sh makes the same image without one.
ARG BASE=debian:trixie-slim
FROM ${BASE}
USER root
COPY packages.txt tools.sh /tmp/
RUN if ! xargs dpkg --status </tmp/packages.txt >/dev/null 2>&1; then \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive xargs apt-get install --yes --no-install-recommends </tmp/packages.txt; \
    fi \
    && sh /tmp/tools.sh \
    && rm -rf /var/lib/apt/lists/* /tmp/packages.txt
